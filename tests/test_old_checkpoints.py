"""Checkpoints of every released format load whole, and continue as they did then.

`python tests/test_old_checkpoints.py` writes the files that the present format lacks. Never rewrite one.
"""

import pytest
import torch

from memopt_core import REGISTRY
from memopt_core.state.checkpoint import FORMAT_VERSION
from support import ROOT, assert_identical, small_options

FOLDER = ROOT / "tests" / "checkpoints"


def start(name, weights):
    params = {key: torch.nn.Parameter(value.clone()) for key, value in weights.items()}
    return params, REGISTRY[name].optimizer(params.items(), **small_options(name))


def train(params, optimizer, targets):
    for target in targets:
        optimizer.backward(
            sum((param - target[: param.numel()].view_as(param)).pow(4).sum() for param in params.values())
        )
        optimizer.step()
        optimizer.zero_grad()
    return {key: param.detach().clone() for key, param in params.items()}


def test_every_optimizer_has_one_in_the_present_format():
    assert {path.name.partition(".")[0] for path in FOLDER.glob(f"*.v{FORMAT_VERSION}.pt")} == set(REGISTRY)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_it_loads_and_continues(path):
    saved = torch.load(path, weights_only=True)
    params, optimizer = start(path.name.partition(".")[0], saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_identical(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    torch.testing.assert_close(train(params, optimizer, saved["targets"]), saved["later"], rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    for name in REGISTRY:
        if not (path := FOLDER / f"{name}.v{FORMAT_VERSION}.pt").exists():
            params, optimizer = start(name, {"layer.weight": torch.randn(6, 7), "layer.bias": torch.randn(6)})
            saved = {"weights": train(params, optimizer, torch.randn(4, 42)), "targets": torch.randn(2, 42)}
            torch.save(saved | {"optimizer": optimizer.state_dict()}, path)
            torch.save(torch.load(path) | {"later": train(params, optimizer, saved["targets"])}, path)
