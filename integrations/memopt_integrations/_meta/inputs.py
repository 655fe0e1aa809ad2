"""Small inputs that a Transformers model may take, guessed from its signature and its configuration."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch


def _setting(config: Any, names: tuple[str, ...], default: Any) -> Any:
    holders = [*(getattr(config, inner, None) for inner in ("vision_config", "audio_config", "encoder")), config]
    return next((value for each in holders for name in names if (value := getattr(each, name, None))), default)


def _shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    size, channels = _setting(config, ("image_size",), 64), _setting(config, ("num_channels",), 3)
    image = (channels, *(size[-2:] if isinstance(size, list | tuple) else (size, size)))
    yield "pixel_values", (1, *image)
    yield "pixel_values", (1, _setting(config, ("num_frames",), 2), *image)
    bins = _setting(config, ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"), 80)
    yield "input_features", (1, bins, 2 * _setting(config, ("max_source_positions",), 32))
    yield "input_features", (1, 64, bins)
    yield "input_values", (1, 4000)
    yield "input_values", (1, _setting(config, ("max_length",), 64), bins)


def likely_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Yield keyword arguments to try in turn: text, then an image or a sound, then both. They are all ones."""
    takes, ids = inspect.signature(model.forward).parameters, torch.ones(1, 8, dtype=torch.long)
    common = {name: value for name, value in (("decoder_input_ids", ids), ("use_cache", False)) if name in takes}
    text = common | {"input_ids": ids} if "input_ids" in takes else None
    yield from [text, text | {"attention_mask": ids}] if text else []
    for beside in (common, text) if text else (common,):
        yield from (beside | {name: torch.ones(shape)} for name, shape in _shapes(model.config) if name in takes)
