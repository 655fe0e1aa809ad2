"""Runs on a release, and pickles each optimizer with its model, together with where two more steps take them."""

import sys

import torch

import memopt_core
from memopt_core import REGISTRY, LocalOptimizer, create_optimizer


def train(model, optimizer):
    for step in range(2):
        optimizer.backward(model(torch.arange(36.0).view(3, 12).add(step).sin()).square().sum())
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.clone() for name, value in model.state_dict().items()}


if __name__ == "__main__":
    assert memopt_core.__file__.startswith(sys.argv[1])
    for name in [*REGISTRY, "compact", "wrapper"]:
        # No narrower, since ColumnAdam's scale for narrow tensors was wrong in 0.2.
        model = torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.Tanh(), torch.nn.Linear(20, 20))
        if name == "wrapper":
            optimizer = LocalOptimizer(torch.optim.AdamW(model.parameters()), 0, 9)
        else:
            options = {"compact": {"compact_grads": True}, "sparse_mfac": {"m": 4}}.get(name, {})
            optimizer = create_optimizer(name.replace("compact", "nanoadam"), model, backend="torch", **options)
        train(model, optimizer)
        torch.save((model, optimizer), f"{sys.argv[1]}/{name}.pickled")
        torch.save(train(model, optimizer), f"{sys.argv[1]}/{name}.later")
