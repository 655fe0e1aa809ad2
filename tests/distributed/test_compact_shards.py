"""The column methods' compact gradients under FSDP2, against dense gradients on one process."""

import gc
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import models
from interpreter import speed_up_the_interpreter
from memopt_core import ColumnAdam, create_optimizer
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.distributed.shards import is_sharded, local
from memopt_core.gradients.entries import CompactGradient
from memopt_core.gradients.owners import parameter_at
from support import GPU, randn
from traffic import bytes_sent
from workers import refusal, shared_results_of


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(4, 6, 6) / 3)

    def forward(self, inputs):
        return sum((inputs @ self.weight[expert]).tanh() for expert in range(4))


class Block(nn.Module):
    """On three ranks, the sides of 4 leave a rank with nothing. On two, `cut` has as many slots as weights."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide, self.unused = nn.Linear(6, 4), nn.Linear(4, 7), nn.Linear(6, 6, bias=False)
        self.direct, self.convolution = nn.Linear(7, 6, bias=False), nn.Conv1d(6, 6, 1)
        self.cut, self.experts = transformers.pytorch_utils.Conv1D(6, 6), Experts()
        self.sometimes = nn.Linear(6, 6, bias=False)

    def forward(self, inputs, takes_detour):
        hidden = self.wide(self.narrow(inputs).tanh()) @ self.direct.weight.T
        hidden = self.experts(self.cut(self.convolution(hidden.mT).mT.contiguous()) * 9 + inputs)
        if takes_detour.any():
            hidden = hidden + self.sometimes(hidden) * takes_detour
        return hidden.clone()


class Network(nn.Module):
    recomputes = False

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, takes_detour):
        hidden = self.embedding(ids)
        for block in self.blocks:
            arguments = hidden, takes_detour[:, None, None]
            hidden = checkpoint(block, *arguments, use_reentrant=False) if self.recomputes else block(*arguments)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), ids.flatten())


def stock_clipping(model, optimizer):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


CASES = {
    "plain": {},
    "accumulated": {"passes": 2},
    "accumulated without sync": {"passes": 2, "defers": True, "set_to_none": False},
    "stock clipping": {"clip": stock_clipping},
    "recomputed": {"recomputes": True, "reshard_after_forward": False},
    "scaled": {"scaled": True},
    "offloaded": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "replicated": {"replicated": True, "passes": 2, "defers": True},
    "hooked": {"hooked": True},
}


def whole(tensor):
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()


def sharded(model, units, replicated=False, **options):
    if world_size() > 1:
        mesh = init_device_mesh("cpu", (world_size(), 1), mesh_dim_names=("copies", "shards")) if replicated else None
        for unit in [*units, model]:
            fully_shard(unit, mesh=mesh, **options)
    return model


DENSE = ["1.narrow", "1.wide", "1.direct", "1.convolution", "1.cut"]  # since the interpreter is slow
METHODS = {
    "adam": ("column_adam", {"density": 0.5, "interval": 2}),
    "adafactor": ("column_adafactor", {"rank": 3, "max_relative_step": 0.06}),  # the cap binds for some
    "adafactor's rule": ("column_adafactor", {"rank": 3, "backend": "torch"}),
    "adafactor in Triton": ("column_adafactor", {"rank": 3, "backend": "triton", "exclude_layers": DENSE}),
    "int8": ("column_adafactor", {"rank": 3, "grad_storage": "int8"}),
    "int8, every column": ("column_adafactor", {"density": 1, "grad_storage": "int8"}),
    "linear layers": ("column_adafactor", {"rank": 3, "layers": "linear"}),
}
# By the number of ranks. The cases try the store, which the methods share, so ColumnAdafactor takes only some.
RUNS = {
    2: [("adam", "plain"), ("adam", "accumulated"), ("adafactor", "plain"), ("adafactor", "offloaded")],
    3: [("adam", case) for case in CASES] + [("adafactor", "plain"), ("adafactor", "replicated")],
}
RUNS[3] += [("adafactor's rule", "plain"), ("linear layers", "recomputed")]
INT8_RUNS = {2: [("int8", "scaled"), ("int8, every column", "stock clipping")]}
INT8_RUNS[3] = [("int8", "replicated"), ("int8, every column", "accumulated without sync")]
RUNS[2] += [("adafactor in Triton", "plain")] if find_spec("triton") and not GPU else []


def trained(
    method, passes=1, defers=False, set_to_none=True, clip=None, recomputes=False, scaled=False, hooked=False, **fsdp
):
    model = models.seeded(Network).double()
    model.recomputes, is_alone = recomputes, world_size() == 1
    sharded(model, [model.blocks[0].cut, *model.blocks], **fsdp)
    if hooked:  # a penalty on a gathered weight, beside its routed use
        model.blocks[0].narrow.register_forward_hook(lambda layer, _, output: output + layer.weight.square().sum())
    name, options = METHODS[method]
    options = options | {"weight_decay": 0.1, "eps": 1e-3, "compact_grads": not is_alone}
    options |= {"grad_storage": "dense"} if is_alone and "int8" in method else {}
    options |= {"backend": "torch"} if is_alone else {}
    optimizer = create_optimizer(name, model, lr=0.01, seed=rank(), **options)
    scaler, norms = torch.amp.GradScaler("cpu", enabled=scaled and not is_alone), []
    for step in range(2 if "Triton" in method else 5):
        for number in range(passes):
            ids = torch.randint(11, (6, 3), generator=torch.Generator().manual_seed(step * passes + number))
            detour = (torch.arange(6) == step) & (step != 3)  # so one rank at most uses that layer
            if defers and not is_alone:
                model.set_requires_gradient_sync(number == passes - 1)
            scaler.scale(model(ids[rank() :: world_size()], detour[rank() :: world_size()])).backward()
        grad = local(model.blocks[0].wide.weight.grad)
        assert is_alone or grad.contents.values.dtype == (torch.int8 if "int8" in method else torch.float64)
        scaler.unscale_(optimizer)
        norms.append(whole(clip(model, optimizer) if clip and not is_alone else optimizer.clip_grad_norm_(0.1)))
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad(set_to_none)
    return [whole(param) for param in model.parameters()], norms


def language_model(make, bf16):
    """Its updates, which bf16 makes only close to one process's."""
    model = models.seeded(make).eval()
    before = torch.cat([param.detach().flatten() for param in model.parameters()])
    units = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    sharded(model, units, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if bf16 else None))
    optimizer = create_optimizer("column_adam", model, lr=1e-3, density=0.25, eps=1e-2, compact_grads=world_size() > 1)
    for step in range(2):
        ids = models.batch(step, 6)["input_ids"][rank() :: world_size()]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([whole(param).flatten() for param in model.parameters()]) - before


LANGUAGE_MODELS = {"gpt2": (models.gpt2, False), "llama in bf16": (models.llama, True)}


class Largest(TorchDispatchMode):
    """The most entries in the result of a matrix product."""

    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if "mm" in operation.__name__:
            self.entries = max(self.entries, result.numel())
        return result


def costs(compact):
    """The bytes that a backward pass sends, and its largest product. It has no weights to gather."""
    model = models.seeded(lambda: nn.Sequential(nn.Linear(400, 600), nn.Linear(600, 400)))
    sharded(model, model, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = create_optimizer("column_adam", model, density=0.05, compact_grads=compact)
    loss = model(torch.ones(1, 400)).sum()
    torch.distributed.barrier()
    with Largest() as largest:
        before = bytes_sent()
        loss.backward()
    torch.distributed.barrier()
    return bytes_sent() - before, largest.entries, optimizer.grad_norm()


def reductions_in_a_step():
    model = models.seeded(Network).double()
    sharded(model, model.blocks)
    no_decay, counts = ["blocks.0.wide.weight"], []
    optimizer = create_optimizer("column_adafactor", model, rank=3, no_decay=no_decay, compact_grads=True)
    for _ in range(2):
        model(torch.ones(2, 3, dtype=torch.int64), torch.ones(2)).backward()
        with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as reduce:
            optimizer.step()
        optimizer.zero_grad()
        counts.append(reduce.call_count)
    return counts


def lifetime():
    def start(attaches=True):
        model = fully_shard(models.seeded(nn.Linear, 8, 8))
        optimizer = ColumnAdam(model.parameters(), compact_grads=True)
        attaches and optimizer.attach(model)
        return model, optimizer

    def is_compact_after_a_pass(model):
        model.zero_grad()
        model(torch.ones(8)).sum().backward()
        return type(local(model.weight.grad)) is CompactGradient

    results = {}
    model, optimizer = start(attaches=False)
    results["no model"] = is_compact_after_a_pass(model), refusal(optimizer.step)
    model, optimizer = start()
    model.set_requires_gradient_sync(False)
    model(torch.ones(8)).sum().backward()
    results["while accumulating"] = type(local(model.weight.grad)) is CompactGradient
    for mistake in ("before sharding", "after a pass"):
        model = models.seeded(nn.Linear, 8, 8)
        if mistake == "after a pass":  # which leaves the root gathered
            fully_shard(model)(torch.ones(8))
        optimizer = create_optimizer("column_adam", model)
        (model if mistake == "after a pass" else fully_shard(model))(torch.ones(8)).sum().backward()
        results[mistake] = refusal(optimizer.step)
    for ending in ("remove_hooks", "collected"):
        model, optimizer = start()
        was_compact = is_compact_after_a_pass(model)
        optimizer = optimizer.remove_hooks() if ending == "remove_hooks" else None
        gc.collect(1)
        results[ending] = was_compact, is_compact_after_a_pass(model), whole(model.weight.grad)
    model, optimizer = start()
    model.set_gradient_divide_factor(4.0 * world_size())
    model.set_force_sum_reduction_for_comms(True)
    model.set_all_reduce_hook(lambda mean: mean.mul_(3))
    is_compact_after_a_pass(model)
    results["own division"] = whole(model.weight.grad.clone()).max(), whole(model.bias.grad).max()
    return results


def finds_a_gathered_weight_by_its_memory():
    """As the compiled operators must, which may be handed an alias."""
    model, found = fully_shard(models.seeded(nn.Linear, 8, 8)), []
    optimizer = create_optimizer("column_adam", model)
    model.register_forward_pre_hook(lambda layer, _: found.append(parameter_at(layer.weight.detach()) is layer.weight))
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    return found


def on_each_rank(folder):
    speed_up_the_interpreter()
    return {
        "cases": {(method, case): trained(method, **CASES[case]) for method, case in RUNS[world_size()]},
        "int8": {(method, case): trained(method, **CASES[case]) for method, case in INT8_RUNS[world_size()]},
        "reductions": reductions_in_a_step(),
        "language models": {name: language_model(*arguments) for name, arguments in LANGUAGE_MODELS.items()},
        "costs": [costs(compact) for compact in (True, False)],
        "lifetime": lifetime(),
        "alias": finds_a_gathered_weight_by_its_memory(),
    }


@pytest.fixture(scope="module", params=[2, 3])
def results(request, tmp_path_factory):
    return shared_results_of(on_each_rank, request.param, tmp_path_factory)[0]


def test_each_run_equals_one_process(results):
    alone = {(method, case): trained(method, **CASES[case]) for method, case in results["cases"]}
    torch.testing.assert_close(results["cases"], alone, rtol=1e-9, atol=1e-11)


def test_int8_shards_are_near_one_dense_process(results):
    before = torch.nn.utils.parameters_to_vector(models.seeded(Network).parameters())
    for (method, case), (weights, norms) in results["int8"].items():
        expected, expected_norms = trained(method, **CASES[case])
        ours, theirs = (torch.nn.utils.parameters_to_vector(each) for each in (weights, expected))
        assert 0 < (ours - theirs).norm() < 0.03 * (theirs - before).norm(), (method, case)
        torch.testing.assert_close(norms, expected_norms, rtol=0.02, atol=0)


def test_all_tensors_statistics_are_reduced_together(results):
    assert results["reductions"] == [3, 2]  # the first step also measures the weights


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_real_architectures(results, name):
    make, bf16 = LANGUAGE_MODELS[name]
    updates, expected = results["language models"][name], language_model(make, bf16)
    assert (updates - expected).norm() < (0.03 if bf16 else 1e-4) * expected.norm()


def test_no_dense_gradient_is_formed_or_sent(results):
    (sent, largest, norm), (dense_sent, dense_largest, dense_norm) = results["costs"]
    assert 0.04 * dense_sent < sent < 0.08 * dense_sent
    assert (largest, dense_largest) == (600 * 32, 600 * 400)  # 20 columns, padded for tensor cores
    torch.testing.assert_close(norm, dense_norm, rtol=0.02, atol=0)


def test_refusals_and_leaving(results):
    found = results["lifetime"]
    assert not found["no model"][0]
    assert "optimizer.attach(model)" in found["no model"][1]
    assert found["while accumulating"]  # so no rank holds the whole model's
    assert all("FSDP2 has replaced" in found[mistake] for mistake in ("before sharding", "after a pass"))
    for ending in ("remove_hooks", "collected"):
        assert found[ending][:2] == (True, False)
        assert torch.equal(found[ending][2], torch.ones(8, 8))
    torch.testing.assert_close(found["own division"], (torch.tensor(0.75),) * 2)


def test_an_alias_of_a_gathered_weight_leads_to_it(results):
    assert results["alias"] == [True]
