"""Timing several contenders in turns, so that a noisy machine treats them alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def machine(device: str) -> str:
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _now(device: str) -> float:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: str, warm_up: int = 2
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(warm_up + rounds):
        for name, contender in contenders.items():
            started = _now(device)
            contender()
            if turn >= warm_up:
                seconds[name].append(_now(device) - started)
    return seconds


def print_ratios(seconds: Mapping[str, list[float]], peer: str) -> None:
    """Print the median time, and the median and range of the ratio to the peer's time in the same round."""
    width = max(map(len, seconds))
    for name, times in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(times, seconds[peer], strict=True)]
        print(
            f"{name:{width}}  {statistics.median(times) * 1e3:9.1f} ms  "
            f"{statistics.median(ratios):6.2f} x {peer}  ({min(ratios):.2f} to {max(ratios):.2f})"
        )
