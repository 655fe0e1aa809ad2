"""A task's batches, and cutting a model's vocabulary to the tokens in them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


class Splits(NamedTuple):
    train: list[Batch]
    choosing: list[Batch]
    test: list[Batch]
    vocabulary: Tensor | None = None  # the model's tokens that the batches number from zero


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def renumbered(*parts: list[Batch]) -> Splits:
    """Number the tokens in use from zero. Cutting the vocabulary to them saves most of the head's time."""
    batches = [batch for part in parts for batch in part]
    vocabulary = torch.cat([batch["input_ids"].ravel() for batch in batches]).unique()
    for batch in batches:
        for key in ("input_ids", "labels"):
            if (ids := batch[key]).dim() == 2:  # a classifier's labels are no tokens
                batch[key] = torch.searchsorted(vocabulary, ids).where(ids >= 0, ids)
    return Splits(*parts, vocabulary)


def cut(model: Any, splits: Splits) -> nn.Module:
    if splits.vocabulary is None:
        return model

    def tables() -> list[Tensor]:
        return [layer.weight.data for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]

    kept = [table[splits.vocabulary] for table in tables()]
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(len(splits.vocabulary), mean_resizing=False)
    for table, rows in zip(tables(), kept, strict=True):
        table.copy_(rows)
    for module in model.modules():  # or the tables, which resemble none in its files, would train whole as new ones
        vars(module).pop("name_or_path", None)
    return model
