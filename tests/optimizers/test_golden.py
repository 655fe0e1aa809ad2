import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from memopt_core import REGISTRY
from support import ROOT, every_backend

FILES = sorted((ROOT / "tests" / "golden").glob("*.safetensors"))


@every_backend
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_reproduces_the_trajectory(path, backend, device):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path, device=device)
    params = {name: tensors[f"start/{name}"].clone().requires_grad_() for name in json.loads(metadata["order"])}
    options = json.loads(metadata["options"])
    optimizer = REGISTRY[metadata["optimizer"]].optimizer(params.items(), backend=backend, **options)
    for step in range(int(metadata["steps"])):
        if REGISTRY[metadata["optimizer"]].second_order:
            distances = {name: (param - tensors[f"c/{name}"]) ** 2 for name, param in params.items()}
            optimizer.backward(sum((tensors[f"a/{name}"] * d / 2 + d**2 / 4).sum() for name, d in distances.items()))
        else:
            for name, param in params.items():
                param.grad = tensors[f"grads/{name}"][step].clone()
        optimizer.step()
        optimizer.zero_grad()
    for name, param in params.items():
        start, final = tensors[f"start/{name}"], tensors[f"final/{name}"]
        assert (param - final).norm() <= 1e-3 * (final - start).norm(), name
