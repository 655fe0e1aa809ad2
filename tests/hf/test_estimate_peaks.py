"""`memopt estimate` with activations and others' methods."""

from contextlib import nullcontext
from functools import partial
from itertools import accumulate

import peft
import pytest
import torch
import transformers

import models
from memopt_core import REGISTRY, create_optimizer, state_bytes
from memopt_core.binding.dry_run import dry_run
from memopt_core.gradients.second_order import nodes_behind
from memopt_integrations.estimate import fake_tensors, peers, trace
from memopt_integrations.estimate.fake_tensors import FakeMemoryMode, without_groups
from memopt_integrations.estimate.peers import QUANTISED
from memopt_integrations.estimate.rows import Sizer
from memopt_integrations.estimate.trace import Workload, loss_of
from test_estimate import memopt  # noqa: F401

WIDE = {"hidden_size": 64, "intermediate_size": 256}
exhaustive = pytest.mark.exhaustive


def on_meta(make, **options):
    with torch.device("meta"):
        return make(**options)


def plainly(_):
    return nullcontext(torch.Tensor.backward)


def graph_of(model):
    """The backward pass's operations, and the shapes that ours have saved."""
    nodes = nodes_behind([loss_of(model, Workload(2, 16))])
    saved = [(node.name(), [tuple(each.shape) for each in getattr(node, "saved_tensors", ())]) for node in nodes]
    return sorted(each for each in saved if "Alias" not in each[0] and "View" not in each[0])  # these hold nothing


@pytest.mark.one_transformers
def test_memory_counts_from_allocation_to_release():
    with (mode := FakeMemoryMode()):
        first = torch.ones(1000, 1000)
        view = first.mul_(2).view(-1)
        del first
        second = view + 1
        del view
        second.half()
    assert sorted(mode.peaks.values()) == [4_000_000, 6_000_000, 8_000_000]


def allocated_peak(job):
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


@pytest.mark.parametrize(
    ("make", "name", "options", "checkpointing"),
    [
        pytest.param(*case, checkpointing, marks=() if checkpointing == by_default else exhaustive)
        for *case, by_default in [
            (partial(models.llama, **WIDE), "column_adam", {"compact_grads": True}, True),
            (partial(models.gpt2, n_embd=64), "dct_adamw", {"rank": 2}, False),
            (partial(models.bert, hidden_size=64), "local_adamw", {}, False),
        ]
        for checkpointing in (False, True)
    ],
)
def test_a_peak_is_what_torchs_allocator_sees(make, name, options, checkpointing):
    model, workload = make(use_cache=False).train(), Workload(4, 32, checkpointing)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    def two_steps():
        optimizer = create_optimizer(name, model, **options, **{"backend": "torch"} if options else {})
        for _ in range(2):
            optimizer.backward(loss_of(model, workload))
            optimizer.step()
            optimizer.zero_grad()

    row = Sizer(on_meta(make), 1).row(name, options, workload)
    assert row.peak_bytes - row.footprint.weight_bytes == pytest.approx(allocated_peak(two_steps), rel=0.1)


@pytest.mark.one_transformers
def test_no_method_stays_below_the_frozen_models_forward_pass():
    sizer = Sizer(on_meta(models.llama, **WIDE), 1)
    leanest = {"column_adafactor": {"layers": "linear", "rank": 1, "grad_storage": "release"}, "nanoadam": {}}
    for workload in (
        Workload(1, 32, True),
        Workload(2, 32, autocast=torch.bfloat16),
        Workload(1, 32, chunked_loss=True),
    ):
        peaks = [sizer.row(name, options, workload).peak_bytes for name, options in leanest.items()]
        assert sizer.forward_bytes(None) < sizer.forward_bytes(workload) <= min(peaks)


@pytest.mark.one_transformers
def test_a_freed_gradient_counts_only_while_it_is_dense():
    sizer = Sizer(on_meta(models.llama, hidden_size=256, vocab_size=1024, num_hidden_layers=1), 1)
    largest = sizer.model.lm_head.weight.nbytes
    for storage in ("int8", "release"):
        row = sizer.row("apollo", {"grad_storage": storage, "compress_heads": True}, Workload(1, 1))
        assert row.footprint.grad_bytes < 0.3 * row.footprint.weight_bytes
        assert 0.7 * largest < row.peak_bytes - row.footprint.total_bytes < 1.2 * largest


@pytest.mark.one_transformers
def test_a_fused_loss_is_priced_and_finds_the_head_frozen_where_the_note_says(memopt, tmp_path):  # noqa: F811
    (model := models.llama(vocab_size=1024, hidden_size=256)).config.save_pretrained(tmp_path)
    text = memopt("estimate", tmp_path, "--chunked-loss", "--optim", "column_adafactor")
    assert "form the head's whole gradient, of 1.0 MiB" in text
    _optimizer = create_optimizer("column_adafactor", model, layers="linear", compact_grads=True)
    assert not model.lm_head.weight.requires_grad  # which is what both libraries ask


@pytest.mark.one_transformers
def test_state_that_a_backward_pass_would_allocate_counts_once():
    sizer = Sizer(on_meta(models.llama, hidden_size=256, num_hidden_layers=8).bfloat16(), 1)
    none, byte = (sizer.row("stream_adafactor", {"extra_bits": bits}, Workload(1, 8)) for bits in (0, 8))
    assert byte.peak_bytes - none.peak_bytes == byte.footprint.state_bytes - none.footprint.state_bytes > 0


@pytest.mark.parametrize("make", [partial(models.llama, num_hidden_layers=1), partial(models.gpt2, n_layer=1)])
@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.capabilities.compact])
def test_a_dry_run_saves_what_a_real_pass_does(name, make):
    real, mode = make(), FakeMemoryMode()
    options = {"density": 0.05} if REGISTRY[name].capabilities.streams else {}
    optimizer = create_optimizer(name, real, compact_grads=True, backend="torch", **options)
    fake = mode.copy_of(on_meta(make))
    with dry_run(name, fake, **options), mode:
        rehearsed = graph_of(fake)
    assert rehearsed == graph_of(real)
    optimizer.remove_hooks()
    assert rehearsed != graph_of(real)


@pytest.mark.parametrize(
    ("workload", "method"),
    [(Workload(4, 32), plainly), (Workload(1, 2, checkpointing=True), plainly), (Workload(2, 8), peers.with_lora)],
)
def test_two_shallow_models_predict_a_deep_one(workload, method, monkeypatch):
    model = on_meta(models.llama, num_hidden_layers=5)
    assert trace.stack_of(model).shallow_depths == (2, 3)
    extrapolated = trace.pass_bytes(model, workload, method)
    monkeypatch.setattr(trace, "stack_of", lambda *_: trace.Stack("", 0, ()))
    assert extrapolated == pytest.approx(trace.pass_bytes(model, workload, method), rel=0.01)


@pytest.mark.one_transformers
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=exhaustive)])
def test_two_short_texts_predict_a_long_one_for_a_recurrent_model(checkpointing):
    config = transformers.MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=1)
    model, workload = on_meta(partial(transformers.MambaForCausalLM, config)), Workload(8, 40, checkpointing)
    assert trace.probe(model).is_recurrent
    assert trace.probe(on_meta(models.llama)) == (False, [])
    whole, extrapolated = (trace.pass_bytes(model, workload, plainly, None, each) for each in (False, True))
    assert extrapolated == pytest.approx(whole, rel=0.1)


@pytest.mark.parametrize("checkpointing", [pytest.param(False, marks=exhaustive), True])
def test_replayed_operations_give_the_peaks_of_torchs_own(checkpointing, monkeypatch):
    def peaks():
        model = on_meta(models.llama, num_hidden_layers=1)
        return trace._traced(model, Workload(2, 24, checkpointing), plainly, {}).peaks

    first, replayed = peaks(), peaks()
    monkeypatch.setattr(fake_tensors, "_replayed", lambda operation, _, args, kwargs: operation(*args, **kwargs))
    assert first == replayed == peaks()


@pytest.mark.one_transformers
def test_second_derivatives_of_grouped_convolutions_are_traced_in_few_operations():
    config = transformers.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=1)

    def traced():
        model = on_meta(partial(transformers.MambaForCausalLM, config))
        return trace._traced(model, Workload(4, 4), partial(dry_run, "adahessian"), {})

    with without_groups():
        quick = traced()
    assert quick.operations < (whole := traced()).operations - config.intermediate_size
    assert max(quick.peaks.values()) == pytest.approx(max(whole.peaks.values()), rel=0.05)


def test_layers_that_alternate_are_shortened_by_whole_periods():
    model = on_meta(
        models.llama,
        num_hidden_layers=13,
        layer_types=["sliding_attention", "full_attention"] * 6 + ["sliding_attention"],
    )
    assert trace.stack_of(model).shallow_depths == (3, 5)


@pytest.mark.one_transformers
def test_each_flag_moves_the_peak(memopt, tmp_path):  # noqa: F811
    transformers.GPT2Config(n_layer=2, vocab_size=100).save_pretrained(tmp_path)

    def peak(*flags):
        usual = "--batch-size", 4, "--sequence-length", 1024, "--device", "cpu"
        return memopt("estimate", tmp_path, "--json", "--optim", "adamw", *usual, *flags)["adamw"]["peak_bytes"]

    whole = peak()
    for flags in (["--batch-size", 2], ["--sequence-length", 512], ["--gradient-checkpointing"], ["--device", "cuda"]):
        assert peak(*flags) < 0.8 * whole, flags
    assert peak("--autocast") < whole
    with pytest.raises(SystemExit, match="1024 positions"):
        peak("--sequence-length", 1025)


def test_every_row_gets_a_peak_and_others_are_marked(memopt, tmp_path):  # noqa: F811
    models.bert(transformers.BertForSequenceClassification, num_hidden_layers=1).save_pretrained(tmp_path)
    rows = memopt("estimate", tmp_path, "--json", "--batch-size", 8, "--memory", "1GiB")
    assert list(rows) == ["adamw", *REGISTRY, *QUANTISED, *peers.PEERS]
    assert all(row["peak_bytes"] > row["total_bytes"] for row in rows.values())
    assert [name for name, row in rows.items() if "others_method" in row] == list(peers.PEERS)
    assert [name for name, row in rows.items() if "recommended" in row] == ["adamw"]


@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_lora_is_counted_as_peft_builds_it(head):
    make = partial(models.llama, getattr(transformers, f"Llama{head}"))
    task = "SEQ_CLS" if "Class" in head else None
    model = peft.get_peft_model(make(), peft.LoraConfig(r=16, target_modules="all-linear", task_type=task))
    counted = peers.peer_footprint("lora", on_meta(make), 1)
    assert counted.weight_bytes == sum(param.nbytes for param in model.parameters())
    assert counted.grad_bytes == sum(param.nbytes for param in model.parameters() if param.requires_grad)


@pytest.mark.one_transformers
def test_quantised_sizes_are_those_of_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes")
    model = models.llama(hidden_size=128, intermediate_size=320)
    saved = 0
    for layer in (each for each in model.model.modules() if isinstance(each, torch.nn.Linear)):
        packed, state = bnb.functional.quantize_4bit(layer.weight.data, compress_statistics=True, quant_type="nf4")
        saved += layer.weight.nbytes - packed.nbytes - state.absmax.nbytes - state.state2.absmax.nbytes
    lora, qlora, adamw = (peers.peer_footprint(name, model, 1) for name in ("lora", "qlora", "adamw_8bit"))
    assert lora.weight_bytes - qlora.weight_bytes == saved
    model(**models.batch(0)).loss.backward()
    (optimizer := bnb.optim.AdamW8bit(model.parameters())).step()
    assert adamw.state_bytes == pytest.approx(state_bytes(optimizer), rel=0.01)  # it also holds two small tables


def test_shallow_copies_predict_streaming_on_a_model_with_sliding_layers_and_a_vision_tower(monkeypatch):
    text = {"num_hidden_layers": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, **WIDE}
    vision = {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28, "patch_size": 14, **WIDE}
    config = transformers.Gemma3Config(
        text_config=text | {"vocab_size": 4096, "sliding_window": 16}, vision_config=vision, mm_tokens_per_image=4
    )
    model = on_meta(transformers.Gemma3ForConditionalGeneration, config=config)
    (idle,) = trace.probe(model).idle_lists
    assert "vision_tower" in idle

    def peak():
        return Sizer(model, 1).row("stream_adafactor", {}, Workload(1, 64, checkpointing=True)).peak_bytes

    extrapolated = peak()
    monkeypatch.setattr(trace, "stack_of", lambda *_, **__: trace.Stack("", 0, ()))
    assert extrapolated == pytest.approx(peak(), rel=0.02)
