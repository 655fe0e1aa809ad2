"""Giving `torch.distributed.checkpoint` something to load into that fits the checkpoint.

It loads into the new optimizer's own `state_dict()`, and fails on any key or size that the checkpoint lacks. So just
before it reads, that template takes the checkpoint's outline, and `load_state_dict` judges what arrives. Templates of
other libraries' optimizers are left alone.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.averaging import world_size
from memopt_core.distributed.shards import as_row_of_ranks, is_sharded, local, sending_device, shard_count
from memopt_core.state.buffers import State
from memopt_core.state.member import Member
from memopt_core.state.sharded import Declare, check_ranks, marked_ranks

Outline = dict[str, tuple[tuple[int, ...], torch.dtype] | None]  # None for what is not a tensor


def _fit_template(state: State, outline: Outline) -> State:
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    device, like = local(tensors[0]).device if tensors else None, next(filter(is_sharded, tensors), None)
    ranks = marked_ranks(outline)
    is_refused = ranks is not None and (ranks > world_size() if like is None else ranks != shard_count(like))
    template: State = {name: value for name, value in state.items() if isinstance(value, dict)}
    for name, saved in outline.items():
        own = state.get(name)
        if saved is None:
            template[name] = None if isinstance(own, Tensor) else own
            continue
        shape, dtype = saved
        if isinstance(own, Tensor) and own.shape == shape and marked_ranks(state) == ranks:
            template[name] = own.to(dtype)
        elif is_refused:  # the mark is enough for that
            continue
        elif ranks is not None and like is not None:
            template[name] = as_row_of_ranks(torch.empty(shape[1:], dtype=dtype, device=device), shape[-1], like)
        else:  # every rank reads it whole, and keeps its part
            template[name] = torch.empty(shape, dtype=dtype, device=device)
    return template


# A sharded checkpoint


def _memopt_state_dicts(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each memopt optimizer's state dict under `node`, with the prefix of its keys in the checkpoint."""
    if isinstance(node, Mapping) and isinstance(groups := node.get("param_groups"), list) and "state" in node:
        stamps = [(group.get("method"), group.get("format_version")) for group in groups if isinstance(group, dict)]
        if stamps and all(isinstance(method, str) and isinstance(version, int) for method, version in stamps):
            yield path, node
    elif isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _memopt_state_dicts(child, f"{path}{key}.")


def _fit_to_metadata(state_dict: Any, saved: Mapping[str, Any]) -> None:
    if not (ours := list(_memopt_state_dicts(state_dict))):
        return
    outlines: dict[str, Outline] = defaultdict(dict)
    for key, item in saved.items():
        parent, _, name = key.rpartition(".")
        outlines[parent][name] = (tuple(item.size), item.properties.dtype) if hasattr(item, "size") else None
    for path, template in ours:
        for number, group in enumerate(template["param_groups"]):
            if outline := outlines.get(where := f"{path}param_groups.{number}"):
                template["param_groups"][number] = {  # `upgraded` supplies a newer option
                    name: value for name, value in group.items() if name in outline or f"{where}.{name}" in outlines
                }
        for key, state in template["state"].items():
            if outline := outlines.get(f"{path}state.{key}"):
                template["state"][key] = _fit_template(state, outline)


@functools.cache
def _watch_sharded_loads() -> None:
    _compat.before_each_load_plan(_fit_to_metadata)


# A full state dict, which `set_state_dict` cuts as the template is cut


def _outlines_in_order(full: Mapping[str, Any]) -> list[Outline]:
    keys = [key for group in full.get("param_groups", ()) for key in group.get("params", ())]
    return [
        {
            name: (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else None
            for name, value in full["state"].get(key, {}).items()
            if not isinstance(value, dict)
        }
        for key in keys
    ]


def fit_for_checkpointer(state_dict: dict[str, Any], members: Iterable[Member[Any]], declare: Declare) -> None:
    """Make a state dict fit the checkpoint that is loaded into it. Call it on each, since any may be a template."""
    if not _compat.checkpointer_is_imported():
        return
    _watch_sharded_loads()
    if (loading := _compat.full_state_being_loaded()) is None:
        return
    full, only_on_first_rank = loading
    members = list(members)
    message: list[Any] = [_outlines_in_order(full), [list(group) for group in full.get("param_groups", ())]]
    if only_on_first_rank:
        dist.broadcast_object_list(message, src=0, device=sending_device(members[0].param))
    for number, (group, saved) in enumerate(zip(state_dict["param_groups"], message[1], strict=False)):
        # The load keeps whatever the checkpoint lacks, and `upgraded` must supply a newer option.
        state_dict["param_groups"][number] = {name: value for name, value in group.items() if name in saved}
    for member, outline in zip(members, message[0], strict=False):  # the load refuses other groups
        # Now, because the load may not get as far as our checks: int16 cannot be sent, for one.
        if (ranks := marked_ranks(outline)) is not None or (outline and outline.keys() == member.state.keys()):
            check_ranks(member, ranks, declare)
        if outline and member.state:
            state_dict["state"][member.index] = _fit_template(state_dict["state"][member.index], outline)
