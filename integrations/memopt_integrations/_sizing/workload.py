"""One forward and backward pass: its settings, its batch and its loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memopt_core import OptionError
from memopt_core.binding.chunked_loss import chunked_loss

_USUAL_LENGTH = 512
_ONE_LABEL = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_LABEL_PER_TOKEN = ("LM", "LMHeadModel", "ForConditionalGeneration", "ForTokenClassification", "MTModel")


@dataclass(frozen=True)
class Workload:
    batch_size: int
    sequence_length: int
    checkpointing: bool = False
    autocast: torch.dtype | None = None
    device: str = "cpu"
    chunked_loss: bool = False


def positions_of(model: Any) -> int | None:
    config = model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)


def checked_length(model: Any, length: int | None) -> int:
    limit = positions_of(model)
    if length is None:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    is_rotary = any("rotary" in name.lower() for name, _ in model.named_modules())
    if limit and length > limit and not is_rotary:
        raise OptionError(f"{type(model).__name__} has {limit} positions. Give a --sequence-length up to that.")
    return length


def _inputs(model: Any, ids: Tensor) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return {name: ids}
    if name == "pixel_values":
        shape = config.num_channels, *[getattr(config, "image_size", 224)] * 2
    elif name == "input_features":
        shape = config.num_mel_bins, 2 * config.max_source_positions
    else:
        raise ValueError(f"it takes {name}, whose shape its configuration does not give")
    return {name: torch.zeros(len(ids), *shape, dtype=model.dtype)}


def _labels(model: Any, ids: Tensor) -> dict[str, Tensor]:
    kind, one_each = type(model).__name__, ids.new_zeros(len(ids))
    if kind.endswith(_ONE_LABEL):
        return {"labels": one_each}
    if kind.endswith("ForQuestionAnswering"):
        return {"start_positions": one_each, "end_positions": one_each}
    if kind.endswith(_LABEL_PER_TOKEN):
        return {"labels": ids}
    return {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}


def loss_of(model: Any, workload: Workload) -> Tensor:
    """Compute the loss on a batch without padding. As in `Trainer`, the other outputs are dropped."""
    padding = getattr(model.config, "pad_token_id", None)
    ids = torch.full((workload.batch_size, workload.sequence_length), int(padding != 1))
    with torch.autocast("cpu", workload.autocast, enabled=workload.autocast is not None):
        if workload.chunked_loss:
            hidden, head = model.base_model(input_ids=ids)[0][:, :-1].flatten(0, 1), model.get_output_embeddings()
            return chunked_loss(hidden, head.weight, has_triton=workload.device == "cuda")
        outputs = model(**_inputs(model, ids), **_labels(model, ids))
    loss: Tensor = outputs[0].mean()  # a model without a head has no loss of its own
    return loss
