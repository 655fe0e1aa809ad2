"""Any parameter and any gradient works, or is refused by name."""

import math

import pytest
import torch

from harness import as_parameters, loss_of, snapshot, train
from support import GPU, assert_identical, every_dtype, randn

ODD_SHAPES = [(), (1,), (0,), (0, 4), (5, 0), (1, 1), (1, 40), (3, 4, 5), (6, 3, 2, 2), (2, 3, 1, 2, 3)]


@every_dtype
def test_any_shape_trains(method, dtype):
    params, optimizer = method.start({f"p{index}": shape for index, shape in enumerate(ODD_SHAPES)}, dtype, lr=0.05)
    before = snapshot(params)
    for name, value in train(params, optimizer, 3).items():
        assert value.dtype == dtype
        assert value.isfinite().all()
        assert value.numel() <= 1 or not torch.equal(value, before[name]), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strides_do_not_matter(method, dtype):
    params = method.params({"conv": (6, 3, 2, 2), "matrix": (9, 7), "vector": (8,)}, dtype)
    values = snapshot(params)
    strided = {
        "conv": values["conv"].contiguous(memory_format=torch.channels_last),
        "matrix": values["matrix"].T.contiguous().T,
        "vector": values["vector"].repeat_interleave(2)[::2],
    }
    strided = {name: torch.nn.Parameter(value) for name, value in strided.items()}
    assert_identical(train(strided, method.build(strided), 3), train(params, method.build(params), 3))
    assert not any(param.is_contiguous() for param in strided.values())


def test_frozen_unfrozen_and_unused_parameters(method):
    params = method.params()
    params["tall.weight"].requires_grad_(False)
    optimizer, before = method.build(params, weight_decay=0.1), snapshot(params)
    assert torch.equal(train(params, optimizer, 2)["tall.weight"], before["tall.weight"])
    params["tall.weight"].requires_grad_(True)
    middle = snapshot(params)
    train({"tall.weight": params["tall.weight"]}, optimizer, 2)
    assert torch.equal(params["wide.weight"], middle["wide.weight"])
    assert not torch.equal(params["tall.weight"], before["tall.weight"])
    assert all(value.isfinite().all() for value in train(params, optimizer, 2).values())


def test_a_tied_weight_steps_once(auto):
    params = auto.params()
    tied = auto.build([*params.items(), ("again.weight", params["wide.weight"])])
    assert_identical(train(params, tied, 2), train(*auto.start(), 2))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_parameters_on_several_devices(auto):
    devices = ["cpu", "cuda:0", f"cuda:{torch.cuda.device_count() - 1}"]
    params = {
        name: torch.nn.Parameter(value.to(device))
        for (name, value), device in zip(snapshot(auto.params()).items(), devices, strict=True)
    }
    result = train(params, auto.build(params), 3)
    torch.testing.assert_close(result, train(*auto.start(), 3), rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("cause", ["gradient", "decay"])
def test_small_updates_survive_in_bf16(method, cause):
    options = {"block_size": 1024} if method.entry.takes("block_size") else {}
    options |= {"lr": 1e-3, "weight_decay": 0.2 * (cause == "decay")}
    size = 1 if cause == "gradient" else 1e-12 * method.entry.capabilities.streams  # streaming skips a zero gradient

    def moves(dtype):
        start = (1.25 + randn(64, 64).sigmoid() / 2).bfloat16()
        params = as_parameters({"weight": start.to(dtype)}, method.device)
        optimizer = method.build(params, **options)
        for _ in range(3):
            optimizer.backward(params["weight"].float().square().sum() * size / 4)
            optimizer.step()
            optimizer.zero_grad()
        return start.double() - params["weight"].double().cpu()

    options["lr"] *= 2**-8 / moves(torch.float32).abs().max().item()
    exact = moves(torch.float32)
    assert exact.mean() > 0
    assert exact.abs().max() < 1.5 * 2**-8  # so rounding to nearest would lose the steps
    assert moves(torch.bfloat16).mean().item() == pytest.approx(exact.mean().item(), rel=0.25)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_zero_tiny_rank_one_and_huge_gradients(method, size):
    params, optimizer = method.start()
    for _ in range(3):
        optimizer.backward(sum(param.sum() for param in params.values()) * size)
        optimizer.step()
        optimizer.zero_grad()
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert all(tensor.isfinite().all() for tensor in [*params.values(), *tensors])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_non_finite_gradient_crashes_nothing_and_is_not_hidden(method, poison):
    params, optimizer = method.start(log_every=4)
    for step in range(4):
        optimizer.backward(loss_of(params, step) * poison)
        optimizer.step()
        optimizer.zero_grad()
    if method.entry.capabilities.streams:  # which skips such a gradient, and counts it
        assert optimizer.stats()["skipped_gradients"] == 8
    else:
        assert not any(param.isfinite().all() for param in params.values())


def test_a_sparse_gradient_is_refused_before_anything_moves(method):
    params, optimizer = method.start_waiting()
    before = snapshot(params)
    params["wide.bias"].grad = torch.ones_like(params["wide.bias"])
    ids = torch.tensor([1], device=method.device)
    torch.nn.functional.embedding(ids, params["tall.weight"], sparse=True).sum().backward()
    with pytest.raises(TypeError, match=r"tall\.weight has a sparse gradient"):
        optimizer.step()
    assert_identical(snapshot(params), before)


def test_a_complex_parameter_is_refused(auto):
    with pytest.raises(TypeError, match=r"wide\.weight is torch\.complex64"):
        auto.start(dtype=torch.complex64)
