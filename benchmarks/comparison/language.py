"""Fine-tuning a pretrained language model on plain text."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from comparison.splits import Batch, Splits, cut, renumbered, shuffled

LANGUAGE_MODEL = "distilbert/distilgpt2"
ENGLISH = ("wikitext2/valid.txt", "wikitext2/test.txt")


def summed_loss(output: Any, batch: Batch) -> tuple[float, int]:
    """Return the sum of a batch's losses, and how many tokens it is over."""
    tokens = int((batch["labels"][:, 1:] >= 0).sum())
    return float(output.loss) * tokens, tokens


def answered(tokenizer: Any, prompt: str, answer: str) -> Batch:
    """Return one example, whose labels are the answer and its end."""
    asked, said = tokenizer([prompt, answer + tokenizer.eos_token]).input_ids
    return {"input_ids": torch.tensor(asked + said), "labels": torch.tensor([-100] * len(asked) + said)}


def batched(rows: list[Batch], together: int) -> list[Batch]:
    """Examples of like length share a batch. The padding comes last, where causal attention needs no mask."""
    rows, fills = sorted(rows, key=lambda row: len(row["labels"])), {"input_ids": 0, "labels": -100}
    groups = (rows[start : start + together] for start in range(0, len(rows), together))
    return [{key: pad_sequence([row[key] for row in group], True, fills[key]) for key in fills} for group in groups]


def shuffled_batches(rows: list[Batch], together: int, rng: random.Random) -> list[Batch]:
    rng.shuffle(rows)  # so that examples of one length meet in other batches
    rng.shuffle(batches := batched(rows, together))
    return batches


def load(name: str, load_in_4bit: bool, dtype: torch.dtype = torch.float32, **options: Any) -> nn.Module:
    """Load fp32 weights, or with `load_in_4bit` QLoRA's NF4 layers that compute in `dtype`."""
    config = AutoConfig.from_pretrained(name, use_cache=False)
    if config.model_type == "gpt2":  # no dropout, as in today's models, and the same activation in one operation
        config.update(dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0))
        config.activation_function = "gelu_pytorch_tanh"
    if load_in_4bit:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        options |= {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4), "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32, **options)


@dataclass(frozen=True)
class FineTuning:
    """A pretrained language model. The score is the loss per token, by default among the tokens that the run uses."""

    title: str
    files: tuple[str, str]
    name: str = LANGUAGE_MODEL
    steps: int = 48
    whole_vocabulary: bool = False
    load_in_4bit: bool = False
    autocast: bool = True
    accumulation: int = 1  # micro-batches in a step; `steps` counts micro-batches

    pretrained, higher_is_better = True, False
    rows, length, scored_batches = 4, 64, 16

    def model(self, splits: Splits) -> nn.Module:
        return cut(load(self.name, self.load_in_4bit), splits)

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        """Every seed has the same rows, and so the same vocabulary, in another order."""
        tokenizer, parts = AutoTokenizer.from_pretrained(self.name), []
        counts = [math.ceil(count * size) for count in (self.steps, self.scored_batches)]
        for name, count in zip(self.files, (counts[0], 2 * counts[1]), strict=True):
            text = (folder / name).read_text(encoding="utf-8-sig")[: max(600_000, 1000 * count)]
            ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
            rows = ids[: len(ids) // self.length * self.length].view(-1, self.length)
            parts.append(rows[shuffled(len(rows), 0)[: count * self.rows]])
        parts = [parts[0][shuffled(len(parts[0]), seed)], *parts[1].chunk(2)]
        batches = ([{"input_ids": ids, "labels": ids} for ids in part.split(self.rows)] for part in parts)
        return Splits(*batches) if self.whole_vocabulary else renumbered(*batches)

    score = staticmethod(summed_loss)
