"""Every private name of torch's that memopt relies on. `tests/core/test_compat.py` fails when one goes or changes."""

import ctypes
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses import fake_tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _device, _foreach_utils, _python_dispatch, _pytree

from memopt_core._overrides import Original, Overrides

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNorm = _BatchNorm
FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DispatchMode = _python_dispatch.TorchDispatchMode
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves
PLAIN_LINEAR, _EMBEDDING = torch._C._nn.linear, nn.functional.embedding

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
functorch_is_active = torch._C._are_functorch_transforms_active
is_tracing = torch._C._is_tracing
subclasses_as_plain_tensors = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl

_aten = torch.ops.aten
FOREACH_NORM = _aten._foreach_norm.Scalar
FOREACH_CLAMP_MIN, FOREACH_CLAMP_MAX = _aten._foreach_clamp_min_.Scalar, _aten._foreach_clamp_max_.Scalar
FOREACH_ZERO = _aten._foreach_zero_.default
# What clipping, `zero_grad` and `GradScaler` do to a list of gradients, with scalars as the other arguments.
FOREACH_IN_PLACE = (
    _aten._foreach_mul_.Tensor,
    _aten._foreach_mul_.Scalar,
    FOREACH_CLAMP_MIN,
    FOREACH_CLAMP_MAX,
    FOREACH_ZERO,
    _aten._amp_foreach_non_finite_check_and_unscale_.default,
)

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8
_CHECKPOINTER = "torch.distributed.checkpoint.state_dict"
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
_SCALES: "weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], float]]" = weakref.WeakKeyDictionary()
_FLATTENED_MARKS = {"_is_flat_param", "_fsdp_flattened"}


def never_compiled(function: Function) -> Function:
    """Keep a function out of compiled graphs. `torch.compiler.disable` would import Triton on the spot."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def runs_while_compiling(function: Function) -> Function:
    """Do `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def products_are_patched() -> bool:
    """Whether `F.linear` or `F.embedding` may run someone else's code. The compiler can trace this."""
    is_replaced = nn.functional.linear is not PLAIN_LINEAR or nn.functional.embedding is not _EMBEDDING
    modes = torch.overrides._get_current_function_mode_stack()
    return is_replaced or any(type(mode) is not _device.DeviceContext for mode in modes)


def is_first_forward_hook(module: nn.Module, hook: Any) -> bool:
    return not nn.modules.module._global_forward_hooks and next(iter(module._forward_hooks.values())) is hook


# Tensors


def assert_without_waiting(holds: Tensor, message: str) -> None:
    torch._assert_async(holds.cpu() if holds.is_mps else holds, message)  # MPS has only lately gained it


def fake_like(fake: Any, meta: Tensor) -> Tensor:
    """Wrap a meta tensor as a fake one, with the mode and the device of `fake`."""
    return FakeTensor(fake.fake_mode, meta, fake.fake_device)


def writes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def keeping_version(tensor: Tensor) -> AbstractContextManager[None]:
    """Return a context whose writes autograd does not count as changes of this tensor."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def version(tensor: Tensor) -> int:
    """Return the counter that grows with every change in place."""
    return tensor._version


def not_a_view(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor._is_view() else tensor


def storage_id(tensor: Tensor) -> int:
    """Identify a tensor's storage. Unlike its address, this outlasts FSDP2's freeing and gathering it."""
    return int(tensor.untyped_storage()._cdata)


def _count_storage_users(storage: int) -> int:
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage)
    # torch 2.6 has that only with CUDA. There, the count follows the pointer to the storage's virtual functions.
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


def _references_to_gradient(param: Tensor) -> tuple[int, int, int]:
    grad: Any = param.grad
    return sys.getrefcount(grad), grad._use_count(), _count_storage_users(storage_id(grad))


def gradient_is_shared(param: Tensor) -> bool:
    """Whether anything else refers to this parameter's dense `.grad` or to its memory."""
    probe = torch.empty(1, device="cpu")
    probe.grad = torch.empty(1, device="cpu")
    return _references_to_gradient(param) != _references_to_gradient(probe)


def memory_is_shared(tensor: Tensor) -> bool:
    """Whether another tensor, such as a view or the result of `detach()`, lives in this one's storage."""
    probe = torch.empty(1, device="cpu")
    return bool(_count_storage_users(storage_id(tensor)) > _count_storage_users(storage_id(probe)))


def local_part(sharded: Any) -> Tensor:
    part: Tensor = sharded._local_tensor
    return part


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor._indices(), tensor._values()


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return not _FLATTENED_MARKS.isdisjoint(vars(param))


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """Return a module's parameter. Unlike `getattr`, this never computes a parametrised weight."""
    return module._parameters.get(name)


def own_weight_and_bias(layer: nn.Module) -> tuple[Any, Tensor | None]:
    """Return them without the cost of `getattr`, or None twice if either is computed, as by pruning."""
    held = layer._parameters
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (None, None)


def tensor_without_storage(kind: type[Tensor], like: Tensor, device: torch.device, strided_alike: bool) -> Any:
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()} if strided_alike else {}
    tensor = Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=device, **geometry)  # type: ignore[arg-type]
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # compiled code would otherwise write through a null pointer
    return tensor


def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> Any:
    """Call `check(target, source)` before `target.data = source` takes a tensor subclass, while the result is kept."""
    operation, library = _aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")

    def is_compatible(target: Tensor, source: Tensor) -> Any:
        check(target, source)
        return operation.decompose(target, source)

    library.impl(operation, is_compatible, "PythonTLSSnapshot")
    return library


def is_asked_by_tracer() -> bool:
    """Whether the caller was called by the code that copies each parameter and its `.grad` for tracing."""
    return sys._getframe(2).f_globals.get("__name__") in ("torch._subclasses.meta_utils", "torch._dynamo.utils")


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Make `clip_grad_norm_(foreach=True)` accept a tensor subclass."""
    _foreach_utils._foreach_supported_types.append(kind)


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an ATen operation changes in place."""
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operation._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Autograd


def with_autograd() -> Any:
    """Return a context that switches autograd back on inside a custom operator."""
    keys, autograd = torch._C.DispatchKey, torch._C.DispatchKeySet
    wanted = autograd(keys.AutogradFunctionality) | autograd(keys.ADInplaceOrView) | autograd(keys.AutogradOther)
    return torch._C._ForceDispatchKeyGuard(
        torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set() - wanted
    )


def gradient_hooks(leaf: Tensor) -> dict[int, Any]:
    """Return what `register_hook` has added. Changing the result changes the hooks."""
    return leaf._backward_hooks or {}


def accumulation_hooks(leaf: Tensor) -> dict[int, Any]:
    """Return what `register_post_accumulate_grad_hook` has added."""
    return leaf._post_accumulate_grad_hooks or {}


def with_key(handle: Any, key: str) -> Any:
    """File a hook under this key, in place of its serial number."""
    hooks = handle.hooks_dict_ref()
    hooks[key], handle.id = hooks.pop(handle.id), key
    return handle


class Accumulator:
    """The node that adds to a leaf's `.grad`, with a live view of the hooks that were written for it in Python."""

    def __init__(self, leaf: Tensor, node: Any = None) -> None:
        self.node = node or torch.autograd.graph.get_gradient_edge(leaf).node
        self.made_for = leaf.shape, leaf.dtype, leaf.device  # a leaf that changes these may get a new node
        with self.node.register_prehook(print) as before, self.node.register_hook(print) as after:
            self._prehooks: Any = before.hooks_dict_ref()
            self._hooks: Any = after.hooks_dict_ref()

    def count_hooks(self, leaf: Tensor) -> int:
        """Return how many hooks of all four kinds the leaf and its node have."""
        on_leaf = len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())
        return on_leaf + len(self._prehooks) + len(self._hooks)


def unwrapped_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without the Python around it, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def keeps_graph() -> bool:
    """Whether the running pass has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def may_create_graph() -> bool:
    """Whether the running node may be recording for `create_graph=True`. AOT Autograd refuses that by itself."""
    return keeps_graph() and torch._C._current_autograd_node().name() != "CompiledFunctionBackward"


def accumulates_into(node: Any) -> bool | None:
    """Whether the running pass adds to this leaf's `.grad`. None if `autograd.grad` asked for its gradient."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


def accumulates_into_all() -> bool:
    """Whether the running pass is a plain `backward()`, and not one for chosen tensors."""
    return bool(torch.autograd._is_checkpoint_valid())


def shape_of_input(node: Any, place: int) -> torch.Size:
    """Return the shape of the gradient that a node takes at this place."""
    return torch.Size(node._input_metadata[place].shape)


def after_backward(callback: Callable[[], None]) -> None:
    """Run a callback when the running pass ends. It is queued twice, so as to follow DDP's own callback."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def after_outermost_backward(callback: Callable[[], None], clean_up: Callable[[], None]) -> None:
    """Run a callback when the running pass has ended, and any that it is nested in, as by reentrant checkpointing.

    `clean_up` follows it, and also runs if the pass fails: the engine then drops its callbacks.
    """

    def run() -> None:
        try:
            callback()
        finally:
            finalizer()

    finalizer = weakref.finalize(run, clean_up)
    finalizer.atexit = False
    _after_outermost(run)


def _after_outermost(callback: Callable[[], None]) -> None:
    def pass_ended() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            return callback()

        def node_ended(*_: Any) -> None:
            handles.pop().remove()
            _after_outermost(callback)

        handles = [outer.register_hook(node_ended)]

    after_backward(pass_ended)


def held_operands(product: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the factors that a multiplication's node holds, unless checkpointing or offloading has taken them."""
    if any(getattr(getattr(product, f"_raw_saved_{side}"), "unpack_hook", True) for side in ("self", "other")):
        return None, None
    try:
        return product._saved_self, product._saved_other
    except RuntimeError:  # an earlier backward pass has freed them
        return None, None


def before_each_unscaling(prepare: Callable[[Any, Tensor], Any]) -> None:
    """Make `GradScaler`, which has no hook, unscale the groups of `prepare(optimizer, factor)` from now on."""

    def unscale_prepared(unscale: Original, scaler: Any, optimizer: Any, inv_scale: Tensor, *args: Any) -> Any:
        return unscale(scaler, prepare(optimizer, inv_scale), inv_scale, *args)

    Overrides().add(torch.amp.GradScaler, "_unscale_grads_", unscale_prepared)


def scale_of(scaler: Any) -> float:
    """Return a `GradScaler`'s scale. It waits for the device only after an `update()`, as the scaler's step does."""
    key, known = (id(scaler._scale), version(scaler._scale)), _SCALES.get(scaler)
    if known is None or known[0] != key:
        known = _SCALES[scaler] = key, float(scaler._scale)
    return known[1]


class StepsOnOverflow:
    """`GradScaler` calls such an optimizer's `step()` even on overflow, with `found_inf` and `grad_scale` set."""

    _step_supports_amp_scaling = True


# Several processes


def ignored_by_ddp(model: nn.Module, names: Iterable[str]) -> Overrides:
    # DDP spells a parameter of the root module with a leading dot in one place, and without in another.
    spellings = [spelling for name in names for spelling in ([name] if "." in name else [name, f".{name}"])]
    return Overrides().set(model, _DDP_IGNORES, [*(getattr(model, _DDP_IGNORES, None) or ()), *spellings])


def is_left_out_of_running_ddp(param: Tensor) -> bool:
    """Whether this is inside the forward pass of a DDP wrapper that was built before its module had this parameter."""
    ddp: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is None or any(each is param for each in ddp._module_parameters):
        return False
    return any(each is param and name not in ddp.parameters_to_ignore for name, each in ddp.module.named_parameters())


def runs_on_without_some_ranks(ddp: Any) -> bool:
    """Whether this is inside `ddp.join()`, where a rank that has run out of data only mimics DDP's own collectives."""
    config = ddp._join_config
    return bool(config.enable and not config.throw_on_early_termination)


class Reduction(NamedTuple):
    """How FSDP2 would average one unit's gradients."""

    shards: Any  # process groups
    replicas: Any
    divisor: float
    dtype: torch.dtype
    device: torch.device
    hook: Callable[[Tensor], None] | None  # the user's, for the result


class FsdpUnit:
    """Parameters that FSDP2 gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def parameters(self) -> list[tuple[Tensor, Tensor | None]]:
        """Return each shard with its gathered copy, which is one object from the first gathering on."""
        return [(each.sharded_param, getattr(each, "_unsharded_param", None)) for each in self._group.fsdp_params]

    def after_gathering(self, callback: Callable[[], None]) -> Overrides:
        def wait_for_unshard(wait: Original) -> None:
            wait()
            callback()

        return Overrides().add(self._group, "wait_for_unshard", never_compiled(wait_for_unshard))

    def before_reducing(self, callback: Callable[[], None]) -> Overrides:
        """Call back when the unit's part of a backward pass has ended, and perhaps again when the whole pass has."""

        def post_backward(reduce: Original, *unused: Any) -> None:
            callback()
            reduce(*unused)

        return Overrides().add(self._group, "post_backward", never_compiled(post_backward))

    def reduces_unused(self) -> bool:
        return bool(getattr(self._group, "reduce_scatter_unused_params", False))

    def reduction(self, gathered: Tensor) -> Reduction:
        """Return how FSDP2 would reduce the gradients."""
        group = self._group
        replicas = group._all_reduce_process_group if group._is_hsdp else None
        shards = group._reduce_scatter_process_group
        divisor = getattr(group, "gradient_divide_factor", None) or getattr(group, "reduce_scatter_divide_factor", None)
        divisor = divisor or shards.size() * (1 if replicas is None else replicas.size())
        dtype, hook = group._reduce_dtype or gathered.dtype, getattr(group, "_all_reduce_hook", None)
        return Reduction(shards, replicas, divisor, dtype, gathered.device, hook)


def class_name(module: nn.Module) -> str:
    """Return the name that a module's class had before `fully_shard` renamed it."""
    return type(module).__name__.removeprefix("FSDP")


def fsdp_units(model: nn.Module) -> list[FsdpUnit]:
    states = dict.fromkeys(module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state"))  # type: ignore[operator]
    groups = [
        group
        for state in states
        for group in (state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]
    return [FsdpUnit(group) for group in groups if group is not None]


def checkpointer_is_imported() -> bool:
    return _CHECKPOINTER.rpartition(".")[0] in sys.modules


def before_each_load_plan(fit: Callable[[Any, Any], None]) -> None:
    """Make the checkpointer, which has no hook, call `fit(state dict, saved items by key)` before each load."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    def set_up(original: Original, planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **kw: Any) -> None:
        if metadata is not None:
            fit(state_dict, metadata.state_dict_metadata)
        original(planner, state_dict, metadata, *args, **kw)

    Overrides().add(DefaultLoadPlanner, "set_up_planner", set_up)


def full_state_being_loaded() -> tuple[Any, bool] | None:
    """Within `set_state_dict(full_state_dict=True)`, return the optimizer's state and whether only rank 0 has it."""
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") == _CHECKPOINTER
    }
    if not frames.keys() >= {"_load_optim_state_dict", "_get_optim_state_dict"}:  # only a full load makes a template
        return None
    variables = frames["_load_optim_state_dict"].f_locals
    return variables["optim_state_dict"], variables["info"].broadcast_from_rank0


def is_called_by_checkpointer() -> bool:
    """Whether `torch.distributed.checkpoint` is stepping a new optimizer, only to make it allocate its state."""
    if _CHECKPOINTER not in sys.modules:
        return False
    if not hasattr(sys.modules[_CHECKPOINTER], "_init_optim_state"):
        raise RuntimeError(
            f"In torch {torch.__version__}, memopt cannot tell a first step on zeros at lr=0 from the one that "
            "torch.distributed.checkpoint fakes, so a resume could be wrong. Upgrade memopt, or use torch 2.13."
        )
    code = sys.modules[_CHECKPOINTER]._init_optim_state.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def checkpointing_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the functions that pack and unpack saved tensors, if they are known to be torch's checkpointing's."""
    hooks = None if _top_hooks is None else _top_hooks(True)
    return hooks if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def may_recompute() -> bool:
    """Whether saved tensors pass through hooks, as under checkpointing. An older torch cannot tell, so it may."""
    return _top_hooks is None or _top_hooks(True) is not None
