"""Naming the intent of a bank's customer, with a classifier or in a language model's own words."""

import csv
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from comparison.language import LANGUAGE_MODEL, answered, load, shuffled_batches
from comparison.splits import Batch, Splits, cut, renumbered

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 16, 32

_FILES = ("banking77/train.csv", "banking77/test.csv")


def _rows(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)  # the files are sorted by class
    return rows


@dataclass(frozen=True)
class Banking77:
    """Fine-tuning. The score is accuracy."""

    whole_vocabulary: bool = False

    title, files = "MiniLM on Banking77: accuracy", _FILES
    pretrained, higher_is_better, autocast = True, True, False
    steps, accumulation, choosing_rows, classes = 150, 1, 1000, 77

    def model(self, splits: Splits) -> nn.Module:
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=self.classes, **dropout)
        return cut(model, splits)

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        train, test = (_rows(folder / name) for name in self.files)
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


@dataclass(frozen=True)
class Intents:
    """A language model writes the intent's name. The score is the share of its greedy answers that are exact."""

    load_in_4bit: bool = False

    title, files = "distilgpt2 names Banking77's intents, 100 steps of 4: exact answers", _FILES
    pretrained, higher_is_better, autocast = True, True, True
    steps, accumulation, rows, scored_rows = 100, 4, 4, 1000

    def model(self, splits: Splits) -> nn.Module:
        return cut(load(LANGUAGE_MODEL, self.load_in_4bit), splits)

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        """Every seed has the same examples, in other batches and another order."""
        train, test = (_rows(folder / name) for name in self.files)
        tokenizer, rng = AutoTokenizer.from_pretrained(LANGUAGE_MODEL), random.Random(seed)

        def batches(rows: Sequence[tuple[str, str]], together: int) -> list[Batch]:
            encoded = [
                answered(tokenizer, f"{text.strip()}\nIntent:", f" {label.replace('_', ' ').lower()}")
                for text, label in rows[: math.ceil(len(rows) * size)]
            ]
            return shuffled_batches(encoded, together, rng)

        training = train[self.scored_rows :][: self.steps * self.accumulation * self.rows]
        scored = (batches(rows[: self.scored_rows], BATCH) for rows in (train, test))
        return renumbered(batches(training, self.rows), *scored)

    def score(self, output: Any, batch: Batch) -> tuple[float, int]:
        """Greedy decoding gives the answer if and only if each of its tokens is the likeliest after those before."""
        labels, likeliest = batch["labels"][:, 1:], output.logits[:, :-1].argmax(-1).cpu()
        return float(((likeliest == labels) | (labels < 0)).all(1).sum()), len(labels)
