import pytest
import torch
from torch import nn

import models
from memopt_core import AdaHessian, create_optimizer, state_bytes
from processes import run_script
from support import assert_identical, every_backend, randn

INPUTS, TARGETS = randn(6, 3).double(), randn(6, 2, seed=1).double()


def network():
    return models.seeded(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))).double()


def loss_of(model, rows=slice(None)):
    return (model(INPUTS[rows]) - TARGETS[rows]).square().mean()


def signed_estimate(optimizer):
    return torch.cat([estimate.flatten() for estimate in optimizer.store.held_gradients()])


def test_the_mean_estimate_approaches_the_explicit_diagonal():
    model = network()
    shapes = {name: param.shape for name, param in model.named_parameters()}

    def flat_loss(vector):
        parts = vector.split([shape.numel() for shape in shapes.values()])
        params = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        return loss_of(lambda inputs: torch.func.functional_call(model, params, inputs))

    diagonal = torch.autograd.functional.hessian(
        flat_loss, nn.utils.parameters_to_vector(model.parameters())
    ).diagonal()
    optimizer, estimates = AdaHessian(model.parameters(), lr=0), []
    for _ in range(1500):
        optimizer.backward(loss_of(model))
        estimates.append(signed_estimate(optimizer))
        optimizer.step()
        optimizer.zero_grad()
    errors = [(torch.stack(estimates[:count]).mean(0) - diagonal).norm() / diagonal.norm() for count in (1, 1500)]
    assert errors[0] > 0.5
    assert errors[1] < 0.06


def test_one_batch_three_micro_batches_and_two_ranks_agree(tmp_path):
    def estimate(parts):
        model = network()
        optimizer = AdaHessian(model.parameters())
        for part in range(parts):
            optimizer.backward(loss_of(model, slice(part, None, parts)) / parts)
        return signed_estimate(optimizer)

    torch.testing.assert_close(estimate(3), estimate(1))
    run_script(__file__, tmp_path, processes=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), estimate(1))


@every_backend
@pytest.mark.parametrize(("shape", "run"), [((5, 7), 4), ((3, 2, 3, 3), 9), ((9,), 1)])
@pytest.mark.parametrize("power", [0.0, 0.5, 1.0])
def test_block_averages_power_and_interval(backend, device, shape, run, power):
    expected, curvature = randn(*shape).double().flatten(), randn(*shape, seed=1).double().flatten()
    param = expected.view(shape).to(device, copy=True).requires_grad_()
    optimizer = AdaHessian(
        [param], 0.01, block_length=4, hessian_power=power, hessian_interval=2, min_curvature=0, backend=backend
    )
    first = second = 0
    for step in range(1, 5):
        optimizer.backward((curvature.to(device) * param.flatten() ** 4).sum() / 12)
        optimizer.step()
        optimizer.zero_grad()
        first = 0.9 * first + 0.1 * curvature * expected**3 / 3
        if step % 2:
            means = [part.mean().expand(len(part)) for part in (curvature * expected**2).abs().split(run)]
            second = 0.999 * second + 0.001 * torch.cat(means) ** 2
        root = (second / (1 - 0.999 ** ((step + 1) // 2))).sqrt()
        expected = expected - 0.01 * first / (1 - 0.9**step) / (root**power + 1e-8)
    torch.testing.assert_close(param.detach().cpu().flatten(), expected)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("way", ["create_graph", "positional", "keyword", "autograd.grad"])
def test_the_authors_ways_of_calling_it(way):
    ours, theirs = network(), network()
    reference, optimizer = AdaHessian(ours.parameters()), AdaHessian(theirs.parameters())
    for _ in range(2):
        reference.backward(loss_of(ours))
        reference.step()
        if way == "autograd.grad":
            optimizer.step(torch.autograd.grad(loss_of(theirs), theirs.parameters(), create_graph=True))
        else:
            loss_of(theirs).backward(create_graph=True)
            grads = [param.grad + 0 for param in theirs.parameters()]
            optimizer.step(*([grads] if way == "positional" else []), **({"gradsH": grads} if way == "keyword" else {}))
        assert not any(param.grad.requires_grad for param in theirs.parameters())
        ours.zero_grad(), theirs.zero_grad()
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict())


@pytest.mark.parametrize("after_a_proper_one", [False, True])
def test_a_plain_backward_pass_is_told_what_to_call(after_a_proper_one):
    model = network()
    optimizer = AdaHessian(model.parameters())
    if after_a_proper_one:
        optimizer.backward(loss_of(model))
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()


def test_backward_leaves_what_a_plain_one_would():
    """Gradients for other optimizers' parameters, hooks applied once, and a freed graph."""
    model, plain = network(), network()
    for each in (model, plain):
        each[0].weight.register_hook(lambda grad: 3 * grad)
    optimizer, loss = AdaHessian([*model[0].parameters(), torch.ones(2, requires_grad=True)]), loss_of(model)
    optimizer.backward(loss)
    loss_of(plain).backward()
    assert_identical([param.grad for param in model.parameters()], [param.grad for param in plain.parameters()])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_clipping_scales_the_gradient_and_not_the_curvature():
    model = network()
    optimizer = AdaHessian(model.parameters())
    optimizer.backward(loss_of(model))
    before = signed_estimate(optimizer)
    assert optimizer.clip_grad_norm_(1e-3) > 0.1
    assert torch.equal(signed_estimate(optimizer), before)
    optimizer.scale_gradients_(0.5)
    assert torch.equal(signed_estimate(optimizer), before / 2)


def test_fused_attention_is_avoided_or_explained():
    model = models.llama()
    with pytest.raises(RuntimeError, match="create_optimizer"):
        AdaHessian(model.parameters()).backward(model(**models.batch(0)).loss)
    optimizer = create_optimizer("adahessian", model)
    optimizer.backward(model(**models.batch(0)).loss)
    assert signed_estimate(optimizer).norm() > 0
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_fused_loss_is_explained():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            return inputs.sum()

        @staticmethod
        def backward(context, grad):
            return torch.mul(grad, 2, out=torch.empty_like(grad)).expand(6, 2)

    model = network()
    with pytest.raises(RuntimeError, match="compute_loss_func"):
        AdaHessian(model.parameters()).backward(Fused.apply(model(INPUTS)).square())


def custom_square(backward, keeps_ready=True):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            context.save_for_backward(inputs, 2 * inputs if keeps_ready else None)
            return inputs.square()

        @staticmethod
        def backward(context, grad):
            return backward(grad, *context.saved_tensors)

    return Custom.apply


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "backward",
    [
        lambda grad, inputs, ready: ready / 12,  # as Liger's loss does
        lambda grad, inputs, ready: grad * ready,
        lambda grad, inputs, ready: grad * (ready / 2 + inputs),
        lambda grad, inputs, ready: grad * 2 * inputs.detach(),
        lambda grad, inputs, ready: grad.detach() * 2 * inputs,
        lambda grad, inputs, ready: torch.from_numpy((grad * ready).detach().numpy()),
    ],
)
def test_an_operation_whose_backward_pass_carries_no_graph_is_refused(backward, last):
    model = network()
    outputs = custom_square(backward)(model(INPUTS))
    with pytest.raises(RuntimeError, match="CustomBackward carries no graph"):
        AdaHessian(model.parameters()).backward((outputs if last else outputs.sin()).mean())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_it_is_refused_in_the_users_own_pass_too():
    model = network()
    model.register_forward_hook(lambda _, args, out: custom_square(lambda grad, inputs, ready: ready)(out).sum())
    _optimizer = create_optimizer("adahessian", model)
    with pytest.raises(RuntimeError, match="carries no graph"):
        model(INPUTS).backward(create_graph=True)


def test_custom_operations_with_a_graph_are_right():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda context, inputs: -inputs)
        backward = staticmethod(lambda context, grad: -grad)

    def estimate(square, negate):
        optimizer = AdaHessian((model := network()).parameters())
        optimizer.backward(negate(square(negate(model(INPUTS))).sin().mean()))
        return signed_estimate(optimizer)

    differentiable = custom_square(lambda grad, inputs, ready: 2 * grad * inputs, keeps_ready=False)
    torch.testing.assert_close(estimate(differentiable, Reversal.apply), estimate(torch.square, torch.neg))


def test_a_loss_that_runs_its_own_backward_pass_is_refused():
    model = network()
    optimizer, outputs = AdaHessian(model.parameters()), model(INPUTS)
    loss = (cached := outputs.detach().requires_grad_()).square().sum()
    loss.register_hook(lambda _: outputs.backward(2 * cached.detach()))
    optimizer.backward(loss)
    with pytest.raises(RuntimeError, match="passes of its own"):
        optimizer.step()


def test_state_per_weight():
    layer = nn.Linear(256, 256)
    optimizer = AdaHessian(layer.parameters(), block_length=32)
    optimizer.backward(layer(randn(2, 256)).square().sum())
    optimizer.step()
    assert 4.1 < state_bytes(optimizer) / (256 * 257) <= 4.2


if __name__ == "__main__":
    import sys

    torch.distributed.init_process_group("gloo")
    rank, wrapped = torch.distributed.get_rank(), nn.parallel.DistributedDataParallel(network())
    on_this_rank = AdaHessian(wrapped.parameters())
    on_this_rank.backward(loss_of(wrapped, slice(rank, None, 2)))
    torch.save(signed_estimate(on_this_rank), f"{sys.argv[1]}/{rank}.pt")
    torch.distributed.destroy_process_group()
