"""A method that is chosen by name, with no options, learns what AdamW would."""

from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import models
from memopt_core import REGISTRY, AdaHessian, NanoAdam, OptionError, create_optimizer
from memopt_core.binding import note_freezing
from memopt_core.engine.roles import quantised_tensors
from memopt_core.gradients.virtual import has_virtual_gradient
from quantised import load, saved_base
from support import assert_identical, randn, through_disk

COLUMNS = ["column_adafactor", "column_adam"]


def build(name, model, lr, **options):
    if name == "adamw":
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    return create_optimizer(name, model, lr, **options)


def train(optimizer, loss, steps):
    for step in steps:
        getattr(optimizer, "backward", torch.Tensor.backward)(loss(step))
        optimizer.step()
        optimizer.zero_grad()


def unpruned(layer):
    pass


def share_learnt(name, lr, edit=unpruned, **options):
    """The inputs are redundant, so that a few weights are enough for this task."""
    layer, mix, wanted = models.seeded(nn.Linear, 512, 32, bias=False), randn(4, 512) / 2, randn(4, 32, seed=1) / 2
    after_step = edit(layer)
    start = layer.weight.detach().clone()

    def loss(seed):
        callable(after_step) and after_step()
        causes = randn(64, 4, seed=seed)
        return nn.functional.mse_loss(layer(causes @ mix), causes @ mix @ start.T + causes @ wanted)

    optimizer, before = build(name, layer, lr, **options), loss(1000).item()
    train(optimizer, loss, range(100))
    return 1 - loss(1000).item() / before


def pruned_by_hand(layer):
    mask = layer.weight.abs() >= layer.weight.abs().median()
    layer.weight.data.mul_(mask)
    return lambda: layer.weight.data.mul_(mask)


def pruned_by_torch(layer):
    prune.l1_unstructured(layer, "weight", 0.5)


def masked_by_a_hook(layer):
    layer.weight.register_hook((layer.weight.abs() >= layer.weight.abs().median()).mul)


@pytest.mark.parametrize("edit", [unpruned, pruned_by_hand, pruned_by_torch, masked_by_a_hook])
@pytest.mark.parametrize("name", ["nanoadam", *COLUMNS])
def test_at_adamws_rate(name, edit):
    assert share_learnt(name, 2e-5, edit) > 0.4 * share_learnt("adamw", 2e-5, edit) > 0.1


def test_nanoadam_goes_on_learning_under_a_mask_that_comes_later():
    layer = models.seeded(nn.Linear, 320, 24)
    optimizer, loss = build("nanoadam", layer, 1e-6), lambda step: layer(randn(8, 320, seed=step)).square().mean()
    train(optimizer, loss, range(15))
    masked_by_a_hook(layer)
    train(optimizer, loss, range(15, 110))
    before = layer.weight.detach().clone()
    train(optimizer, loss, range(110, 113))
    assert ((layer.weight - before).abs() > 1e-6).float().mean() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("stop", [5, 10, 11])
def test_nanoadam_resumes_exactly_beside_a_mask(stop):
    def run(stop):
        masked_by_a_hook(layer := models.seeded(nn.Linear, 320, 24))
        state = None
        for steps in (range(stop), range(stop, 16)):
            optimizer = build("nanoadam", layer, 1e-4, mask_interval=14)
            state and optimizer.load_state_dict(state)
            train(optimizer, lambda step: layer(randn(8, 320, seed=step)).square().mean(), steps)
            state = through_disk(optimizer.state_dict())
            optimizer.remove_hooks()
        return layer.weight

    assert torch.equal(run(stop), run(16))
    assert not torch.equal(run(stop), models.seeded(nn.Linear, 320, 24).weight)


def test_nanoadam_at_the_authors_rate_ends_no_worse_than_their_rule():
    assert share_learnt("nanoadam", 1e-3) >= share_learnt("nanoadam", 1e-3, max_relative_step=0) > 0.2


def test_nanoadams_class_keeps_the_authors_rule():
    weight = torch.tensor([[0.0, *range(1, 100)]], requires_grad=True)
    weight.grad = torch.ones_like(weight)
    NanoAdam([weight], 1e-5).step()
    assert weight.tolist() == [pytest.approx([-1e-5, *range(1, 100)])]


@pytest.mark.parametrize("part", [..., (..., slice(-5, None)), slice(-3, None)], ids=["layer", "inputs", "outputs"])
@pytest.mark.parametrize("name", ["nanoadam", *COLUMNS])
def test_zeros_that_were_never_trained_all_train_and_resume(name, part):
    def start():
        layer = models.seeded(nn.Linear, 320, 24)
        layer.weight.data[part] = 0
        return layer, build(name, layer, 1e-4)

    def loss(layer):
        return lambda step: (layer(randn(8, 320, seed=step)) - 1).square().mean()

    (layer, optimizer), before = start(), start()[0].weight
    train(optimizer, loss(layer), range(2))
    resumed = nn.Linear(320, 24)
    resumed.load_state_dict(layer.state_dict())
    other = build(name, resumed, 1e-4)
    other.load_state_dict(through_disk(optimizer.state_dict()))
    train(optimizer, loss(layer), range(2, 4))
    train(other, loss(resumed), range(2, 4))
    assert_identical(resumed.state_dict(), layer.state_dict())
    assert layer.weight[part].all()
    assert 0.5e-4 < layer.weight[part].abs().mean() < (5e-4 if part != (..., slice(-5, None)) else 80e-4)
    assert name == "nanoadam" or part is ... or (layer.weight == before).float().mean() > 0.8


@pytest.mark.parametrize("name", COLUMNS)
def test_pruned_columns_are_not_taken_for_new_ones(name):
    layer = models.seeded(nn.Linear, 320, 24)
    layer.weight.data[:, ::2] = 0
    before = layer.weight.detach().clone()
    train(build(name, layer, 1e-4), lambda step: layer(randn(8, 320)).square().mean(), range(1))
    assert (layer.weight != before).any(0).sum() == 16


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.capabilities.compact])
def test_gradients_are_compact_unless_the_user_declines(name):
    for options, is_compact in (({}, True), ({"compact_grads": False}, False)):
        layer = nn.Linear(320, 24)
        _optimizer = create_optimizer(name, layer, **options)
        layer(randn(8, 320)).sum().backward()
        assert has_virtual_gradient(layer.weight) == (is_compact or REGISTRY[name].capabilities.streams)


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if not entry.prepare_quantised])
def test_a_quantised_model_is_refused_unless_it_has_adapters(name, tmp_path):
    model = load(saved_base(tmp_path))
    with pytest.raises(OptionError, match="stream_adafactor or column_adafactor"):
        create_optimizer(name, model)
    assert create_optimizer(name, peft.get_peft_model(model, peft.LoraConfig(r=2))).method == name


def test_quantised_layers_that_were_frozen_on_purpose_are_not_refused(tmp_path):
    note_freezing(model := load(saved_base(tmp_path), skip=["lm_head", "up_proj"]))
    first, *others = quantised_tensors(model).values()
    for layer in others:
        layer.requires_grad_(False)
    with pytest.raises(OptionError, match="1 of this model's matrices"):
        create_optimizer("nanoadam", model)
    with pytest.raises(OptionError, match="1 of this model's matrices"):
        create_optimizer("nanoadam", nn.Sequential(first, nn.LayerNorm(64)))
    first.requires_grad_(False)
    assert create_optimizer("nanoadam", model).method == "nanoadam"


def test_freezing_the_norms_freezes_no_quantised_layer(tmp_path):
    note_freezing(model := load(saved_base(tmp_path)))
    for name, param in model.named_parameters():
        "norm" in name and param.requires_grad_(False)
    with pytest.raises(OptionError, match="14 of this model's matrices"):
        create_optimizer("nanoadam", model)
    create_optimizer("stream_adafactor", model)
    assert ["column_delta" in name for name, each in model.named_parameters() if each.requires_grad] == [True] * 14


@pytest.mark.parametrize(("kind", "interval"), [("name", 1), ("name", 4), ("class", 4)])
def test_adahessian_learns_and_no_weight_runs_away(kind, interval):
    model = models.seeded(lambda: nn.Sequential(nn.Embedding(200, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)))
    build = (
        partial(create_optimizer, "adahessian", model) if kind == "name" else partial(AdaHessian, model.parameters())
    )
    losses = []

    def loss(step):
        tokens = torch.multinomial(1 / torch.arange(1.0, 201), 16, replacement=True)
        losses.append(nn.functional.cross_entropy(model(tokens), tokens % 8))
        return losses[-1]

    train(build(hessian_interval=interval), loss, range(150))
    assert max(param.abs().max() for param in model.parameters()) < 5
    assert sum(losses[-10:]) < 0.7 * sum(losses[:10])


def _table_with_zero_rows():
    table = nn.Embedding(40, 160)
    table.weight.data[-4:] = 0
    return table, table.weight[-4:], lambda: table(torch.arange(40))


def _layers_of_std(count, std):
    layers = nn.ModuleList(nn.Linear(160, 4) for _ in range(count + 1))
    for layer in layers[1:]:
        nn.init.normal_(layer.weight, std=std)
    return layers, layers[1].weight, lambda: sum(layer(randn(8, 160)) for layer in layers)


@pytest.mark.parametrize(
    "make",
    [_table_with_zero_rows, partial(_layers_of_std, 8, 0), partial(_layers_of_std, 1, 1e-5)],
    ids=["table", "many", "nearly"],
)
@pytest.mark.parametrize("name", ["nanoadam", *COLUMNS])
def test_other_kinds_of_zeros_train_whole(name, make):
    model, part, outputs = models.seeded(make)
    before = part.detach().clone()
    train(build(name, model, 1e-3), lambda _: (outputs() - 1).square().mean(), range(1))
    assert (part.detach() != before).all()
