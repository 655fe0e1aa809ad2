"""The settings in config.json that change what a model computes. Weights alone cannot carry them."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

_NO_EFFECT = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "gradient_checkpointing"),
    *("label2id", "problem_type", "finetuning_task", "task_specific_params", "initializer_range"),
}


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "model_type" in value:  # such as a vision tower's
            flat |= _flat(value, f"{prefix}{key}.")
        elif key[0] != "_" and key not in _NO_EFFECT and "drop" not in key:
            flat[prefix + key] = value
    return flat


def _with_infinities(entries: dict[str, Any]) -> Any:
    """Read a float that JSON lacks, as Transformers writes it."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def settings_like(own: Any, text: str | bytes) -> Any:
    """Read a config.json as the same kind of configuration as `own`. diffusers' is a mapping."""
    entries = json.loads(text, object_hook=_with_infinities)
    return entries if isinstance(own, Mapping) else own.from_dict(entries)


def _entries(config: Any) -> dict[str, Any]:
    return _flat(json.loads(json.dumps(config, default=str)) if isinstance(config, Mapping) else config.to_dict())


def changed_settings(old: Any, new: Any) -> dict[str, Any]:
    """Return the settings that differ between two configurations, defaults included."""
    before = _entries(old)
    return {key: value for key, value in _entries(new).items() if before.get(key) != value}


def is_vocabulary_size(key: str) -> bool:
    return key.rpartition(".")[2] == "vocab_size"


def is_label(key: str) -> bool:
    """Return whether a setting only names a class or a special token, and so is free to choose at loading."""
    return key.endswith(("id2label", "_token_id"))


def _counts_positions_from_padding(module: nn.Module) -> bool:
    names = [type(module).__name__, *dict(module.named_children())]
    return getattr(module, "padding_idx", None) is not None and any("position" in name.lower() for name in names)


def is_free(key: str, model: Any) -> bool:
    """Return whether a setting has no effect on this model's outputs.

    Classifiers pool at special tokens, and decoders shift by them. Only a plain language model leaves them to
    `generate()`.
    """
    if not key.endswith(("bos_token_id", "eos_token_id", "pad_token_id")):
        return key.endswith("id2label")
    is_plain = model.can_generate() and not model.config.is_encoder_decoder
    return bool(is_plain) and not any(map(_counts_positions_from_padding, model.modules()))
