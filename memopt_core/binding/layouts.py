"""Resuming from `torch.distributed.checkpoint` with the layers dense or compressed as they were saved."""

import os
import re
from typing import Any

from memopt_core.options import OptionError
from memopt_core.state import unwrap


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
