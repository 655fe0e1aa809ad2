"""What the methods train. Each task chooses the rate on one split and reports on another."""

import csv
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from comparison.language import ENGLISH, FineTuning, summed_loss
from comparison.splits import Batch, Splits, cut, renumbered, shuffled
from comparison.translation import Translation

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 16, 32


@dataclass(frozen=True)
class Banking77:
    """Fine-tuning. The score is accuracy."""

    whole_vocabulary: bool = False

    title, files = "MiniLM on Banking77: accuracy", ("banking77/train.csv", "banking77/test.csv")
    pretrained, higher_is_better, autocast = True, True, False
    steps, accumulation, choosing_rows, classes = 150, 1, 1000, 77

    def model(self, splits: Splits) -> nn.Module:
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=self.classes, **dropout)
        return cut(model, splits)

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        tables = []
        for name in self.files:
            with (folder / name).open(encoding="utf-8-sig", newline="") as file:
                tables.append([(row["text"], row["category"]) for row in csv.DictReader(file)])
            random.Random(0).shuffle(tables[-1])  # the files are sorted by class
        train, test = tables
        labels = {label: index for index, label in enumerate(sorted({label for _, label in train}))}
        tokenizer = AutoTokenizer.from_pretrained(ENCODER)

        def batches(rows: Sequence[tuple[str, str]], pool: int) -> list[Batch]:
            """Rows of like length share a batch, within each pool, so that little time goes into padding."""
            rows = rows[: math.ceil(len(rows) * size)]
            encoded = [
                {**tokenizer(text, truncation=True, max_length=LENGTH), "labels": labels[label]} for text, label in rows
            ]
            pools = (encoded[start : start + pool] for start in range(0, len(rows), pool))
            ordered = [row for rows in pools for row in sorted(rows, key=lambda row: len(row["input_ids"]))]
            starts = range(0, len(ordered), BATCH)
            return [dict(tokenizer.pad(ordered[start : start + BATCH], return_tensors="pt")) for start in starts]

        choosing, rest = train[: self.choosing_rows], train[self.choosing_rows :]
        shuffle = random.Random(seed).shuffle
        shuffle(rest)
        training = batches(rest[: self.steps * BATCH], pool=25 * BATCH)
        shuffle(training)
        parts = training, batches(choosing, len(choosing)), batches(test, len(test))
        return Splits(*parts) if self.whole_vocabulary else renumbered(*parts)

    def score(self, output: Any, batch: Batch) -> tuple[float, int]:
        return float((output.logits.argmax(-1) == batch["labels"]).sum()), len(batch["labels"])


class WikiText2:
    """From scratch, on `valid.txt`. The score is the loss per word, on samples from each half of `test.txt`."""

    title, files = "A small Llama from scratch: loss", ENGLISH
    pretrained, higher_is_better, autocast = False, False, False
    steps, accumulation, scored_batches, words = 300, 1, 40, 2000

    def model(self, splits: Splits) -> nn.Module:
        sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=self.words, tie_word_embeddings=True, use_cache=False, **sizes))

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        train, test = ((folder / name).read_text(encoding="utf-8-sig").split() for name in self.files)
        index = {word: place for place, (word, _) in enumerate(Counter(train).most_common(self.words - 1), 1)}

        def batches(text: list[str], count: int, seed: int) -> list[Batch]:
            ids = torch.tensor([index.get(word, 0) for word in text[: len(text) // LENGTH * LENGTH]]).view(-1, LENGTH)
            chosen = shuffled(len(ids), seed).split(BATCH)[: math.ceil(count * size)]
            return [{"input_ids": ids[rows], "labels": ids[rows]} for rows in chosen]

        halves = test[: len(test) // 2], test[len(test) // 2 :]
        return Splits(batches(train, self.steps, seed), *(batches(half, self.scored_batches, 0) for half in halves))

    score = staticmethod(summed_loss)


Task = Banking77 | WikiText2 | FineTuning | Translation

_GERMAN = ("multi30k/train.de", "multi30k/valid.de")

TASKS: dict[str, Task] = {
    "translation": Translation(),
    # Pythia's small models do not bear bf16 arithmetic.
    "long": FineTuning(
        "pythia-14m on German, 2,000 steps: loss", _GERMAN, "EleutherAI/pythia-14m", 2000, autocast=False
    ),
    "german": FineTuning("distilgpt2 on German, 48 steps: loss", _GERMAN),
    "english": FineTuning("distilgpt2 on English, 48 steps: loss", ENGLISH),
    "banking77": Banking77(),
    "scratch": WikiText2(),
}
for _passes in (8, 32):  # the same data, in fewer steps
    TASKS[f"translation_{_passes}"] = Translation(accumulation=_passes)
    _title = f"pythia-14m on German, {2000 // _passes} steps of {_passes}: loss"
    TASKS[f"long_{_passes}"] = replace(TASKS["long"], title=_title, accumulation=_passes)
