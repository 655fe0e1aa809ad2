"""The dense kernels' bandwidth, as shares of a plain copy's."""

import statistics
from collections.abc import Callable

import torch

from memopt_core import StreamAdafactor
from memopt_core.kernels import kernels_for
from memopt_core.kernels.jobs import AdamJob, AdamStep
from timing import interleaved


def measure(device: str) -> dict[str, float | str]:
    def seconds(job: Callable[[], object]) -> float:
        """Time ten calls in a row, so that the host prepares each while the device runs the one before."""
        return statistics.median(interleaved({"": lambda: [job() for _ in range(10)]}, 5, device)[""]) / 10

    shape = (64, 64) if device == "cpu" else (2**17, 2**12)
    weights, grad = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
    first, second = (torch.zeros(shape, device=device) for _ in range(2))
    kernels, step = kernels_for("auto", weights.device), AdamStep(1e-3, 0.9, 0.999, 1e-8, 1.0, 1)
    streaming = StreamAdafactor([param := torch.nn.Parameter(weights.clone())], 2e-5)
    streaming.remove_hooks()
    param.grad = grad
    jobs = {  # with the bytes that each must move for a weight
        "dense_adamw": (22, lambda: kernels.adamw_many([AdamJob(weights, grad, first, second, 1, step)])),
        "add_rounded": (6, lambda: kernels.add_rounded(weights.view(-1), grad.view(-1), 1)),
        "stream_adafactor": (10.5, streaming.step),
    }
    copying = 8 / seconds(lambda: first.copy_(second))
    shares = {name: moved / seconds(job) / copying for name, (moved, job) in jobs.items()}
    return {"kernels": kernels.__name__.rpartition(".")[2], **shares}
