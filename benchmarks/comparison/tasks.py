"""What the methods train. Each task chooses the rate on one split and reports on another."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from comparison.banking import Banking77, Intents
from comparison.language import ENGLISH, FineTuning, summed_loss
from comparison.splits import Batch, Splits, shuffled
from comparison.translation import Translation

BATCH, LENGTH = 16, 32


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


Task = Banking77 | Intents | WikiText2 | FineTuning | Translation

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
    "intents": Intents(),
    "scratch": WikiText2(),
}
for _passes in (8, 32):  # the same data, in fewer steps
    TASKS[f"translation_{_passes}"] = Translation(accumulation=_passes)
    _title = f"pythia-14m on German, {2000 // _passes} steps of {_passes}: loss"
    TASKS[f"long_{_passes}"] = replace(TASKS["long"], title=_title, accumulation=_passes)
