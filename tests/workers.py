"""Running a test file's `on_each_rank` function in real processes, over gloo on loopback."""

import gc
import importlib
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from processes import run_script


def results_of(function, processes, folder, *arguments):
    """What `function(folder, *arguments)` returns on each rank."""
    run_script(__file__, function.__module__, function.__name__, folder, *arguments, processes=processes)
    return [torch.load(Path(folder) / f"result-{rank}.pt", weights_only=True) for rank in range(processes)]


def refusal(action):
    try:
        action()
    except (ValueError, RuntimeError, TypeError) as error:
        return str(error)
    return "accepted"


if __name__ == "__main__":
    _, module, name, folder, *arguments = sys.argv
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    function = getattr(importlib.import_module(module), name)
    gc.freeze()  # frameworks collect garbage often
    result = function(Path(folder), *arguments)
    torch.save(result, Path(folder) / f"result-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
