"""What a framework's checkpoints need beyond `state_dict()`: a file for each worker, and the saved layout of layers."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from memopt_core._overrides import Original, Overrides
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.options import OptionError
from memopt_core.state import unwrap
from memopt_core.state.checkpoint import CheckpointError


def _path(optimizer: Any, folder: str | os.PathLike[str]) -> Path:
    group = optimizer.process_group
    return Path(folder) / f"optimizer_worker_{rank(group)}_of_{world_size(group)}.pt"


def save_worker(optimizer: Any, folder: str | os.PathLike[str]) -> None:
    """Write this worker's state. Every worker calls this, and it returns when all have written."""
    if world_size(optimizer.process_group) == 1:
        return
    if rank(optimizer.process_group) > 0:
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(optimizer.state_dict(), _path(optimizer, folder))
    torch.distributed.barrier(optimizer.process_group)


def loading_own_state(optimizer: Any, folders: list[str]) -> Overrides:
    """Make a load of rank 0's state take this worker's from the last of `folders`, which may grow meanwhile."""
    group = optimizer.process_group

    def load_own(load: Original, state_dict: dict[str, Any]) -> None:
        if rank(group) > 0 and state_dict.get("worker", {}).get("workers") == world_size(group):
            path = _path(optimizer, folders[-1])
            if not path.exists():
                raise CheckpointError(f"{path} is missing. Each worker needs its own file of the checkpoint.")
            state_dict = torch.load(path, map_location="cpu", weights_only=True)
        load(state_dict)

    return Overrides().add(optimizer, "load_state_dict", load_own)


def use_saved_layout(optimizer: Any, folder: str | os.PathLike[str]) -> None:
    """Make each layer dense or compressed as it is in a checkpoint. Call it on every rank, before `get_state_dict`.

    The checkpointer loads into the state that the optimizer allocates, so a checkpoint from before a change of
    defaults would not fit. `load_state_dict` needs none of this.

    Args:
        optimizer: One that has not stepped yet.
        folder: What `torch.distributed.checkpoint` wrote.
    """
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    optimizer = unwrap(optimizer)
    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    saved: dict[str, Any] = {key: None for key in keys if re.search(r"param_groups\.\d+\.(compressed|names)$", key)}
    load(saved, checkpoint_id=folder, no_dist=True)
    layouts = {
        tuple(saved[key]): saved[key.removesuffix("names") + "compressed"] for key in saved if key.endswith("names")
    }
    for group in optimizer.param_groups:
        layout = layouts.get(tuple(group["names"]), group["compressed"])
        if layout != group["compressed"]:
            if optimizer.steps_taken:
                raise OptionError("This checkpoint compresses other layers. Load it into a new optimizer.")
            group["compressed"] = list(layout)
            optimizer.state.clear()
