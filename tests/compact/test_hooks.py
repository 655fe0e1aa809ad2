"""The model stays an ordinary model, and the buffers are never stale."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from memopt_core import NanoAdam, state_bytes
from runs import OPTIONS, column_adafactor, model_loss, nanoadam, run
from support import assert_identical, on_recent_torch, randn


def hook_count(model):
    on_modules = sum(len(module._forward_pre_hooks) + ("_compiled_route" in vars(module)) for module in model.modules())
    return on_modules + sum(len(param._post_accumulate_grad_hooks or ()) for param in model.parameters())


def has_dense_gradients(model):
    model.zero_grad()
    model_loss(model, 0).backward()
    return all(type(param.grad) is torch.Tensor for param in model.parameters())


def test_classes_keys_saving_and_generation(tmp_path):
    model, plain = models.seeded(models.gpt2), models.seeded(models.gpt2)
    optimizer = nanoadam(model)
    run(model, optimizer, steps=1)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert type(model(**models.batch(0)).logits) is torch.Tensor
    model.eval().save_pretrained(tmp_path)
    prompt = {"input_ids": models.batch(0)["input_ids"], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**prompt), type(model).from_pretrained(tmp_path).generate(**prompt))
    torch.save(model, io.BytesIO())


def pickled(model):
    return pickle.loads(pickle.dumps(model))  # noqa: S301


@pytest.mark.parametrize("make", [models.gpt2, models.llama])
@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_copy_of_the_model_feeds_no_optimizer_but_its_own(make, copied):
    model, reference = models.seeded(make), models.seeded(make)
    optimizer, twin = nanoadam(model), copied(model)
    assert has_dense_gradients(twin)
    twin.zero_grad()
    assert_identical(run(twin, nanoadam(twin)), run(reference, nanoadam(reference)))
    assert optimizer.grad_norm() == 0


@pytest.mark.parametrize("copied", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_computes_with_its_own_weights(copied):
    _optimizer = column_adafactor(layer := nn.Linear(16, 24, bias=False))
    (twin := copied(layer))._parameters = {"weight": nn.Parameter(torch.zeros(24, 16)), "bias": None}
    assert not twin(randn(5, 16)).any()


def test_a_deep_copy_is_freed_at_once_and_other_layers_still_script():
    _optimizer = column_adafactor(layer := nn.Linear(16, 24))
    alive = weakref.ref(copy.deepcopy(layer))
    assert alive() is None
    other, inputs = nn.Linear(16, 24), randn(5, 16)
    assert torch.equal(torch.jit.script(other)(inputs), other(inputs))


def test_offloading_gives_back_the_weight_as_the_forward_pass_saw_it():
    _optimizer, inputs = column_adafactor(layer := nn.Linear(16, 24)), randn(5, 16).requires_grad_()
    expected = layer.weight.detach().sum(0).expand(5, -1)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each):
        loss = layer(inputs).sum()
    layer.weight.data.neg_()
    loss.backward()
    torch.testing.assert_close(inputs.grad, expected)


def test_a_forward_that_wraps_ours_outlasts_the_optimizer():
    layer, inputs = nn.Linear(8, 8), randn(5, 8)
    optimizer, expected, ours = nanoadam(layer), 3 * layer(inputs), layer.forward
    layer.forward = lambda inputs: 3 * ours(inputs)
    optimizer.remove_hooks()
    assert torch.equal(layer(inputs), expected)


def test_a_loss_that_is_kept_after_its_backward_pass_holds_no_checkpoint():
    layer, source = nn.Linear(16, 24), randn(5, 16).requires_grad_()
    optimizer, inputs = column_adafactor(layer), source * 2
    loss, alive = checkpoint(layer, inputs, use_reentrant=False).sum(), weakref.ref(inputs.untyped_storage())
    del inputs
    loss.backward(retain_graph=True)
    once = optimizer.grad_norm()
    loss.backward()
    assert optimizer.grad_norm() == 2 * once
    assert alive() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_hooks_go_on_request_and_with_the_optimizer():
    model = models.gpt2()
    optimizer = nanoadam(model)
    assert hook_count(model) > 0
    optimizer.remove_hooks()
    assert hook_count(model) == 0
    optimizer = nanoadam(model)
    run(model, optimizer, steps=1)
    del optimizer
    gc.collect()
    assert hook_count(model) == 0
    assert has_dense_gradients(model)


def test_a_new_compact_optimizer_takes_over_and_any_other_is_told():
    model = models.gpt2()
    old, hooks = nanoadam(model), hook_count(model)
    new = nanoadam(model)
    assert hook_count(model) == hooks
    run(model, new, steps=1)
    model_loss(model, 0).backward()
    for starved in (old, torch.optim.AdamW(model.parameters())):
        with pytest.raises(RuntimeError, match=r"remove_hooks\(\)"):
            starved.step()


def test_zero_grad_clears_the_gradients():
    model, reference = models.seeded(models.gpt2), models.seeded(models.gpt2)
    optimizer = nanoadam(model)
    model_loss(model, 99).backward()
    optimizer.zero_grad()
    assert_identical(run(model, optimizer), run(reference, nanoadam(reference)))
    assert state_bytes(optimizer) == sum(optimizer.declared_state_bytes().values())


def test_it_works_from_parameters_alone():
    model, reference = models.seeded(models.gpt2), models.seeded(models.gpt2)
    optimizer = NanoAdam(model.named_parameters(), compact_grads=True, **OPTIONS)
    assert not has_dense_gradients(model)
    optimizer.zero_grad()
    assert_identical(run(model, optimizer), run(reference, nanoadam(reference, compact=False)))


def test_autograd_grad_gets_whole_gradients_and_fills_no_buffer():
    model = models.seeded(models.llama).eval()
    expected = torch.autograd.grad(model_loss(model, 0), list(model.parameters()))
    optimizer = nanoadam(model)
    torch.testing.assert_close(torch.autograd.grad(model_loss(model, 0), list(model.parameters())), expected)
    torch.autograd.grad(model_loss(model, 0), model.model.layers[0].input_layernorm.weight)
    assert optimizer.grad_norm() == 0


def test_whole_gradients_can_be_asked_for_once_the_option_is_off():
    optimizer, inputs = column_adafactor(layer := nn.Linear(16, 24)), randn(5, 16)
    layer(inputs).sum().backward()
    optimizer.zero_grad()
    optimizer.set_options(compact_grads=False)
    (grad,) = torch.autograd.grad(layer(inputs).sum(), layer.weight)
    torch.testing.assert_close(grad, inputs.sum(0).expand(24, -1))


def test_an_overflow_in_a_buffer_alone_skips_the_step():
    layer = nn.Linear(8, 8)
    optimizer, scaler = nanoadam(layer), torch.amp.GradScaler("cpu", init_scale=1e10)
    before = copy.deepcopy(layer.state_dict())
    scaler.scale(layer(torch.full((1, 8), 1e30)).sum()).backward()
    assert layer.bias.grad.isfinite().all()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 5e9
    assert_identical(layer.state_dict(), before)


@on_recent_torch
def test_a_product_that_autograd_holds_is_not_saved_again():
    layer, gate, up = nn.Linear(8, 8), randn(5, 8).requires_grad_(), randn(5, 8, seed=1).requires_grad_()
    optimizer = nanoadam(layer)
    inputs = gate * up
    output = layer(inputs)
    assert inputs.data_ptr() not in {saved.data_ptr() for saved in output.grad_fn.saved_tensors}
    output.sum().backward()
    assert optimizer.grad_norm() > 0

    for token in (0, 4):
        inputs = gate * up
        inputs.data[token] *= 0.1
        with pytest.raises(RuntimeError, match=r"changed through \.data"):
            layer(inputs).sum().backward()
