"""A `.grad` without dense memory behaves as torch's does, or raises: the same seeded programs run on both."""

import random

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

import models
from memopt_core import create_optimizer
from runs import BUILDERS
from support import randn

SHAPE = (6, 8)
STORES = {
    "nanoadam": {"compact_grads": True, "k_init": 0.5},
    "column_adam": {"compact_grads": True, "density": 0.5},
    "column_adafactor": {"compact_grads": True, "rank": 4},
    "apollo": {"grad_storage": "int8", "rank": 2},
}


class Program:
    """A layer, and the tensors that its user has kept. Each method is one line of a training script."""

    def __init__(self, name=None):
        self.layer = models.seeded(nn.Linear, *reversed(SHAPE), bias=False)
        self.weight, self.kept, self.seed = self.layer.weight, [], 0
        self.optimizer = name and create_optimizer(name, self.layer, 1e-5, backend="torch", **STORES[name])
        self.backward()

    def new(self, *shape):
        self.seed += 1
        return randn(*shape or SHAPE, seed=self.seed)

    def keep(self, tensor):
        self.kept.append(tensor)
        return tensor

    def backward(self, loss=None):
        (loss or self.layer(self.new(3, SHAPE[1])).sin().sum()).backward()

    def backward_with(self, handle):
        with handle:
            self.backward()

    def set_grad(self, value):
        self.weight.grad = value

    def set_data(self, value):
        self.weight.grad.data = value

    def clear_and_backward(self):
        self.layer.zero_grad()
        self.backward()

    def node(self):
        self.held_node = get_gradient_edge(self.weight).node
        return self.held_node


def negated(grads):
    return (-grads[0],)


LINES = {
    "backward": Program.backward,
    "backward, reading the weight": lambda run: run.backward((run.weight * run.new()).sum()),
    "zero_grad": Program.clear_and_backward,
    "zero_grad in place": lambda run: run.layer.zero_grad(set_to_none=False),
    "hook": lambda run: run.backward_with(run.weight.register_hook(torch.neg)),
    "hook that keeps": lambda run: run.backward_with(run.weight.register_hook(lambda grad: run.keep(grad + 0) * 2)),
    "hook on the node": lambda run: run.backward_with(run.node().register_prehook(negated)),
    "hook after the node": lambda run: run.backward_with(
        run.node().register_hook(lambda *_: run.kept.append(run.weight.grad + 0))
    ),
    "keep": lambda run: run.keep(run.weight.grad),
    "keep data": lambda run: run.keep(run.weight.grad.data),
    "keep detached": lambda run: run.keep(run.weight.grad.detach()),
    "keep a view": lambda run: run.keep(run.weight.grad.T.T.view(-1).view(SHAPE)),
    "keep a copy": lambda run: run.keep(run.weight.grad.clone()),
    "scale": lambda run: run.weight.grad.mul_(0.5),
    "add": lambda run: run.weight.grad.add_(run.new(), alpha=0.5),
    "a row": lambda run: run.weight.grad[2].neg_(),
    "copy in": lambda run: run.weight.grad.copy_(run.new()),
    "foreach": lambda run: torch._foreach_mul_([run.weight.grad], -1.0),
    "assign": lambda run: run.set_grad(run.weight.grad * 0.5),
    "assign and keep": lambda run: run.set_grad(run.keep(run.new())),
    "assign data": lambda run: run.set_data(run.weight.grad.data * 0.5),
    "assign data and keep": lambda run: run.set_data(run.keep(run.new())),
    "assign what was kept": lambda run: run.kept and run.set_grad(run.kept[0]),
    "assign it to data": lambda run: run.kept and run.set_data(run.kept[-1]),
    "scale what was kept": lambda run: run.kept and run.kept[-1].mul_(-0.5),
    "add what was kept": lambda run: run.kept and run.weight.grad.add_(run.kept[0].clone(), alpha=0.5),
    "forget": lambda run: run.kept.clear(),
    "move": lambda run: run.layer.to("cpu", torch.float32),
}


@pytest.mark.parametrize("name", STORES)
def test_seeded_programs(name):
    for seed in range(120):
        ours, plain, lines = Program(name), Program(), random.Random(seed).choices(list(LINES), k=10)
        selected = ours.weight.grad != 0 if name != "apollo" else torch.tensor(True)
        for count, line in enumerate(lines, 1):
            LINES[line](ours), LINES[line](plain)
            actual, expected = ([each * selected for each in (run.weight.grad, *run.kept)] for run in (ours, plain))
            rounding = 0.04 * float(torch.stack(expected).abs().max().clamp(min=4)) if name == "apollo" else 1e-4
            torch.testing.assert_close(actual, expected, atol=rounding, rtol=0, msg=f"{seed}: {lines[:count]}")


def give_to_another_tensor(grad):
    torch.zeros(SHAPE).data = grad.data


@pytest.mark.parametrize("name", ["column_adafactor", "apollo"])
@pytest.mark.parametrize(
    "use",
    [
        give_to_another_tensor,
        lambda grad: grad.share_memory_(),
        torch.from_dlpack,
        lambda grad: grad.storage(),
        lambda grad: grad.untyped_storage().float(),
        lambda grad: grad.apply_(abs),
        lambda grad: torch.empty(0).set_(grad),
    ],
)
def test_what_needs_its_memory_is_refused(name, use):
    run = Program(name)
    with pytest.raises(RuntimeError, match="memory"):
        use(run.weight.grad)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_only_before_each_backward_pass(build, set_to_none):
    """As in a GAN, whose generator's pass also adds to the discriminator's gradients. The selection moves meanwhile."""
    results = []
    for compact in (True, False):
        generator, critic = models.seeded(lambda: (nn.Linear(12, 12), nn.Linear(12, 10)))
        optimizers = {each: build(each, compact) for each in (critic, generator)}
        for step in range(8):
            for sign, optimizer in zip((1, -1), optimizers.values(), strict=True):
                optimizer.zero_grad(set_to_none)
                (sign * critic(generator(randn(4, 12, seed=step))).tanh().sum()).backward()
                optimizer.step()
        results.append([generator.weight, critic.weight])
    torch.testing.assert_close(*results)
