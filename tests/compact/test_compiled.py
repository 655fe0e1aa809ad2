"""A compiled model gets the eager one's outputs and gradients, whatever the compiler does with our operators."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import models
from memopt_core.gradients.routing import compiled as compiled_route
from memopt_core.gradients.routing.compiled import _warn_once
from runs import BUILDERS, column_adafactor
from support import on_recent_torch, randn

every_builder = pytest.mark.parametrize("build", BUILDERS)
WIDTH = 12


@pytest.fixture(autouse=True)
def nothing_is_compiled_or_said():
    torch.compiler.reset()
    compiled_route._warn_once.cache_clear()


class Doubling(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


# What a random module may do with a layer and two of its earlier results.
USES = [
    lambda layer, x, y: layer(x).tanh(),
    lambda layer, x, y: layer(x) + layer(x),  # equal calls with equal gradients, which a compiler may merge
    lambda layer, x, y: layer(x) * layer(y),
    lambda layer, x, y: layer(layer(x)),
    lambda layer, x, y: layer(x.detach()) + y,
    lambda layer, x, y: layer(x).detach() * y,
    lambda layer, x, y: layer(x).mul_(0.5) + x @ layer.weight,
    lambda layer, x, y: checkpoint(lambda x: layer(x).sin() + layer(x), x, use_reentrant=False),
]


class RandomModule(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        kinds = [nn.Linear, *draw.choices([nn.Linear, Conv1D, Doubling], [3, 2, 1], k=2), nn.Linear]
        self.embedding = nn.Embedding(WIDTH, WIDTH, padding_idx=draw.choice([None, 1]))
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH) for kind in kinds)
        self.layers[-1].weight = draw.choice([self.embedding, self.layers[0]]).weight
        self.plan = [
            (draw.choice(USES), draw.randrange(len(kinds)), draw.randint(0, place), draw.randint(0, place))
            for place in range(5)
        ]
        self.summed = [*draw.sample(range(5), 2), 5]  # the rest may be dead code

    def forward(self, ids):
        results = [self.embedding(ids) + self.embedding(ids)]
        for use, layer, first, second in self.plan:
            results.append(use(self.layers[layer], results[first], results[second]))
        return sum(results[place].sum() for place in self.summed) + results[0].sum()


def outputs_and_gradients(model, call, optimizer):
    seen = []
    for step in range(2):
        for ids in (randn(2, 7, seed=step).abs() * 4).long().clamp(max=WIDTH - 1):
            (loss := call(ids)).backward()
            seen.append(loss.detach())
        # A compiled graph gives zeros where eager gives None.
        seen += [torch.zeros_like(each) if each.grad is None else each.grad.clone() for each in model.parameters()]
        optimizer.zero_grad()
    return seen


def inductors_partitioner(graph, inputs):
    """Inductor's merging, reordering and recomputing, without its C++ compiler."""
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)


@pytest.mark.parametrize("seed", range(12))
def test_random_modules(seed):
    results = []
    for compiles in (True, False):
        model = models.seeded(RandomModule, seed)
        optimizer = BUILDERS[seed % len(BUILDERS)](model)
        call = torch.compile(model, backend=inductors_partitioner, fullgraph=True) if compiles else model
        results.append(outputs_and_gradients(model, call, optimizer))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def patch_forward(layer):
    forward = layer.forward
    layer.forward = lambda inputs: 3 * forward(inputs)


def triple(module, args, output):
    return 3 * output if type(module) in (nn.Linear, Conv1D) else None


CHANGES = {
    "patched or overridden": patch_forward,
    "prepended forward hook": lambda layer: layer.register_forward_hook(triple, prepend=True),
    "a global or": lambda layer: nn.modules.module.register_module_forward_hook(triple),
    "gradient hooks": lambda layer: layer.weight.register_hook(lambda grad: 3 * grad),
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("cause", CHANGES)
@pytest.mark.parametrize("is_linear", [True, False])
def test_a_changed_layer_is_right_and_the_log_says_if_it_is_left_to_autograd(cause, is_linear, caplog):
    torch.compiler.reset()
    _warn_once.cache_clear()
    model, inputs = nn.Sequential(nn.Linear(16, 24) if is_linear else Conv1D(24, 16)), randn(5, 16)
    optimizer = column_adafactor(model)
    model(inputs).sum().backward()
    plain = model[0].weight.grad.clone()
    optimizer.zero_grad()
    handle = CHANGES[cause](model[0])
    try:
        (output := torch.compile(model, backend="aot_eager")(inputs)).sum().backward()
        torch.testing.assert_close(output, model(inputs))
    finally:
        handle and handle.remove()
    torch.testing.assert_close(model[0].weight.grad.clone(), 3 * plain)
    assert caplog.text.count(cause) == (not is_linear or cause == "gradient hooks")


@every_builder
def test_a_late_hook_other_passes_and_after_the_optimizer(build):
    layer, inputs = nn.Linear(16, 24), randn(5, 16).requires_grad_()
    optimizer, compiled = build(layer), torch.compile(layer, backend="aot_eager")
    torch.autograd.grad(compiled(inputs).sum(), inputs)
    assert layer.weight.grad is None
    compiled(inputs).sum().backward()
    plain = layer.weight.grad.clone()
    with layer.weight.register_hook(lambda grad: -3 * grad):
        compiled(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad.clone(), -2 * plain)
    loss = compiled(inputs).sum()
    with layer.weight.register_hook(lambda grad: None), pytest.raises(RuntimeError, match="could not see"):
        loss.backward()
    optimizer.remove_hooks()
    compiled(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad, inputs.sum(0).expand(24, 16))


@on_recent_torch
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    graphs, model = [], nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))
    optimizer = column_adafactor(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    hidden = randn(5, 16).requires_grad_()
    for block in model:
        hidden = torch.compile(block, backend=backend)(hidden)
    hidden.sum().backward()
    assert len(graphs) == 1
    assert optimizer.grad_norm() > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("strict", [pytest.param(True, marks=on_recent_torch), False])
def test_an_exported_or_traced_model_needs_no_memopt(strict):
    model, inputs = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 24)), torch.arange(5)
    _optimizer = column_adafactor(model)
    model(inputs).sum().backward()
    program, traced = torch.export.export(model, (inputs,), strict=strict), torch.jit.trace(model, inputs)
    assert "memopt" not in program.graph_module.code
    assert "PythonOp" not in {node.kind().partition("::")[2] for node in traced.inlined_graph.nodes()}
    torch.testing.assert_close(program.module()(inputs), model(inputs))


class DoublingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(args[0], 2 * args[1], *args[2:])
            if function is nn.functional.linear
            else function(*args, **kwargs or {})
        )


@pytest.mark.parametrize("case", ["penalty", "vmap", "mode", "patch"])
def test_a_compiled_layer_whose_weight_matters_otherwise_too(case, monkeypatch):
    if case == "patch":
        plain = nn.functional.linear
        monkeypatch.setattr(nn.functional, "linear", lambda inputs, weight, bias: plain(inputs, 2 * weight, bias))

    def loss(inputs):
        if case == "penalty":
            return torch.func.grad(lambda each: model(each).sum())(inputs).square().sum()
        return (torch.vmap(model) if case == "vmap" else model)(inputs).sum()

    model, inputs = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.rand(4, 32)
    with DoublingMode() if case == "mode" else contextlib.nullcontext():
        expected = torch.autograd.grad(loss(inputs), model[0].weight)[0]
        _optimizer = column_adafactor(model)
        torch.compiler.reset()
        torch.compile(loss, backend="aot_eager")(inputs).backward()
    found = model[0].weight.grad.clone()
    assert found.any()
    torch.testing.assert_close(found, expected * (found != 0))


def test_a_graph_of_a_compiled_backward_pass_is_refused():
    model, inputs = nn.Sequential(nn.Linear(32, 32)), torch.rand(4, 32, requires_grad=True)
    _optimizer = column_adafactor(model)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(torch.compile(model, backend="eager")(inputs).sum(), inputs, create_graph=True)
