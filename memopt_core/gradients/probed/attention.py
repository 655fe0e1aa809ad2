"""Runs a model's attention on SDPA's math back end, since fused attention has no second derivative."""

import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memopt_core._compat import never_compiled, tree_leaves
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.probed.graphs import watch_custom_operations

_entered = threading.local()


def plain_attention() -> AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.MATH)


@never_compiled
def _enter(module: nn.Module, args: Any) -> None:
    scope = ExitStack()
    if torch.is_grad_enabled():  # evaluation keeps its fast kernels
        scope.enter_context(plain_attention())
    vars(_entered).setdefault("scopes", []).append(scope)


@never_compiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if scopes := vars(_entered).get("scopes"):
        scopes.pop().close()
    if torch.is_grad_enabled():  # for `loss.backward(create_graph=True)`, which the optimizer does not see
        watch_custom_operations(each for each in tree_leaves(output) if isinstance(each, torch.Tensor))


def use_plain_attention(model: nn.Module, hooks: HookSet) -> None:
    hooks.add(model.register_forward_pre_hook(_enter, prepend=True))
    hooks.add(model.register_forward_hook(_leave, always_call=True))
