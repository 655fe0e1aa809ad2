"""Each method's state, peak memory and step time. Weights and tokens are random, since only sizes matter."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers import AutoConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

from comparison.methods import METHODS, backward, optimizers_for
from comparison.tasks import BATCH, ENCODER, LENGTH, Banking77, Batch
from memopt_core import state_bytes
from memory import in_new_process, peak_bytes
from shapes import LLAMA
from timing import interleaved

ROUNDS = 5
_COPIED_ENTRIES = 1 << 26  # far more than any cache holds


def _encoder() -> tuple[nn.Module, Batch]:
    config = AutoConfig.from_pretrained(ENCODER, num_labels=Banking77.classes)
    ids, labels = torch.randint(config.vocab_size, (BATCH, LENGTH)), torch.randint(Banking77.classes, (BATCH,))
    return BertForSequenceClassification(config), {"input_ids": ids, "labels": labels}


def _llama() -> tuple[nn.Module, Batch]:
    ids = torch.randint(LLAMA["vocab_size"], (1, 128))
    return LlamaForCausalLM(LlamaConfig(**LLAMA)), {"input_ids": ids, "labels": ids}


MODELS = {"minilm": _encoder, "llama": _llama}


class _Run:
    def __init__(self, model: str, method: str, device: str) -> None:
        with torch.device(device):
            self.model, self.batch = MODELS[model]()
        self.weights = sum(param.numel() for param in self.model.parameters())
        self.optimizer = optimizers_for(method, self.model, 1e-6, pretrained=True)[0]

    def passes(self) -> None:
        self.optimizer.zero_grad()
        backward(self.optimizer, self.model(**self.batch).loss)

    def gradient_bytes(self) -> int:
        dense = (param.grad for param in self.model.parameters() if param.grad is not None)
        return sum(grad.nbytes for grad in getattr(self.optimizer, "gradients", lambda: dense)())


class _TwoSteps:
    """Unpickling it imports the method's package, before the baseline of the peak is taken."""

    def __init__(self, model: str, method: str, device: str) -> None:
        self.arguments = model, method, device
        METHODS[method].load()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[str, ...]]:
        return type(self), self.arguments

    def __call__(self) -> None:
        run = _Run(*self.arguments)
        for _ in range(2):
            run.passes()
            run.optimizer.step()


def _timed(model: str, method: str, device: str) -> dict[str, float]:
    run, peer = _Run(model, method, device), _Run(model, "adamw", device)
    run.passes()
    gradient_bytes = run.gradient_bytes()
    for _ in range(METHODS[method].steps_to_fill):
        run.optimizer.step()
    source, target = torch.ones(2, _COPIED_ENTRIES, device=device)
    turns = {"passes": run.passes, "step": run.optimizer.step, "copy": lambda: target.copy_(source)}
    seconds = interleaved(turns | {"peer passes": peer.passes, "peer step": peer.optimizer.step}, ROUNDS, device, 1)

    def median_ratio(*parts: str) -> float:
        ours, theirs = (torch.tensor([seconds[who + part] for part in parts]).sum(0) for who in ("", "peer "))
        return float((ours / theirs).median())

    step, state = statistics.median(seconds["step"]), state_bytes(run.optimizer)
    # The least that a step must move: it reads each gradient, and reads and writes its weight and the state.
    bandwidth = (3 * gradient_bytes + 2 * state) / step
    return {
        "weights": run.weights,
        "state_bytes": state,
        "step_seconds": step,
        "step_over_adamw": median_ratio("step"),
        "training_step_over_adamw": median_ratio("passes", "step"),
        "bandwidth_share": bandwidth / (2 * source.nbytes / statistics.median(seconds["copy"])),
    }


def measure(model: str, method: str, device: str) -> dict[str, float]:
    timed = in_new_process(partial(_timed, model, method, device))  # first, so that the peak includes no compiling
    return timed | {"peak_bytes": peak_bytes(_TwoSteps(model, method, device), device)}
