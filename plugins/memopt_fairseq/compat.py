"""What fairseq 0.12 needs to run on today's Python and torch. No installed file is changed."""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from memopt_core.binding import Overrides

_INSTALL = (
    "Run `pip install 'hydra-core>=1.3,<1.4' 'omegaconf>=2.3,<2.4' bitarray cffi regex sacrebleu tqdm`, or "
    "`pip install '.[fairseq]'` in memopt's checkout, and then `pip install --no-deps fairseq==0.12.2`."
)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Any]:
    """Return `Overrides.add` as a decorator, for a patch that is never removed."""
    return functools.partial(Overrides().add, owner, name)


def _import_with_hashable_configs() -> None:
    """Import fairseq with hashable configs. They are dataclass defaults, which Python 3.11 wants hashable."""

    def hashable_dataclass(dataclass: Callable[..., Any], cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return functools.partial(hashable_dataclass, dataclass, **options)
        cls = dataclass(cls, **options)
        if cls.__module__.startswith("fairseq.") and cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    with Overrides().add(dataclasses, "dataclass", hashable_dataclass):
        importlib.import_module("fairseq")


def _allow_namespaces_in_checkpoints() -> None:
    """Let `weights_only` load a `Namespace`, which is plain data and holds a checkpoint's flags."""
    torch.serialization.add_safe_globals([argparse.Namespace])


def _broadcast_objects_with_torch(fairseq: Any) -> None:
    """Replace fairseq's broadcast of objects, whose `torch.load` refuses a resumed checkpoint's configs."""

    def broadcast(value: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        holder = [value]
        torch.distributed.broadcast_object_list(holder, src=src_rank, group=group, device=dist_device)
        return holder[0]

    fairseq.distributed.utils._broadcast_object_slow = broadcast


def _avoid_the_encoder_fast_path(fairseq: Any) -> None:
    """Turn off 0.12.2's inference fast path, which calls a private torch kernel with masks that it no longer takes."""

    @around(fairseq.modules.transformer_layer.TransformerEncoderLayerBase, "__init__")
    def initialise(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if hasattr(layer, "can_use_fastpath"):
            layer.can_use_fastpath = False


def _allow_ddp_on_the_cpu(fairseq: Any) -> None:
    """Drop the `device_ids` that fairseq always passes, which torch refuses for a model on the CPU."""

    @around(sys.modules["fairseq.models.distributed_fairseq_model"], "DistributedDataParallel")
    def wrap(original: Callable[..., Any], module: torch.nn.Module, **options: Any) -> Any:
        if all(param.is_cpu for param in module.parameters()):
            options |= {"device_ids": None, "output_device": None}
        return original(module, **options)


def _allow_bf16_without_a_tpu(fairseq: Any) -> None:
    """Stop `--bf16` from switching `--tpu` on, which cannot work where `torch_xla` is absent."""

    @around(importlib.import_module("fairseq.options"), "parse_args_and_arch")
    def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        flags = parsed[0] if isinstance(parsed, tuple) else parsed
        if getattr(flags, "bf16", False):
            flags.tpu = False
        return parsed


def _accept_this_package_as_user_dir(fairseq: Any) -> None:
    """Skip this package as `--user-dir`: after `memopt enable` it is imported, and fairseq refuses it twice."""

    @around(fairseq.utils, "import_user_module")
    def import_unless_ours(original: Callable[..., None], args: Any) -> None:
        if Path(getattr(args, "user_dir", None) or "").resolve().name != __package__:
            original(args)


def import_fairseq() -> None:
    try:
        if sys.version_info >= (3, 11):
            _import_with_hashable_configs()
        fairseq = importlib.import_module("fairseq")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. {_INSTALL}", name=error.name) from error
    _allow_namespaces_in_checkpoints()
    _broadcast_objects_with_torch(fairseq)
    _avoid_the_encoder_fast_path(fairseq)
    _allow_ddp_on_the_cpu(fairseq)
    _accept_this_package_as_user_dir(fairseq)
    if importlib.util.find_spec("torch_xla") is None:
        _allow_bf16_without_a_tpu(fairseq)
