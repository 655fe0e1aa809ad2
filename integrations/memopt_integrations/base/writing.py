"""Writing a Transformers model that is never whole in memory, as `save_pretrained()` would."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from memopt_core.binding import names_by_tensor, tensors_of
from memopt_integrations.base.tensor_files import write_tensors

LARGEST_SHARD = 1 << 30  # bytes


def _retie_head(model: Any, tied_with: Callable[[str], Sequence[str]]) -> bool:
    """Make the configuration say whether the head is the embedding, and return whether that has changed it.

    In T5 and its kin that setting also scales the outputs. There Transformers leaves differing tensors untied.
    """
    names = {module: name for name, module in model.named_modules()}
    if model.config.is_encoder_decoder or (head := model.get_output_embeddings()) not in names:
        return False
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return False
    if embedding not in names or not (hasattr(head, "weight") and hasattr(embedding, "weight")):
        return False
    is_tied = f"{names[head]}.weight" in tied_with(f"{names[embedding]}.weight")
    if is_tied == (head.weight is embedding.weight):
        return False
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
    return True


def _names_to_write(model: Any, tied_with: Callable[[str], Sequence[str]]) -> list[str]:
    """Return the names in order, without those that loading will tie to another, as they were tied in training."""
    tensors, left_out = tensors_of(model), set[str]()
    copies = getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ()
    for names in () if _retie_head(model, tied_with) else names_by_tensor(tensors).values():
        source = min(names, key=lambda name: name in copies)
        if set(names) <= set(tied_with(source)):
            left_out |= set(names) - {source}
    return [name for name in tensors if name not in left_out]


def _as_in_files(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo what Transformers does as it loads, such as fusing experts, since other readers expect the original."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Transformers 4
        return tensors
    return dict(revert_weight_conversion(model, tensors))


def _shards(layers: Iterable[dict[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for layer in layers:
        if shard and sum(tensor.nbytes for tensor in (*shard.values(), *layer.values())) > limit:
            yield shard
            shard.clear()
        shard |= layer
    yield shard


def write_model(
    model: Any,
    make: Callable[[str], Tensor | None],
    tied_with: Callable[[str], Sequence[str]],
    folder: Path,
    shard_bytes: int,
) -> None:
    """Write the weights and the configuration of a model on the meta device.

    `make` gives each tensor, or None for one that loading computes. `tied_with` gives all of a tensor's names.
    """

    def layer_of(name: str) -> str:
        """Tensors that are joined in the files are all in one layer."""
        return match[0] if (match := re.match(r".*\.\d+\.", name)) else name.rpartition(".")[0].rpartition(".")[0]

    layers = (
        _as_in_files(model, {name: tensor for name in names if (tensor := make(name)) is not None})
        for _, names in groupby(_names_to_write(model, tied_with), layer_of)
    )
    folder.mkdir(exist_ok=True)
    written, size = [], 0
    for number, shard in enumerate(_shards(layers, shard_bytes)):
        outlines = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in shard.items()}
        size += sum(tensor.nbytes for tensor in shard.values())
        write_tensors(folder / str(number), outlines, shard.pop, {"format": "pt"})
        written.append(list(outlines))
    files = [f"model-{number + 1:05d}-of-{len(written):05d}.safetensors" for number in range(len(written))]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {key: file for file, keys in zip(files, written, strict=True) for key in keys}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    model.config.save_pretrained(folder)
