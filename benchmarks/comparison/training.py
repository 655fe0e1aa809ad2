"""One training run. The recipe is the same for every method."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import get_linear_schedule_with_warmup

from comparison.methods import METHODS, Optimizer, backward, optimizers_for
from comparison.splits import Batch, Splits
from comparison.tasks import TASKS, Task
from comparison.translation import Translation


class Setting(NamedTuple):
    data: Path
    device: str
    size: float
    autocast: bool = False  # fp32 weights and bf16 products, as with Trainer's `bf16=True`
    dtype: torch.dtype = torch.float32  # of the weights
    computes_in_fp32: bool = False  # whatever the weights' dtype


class Trial(NamedTuple):
    task: str
    method: str
    lr: float
    shared_lr: float | None  # None where the whole model has one learning rate
    seed: int = 0


class Scores(NamedTuple):
    """None for a run that diverged, and for a test score that nobody will read."""

    choosing: float | None = None
    test: float | None = None
    others: dict[str, float] | None = None  # by name, where the task has more scores

    def lacks_test(self, trial: Trial, to_beat: float) -> bool:
        return self.test is None and self.choosing is not None and merit(TASKS[trial.task], self.choosing) >= to_beat


def merit(task: Task, score: float | None) -> float:
    """Higher is better, and a run that diverged is the worst."""
    return -math.inf if score is None else score if task.higher_is_better else -score


@functools.lru_cache(maxsize=8)
def splits_of(task: Task, setting: Setting, seed: int) -> Splits:
    return task.splits(setting.data, setting.size, seed)


def _autocast(setting: Setting) -> torch.autocast:
    return torch.autocast(torch.device(setting.device).type, torch.bfloat16, enabled=setting.autocast)


def forward(setting: Setting, model: nn.Module, batch: Batch) -> object:
    batch = {key: ids.to(setting.device) for key, ids in batch.items()}
    with _autocast(setting):
        return forward_in_fp32(model, batch) if setting.computes_in_fp32 else model(**batch)


def forward_in_fp32(model: nn.Module, batch: Batch) -> Any:
    """Compute with fp32 copies of the weights, whose gradients are rounded to the weights' dtype."""
    wide = {name: param.float() for name, param in model.named_parameters()}
    return torch.func.functional_call(model, wide, (), batch)


def training_step(setting: Setting, model: nn.Module, optimizers: list[Optimizer], *batches: Batch) -> torch.Tensor:
    """As in Trainer, each micro-batch's loss counts by its share of the step's labels."""
    labels = [int((batch["labels"] >= 0).sum()) for batch in batches]
    for batch, count in zip(batches, labels, strict=True):
        loss = forward(setting, model, batch).loss
        backward(optimizers[0], loss * (count / sum(labels)))
    if optimizers[0].defaults.get("grad_storage") != "release":  # which has stepped already
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def _multiply_wide(kernel: Any, keys: Any, *operands: torch.Tensor, **scalars: Any) -> torch.Tensor:
    if operands[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *operands, **scalars)
    return kernel.call_boxed(keys, *(each.float() for each in operands), **scalars).bfloat16()


@contextmanager
def wide_products() -> Iterator[None]:
    """Multiply bf16 matrices in fp32 and round the result, as tensor cores do. Many CPUs are very slow in bf16."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_multiply_wide, kernel), "CPU", with_keyset=True)
        yield


def _score(task: Task, setting: Setting, model: nn.Module, batches: list[Batch]) -> float | None:
    scores = [task.score(forward(setting, model, batch), batch) for batch in batches]
    total, count = map(sum, zip(*scores, strict=True))
    return round(total / count, 5) if math.isfinite(total) else None


@torch.no_grad()
def _scores(task: Task, setting: Setting, model: nn.Module, splits: Splits, to_beat: float) -> Scores:
    """The test split is scored only if the run is good enough to be the one reported."""
    with _autocast(setting):  # around all batches, so that the weights are cast once
        choosing = _score(task, setting, model, splits.choosing)
        if merit(task, choosing) < to_beat:
            return Scores(choosing)
        others = task.other_scores(model, setting.data, setting.size) if isinstance(task, Translation) else None
        return Scores(choosing, _score(task, setting, model, splits.test), others)


def train(
    task: Task, build: Callable[[nn.Module], list[Optimizer]], seed: int, setting: Setting, to_beat: float = -math.inf
) -> Scores:
    """Train and score a new model. If `build` returns no optimizer, it is scored as it is."""
    splits = splits_of(task, setting, seed)
    torch.manual_seed(seed)
    model = task.model(splits).to(setting.device).train()
    for param in model.parameters():  # as `from_pretrained` does, this leaves rotary frequencies in fp32
        param.data = param.data.to(setting.dtype if param.is_floating_point() else param.dtype)
    optimizers, passes = build(model), task.accumulation
    steps = len(splits.train) // passes
    streams = bool(optimizers) and "accumulation_steps" in optimizers[0].defaults
    if streams:  # as the integrations do
        optimizers[0].set_options(accumulation_steps=passes)
    schedules = [get_linear_schedule_with_warmup(optimizer, steps // 10, steps) for optimizer in optimizers]
    in_bf16 = setting.autocast or setting.dtype == torch.bfloat16
    is_slow = in_bf16 and setting.device == "cpu" and not torch.cpu.get_capabilities().get("avx512_bf16")
    with wide_products() if is_slow else nullcontext():
        for step in range(steps if optimizers else 0):
            batches = splits.train[step * passes :][:passes]
            if isinstance(task, Translation) and passes > 1 and not streams:
                batches = task.regrouped(batches)
            if not training_step(setting, model, optimizers, *batches).isfinite():
                return Scores()
            for schedule in schedules:
                schedule.step()
        return _scores(task, setting, model.eval(), splits, to_beat)


def run_trial(trial: Trial, setting: Setting, to_beat: float) -> Scores:
    task, method = TASKS[trial.task], METHODS[trial.method]
    setting = setting._replace(autocast=task.autocast)
    if method.load_in_4bit:
        task = replace(task, load_in_4bit=True)
    if isinstance(task, Translation):  # in the precision that people give each method
        setting = setting._replace(dtype=torch.float32 if trial.method == "adamw" else torch.bfloat16)
    if method.dtype is not None:
        setting = setting._replace(
            dtype=method.dtype, computes_in_fp32=method.dtype != torch.float32 and not task.autocast
        )

    def build(model: nn.Module) -> list[Optimizer]:
        return optimizers_for(trial.method, model, trial.lr, trial.shared_lr, task.pretrained) if trial.lr else []

    return train(task, build, trial.seed, setting, to_beat)
