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
        for name, param in params.items():
            param.grad = tensors[f"grads/{name}"][step].clone()
        optimizer.step()
    for name, param in params.items():
        start, final = tensors[f"start/{name}"], tensors[f"final/{name}"]
        assert (param - final).norm() <= 1e-3 * (final - start).norm(), name
