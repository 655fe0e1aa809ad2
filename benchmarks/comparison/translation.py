"""Instruction tuning: a chat model learns to answer an English sentence in German."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

from comparison.language import ENGLISH, FineTuning, answered, batched, load, shuffled_batches, summed_loss
from comparison.splits import Batch, Splits

_INSTRUCTION = {"role": "system", "content": "Translate into German."}
_FILES = {split: (f"multi30k/{split}.en", f"multi30k/{split}.de") for split in ("train", "valid", "test")}


def _pairs(folder: Path, split: str, count: float) -> list[tuple[str, str]]:
    sides = ((folder / name).read_text(encoding="utf-8-sig").splitlines() for name in _FILES[split])
    pairs = list(zip(*sides, strict=True))
    return random.Random(0).sample(pairs, math.ceil(count))


def _prompt(tokenizer: Any, english: str) -> str:
    chat = [_INSTRUCTION, {"role": "user", "content": english}]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


@dataclass(frozen=True)
class Translation:
    """The score is the loss per token of the answers. The model keeps its whole vocabulary."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 400
    load_in_4bit: bool = False
    accumulation: int = 1  # above 1, a micro-batch is one pair

    files = (*(name for pair in _FILES.values() for name in pair), *ENGLISH)
    pretrained, higher_is_better, autocast = True, False, True
    rows, scored_pairs, longest_answer = 4, 200, 64

    @property
    def title(self) -> str:
        steps = self.steps if self.accumulation == 1 else self.steps * self.rows // self.accumulation
        return f"SmolLM2-135M-Instruct translates, {steps} steps" + f" of {self.accumulation}" * (self.accumulation > 1)

    def model(self, splits: Splits) -> nn.Module:
        return load(self.name, self.load_in_4bit, torch.bfloat16, attn_implementation="eager")  # faster on a CPU

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        """Every seed has the same pairs, in other batches and another order."""
        tokenizer, rng = AutoTokenizer.from_pretrained(self.name), random.Random(seed)

        def encoded(english: str, german: str) -> Batch:
            return answered(tokenizer, _prompt(tokenizer, english), german)

        def batches(split: str, count: int, together: int = self.rows) -> list[Batch]:
            return shuffled_batches([encoded(*pair) for pair in _pairs(folder, split, count * size)], together, rng)

        scored = (batches(split, self.scored_pairs) for split in ("valid", "test"))
        return Splits(batches("train", self.steps * self.rows, self.rows if self.accumulation == 1 else 1), *scored)

    def regrouped(self, pairs: list[Batch]) -> list[Batch]:
        """Return a step's single pairs in fewer batches, whose gradients have the same sum."""
        return batched([{key: ids[0] for key, ids in pair.items()} for pair in pairs], self.rows)

    score = staticmethod(summed_loss)

    def other_scores(self, model: Any, folder: Path, size: float) -> dict[str, float]:
        """Return the chrF of greedy answers to the test sentences, and the loss on English, which shows forgetting."""
        from sacrebleu import corpus_chrf

        tokenizer = AutoTokenizer.from_pretrained(self.name, padding_side="left")
        english, german = zip(*_pairs(folder, "test", self.scored_pairs * size), strict=True)
        prompts = tokenizer([_prompt(tokenizer, text) for text in english], padding=True, return_tensors="pt")
        made = model.generate(
            **prompts.to(model.device), max_new_tokens=self.longest_answer, do_sample=False, use_cache=True
        )
        answers = tokenizer.batch_decode(made[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
        text = FineTuning("", ENGLISH, self.name, steps=1, whole_vocabulary=True).splits(folder, size, 0).test
        losses = [model(**{key: ids.to(model.device) for key, ids in batch.items()}).loss for batch in text]
        return {"chrf": corpus_chrf(answers, [german]).score, "english": float(torch.stack(losses).mean())}
