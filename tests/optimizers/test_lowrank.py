"""LDAdamW and DCT-AdamW against their rules in NumPy, and their error buffers."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch
import transformers

import models
from memopt_core import DCTAdamW, LDAdamW, OptionError, create_optimizer, state_bytes
from support import assert_identical, every_backend, randn, through_disk

LR, RANK = 0.01, 3


def adam(first, second, value, step, betas):
    first, second = betas[0] * first + (1 - betas[0]) * value, betas[1] * second + (1 - betas[1]) * value**2
    return first, second, first / (1 - betas[0] ** step) / (np.sqrt(second / (1 - betas[1] ** step)) + 1e-8)


def ldadamw_oracle(grads, svd, betas=(0.908, 0.99), rho=0.908):
    """The total change of a matrix with its basis on the left, forming every intermediate matrix."""
    error = change = basis = first = second = 0
    for step, grad in enumerate(grads, 1):
        summed, (c1, c2) = grad + error, (1 - beta ** (step - 1) for beta in betas)
        blend = summed if step == 1 else rho * basis @ first / c1 + (1 - rho) * summed
        new = np.linalg.svd(blend)[0][:, :RANK] if svd or step == 1 else np.linalg.qr(blend @ blend.T @ basis)[0]
        error = summed - new @ new.T @ summed
        if step > 1:
            moved = new.T @ basis @ first
            second = abs(c2 * ((new.T @ basis) ** 2 @ (second / c2 - (first / c1) ** 2) + (moved / c1) ** 2))
            error, first = error + betas[0] / (1 - betas[0]) * (basis @ first - new @ moved), moved
        basis = new
        first, second, direction = adam(first, second, basis.T @ summed, step, betas)
        change = change - LR * basis @ direction
    return change


def dct_oracle(grads, transform, gap):
    error = change = 0
    first = second = np.zeros_like(grads[0])
    for step, grad in enumerate(grads, 1):
        spectrum = transform.T @ (grad + error)
        if step == 1 or step % gap == 0:
            chosen = np.isin(np.arange(len(grad)), np.argsort(-abs(spectrum).sum(1))[:RANK])[:, None]
        error = transform @ (spectrum * ~chosen)
        first, second, direction = adam(first * chosen, second * chosen, spectrum * chosen, step, (0.9, 0.999))
        change = change - LR * transform @ direction
    return change


def total_change(kind, grads, **options):
    param = torch.zeros_like(grads[0]).requires_grad_()
    optimizer = kind([param], **{"lr": LR, "rank": RANK, "error_storage": "full"} | options)
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
        assert torch.equal(param.grad, grad)
    return param.detach()


@pytest.mark.parametrize("method", ["power_iteration", "svd", "svd_lowrank"])
@pytest.mark.parametrize(
    ("proj_type", "shape", "left"),
    [("std", (7, 11), True), ("std", (11, 7), False), ("reverse_std", (7, 11), False), ("reverse_std", (8, 8), True),
     ("left", (11, 7), True), ("right", (7, 11), False)],
)  # fmt: skip
def test_ldadamw_follows_the_rule(method, proj_type, shape, left):
    grads = randn(6, *shape).double()
    actual = total_change(LDAdamW, grads, proj_type=proj_type, proj_method=method)
    expected = ldadamw_oracle((grads if left else grads.mT).numpy(), svd=method != "power_iteration")
    np.testing.assert_allclose(actual if left else actual.T, expected, atol=1e-8)


def test_a_large_matrix_starts_without_a_full_svd(monkeypatch):
    shapes, svd = [], torch.linalg.svd
    monkeypatch.setattr(torch.linalg, "svd", lambda matrix, **more: shapes.append(matrix.shape) or svd(matrix, **more))
    grads = randn(1, 200, RANK).double() @ randn(RANK, 300, seed=1).double() + randn(1, 200, 300, seed=2)
    np.testing.assert_allclose(total_change(LDAdamW, grads), ldadamw_oracle(grads.numpy(), False), atol=1e-7)
    assert max(min(shape[-2:]) for shape in shapes) < 20


@every_backend
@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_the_power_iteration_neither_overflows_nor_vanishes(backend, device, shape, size):
    def projector(size):
        param = torch.zeros(shape, device=device, requires_grad=True)
        optimizer = LDAdamW([param], rank=RANK, rho=0, error_feedback=False, backend=backend)
        for grad in randn(2, *shape, device=device):
            param.grad = grad * size
            optimizer.step()
        return optimizer.state[param]["basis"].mT @ optimizer.state[param]["basis"]

    torch.testing.assert_close(projector(size), projector(1), rtol=0, atol=1e-4)


def test_a_zero_first_gradient_does_not_trap_the_subspace():
    grads = randn(4, 12, 20)
    grads[0], grads[:, :6] = 0, 0
    assert total_change(LDAdamW, grads)[6:].abs().mean() > LR / 10


@pytest.mark.parametrize("gap", [1, 3])
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize(
    ("proj", "sim_type"), [("dct", "matmul"), ("dct", "makhoul"), ("hdm", "matmul"), ("hadamard", "auto")]
)
@pytest.mark.parametrize("side", [11, 136])
def test_dct_adamw_follows_the_rule(side, proj, sim_type, left, gap):
    grads = randn(5, side, 150).double()
    blocks = [scipy.linalg.hadamard(size) / size**0.5 for size in {11: (8, 2, 1), 136: (128, 8)}[side]]
    transform = scipy.fft.dct(np.eye(side), norm="ortho") if proj == "dct" else scipy.linalg.block_diag(*blocks)
    actual = total_change(
        DCTAdamW, grads if left else grads.mT.contiguous(), proj=proj, sim_type=sim_type, update_proj_gap=gap
    )
    np.testing.assert_allclose(actual if left else actual.T, dct_oracle(grads.numpy(), transform, gap), atol=1e-9)


def test_layers_of_one_width_share_a_transform_that_is_counted():
    def size(widths):
        params = [torch.zeros(width, 300, requires_grad=True) for width in widths]
        optimizer = DCTAdamW(params, rank=1, error_feedback=False, sim_type="matmul")
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        return state_bytes(optimizer) - len(widths) * 4 * (2 * 300 + 1)

    assert size([20, 20, 30]) == 4 * (20**2 + 30**2)


@pytest.mark.parametrize("kind", [LDAdamW, DCTAdamW])
class TestBoth:
    def test_stacked_experts_are_separate_matrices(self, kind):
        grads = randn(4, 3, 9, 12).double()
        separately = torch.stack([total_change(kind, grads[:, expert]) for expert in range(3)])
        torch.testing.assert_close(total_change(kind, grads), separately)

    def test_int8_is_near_an_exact_buffer_and_far_from_none(self, kind):
        grads = randn(6, 40, 200) * torch.logspace(0, -2, 40)[:, None] + randn(40, 1, seed=1)
        exact = total_change(kind, grads)
        quantised, without = (
            total_change(kind, grads, error_storage="int8"),
            total_change(kind, grads, error_feedback=False),
        )
        assert (quantised - exact).norm() < 0.2 * (without - exact).norm()

    def test_nearly_all_of_a_mixture_of_experts_is_compressed(self, kind):
        config = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.MixtralForCausalLM(
            transformers.MixtralConfig(vocab_size=models.VOCABULARY, num_key_value_heads=2, **config)
        )
        for heads, share in ((False, 0.94), (True, 0.99)):
            optimizer = create_optimizer(kind.method, model, rank=4, compress_heads=heads)
            compressed = sum(member.param.numel() for member in optimizer.members() if member.compressed)
            assert share < compressed / model.num_parameters() < share + 0.02
        losses = []
        for _ in range(4):
            losses.append(model(**models.batch(0)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < losses[0]

    @pytest.mark.parametrize("set_to_none", [True, False])
    def test_the_error_in_the_gradient_survives_zero_grad_and_a_checkpoint(self, kind, set_to_none):
        def run(storage):
            layer = models.seeded(torch.nn.Linear, 12, 9).double()
            optimizer = kind(layer.parameters(), rank=RANK, error_storage=storage)
            for step in range(5):
                for part in range(2):
                    layer(randn(6, 12, seed=2 * step + part).double()).square().sum().backward()
                if storage == "grad" and step:
                    assert layer.weight.grad is optimizer.state[layer.weight]["error"]
                optimizer.step()
                layer.zero_grad(set_to_none)
                if step == 2:
                    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
            return layer.state_dict()

        torch.testing.assert_close(run("grad"), run("full"))

    @pytest.mark.parametrize("meddle", ["our clip", "torch's clip", "scaler", "discard"])
    def test_the_error_in_the_gradient_refuses_meddling(self, kind, meddle):
        layer = torch.nn.Linear(12, 9)
        optimizer, before = kind(layer.parameters(), rank=RANK, error_storage="grad"), layer.weight.clone()
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(layer(randn(6, 12)).sum()).backward()
        actions = {
            "our clip": lambda: optimizer.clip_grad_norm_(1.0),
            "torch's clip": lambda: torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0),
            "scaler": lambda: scaler.unscale_(optimizer),
            "discard": lambda: (layer.zero_grad(), layer(randn(6, 12)).sum().backward()),
        }
        with pytest.raises((OptionError, RuntimeError), match="error_storage='grad'"):
            actions[meddle](), optimizer.step()
        assert_identical(layer.weight, before)

    def test_a_rank_that_a_matrix_cannot_have(self, kind):
        matrix = torch.ones(4, 50, requires_grad=True)
        assert kind([matrix], rank=4).param_groups[0]["compressed"] == [False]
        assert kind([{"params": [matrix], "enable_lowrank": True}], rank=4).param_groups[0]["compressed"] == [True]
        with pytest.raises(OptionError, match="cannot have rank 5"):
            kind([{"params": [matrix], "enable_lowrank": True, "rank": 5}])


def test_the_authors_groups():
    params = [torch.ones(20, 20, requires_grad=True) for _ in range(2)]
    groups = [
        {"params": params[:1], "enable_lowrank": False},
        {"params": params[1:], "enable_lowrank": True, "beta2": 0.5},
    ]
    first, second = LDAdamW(groups, 1e-3, betas=(0.9, 0.99), rank=8, rho=0.9).param_groups
    assert (first["compressed"], second["compressed"], second["betas"]) == ([False], [True], (0.9, 0.5))


@every_backend
@pytest.mark.parametrize("shape", [(11, 40), (40, 12)])
def test_the_fft_picks_the_same_vectors_on_every_back_end(backend, device, shape):
    grads = randn(3, *shape, device=device)
    by_fft = total_change(DCTAdamW, grads, sim_type="makhoul", backend=backend)
    torch.testing.assert_close(by_fft, total_change(DCTAdamW, grads, sim_type="matmul", backend="torch"))


@pytest.mark.parametrize(("gap", "feedback"), [(1, True), (10, False), (10, True)])
def test_a_long_gap_with_error_feedback_gets_a_warning(gap, feedback, caplog):
    DCTAdamW([randn(9, 9).requires_grad_() for _ in range(2)], rank=2, update_proj_gap=gap, error_feedback=feedback)
    assert caplog.text.count("update_proj_gap=1,") == (gap > 1 and feedback)
