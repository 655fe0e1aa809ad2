from dataclasses import dataclass, replace

import torch

from memopt_core.registry import capabilities_of
from support import ENTRIES, randn, small_options

SHAPES = {"wide.weight": (9, 14), "wide.bias": (9,), "tall.weight": (12, 7)}


@dataclass
class Method:
    name: str
    device: str
    options: dict
    kind: type | None = None  # in place of the entry's own class

    @property
    def entry(self):
        return replace(ENTRIES[self.name], optimizer=self.kind) if self.kind else ENTRIES[self.name]

    def params(self, shapes=SHAPES, dtype=torch.float32):
        return {
            name: torch.nn.Parameter(randn(*shape, seed=index, dtype=dtype, device=self.device))
            for index, (name, shape) in enumerate(shapes.items())
        }

    def build(self, params, **options):
        params = list(params.items()) if isinstance(params, dict) else params
        return self.entry.optimizer(params, **small_options(self.name, **self.options | options))

    def start_waiting(self):
        params, optimizer = self.start()
        return params, waiting_for_the_step(optimizer)

    def start(self, shapes=SHAPES, dtype=torch.float32, **options):
        params = self.params(shapes, dtype)
        return params, self.build(params, **options)


def loss_of(params, step):
    """Curved, and different at each step. Each parameter's term depends on that parameter alone."""
    terms = []
    for param in params.values():
        target = randn(*param.shape, seed=100 + step, device=param.device)
        terms.append(((param.to(torch.promote_types(param.dtype, torch.float32)) - target) ** 2).sum().cpu())
    return sum(terms)


def train(params, optimizer, steps):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.backward(loss_of(params, step))
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(params)


def snapshot(params):
    return {name: param.detach().clone() for name, param in params.items()}


def as_parameters(values, device=None):
    return {name: torch.nn.Parameter(value.to(device, copy=True)) for name, value in values.items()}


def waiting_for_the_step(optimizer):
    """Make a streaming method hold its gradients as the others do, for a test of what lies between pass and step."""
    if capabilities_of(optimizer).streams:
        optimizer.remove_hooks()
    return optimizer
