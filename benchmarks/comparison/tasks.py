"""What the methods train. Each task chooses the rate on one split and reports on another."""

import csv
import functools
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    get_linear_schedule_with_warmup,
)

from comparison.methods import backward, optimizers_for

Batch = dict[str, Tensor]

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 16, 32


class Splits(NamedTuple):
    train: list[Batch]
    choosing: list[Batch]
    test: list[Batch]


class Banking77:
    """Fine-tuning. The score is accuracy."""

    files = ("train.csv", "test.csv")
    pretrained, higher_is_better = True, True
    steps, choosing_rows, classes = 200, 1000, 77

    def model(self) -> nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=self.classes)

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
        return Splits(training, batches(choosing, len(choosing)), batches(test, len(test)))

    def score_sum(self, output: Any, batch: Batch) -> float:
        return float((output.logits.argmax(-1) == batch["labels"]).sum())


class WikiText2:
    """From scratch, on `valid.txt`. The score is the loss per word, on samples from each half of `test.txt`."""

    files = ("valid.txt", "test.txt")
    pretrained, higher_is_better = False, False
    steps, scored_batches, words = 300, 40, 2000

    def model(self) -> nn.Module:
        sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=self.words, tie_word_embeddings=True, use_cache=False, **sizes))

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        train, test = ((folder / name).read_text(encoding="utf-8-sig").split() for name in self.files)
        index = {word: place for place, (word, _) in enumerate(Counter(train).most_common(self.words - 1), 1)}

        def batches(text: list[str], count: int, seed: int) -> list[Batch]:
            ids = torch.tensor([index.get(word, 0) for word in text[: len(text) // LENGTH * LENGTH]]).view(-1, LENGTH)
            order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))
            chosen = order.split(BATCH)[: math.ceil(count * size)]
            return [{"input_ids": ids[rows], "labels": ids[rows]} for rows in chosen]

        halves = test[: len(test) // 2], test[len(test) // 2 :]
        return Splits(batches(train, self.steps, seed), *(batches(half, self.scored_batches, 0) for half in halves))

    def score_sum(self, output: Any, batch: Batch) -> float:
        return float(output.loss) * len(batch["labels"])


TASKS = {"banking77": Banking77(), "wikitext2": WikiText2()}


class Setting(NamedTuple):
    data: Path
    device: str
    size: float


@functools.lru_cache(maxsize=len(TASKS))
def _splits(task: str, setting: Setting, seed: int) -> Splits:
    splits = TASKS[task].splits(setting.data / task, setting.size, seed)
    return Splits(*([{key: ids.to(setting.device) for key, ids in batch.items()} for batch in part] for part in splits))


def merit(task: str, score: float | None) -> float:
    """Higher is better, and a run that diverged is the worst."""
    return -math.inf if score is None else score if TASKS[task].higher_is_better else -score


@torch.no_grad()
def _score(task: str, model: nn.Module, batches: list[Batch]) -> float | None:
    total = sum(TASKS[task].score_sum(model(**batch), batch) for batch in batches)
    return total / sum(len(batch["labels"]) for batch in batches) if math.isfinite(total) else None


def run_trial(task: str, method: str, lr: float, seed: int, setting: Setting, to_beat: float) -> dict[str, Any]:
    """One training run. The test split is scored only if the run is good enough to be the one reported."""
    splits = _splits(task, setting, seed)
    torch.manual_seed(seed)
    model = TASKS[task].model().to(setting.device).train()
    optimizers, steps = optimizers_for(method, model, lr, TASKS[task].pretrained), len(splits.train)
    schedules = [get_linear_schedule_with_warmup(optimizer, steps // 10, steps) for optimizer in optimizers]
    trial = {"lr": lr, "seed": seed, "choosing": None, "test": None, "train_seconds": None}
    started = time.perf_counter()
    for batch in splits.train:
        loss = model(**batch).loss
        if not loss.isfinite():
            return trial
        backward(optimizers[0], loss)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    trial["train_seconds"] = time.perf_counter() - started
    trial["choosing"] = _score(task, model.eval(), splits.choosing)
    if merit(task, trial["choosing"]) >= to_beat:
        trial["test"] = _score(task, model, splits.test)
    return trial
