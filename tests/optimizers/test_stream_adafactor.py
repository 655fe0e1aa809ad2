"""StreamAdafactor's rule against an oracle in NumPy, and its store in plain loops."""

import copy
import io
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import models
from memopt_core import ColumnAdafactor, OptionError, RetryingScaler, StreamAdafactor, create_optimizer, state_bytes
from support import assert_identical, compiled_backends, every_backend, randn, through_disk


def oracle(weights, gradients, lr, passes, beta2=0.999, weight_decay=0.0, eps=1e-8, rms=None):
    """The manual's rule for one matrix, all of whose columns train."""
    scale = np.clip(0.01 * (rms or np.sqrt((weights**2).mean())) / lr, 1, 1.5)
    w, beta, rho, count = weights.copy(), beta2 ** (1 / passes), 0.0, 0
    r, c = np.zeros(len(w)), np.zeros(w.shape[1])
    for g in gradients:
        norm = np.linalg.norm(g)
        if not 0 < norm < np.inf:
            continue
        g, count = g * (min(1, 2 * rho / norm) if count else 1), count + 1
        rho += max(0.02, 1 / count) * (np.linalg.norm(g) - rho)
        r, c = beta * r + (1 - beta) * (g * g).mean(1), beta * c + (1 - beta) * (g * g).mean(0)
        u = g / (np.sqrt(np.outer(r / (1 - beta**count), c / c.mean())) + eps)
        u /= np.maximum(1, np.sqrt((u * u).mean(1, keepdims=True)) / 2)
        u /= np.maximum(1, np.sqrt(c / np.sort(c)[(len(c) - 1) // 2]))
        w = w * (1 - lr * weight_decay / passes) - lr / math.sqrt(passes) * scale * u
    return w


def stream(layer, optimizer, gradients):
    for number, grad in enumerate(gradients, 1):
        layer.weight.backward(grad.to(layer.weight))
        if number % optimizer.defaults["accumulation_steps"] == 0 or number == len(gradients):
            optimizer.step()
            optimizer.zero_grad()
    return layer.weight.detach().clone()


@every_backend
@pytest.mark.parametrize(("sides", "transposed"), [((130, 24), False), ((7, 5), False), ((9, 130), True)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_it_follows_the_oracle_through_spikes_gaps_and_a_short_last_step(backend, device, sides, transposed):
    layer = models.seeded(lambda: Conv1D(*sides) if transposed else nn.Linear(*sides[::-1])).to(device)
    sizes = [0, 1, 1.5, 1000, math.inf, 1, math.nan, 0.5]
    grads = [randn(*sides, seed=seed) * randn(sides[1]).exp() * size for seed, size in enumerate(sizes)]
    as_rule = (lambda matrix: matrix.T) if transposed else (lambda matrix: matrix)
    start = as_rule(layer.weight.detach().double().cpu()).numpy()
    expected = oracle(start, [grad.double().numpy() for grad in grads], 0.01, 3, 0.9, 0.5)

    options = {"accumulation_steps": 3, "betas": (0.9, 0.9), "weight_decay": 0.5, "log_every": 1, "backend": backend}
    optimizer = create_optimizer("stream_adafactor", layer, 0.01, **options)
    found = as_rule(stream(layer, optimizer, list(map(as_rule, grads))))
    torch.testing.assert_close(found.cpu(), torch.tensor(expected).float(), rtol=1e-4, atol=1e-6)
    stats = optimizer.stats()
    assert (stats["step"], stats["skipped_gradients"], stats["clipped_share"]) == (3, 3, 1 / 8)


@pytest.mark.parametrize(("lr", "scale"), [(2e-5, 1.5), (1.6e-4, 1.25), (1e-3, 1)])
def test_a_low_rate_gets_the_gain_and_a_high_one_does_not(lr, scale):
    layer = nn.Linear(16, 8, bias=False).double()
    layer.weight.data.fill_(0.02)
    found = stream(layer, create_optimizer("stream_adafactor", layer, lr), [torch.ones(8, 16)])
    torch.testing.assert_close(0.02 - found, torch.full_like(found, scale * lr), rtol=1e-5, atol=0)


def test_the_running_mean_forgets():
    layer = models.seeded(nn.Linear, 8, 6).double()
    grads = [randn(6, 8, seed=seed).double() * (1 if seed < 60 else 50) for seed in range(90)]
    expected = oracle(layer.weight.detach().numpy(), [grad.numpy() for grad in grads], 0.01, 1)
    found = stream(layer, create_optimizer("stream_adafactor", layer, 0.01, backend="torch"), grads)
    torch.testing.assert_close(found, torch.tensor(expected))


@pytest.mark.parametrize("options", [{"density": 0.25}, {"density": 1, "lr_scale": 1}])
def test_with_one_steady_pass_it_is_column_adafactor(options):
    def run(name):
        model = models.seeded(models.llama, tie_word_embeddings=True)
        optimizer = create_optimizer(name, model, 1e-3, weight_decay=0.1, compact_grads=True, **options)
        return train(model, optimizer, 3)

    torch.testing.assert_close(run("stream_adafactor"), run("column_adafactor"), rtol=1e-4, atol=1e-5)


class Experts(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.weight = nn.Parameter(randn(count, 16, 8))


@every_backend
def test_each_expert_has_its_own_past_and_an_idle_one_is_left_alone(backend, device):
    layer, grads = Experts().to(device), [randn(3, 16, 8, seed=seed) for seed in range(3)]
    grads[1][0] *= 100
    for grad in grads:
        grad[2] = 0
    start = layer.weight.detach().double().cpu().numpy()
    optimizer = create_optimizer("stream_adafactor", layer, 0.01, weight_decay=1, backend=backend)
    found = stream(layer, optimizer, grads).cpu()
    for index in range(3):
        own = [grad[index].double().numpy() for grad in grads]
        expected = oracle(start[index], own, 0.01, 1, weight_decay=1, rms=np.sqrt((start**2).mean()))
        torch.testing.assert_close(found[index], torch.tensor(expected).float(), rtol=1e-4, atol=1e-6)


LAYERS = {
    "linear": lambda: nn.Linear(72, 130),
    "odd": lambda: nn.Linear(13, 5),
    "transposed": lambda: Conv1D(136, 16),
    "convolution": lambda: nn.Conv2d(16, 15, 3),
}


@compiled_backends
@pytest.mark.parametrize(
    ("layer", "density", "bits"),
    [
        *((layer, 1, 2) for layer in LAYERS),
        *(("linear", 0.3, bits) for bits in (0, 1, 4)),
        ("transposed", 0.5, 4),
    ],
)
def test_the_kernels_keep_the_same_extra_bits_as_torch(backend, device, layer, density, bits):
    def run(kernels):
        module = models.seeded(LAYERS[layer]).to(device, torch.bfloat16)
        options = {"density": density, "extra_bits": bits, "accumulation_steps": 2, "backend": kernels}
        optimizer = create_optimizer("stream_adafactor", module, 1e-4, **options)
        weights = stream(module, optimizer, [randn(*module.weight.shape, seed=seed) for seed in range(3)])
        return weights, optimizer.state[module.weight].get("low_bits", weights)

    for found, expected in zip(run(backend), run("torch"), strict=True):
        assert (found != expected).float().mean() < 0.01  # the order of a sum may tip a rounding


def test_each_extra_bit_halves_the_rounding_noise_for_an_eighth_of_a_byte():
    def run(dtype, bits=0):
        layer = nn.Linear(64, 64, bias=False)
        layer.weight.data = (1 + randn(64, 64).sigmoid() * 0.8 + 0.1).bfloat16().to(dtype)
        optimizer = create_optimizer("stream_adafactor", layer, 4e-4, accumulation_steps=4, extra_bits=bits)
        grads = [randn(64, 64, seed=seed).bfloat16() + 0.25 for seed in range(2000)]
        return stream(layer, optimizer, grads).float(), state_bytes(optimizer)

    (exact, size), visible = run(torch.float32), 2**-14 / 6  # the variance of the first dither and the last rounding
    runs = {bits: run(torch.bfloat16, bits) for bits in (0, 1, 2)}
    plain = float((runs[0][0] - exact).var())
    for bits, (weights, own_size) in runs.items():
        assert abs((weights - exact).mean()) < 2**-8
        assert float((weights - exact).var()) - visible * bool(bits) == pytest.approx(plain / 2**bits, rel=0.15)
        assert own_size - size == 64 * 64 * bits / 8
    with pytest.raises(OptionError, match="0, 1, 2, 4 or 8"):
        run(torch.bfloat16, 3)


@every_backend
def test_extra_bits_do_not_spoil_a_weight_that_was_set_to_zero(backend, device):
    layer = models.seeded(nn.Linear, 16, 16).to(device, torch.bfloat16)
    optimizer = create_optimizer("stream_adafactor", layer, 1e-4, backend=backend)
    stream(layer, optimizer, [randn(16, 16)])
    layer.weight.data.zero_()
    optimizer.set_options(lr=0)
    assert not stream(layer, optimizer, [randn(16, 16)]).any()


def start(make=models.llama, passes=2, **options):
    model = models.seeded(make, tie_word_embeddings=True).train()
    return model, create_optimizer("stream_adafactor", model, 1e-3, accumulation_steps=passes, **options)


def backward(model, seed, factor=1):
    (model(**models.batch(seed)).loss * factor).backward()


def train(model, optimizer, steps, before_step=lambda: None, first=0):
    passes = optimizer.defaults.get("accumulation_steps", 1)
    for step in range(first, steps):
        for number in range(passes):
            backward(model, step * passes + number)
        before_step()
        optimizer.step()
        model.zero_grad()
    return copy.deepcopy(model.state_dict())


def matrices(state):
    return {name: value.clone() for name, value in state.items() if value.dim() > 1}


@pytest.mark.parametrize("options", [{}, {"density": 0.5}, {"density": 0.5, "compact_grads": True}])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant, options):
    model, optimizer = start(**options)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    torch.testing.assert_close(train(model, optimizer, 2), train(*start(**options), 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_is_exact(dtype):
    model, optimizer = start(lambda **more: models.llama(**more).to(dtype))
    twin, resumed = start(lambda **more: models.llama(**more).to(dtype))
    twin.load_state_dict(train(model, optimizer, 2))
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert_identical(train(twin, resumed, 4, first=2), train(model, optimizer, 4, first=2))


@pytest.mark.parametrize(("before", "after"), [(1, 8), (8, 1)])
def test_after_a_resume_with_other_micro_batches_the_steps_have_their_usual_size(before, after, caplog):
    def steps(passes, saved=None):
        layer = models.seeded(nn.Linear, 32, 48, bias=False)
        optimizer = StreamAdafactor(layer.parameters(), 1e-3, accumulation_steps=passes)
        saved and optimizer.load_state_dict(saved)
        first, rows = layer.weight.detach().clone(), randn(160, 48, 32, seed=passes) / 8
        moved = stream(layer, optimizer, rows.view(20 * passes, -1, 48, 32).sum(1)) - first
        return float(moved.norm()), optimizer.state_dict()

    assert steps(after, steps(before)[1])[0] == pytest.approx(steps(after)[0], rel=1e-3)
    assert caplog.text.count("start anew") == caplog.text.count(f"from {before} to {after}") == 1


def test_multiplying_a_gradient_by_zero_is_refused_like_clearing_it():
    model, optimizer = start(passes=1)
    backward(model, 0)
    model.lm_head.weight.grad.mul_(0)
    with pytest.raises(RuntimeError, match="has already moved"):
        optimizer.step()


@pytest.mark.parametrize("announces", [False, True])
def test_a_loop_in_eval_mode_is_warned_unless_it_announces_its_passes(announces, caplog):
    model, optimizer = start(passes=1)
    loss = model.eval()(**models.batch(0)).loss
    optimizer.backward(loss) if announces else loss.backward()
    optimizer.step()
    assert ("trains in eval mode" in caplog.text) != announces
    before = matrices(model.state_dict())
    backward(model, 1)
    assert torch.equal(before["lm_head.weight"], model.lm_head.weight) == announces


def test_a_pass_too_many_is_refused_before_it_moves_a_matrix():
    model, optimizer = start()
    backward(model, 0), backward(model, 1)
    before = matrices(model.state_dict())
    with pytest.raises(RuntimeError, match=r"backward pass 3 since the last step.*accumulation_steps=2"):
        backward(model, 2)
    assert_identical(matrices(model.state_dict()), before)
    optimizer.step()
    assert optimizer.steps_taken == 1


@pytest.mark.parametrize("foreach", [False, True])
def test_stock_clipping_reports_the_norm_and_leaves_the_matrices_to_the_rule(foreach):
    (model, optimizer), squares = start(), 0
    for seed in range(2):
        loss = model(**models.batch(seed)).loss
        grads = torch.autograd.grad(loss, [param for param in model.parameters() if param.dim() > 1], retain_graph=True)
        squares += sum(grad.square().sum() for grad in grads)
        loss.backward()
    squares += sum(param.grad.square().sum() for param in model.parameters() if param.dim() == 1)
    assert float(optimizer.grad_norm()) == pytest.approx(math.sqrt(squares), rel=1e-5)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=foreach)
    assert float(norm) == pytest.approx(math.sqrt(squares), rel=1e-5)
    nn.utils.clip_grad_value_(model.parameters(), 1, foreach=foreach)
    assert float(optimizer.grad_norm()) == pytest.approx(1e-3, rel=1e-3)
    optimizer.step()
    assert_identical(matrices(model.state_dict()), matrices(train(*start(), 1)))


@every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_step_of_nans_changes_no_weight(backend, device):
    layer = models.seeded(nn.Linear, 8, 8).to(device)
    optimizer = create_optimizer("stream_adafactor", layer, backend=backend)
    for factor in (1, math.nan):
        before = copy.deepcopy(layer.state_dict())
        (layer(randn(2, 8, device=device)).sum() * factor).backward()
        norm = optimizer.clip_grad_norm_(1)
        optimizer.step()
        optimizer.zero_grad()
    assert norm.isnan()
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize("clear", ["model", "optimizer"])
def test_a_loss_scaler_lowers_its_scale_and_no_change_of_scale_is_a_spike(clear, caplog):
    model, optimizer = start(log_every=1)
    scaler, seeds = torch.amp.GradScaler("cpu", 1024.0, growth_factor=64.0, growth_interval=1), iter(range(6))
    for factor in (1, math.inf, 1, 1):
        for _ in range(2):
            scaler.scale(model(**models.batch(next(seeds) if factor == 1 else 9)).loss * factor).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        {"model": model, "optimizer": optimizer}[clear].zero_grad()
    assert scaler.get_scale() == 1024 * 64**3 / 2
    assert "no step()" not in caplog.text
    torch.testing.assert_close(model.state_dict(), train(*start(), 3))


def test_the_retrying_scaler_says_its_scale():
    (model, optimizer), scaler = start(passes=1), RetryingScaler(growth_interval=1)
    for step in range(4):
        scaler.accumulate(optimizer, lambda scale, step=step: backward(model, step, scale))
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), train(*start(passes=1), 4))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("reentrant", [None, True])
def test_after_a_failed_pass_the_model_is_saved_and_training_goes_on(error, reentrant):
    def fail(_):
        raise error

    model, optimizer = start()
    if reentrant:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    backward(model, 0)
    with model.model.layers[0].input_layernorm.weight.register_hook(fail), pytest.raises(error):
        backward(model, 1)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    torch.save((model.state_dict(), optimizer.state_dict()), io.BytesIO())
    optimizer.zero_grad()
    assert all(value.isfinite().all() for value in train(model, optimizer, 2).values())


def test_a_saliency_map_moves_nothing_and_is_reported(caplog):
    (model, optimizer), (twin, undisturbed) = start(), start()
    before = train(model, optimizer, 1)
    backward(model.eval(), 7)
    assert_identical(model.state_dict(), before)
    assert "outside training" in caplog.text
    model.train()
    assert_identical(train(model, optimizer, 2, first=1), train(twin, undisturbed, 2))

    backward(model.eval(), 7)
    with pytest.raises(RuntimeError, match=r"none of this step's backward passes.*optimizer.backward"):
        optimizer.step()
    optimizer.backward(model(**models.batch(0)).loss)
    assert not torch.equal(model.lm_head.weight, twin.lm_head.weight)


@pytest.mark.parametrize("clear", ["model", "optimizer"])
def test_passes_that_no_step_follows_are_reported(clear, caplog):
    model, optimizer = start()
    backward(model, 0)
    {"model": model, "optimizer": optimizer}[clear].zero_grad()
    train(model, optimizer, 1)
    assert "no step() followed" in caplog.text


@pytest.mark.parametrize("holds_state_dict", [False, True])
def test_gradients_are_freed_as_they_come(holds_state_dict):
    model, seen, alive = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(6))), [], []
    _held = holds_state_dict and model.state_dict()
    for param in model.parameters():
        param.register_hook(lambda _: alive.append(sum(earlier() is not None for earlier in seen)))
        param.register_post_accumulate_grad_hook(lambda param: seen.append(weakref.ref(param.grad.untyped_storage())))
    _optimizer = create_optimizer("stream_adafactor", model, accumulation_steps=2)
    for _ in range(2):
        model(randn(2, 16)).sum().backward()
    assert (len(alive), max(alive)) == (12, holds_state_dict)
    assert all(each() is None for each in seen)


def test_a_weight_whose_alias_is_read_later_waits_for_the_end_of_the_pass():
    def run(recomputes):
        layer = models.seeded(nn.Linear, 16, 16)
        _optimizer = create_optimizer("stream_adafactor", layer, 0.1)
        inputs, alias = randn(4, 16).requires_grad_(), layer.weight.data

        def block(inputs):
            return (inputs @ (alias if recomputes else alias.clone())).tanh()

        layer(checkpoint(block, inputs, use_reentrant=False) if recomputes else block(inputs)).sum().backward()
        return inputs.grad, layer.weight

    assert_identical(run(True), run(False))


def test_a_shared_layer_under_reentrant_checkpointing_is_refused():
    layer = nn.Linear(4, 4)
    _optimizer, hidden = StreamAdafactor(layer.parameters(), accumulation_steps=2), randn(2, 4).requires_grad_()
    for _ in range(2):
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"Reading a weight that has stepped|use_reentrant=False"):
        hidden.sum().backward()


def test_a_newer_optimizer_takes_over():
    (model, _older), (twin, _) = start(), start()
    _.remove_hooks()
    assert_identical(*(train(each, ColumnAdafactor(each.named_parameters()), 2) for each in (model, twin)))


def test_weights_that_were_cut_from_one_tensor_train_like_any():
    """Transformers loads a fused projection so."""

    def trained(cut):
        model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
        for layer, piece in zip(model, randn(64, 16).chunk(4), strict=True):
            layer.weight = nn.Parameter(cut(piece))
        optimizer = create_optimizer("stream_adafactor", model, 1e-3)
        model(randn(4, 16)).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    assert_identical(trained(torch.Tensor.detach), trained(torch.Tensor.clone))
