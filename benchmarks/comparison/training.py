"""One training run. The recipe is the same for every method."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from transformers import get_linear_schedule_with_warmup

from comparison.methods import Optimizer, backward, optimizers_for
from comparison.tasks import TASKS, Batch, Splits, Task


class Setting(NamedTuple):
    data: Path
    device: str
    size: float
    autocast: bool = False  # fp32 weights and bf16 products, as with Trainer's `bf16=True`
    dtype: torch.dtype = torch.float32  # of the weights


class Trial(NamedTuple):
    task: str
    method: str
    lr: float
    shared_lr: float | None  # None where only the optimizer's name is changed
    seed: int = 0


class Scores(NamedTuple):
    """None for a run that diverged, and for a test score that nobody will read."""

    choosing: float | None = None
    test: float | None = None

    def lacks_test(self, trial: Trial, to_beat: float) -> bool:
        return self.test is None and self.choosing is not None and merit(TASKS[trial.task], self.choosing) >= to_beat


def merit(task: Task, score: float | None) -> float:
    """Higher is better, and a run that diverged is the worst."""
    return -math.inf if score is None else score if task.higher_is_better else -score


@functools.lru_cache(maxsize=8)
def splits_of(task: Task, setting: Setting, seed: int) -> Splits:
    return task.splits(setting.data, setting.size, seed)


def forward(setting: Setting, model: nn.Module, batch: Batch) -> object:
    with torch.autocast(torch.device(setting.device).type, torch.bfloat16, enabled=setting.autocast):
        return model(**{key: ids.to(setting.device) for key, ids in batch.items()})


def training_step(setting: Setting, model: nn.Module, optimizers: list[Optimizer], batch: Batch) -> torch.Tensor:
    loss = forward(setting, model, batch).loss
    backward(optimizers[0], loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss


@torch.no_grad()
def _score(task: Task, setting: Setting, model: nn.Module, batches: list[Batch]) -> float | None:
    with torch.autocast(torch.device(setting.device).type, enabled=False):  # so that the weights are cast once
        total = sum(task.score_sum(forward(setting, model, batch), batch) for batch in batches)
    return round(total / sum(len(batch["labels"]) for batch in batches), 5) if math.isfinite(total) else None


def train(
    task: Task, build: Callable[[nn.Module], list[Optimizer]], seed: int, setting: Setting, to_beat: float = -math.inf
) -> Scores:
    """The test split is scored only if the run is good enough to be the one reported."""
    splits = splits_of(task, setting, seed)
    torch.manual_seed(seed)
    model = task.model(splits).to(setting.device).train()
    for param in model.parameters():  # as `from_pretrained` does, this leaves rotary frequencies in fp32
        param.data = param.data.to(setting.dtype if param.is_floating_point() else param.dtype)
    optimizers, steps = build(model), len(splits.train)
    schedules = [get_linear_schedule_with_warmup(optimizer, steps // 10, steps) for optimizer in optimizers]
    for batch in splits.train:
        if not training_step(setting, model, optimizers, batch).isfinite():
            return Scores()
        for schedule in schedules:
            schedule.step()
    choosing = _score(task, setting, model.eval(), splits.choosing)
    is_wanted = merit(task, choosing) >= to_beat
    return Scores(choosing, _score(task, setting, model, splits.test) if is_wanted else None)


def run_trial(trial: Trial, setting: Setting, to_beat: float) -> Scores:
    task = TASKS[trial.task]

    def build(model: nn.Module) -> list[Optimizer]:
        return optimizers_for(trial.method, model, trial.lr, trial.shared_lr, task.pretrained)

    return train(task, build, trial.seed, setting, to_beat)
