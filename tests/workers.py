"""Running a test file's `on_each_rank` function in real processes, over gloo on loopback."""

import gc
import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from processes import run_script


def _saved_results(folder, processes):
    return [torch.load(Path(folder) / f"result-{rank}.pt", weights_only=True) for rank in range(processes)]


def results_of(function, processes, folder, *arguments):
    """What `function(folder, *arguments)` returns on each rank."""
    run_script(__file__, function.__module__, function.__name__, folder, *arguments, processes=processes)
    return _saved_results(folder, processes)


def shared_results_of(function, processes, tmp_path_factory):
    """The same for a module's fixture. Its tests may be split among pytest's workers, and only the first runs it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"{function.__module__}-{processes}"
    with FileLock(f"{folder}.lock"):
        if (folder / "done").exists():
            return _saved_results(folder, processes)
        folder.mkdir(exist_ok=True)
        results = results_of(function, processes, folder)
        (folder / "done").touch()
        return results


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
