"""ColumnAdafactor's second target, in plain loops."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import models
from memopt_core import CheckpointError, ColumnAdafactor, OptionError, create_optimizer, load_adapter, save_adapter
from memopt_core.binding import overlays_in
from memopt_core.binding.summary import summarize
from quantised import load, logits, saved_base, trainable
from support import assert_identical, randn

NAME = "column_adafactor"


class Int8(nn.Module):
    """Another library's quantiser: no `nn.Linear`, and with its codes in a buffer."""

    def __init__(self, inputs, outputs, seed=0):
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.register_buffer("qweight", (randn(outputs, inputs, seed=seed) * 30).round().clamp(-127, 127).char())
        self.bias = nn.Parameter(randn(outputs, seed=seed + 1))

    def forward(self, features):
        return nn.functional.linear(features, self.qweight.to(features.dtype) / 256, self.bias)


def network(kind=Int8):
    return nn.Sequential(kind(48, 200), nn.Tanh(), Int8(200, 40, seed=2))


def run(model, optimizer, steps, forward=None):
    for step in steps:
        inputs = randn(6, 48, seed=step).to(model[0].bias.dtype)
        (forward or model)(inputs).square().mean().backward()
        optimizer.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()
    return trainable(model)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_base(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("lr", [1e-4, 2e-3], ids=["free", "capped"])
def test_it_trains_as_the_unpacked_weights_would(backend, lr):
    packed, plain = network(), nn.Sequential(nn.Linear(48, 200), nn.Tanh(), nn.Linear(200, 40))
    for place in (0, 2):
        plain[place].weight.data = packed[place].qweight / 256
        plain[place].bias = nn.Parameter(packed[place].bias.detach(), requires_grad=False)
    options = {"lr": lr, "density": 0.1, "backend": backend, "weight_decay": 0, "compact_grads": True}
    ours, theirs = (create_optimizer(NAME, model, **options) for model in (packed, plain))
    for place in (0, 2):  # on the same columns
        columns = theirs.store.choose(plain[place].weight).layout.columns
        packed[place].column_delta.columns.copy_(columns)
    run(packed, ours, range(5))
    run(plain, theirs, range(5))
    for place in (0, 2):
        overlay, change = packed[place].column_delta, plain[place].weight - packed[place].qweight / 256
        tolerance = (1e-3 if lr == 1e-4 else 0.05) * float(change.abs().max())  # the cap is from an estimate
        torch.testing.assert_close(overlay.weight, change[:, overlay.columns], atol=tolerance, rtol=0)
        assert overlay.weight.grad is None
    assert ("caps the scale" in summarize(ours)) == (lr == 2e-3)


@pytest.mark.parametrize(
    ("width", "dtype", "rank"), [(300, torch.float32, 16), (2000, torch.float32, 48), (2000, torch.bfloat16, 96)]
)
def test_by_default_all_layers_have_one_rank(width, dtype, rank):
    model = nn.Sequential(Int8(width, 200), Int8(200, 4), Int8(4, 4)).to(dtype)
    optimizer = create_optimizer(NAME, model, log_every=1)
    assert [len(overlay.columns) for overlay in overlays_in(model).values()] == [rank, rank, 4]
    share = (204 * rank + 16) / (200 * width + 816)
    assert f"4 to {rank} columns each, {share:.1%} of their weights" in summarize(optimizer)
    model(randn(2, width).to(dtype)).sum().backward()
    optimizer.step()
    assert optimizer.stats()["density"] == pytest.approx(share, rel=0.01)


def test_checkpointing_recomputes_no_last_product_and_keeps_nothing():
    model, flops = nn.Sequential(Int8(48, 200), nn.Tanh(), Int8(200, 4000)), []
    create_optimizer(NAME, model)
    for forward in (model, lambda inputs: checkpoint(model, inputs, use_reentrant=False)):
        with FlopCounterMode(display=False) as counter:
            forward(randn(6, 48)).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[1] < 1.1 * flops[0]
    assert not any(overlay.early for overlay in overlays_in(model).values())


def test_compiled_and_copied_models_train_alike():
    optimizer = create_optimizer(NAME, model := network(), 1e-3)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(twin, its_optimizer, range(3), compiled), run(model, optimizer, range(3)))


def test_a_second_stage_goes_on_with_the_same_columns_unless_it_asks_for_others():
    before = run(model := network(), first := create_optimizer(NAME, model, 1e-3, seed=3), range(2))
    for options in ({}, {"seed": 3}, {"rank": 8}):
        create_optimizer(NAME, model, **options)
        assert_identical(trainable(model), before)
    with pytest.raises(OptionError, match="needs its model"):
        run(model, ColumnAdafactor(model.named_parameters()), range(1))
    for options in ({"seed": 1}, {"rank": 16}):
        outputs, columns = model(inputs := randn(6, 48)), model[2].column_delta.columns.tolist()
        optimizer = create_optimizer(NAME, model, 1e-3, **options)
        torch.testing.assert_close(model(inputs), outputs)
        assert model[2].column_delta.columns.tolist() != columns
        assert all(change.all() for change in run(model, optimizer, range(2)).values())
    assert "LoRA adapter of rank 32" in summarize(optimizer)
    with pytest.raises(OptionError, match="other overlays"):
        run(model, first, range(1))


def test_an_optimizer_is_not_resumed_without_the_overlays():
    run(model := network(), optimizer := create_optimizer(NAME, model, 1e-3), range(2))
    (resumed := create_optimizer(NAME, fresh := network(), 1e-3)).load_state_dict(optimizer.state_dict())
    with pytest.raises(CheckpointError, match="not the overlays"):
        run(fresh, resumed, range(1))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (torch.Tensor.detach, "no gradient"),
        (lambda inputs: (inputs * 127).round() / 127, "a wrong gradient"),
        (
            lambda inputs: (inputs / (scale := inputs.abs().amax(-1, True) + 1e-9) * 127).round() * scale / 127,
            "a wrong",
        ),
    ],
)
def test_a_quantiser_that_passes_no_gradient_is_refused(damage, cause):
    class ForInference(Int8):
        def forward(self, features):
            return super().forward(damage(features))

    model = nn.Sequential(Int8(8, 48), *network(ForInference))
    with pytest.raises(OptionError, match=rf"1 \(ForInference\) passes {cause}"):
        create_optimizer(NAME, model)
    assert not overlays_in(model)


def test_what_cannot_be_reached_is_refused():
    with pytest.raises(OptionError, match="exclude_layers names 2"):
        create_optimizer(NAME, network(), exclude_layers="2")
    model = nn.ModuleDict({"experts": nn.Module()})
    model.experts.blocks = nn.Parameter(torch.zeros(4, 8, 8, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(OptionError, match=r"experts\.blocks is quantised"):
        create_optimizer(NAME, model)


def test_without_files_an_adapter_still_knows_its_base_and_replaces_another(tmp_path):
    inputs, outputs = randn(6, 48), {}
    for name in ("with a bias", "plain"):
        optimizer = create_optimizer(NAME, model := network(), 1e-3)
        model[0].bias.requires_grad_(name == "with a bias")
        run(model, optimizer, range(2))
        save_adapter(model, tmp_path / name)
        outputs[name] = model(inputs)
    model = network()
    for name, expected in outputs.items():
        load_adapter(model, tmp_path / name)
        assert torch.equal(model(inputs), expected)
    (other := network())[2].qweight[:, ::8] += 2
    with pytest.raises(CheckpointError, match=r"2\.weight has other values"):
        load_adapter(other, tmp_path / "plain")
    assert not overlays_in(other)


def test_no_layer_is_left_out_in_silence(caplog):
    model = network()
    model[1].unused, model[1].experts = Int8(8, 8), nn.ParameterList([torch.ones(4, 8, 8)])
    with caplog.at_level(logging.WARNING, "memopt"):
        run(model, create_optimizer(NAME, model, 1e-3), range(2))
    experts, unused = caplog.messages
    assert "1.experts, are not quantised and stay frozen" in experts
    assert "unless they are called: 1.unused." in unused


def test_a_rate_that_is_too_high_for_the_base_gets_a_warning(caplog):
    create_optimizer(NAME, network(), 0.1)
    assert "is too high for 100%" in caplog.text


def test_an_fp16_model_trains_under_a_loss_scaler():
    model = network().half()
    optimizer, scaler = create_optimizer(NAME, model, 1e-3), torch.amp.GradScaler("cpu", init_scale=64)
    scaler.scale(model(randn(6, 48).half()).float().square().mean()).backward()
    scaler.step(optimizer)
    assert all(change.all() for change in trainable(model).values())


@pytest.mark.parametrize("quantiser", ["nf4", "int8"])
def test_a_state_dict_is_loaded_whole(base, quantiser):
    optimizer = create_optimizer(NAME, model := load(base, quantiser).train(), 1e-3)
    model(**models.batch(0)).loss.backward()
    optimizer.step()
    create_optimizer(NAME, other := load(base, quantiser), seed=1)
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))


def test_a_state_dict_of_another_quantiser_is_refused(base):
    model, other = load(base, "nf4"), load(base, "fp4")
    before = logits(other)
    for each in (model, other):
        create_optimizer(NAME, each)
    with pytest.raises(RuntimeError, match="differs from the model's"):
        other.load_state_dict(model.state_dict(), strict=False)
    assert torch.equal(logits(other), before)


@pytest.mark.parametrize("quantiser", ["nf4", "fp4"])
@pytest.mark.parametrize("was_saved", [False, True])
def test_layers_that_a_cpu_repacked_for_inference_are_restored_and_stay_so(base, quantiser, was_saved):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu as repack

    model = load(base, quantiser)
    before, layers = logits(model), [each for each in model.modules() if hasattr(each, "support_avx512bf16_for_cpu")]
    for layer in layers:  # as evaluating does on a CPU with bf16 instructions
        layer.support_avx512bf16_for_cpu = True
        layer.weight.data, _ = repack(layer.weight.data, layer.weight.quant_state)
    if was_saved:
        model.state_dict()
    model.model.layers[0].requires_grad_(False)
    create_optimizer(NAME, model)
    assert (logits(model) - before).norm() < 0.01 * before.norm()  # the scales were rounded to bf16
    assert not any(layer.weight.quant_state.packing_format_for_cpu for layer in layers)
