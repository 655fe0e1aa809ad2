"""Every method honours `torch.use_deterministic_algorithms`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import models
from memopt_core import REGISTRY, create_optimizer
from support import GPU, assert_identical, small_options

# On CUDA these have no deterministic form, and raise. torch itself replaces `index_add_` and the like.
WITHOUT_ONE = {"median", "nanmedian", "kthvalue", "histc", "bincount", "put_", "put", "cumsum", "scatter_reduce"}


class FloatOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def trained(name, backend, device="cpu"):
    model = models.seeded(models.llama, tie_word_embeddings=True, attn_implementation="eager").to(device)
    options = {"backend": backend} if REGISTRY[name].takes("backend") else {}
    options |= {"compact_grads": True} if REGISTRY[name].capabilities.compact else {}
    optimizer = create_optimizer(name, model, **small_options(name, **options))
    for step in range(4):
        optimizer.backward(model(models.batch(step)["input_ids"].to(device)).logits.sin().mean())
        optimizer.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", REGISTRY)
def test_the_mode_changes_nothing_on_a_cpu_and_repeats_on_a_gpu(name, deterministic):
    """The mode also fills new memory with NaN, which shows any read of it."""
    usual = trained(name, "auto")
    deterministic()
    assert_identical(trained(name, "auto"), usual)
    if GPU:
        assert_identical(trained(name, "auto", "cuda"), trained(name, "auto", "cuda"))
    with FloatOperations() as operations:
        trained(name, "torch")
    assert "mm" in operations.names
    assert not operations.names & WITHOUT_ONE
