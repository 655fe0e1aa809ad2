"""Each private name of torch's that memopt uses, and that it uses no other."""

import contextlib
import re
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict as checkpointer
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from memopt_core import NanoAdam, _compat
from memopt_core.gradients.virtual import _guard_data_assignment
from support import ROOT, on_recent_torch


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def leaf():
    return torch.ones(2, requires_grad=True)


def test_every_name_has_a_test_here():
    source, tests = (ROOT / "memopt_core" / "_compat.py").read_text(), open(__file__).read()  # noqa: SIM115
    names = set(re.findall(r"^(?:def |class )?([A-Za-z]\w+)(?: = |\(|:)", source, re.MULTILINE)) - {"Function"}
    assert len(names) > 20
    assert {name for name in names if f"_compat.{name}" not in tests} == set()


def test_no_other_file_of_the_core_uses_a_private_name_or_a_mock():
    private = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]|\b(tensor|param|grad|weight|node|module|ddp|leaf)\._[a-z]|from torch.* _"
    )
    sources = [path for folder in ("memopt_core", "integrations", "plugins") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["_compat.py"]
    assert not [path for path in sources if "unittest" in path.read_text()]


def test_tracing_without_memory():
    writes = []

    class Watching(_compat.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            writes.append(_compat.writes_in_place(operation))
            return operation(*args, **kwargs or {})

    with Watching():
        torch.ones(2).add_(1)
    assert writes == [False, True]
    with _compat.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        fake = torch.empty(1 << 40)
    assert type(fake) is _compat.FakeTensor
    made = _compat.fake_like(fake, torch.empty(3, device="meta"))
    assert (type(made), made.shape, made.is_cpu, made.constant) == (_compat.FakeTensor, (3,), True, None)


def test_tensors():
    tensor, source = torch.zeros(3), torch.ones(3)
    before = _compat.version(tensor)
    _compat.foreach_copy_([tensor], [source])
    assert (_compat.version(tensor), tensor.sum()) == (before + 1, 3)
    _compat.foreach_mul_([tensor], torch.tensor(2.0))
    assert _compat.foreach_norm([tensor], 1, dtype=torch.float64)[0] == 6
    assert [len(part.flatten()) for part in _compat.sparse_parts(source.to_sparse())] == [3, 3]
    assert _compat.tree_leaves(_compat.tree_map(abs, {"a": [-1, (-2,)]})) == [1, 2]
    assert _compat.written_arguments(torch.ops.aten.add.out, (source, source), {"out": tensor})[0] is tensor
    with pytest.raises(RuntimeError, match="the message"):
        _compat.assert_without_waiting(torch.tensor(False), "the message")


def test_modules():
    layer = nn.Linear(2, 2)
    assert _compat.own_parameter(layer, "weight") is layer.weight
    assert _compat.own_parameter(nn.utils.parametrizations.weight_norm(layer), "weight") is None
    assert isinstance(nn.SyncBatchNorm(2), _compat.BatchNorm)


def test_a_subclass_without_storage_meets_the_listed_operations():
    seen = set()

    class Spy(torch.Tensor):
        __torch_function__ = _compat.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            seen.add(operation)
            return [torch.ones(())] if operation is _compat.FOREACH_NORM else None

    param, scaler = leaf(), torch.amp.GradScaler("cpu")
    param.grad = _compat.tensor_without_storage(Spy, param, param.device, False)
    _compat.allow_in_foreach(Spy)
    nn.utils.clip_grad_norm_([param], 1, foreach=True)
    nn.utils.clip_grad_value_([param], 1, foreach=True)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([param]))
    assert len(seen) == 5
    assert seen <= {_compat.FOREACH_NORM, *_compat.FOREACH_IN_PLACE}


def test_function_modes_and_compilation():
    class Marked(torch.Tensor):
        pass

    marked, seen = torch.ones(2).as_subclass(Marked), []
    with _compat.subclasses_as_plain_tensors():
        assert type(marked + 1) is torch.Tensor
    torch.vmap(lambda row: seen.append(_compat.functorch_is_active()) or row)(torch.ones(2))
    inner = _compat.never_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda tensor: inner() or tensor + 1, backend="eager")(torch.ones(2))
    assert [*seen, _compat.functorch_is_active()] == [True, False, False]


def test_hooks_and_the_engine():
    weight, other, seen, whole = leaf(), leaf(), [], []
    weight.register_hook(torch.neg)
    weight.register_post_accumulate_grad_hook(lambda _: _compat.after_backward(lambda: seen.append("end")))
    assert (list(_compat.gradient_hooks(weight).values()), len(_compat.accumulation_hooks(weight))) == ([torch.neg], 1)
    product = weight * other
    assert _compat.shape_of_input(product.grad_fn, 0) == (2,)
    assert _compat.held_operands(product.grad_fn)[1] is other or torch.__version__ < "2.8"
    assert _compat.held_operands(checkpoint(torch.mul, weight, other, use_reentrant=False).grad_fn) == (None, None)
    product.register_hook(lambda _: seen.append(_compat.accumulates_into(product.grad_fn.next_functions[0][0])))
    product.register_hook(lambda _: whole.append(_compat.accumulates_into_all()))
    for wanted in (weight, other):
        torch.autograd.grad(product.sum(), wanted, retain_graph=True)
    product.sum().backward()
    assert seen == [None, False, True, "end"]
    assert whole == [False, False, True]


def test_hooks_can_be_listed_and_renamed():
    param, module = leaf(), torch.nn.Identity()
    handle = _compat.with_key(param.register_post_accumulate_grad_hook(print), "ours")
    assert _compat.accumulation_hooks(param) == {"ours": print}
    handle.remove()
    assert not _compat.accumulation_hooks(param)
    accumulator, node = _compat.Accumulator(param), (param * 2).grad_fn.next_functions[0][0]
    assert (accumulator.node, before := accumulator.count_hooks(param)) == (node, len(_compat.gradient_hooks(param)))
    node.register_prehook(print), node.register_hook(repr)
    assert accumulator.count_hooks(param) == before + 2
    module.register_forward_hook(print), module.register_forward_hook(repr, prepend=True)
    assert _compat.is_first_forward_hook(module, repr)
    assert not _compat.is_first_forward_hook(module, print)


def test_the_end_of_nested_passes():
    outer, inner, events = leaf(), leaf(), []
    outer.register_hook(lambda _: events.append("outer"))
    inner.register_hook(
        lambda _: _compat.after_outermost_backward(lambda: events.append("end"), lambda: events.append("tidy"))
    )
    inner.register_hook(lambda _: events.append(_compat.is_in_backward()))
    checkpoint(lambda values: values * inner, outer * 2, use_reentrant=True).sum().backward()
    assert events == [True, "outer", "end", "tidy"]
    outer.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (outer * 2 * inner).sum().backward()
    assert events[4:] == [True, "outer", "tidy"]
    assert not _compat.is_in_backward()


def test_a_pass_that_may_create_a_graph():
    seen, param = [], leaf()
    param.register_hook(lambda _: seen.append(_compat.may_create_graph()))
    for creates in (False, True):
        param.square().sum().backward(retain_graph=creates)
    assert seen == [False, True]


def test_patched_products(monkeypatch):
    with torch.device("cpu"):
        assert not _compat.products_are_patched()
    with torch.overrides.BaseTorchFunctionMode():
        assert _compat.products_are_patched()
    monkeypatch.setattr(nn.functional, "linear", print)
    assert _compat.products_are_patched()


def test_references_to_a_gradient():
    param = leaf()
    assert not _compat.memory_is_shared(param)
    assert _compat.memory_is_shared(param.data)
    param.grad = torch.ones(2)
    assert not _compat.gradient_is_shared(param)
    view = param.grad[:1]
    assert _compat.gradient_is_shared(param)
    assert _compat.storage_id(view) == _compat.storage_id(param.grad) != _compat.storage_id(param)


def test_what_is_seen_of_assignments_and_tracing():
    class Passing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    seen, source = [], _compat.tensor_without_storage(Passing, torch.ones(2), torch.device("cpu"), False)
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        _guard_data_assignment.cache_clear()  # an operator has one such check; the next virtual gradient restores ours
        _kept = _compat.before_data_assignment(lambda target, given: seen.append(given))
        torch.ones(2).data = source
    assert seen
    assert not _compat.is_asked_by_tracer()
    marked = _compat.runs_while_compiling(lambda: None)
    assert vars(marked) == vars(torch.compiler.assume_constant_result(lambda: None))


def test_autograd_comes_back_inside_an_operator():
    with torch._C._AutoDispatchBelowADInplaceOrView():
        assert (leaf() * 2).grad_fn is None
        with _compat.with_autograd():
            assert (leaf() * 2).grad_fn is not None


def test_the_scale_is_read_again_after_each_update():
    param, scaler = leaf(), torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=1)
    for expected in (2, 4):
        scaler.scale(param.sum()).backward()
        assert _compat.scale_of(scaler) == expected
        scaler.step(torch.optim.SGD([param]))
        scaler.update()
    scaler.update(new_scale=3.0)
    assert _compat.scale_of(scaler) == 3


def test_the_scaler(monkeypatch):
    class Steps(_compat.StepsOnOverflow, torch.optim.SGD):
        def step(self):
            seen.append((self.found_inf.item(), self.grad_scale.item()))

    monkeypatch.setattr(torch.amp.GradScaler, "_unscale_grads_", torch.amp.GradScaler._unscale_grads_)
    param, scaler, seen = leaf(), torch.amp.GradScaler("cpu", init_scale=2.0), []
    _compat.before_each_unscaling(lambda optimizer, factor: seen.append(factor.item()) or optimizer)
    scaler.scale(param.sum() * torch.inf).backward()
    scaler.step(Steps([param]))
    assert seen == [1, (1, 2)]


def test_ddp_and_shards(alone):
    model = nn.Linear(2, 2)
    with _compat.ignored_by_ddp(model, ["weight"]):
        ddp = DistributedDataParallel(model)
    assert ddp._get_ddp_logging_data()["total_parameter_size_bytes"] == model.bias.nbytes
    for throws in (True, False):
        Join([ddp], throw_on_early_termination=throws)
        assert _compat.runs_on_without_some_ranks(ddp) != throws
    sharded = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    _compat.local_part(sharded).add_(1)
    assert sharded.full_tensor().sum() == 2


@pytest.mark.filterwarnings("ignore:.*returned a view")
@on_recent_torch
def test_fsdp2s_units(alone):
    model, events = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    fully_shard(model[0], mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
    assert (type(model[0]).__name__, _compat.class_name(model[0])) == ("FSDPLinear", "Linear")
    unit, _ = reversed(_compat.fsdp_units(fully_shard(model)))
    assert [(shard is model[0].weight, copy) for shard, copy in unit.parameters()] == [(True, None), (False, None)]
    handles = [
        unit.after_gathering(lambda: events.append(unit.parameters()[0][1] is model[0].weight)),
        unit.before_reducing(lambda: events.append(unit.parameters()[0][1].grad.shape)),
    ]
    model(torch.ones(2)).sum().backward()
    assert events == [True, True, (2, 2)]
    copy = unit.parameters()[0][1]
    assert isinstance(unit, _compat.FsdpUnit)
    assert unit.reduction(copy) == _compat.Reduction(dist.group.WORLD, None, 1, torch.float64, copy.device, None)
    assert not unit.reduces_unused()
    model.set_reduce_scatter_unused_params(True)
    assert unit.reduces_unused()
    for handle in handles:
        handle.remove()
    model(torch.ones(2))
    assert (len(events), unit.parameters()[0][1] is copy) == (3, True)


def test_what_the_checkpointer_is_about_to_load(alone, tmp_path, monkeypatch):
    model, seen = nn.Linear(2, 2), []
    saved = checkpointer.get_optimizer_state_dict(model, optimizer := torch.optim.Adam(model.parameters()))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(_compat.full_state_being_loaded()))
    options = checkpointer.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    checkpointer.set_optimizer_state_dict(model, optimizer, saved, options=options)
    checkpointer.get_optimizer_state_dict(model, optimizer, options=options)
    (full, from_first_rank), while_saving = seen
    assert (list(full["state"]), from_first_rank, while_saving) == (["weight", "bias"], True, None)

    monkeypatch.setattr(DefaultLoadPlanner, "set_up_planner", DefaultLoadPlanner.set_up_planner)
    _compat.before_each_load_plan(
        lambda template, items: template["outer"].update(a=torch.zeros(items["outer.a"].size))
    )
    dist.checkpoint.save({"outer": {"a": torch.ones(3)}}, checkpoint_id=tmp_path)
    dist.checkpoint.load(loaded := {"outer": {}}, checkpoint_id=tmp_path)
    assert _compat.checkpointer_is_imported()
    assert loaded["outer"]["a"].tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("originals", [False, True])
def test_fsdp1(alone, originals):
    wrapped = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=originals)
    assert all(map(_compat.is_flattened_by_fsdp1, wrapped.parameters()))


def test_the_checkpointers_dummy_step_is_told_from_a_real_one_or_refused(monkeypatch):
    def real_step():
        optimizer = NanoAdam([param := leaf()], lr=0)
        param.grad = torch.zeros(2)
        optimizer.step()
        return optimizer.steps_taken

    model = nn.Linear(2, 2)
    checkpointer.get_optimizer_state_dict(model, optimizer := NanoAdam(model.parameters()))
    assert (len(optimizer.state), optimizer.steps_taken, real_step()) == (2, 0, 1)
    assert not _compat.is_called_by_checkpointer()
    monkeypatch.delattr(sys.modules[checkpointer.__name__], "_init_optim_state")
    with pytest.raises(RuntimeError, match="cannot tell a first step"):
        real_step()


def test_the_named_foreach_operations_are_those_that_torch_uses():
    grads = [torch.tensor([-2.0, 2.0])]
    _compat.FOREACH_CLAMP_MIN(grads, -1)
    _compat.FOREACH_CLAMP_MAX(grads, 1)
    assert grads[0].tolist() == [-1, 1]
    _compat.FOREACH_ZERO(grads)
    assert not grads[0].any()


def test_recomputation_is_noticed():
    assert checkpoint(_compat.may_recompute, use_reentrant=False)
    assert not _compat.may_recompute() or torch.__version__ < "2.8"


@on_recent_torch
def test_checkpointings_hooks_are_told_from_others():
    seen = []
    checkpoint(
        lambda each: seen.append(_compat.checkpointing_hooks()) or each.exp(), leaf(), use_reentrant=False
    ).sum().backward()
    assert [len(hooks) for hooks in seen] == [2, 2]
    with torch.autograd.graph.save_on_cpu():
        assert _compat.checkpointing_hooks() is None


def test_what_a_routed_layer_asks():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, inputs: 2 * inputs)
        backward = staticmethod(lambda context, grad: kept.append(_compat.keeps_graph()) or 2 * grad)

    layer, kept = nn.Linear(2, 2), []
    total = _compat.unwrapped_apply(Twice)(layer.bias).sum()
    total.backward(retain_graph=True), total.backward()
    assert (kept, layer.bias.grad.tolist()) == ([True, False], [4, 4])
    assert _compat.own_weight_and_bias(layer) == (layer.weight, layer.bias)
    assert _compat.own_weight_and_bias(nn.utils.parametrizations.weight_norm(layer)) == (None, None)
    whole = torch.ones(2, 2)
    assert _compat.not_a_view(whole) is whole
    assert _compat.not_a_view(whole[0]).data_ptr() == whole.data_ptr()
    assert _compat.PLAIN_LINEAR is nn.functional.linear
    torch.jit.trace(lambda each: kept.append(_compat.is_tracing()) or each + 1, whole, check_trace=False)
    assert (kept[-1], _compat.is_tracing()) == (True, False)


def test_a_parameter_that_came_after_ddp_is_noticed(alone):
    layer, seen = nn.Linear(2, 2), []
    wrapped = DistributedDataParallel(layer)
    layer.late = nn.Parameter(torch.ones(1))
    params = layer.weight, layer.late, leaf()
    layer.register_forward_pre_hook(lambda *_: seen.extend(map(_compat.is_left_out_of_running_ddp, params)))
    wrapped(leaf())
    layer(leaf())
    assert seen == [False, True, False] + [False] * 3


def test_a_write_that_autograd_does_not_count():
    tensor = torch.ones(2)
    with _compat.keeping_version(tensor):
        tensor.add_(1)
    assert (_compat.version(tensor), _compat.version(tensor.add_(1))) == (0, 1)
