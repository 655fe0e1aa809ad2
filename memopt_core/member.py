"""A parameter together with everything that an update rule needs to know about it."""

from dataclasses import dataclass, field, replace
from typing import Generic

import torch
from torch import Tensor

from memopt_core.distributed.shards import Shard, local, shard_of
from memopt_core.grouping import Group
from memopt_core.kernels.noise import noise_key
from memopt_core.options import OptionsT
from memopt_core.state import State

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_FLATTENED_MARKS = {"_is_flat_param", "_fsdp_flattened", "ds_id"}  # left by FSDP1 and DeepSpeed


@dataclass(slots=True)
class Member(Generic[OptionsT]):
    param: Tensor
    index: int  # among all the optimizer's parameters
    name: str
    compressed: bool  # whether the method applies; the rest get dense AdamW
    group: Group
    options: OptionsT
    state: State  # empty before the parameter's first step
    weights: Tensor = field(init=False)  # the parameter, or this rank's rows of it
    shard: Shard | None = field(init=False)

    def __post_init__(self) -> None:
        self.shard = shard_of(self.param)
        self.weights = self.param if self.shard is None else local(self.param)

    def on_first_rank(self, shard: Shard) -> "Member[OptionsT]":
        """This parameter before its first step, with the shapes that the first of these shards gives it."""
        first = replace(self, state={})
        first.shard, first.weights = shard._replace(rank=0), shard.longest_piece(self.param)
        return first

    @property
    def label(self) -> str:
        return self.name or f"parameter {self.index}"

    @property
    def steps_taken(self) -> int:
        return int(self.state.get("step", 0))

    @property
    def noise_key(self) -> int:
        return noise_key(self.options.seed, self.steps_taken, self.index)

    @property
    def decay(self) -> float:
        return 1 - self.options.lr * self.options.weight_decay

    @property
    def grad(self) -> Tensor:
        assert self.param.grad is not None
        return self.param.grad if self.shard is None else local(self.param.grad)

    def check_trainable(self) -> None:
        param = self.param
        if param.dtype not in DTYPES:
            raise TypeError(f"{self.label} is {param.dtype}. Freeze it, or keep it in fp64, fp32, bf16 or fp16.")
        if not _FLATTENED_MARKS.isdisjoint(vars(param)):
            raise TypeError(f"{self.label} was flattened by FSDP1 or DeepSpeed, which hides its shape. Use FSDP2.")

    def check_steppable(self) -> None:
        self.check_trainable()
        if self.param.is_meta:
            raise TypeError(f"{self.label} is on the meta device or offloaded. Load it, or freeze it.")
        if self.param.grad is not None and self.param.grad.layout != torch.strided:
            raise TypeError(f"{self.label} has a sparse gradient. Build its layer with sparse=False.")
