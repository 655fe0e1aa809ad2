"""What the methods train. Each task chooses the rate on one split and reports on another."""

import csv
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
)

Batch = dict[str, Tensor]

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 16, 32


class Splits(NamedTuple):
    train: list[Batch]
    choosing: list[Batch]
    test: list[Batch]
    vocabulary: Tensor | None = None  # the model's tokens that the batches number from zero


def _shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _renumbered(*parts: list[Batch]) -> Splits:
    """Number the tokens in use from zero. Cutting the vocabulary to them saves most of the head's time."""
    batches = [batch for part in parts for batch in part]
    vocabulary = torch.cat([batch["input_ids"].ravel() for batch in batches]).unique()
    for batch in batches:
        ids = batch["input_ids"]
        batch |= {key: torch.searchsorted(vocabulary, ids) for key in batch if batch[key] is ids}
    return Splits(*parts, vocabulary)


def _cut(model: Any, splits: Splits) -> nn.Module:
    if splits.vocabulary is None:
        return model
    rows = model.get_input_embeddings().weight[splits.vocabulary].detach()
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(len(rows), mean_resizing=False).weight.data.copy_(rows)
    head = model.get_output_embeddings()
    assert head is None or head.weight is model.get_input_embeddings().weight, "the head must be tied"
    return model


@dataclass(frozen=True)
class Banking77:
    """Fine-tuning. The score is accuracy."""

    whole_vocabulary: bool = False

    title, files = "MiniLM on Banking77: accuracy", ("banking77/train.csv", "banking77/test.csv")
    pretrained, higher_is_better = True, True
    steps, choosing_rows, classes = 150, 1000, 77

    def model(self, splits: Splits) -> nn.Module:
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=self.classes, **dropout)
        return _cut(model, splits)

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
        return Splits(*parts) if self.whole_vocabulary else _renumbered(*parts)

    def score_sum(self, output: Any, batch: Batch) -> float:
        return float((output.logits.argmax(-1) == batch["labels"]).sum())


class WikiText2:
    """From scratch, on `valid.txt`. The score is the loss per word, on samples from each half of `test.txt`."""

    title, files = "A small Llama from scratch: loss", ("wikitext2/valid.txt", "wikitext2/test.txt")
    pretrained, higher_is_better = False, False
    steps, scored_batches, words = 300, 40, 2000

    def model(self, splits: Splits) -> nn.Module:
        sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=self.words, tie_word_embeddings=True, use_cache=False, **sizes))

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        train, test = ((folder / name).read_text(encoding="utf-8-sig").split() for name in self.files)
        index = {word: place for place, (word, _) in enumerate(Counter(train).most_common(self.words - 1), 1)}

        def batches(text: list[str], count: int, seed: int) -> list[Batch]:
            ids = torch.tensor([index.get(word, 0) for word in text[: len(text) // LENGTH * LENGTH]]).view(-1, LENGTH)
            chosen = _shuffled(len(ids), seed).split(BATCH)[: math.ceil(count * size)]
            return [{"input_ids": ids[rows], "labels": ids[rows]} for rows in chosen]

        halves = test[: len(test) // 2], test[len(test) // 2 :]
        return Splits(batches(train, self.steps, seed), *(batches(half, self.scored_batches, 0) for half in halves))

    def score_sum(self, output: Any, batch: Batch) -> float:
        return float(output.loss) * len(batch["labels"])


def nf4(dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's quantisation."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


@dataclass(frozen=True)
class FineTuning:
    """A pretrained language model. The score is the loss per token, by default among the tokens that the run uses."""

    title: str
    files: tuple[str, str]
    name: str = LANGUAGE_MODEL
    steps: int = 48
    whole_vocabulary: bool = False
    load_in_4bit: bool = False

    pretrained, higher_is_better = True, False
    rows, length, scored_batches = 4, 64, 16

    def model(self, splits: Splits) -> nn.Module:
        config = AutoConfig.from_pretrained(self.name, use_cache=False)
        if config.model_type == "gpt2":  # no dropout, as in today's models, and the same activation in one operation
            config.update(dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0))
            config.activation_function = "gelu_pytorch_tanh"
        packing = {"quantization_config": nf4(torch.float32), "device_map": "cpu"} if self.load_in_4bit else {}
        return _cut(
            AutoModelForCausalLM.from_pretrained(self.name, config=config, dtype=torch.float32, **packing), splits
        )

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        """Every seed has the same rows, and so the same vocabulary, in another order."""
        tokenizer, parts = AutoTokenizer.from_pretrained(self.name), []
        counts = [math.ceil(count * size) for count in (self.steps, self.scored_batches)]
        for name, count in zip(self.files, (counts[0], 2 * counts[1]), strict=True):
            text = (folder / name).read_text(encoding="utf-8-sig")[:600_000]
            ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
            rows = ids[: len(ids) // self.length * self.length].view(-1, self.length)
            parts.append(rows[_shuffled(len(rows), 0)[: count * self.rows]])
        parts = [parts[0][_shuffled(len(parts[0]), seed)], *parts[1].chunk(2)]
        batches = ([{"input_ids": ids, "labels": ids} for ids in part.split(self.rows)] for part in parts)
        return Splits(*batches) if self.whole_vocabulary else _renumbered(*batches)

    def score_sum(self, output: Any, batch: Batch) -> float:
        return float(output.loss) * len(batch["labels"])


Task = Banking77 | WikiText2 | FineTuning

TASKS: dict[str, Task] = {
    "german": FineTuning("distilgpt2 on German: loss", ("multi30k/train.de", "multi30k/valid.de")),
    "english": FineTuning("distilgpt2 on English: loss", WikiText2.files),
    "banking77": Banking77(),
    "scratch": WikiText2(),
}
