"""`optim="column_adafactor"` over quantised layers, in Trainer and TRL."""

import json
import logging

import peft
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DistilBertConfig,
    DistilBertModel,
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
)

import models
from memopt_core import CheckpointError, OptionError, create_optimizer, load_adapter
from memopt_integrations import deltas
from memopt_integrations.accelerate import MemoptCallback
from memopt_integrations.cli import main
from quantised import WIDE, load, logits, packed_weights, saved_base, trainable
from support import assert_identical
from trainers import arguments, logged, new_trainer, sft_trainer, tokenizer, trained

NAME = "column_adafactor"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_base(tmp_path_factory.mktemp("base"))


def settings(folder, options=None, **more):
    return arguments(folder, NAME, optim_args=options, **{"learning_rate": 1e-3} | more)


def assert_same_logits(model, other, tolerance=1e-5):
    torch.testing.assert_close(logits(model), logits(other), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("quantiser", "is_saved_quantised"),
    [
        ("nf4", False),
        ("nf4", True),
        *(pytest.param(name, False, marks=pytest.mark.one_transformers) for name in ("int8", "torchao")),
        *(
            pytest.param(*case, marks=[pytest.mark.one_transformers, pytest.mark.exhaustive])
            for case in (("fp4", False), ("fp4", True), ("int8", True))
        ),
    ],
)
def test_it_learns_resumes_and_saves_an_adapter(tmp_path, base, quantiser, is_saved_quantised):
    if is_saved_quantised:
        load(base, quantiser).save_pretrained(tmp_path / "packed")

    def start():
        if is_saved_quantised:
            return AutoModelForCausalLM.from_pretrained(tmp_path / "packed", device_map="cpu", dtype=torch.float32)
        return load(base, quantiser)

    args = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    evaluating = {"eval_dataset": models.dataset()}
    trainer = trained(settings(tmp_path, **args), start(), **evaluating)
    model, losses = trainer.model, logged(trainer, "eval_loss")
    assert losses[-1] < losses[0] - 0.01
    changes = trainable(model)
    assert len(changes) == 14
    assert all(change.all() and change.shape[1] == 8 for change in changes.values())
    assert all(map(torch.equal, packed_weights(model), packed_weights(start())))

    resumed = trained(settings(tmp_path / "more", **args), start(), str(tmp_path / "checkpoint-3"), **evaluating)
    assert_identical(trainable(resumed.model), changes)

    trainer.save_model(tmp_path / "adapter")
    # int8 rounds its inputs, so a last bit of one layer's output can move the next one's by more.
    tolerance = 3e-3 if quantiser == "int8" else 1e-5
    assert (logits(model) - logits(start())).abs().max() > 0.03
    assert_same_logits(peft.PeftModel.from_pretrained(start(), tmp_path / "adapter"), model, tolerance)
    through_transformers = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", device_map="cpu", dtype=torch.float32)
        if is_saved_quantised
        else load(tmp_path / "adapter", quantiser)
    )
    # With torchao, Transformers quantises an adapter's matrices too.
    assert_same_logits(through_transformers, model, 1e-3 if quantiser == "torchao" else tolerance)
    prompt = {"input_ids": models.batch(1)["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert quantiser in ("int8", "torchao") or torch.equal(
        model.generate(**prompt), through_transformers.generate(**prompt)
    )


@pytest.mark.one_transformers
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation_change_nothing(tmp_path, base, reentrant):
    plain = trained(settings(tmp_path, max_grad_norm=0.1), load(base))
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.1}
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    other = trained(settings(tmp_path, **split, **checkpointing), load(base))
    assert logged(other, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-3)
    torch.testing.assert_close(trainable(other.model), trainable(plain.model), atol=1e-5, rtol=1e-3)


def test_streaming_learns_resumes_and_saves_an_adapter(tmp_path, base):
    def run(folder, resume=None):
        more = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "epoch", "eval_on_start": True}
        more |= {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "learning_rate": 1e-3}
        return trained(arguments(folder, "stream_adafactor", **more), load(base), resume, eval_dataset=models.dataset())

    trainer = run(tmp_path)
    losses, overlays = logged(trainer, "eval_loss"), trainable(trainer.model)
    assert losses[-1] < losses[0] - 0.01
    assert [overlay.shape[1] for overlay in overlays.values() if overlay.all()] == [8] * 14
    assert_identical(trainable(run(tmp_path / "more", str(tmp_path / "checkpoint-3")).model), overlays)
    trainer.save_model(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter"), trainer.model)


def test_the_best_model_is_loaded_at_the_end(tmp_path, base):
    args = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(settings(tmp_path, "layers=all", **args), load(base), eval_dataset=models.dataset())
    first, *_, last = logged(trainer, "eval_loss")
    assert trainer.evaluate()["eval_loss"] == first > last


def classifier(folder, **more):
    return load(folder, "nf4", AutoModelForSequenceClassification, num_labels=3, pad_token_id=0, **more)


def resized(folder):
    model = load(folder)
    model.resize_token_embeddings(models.VOCABULARY + 5)
    return model


def mixtral(**sizes):
    settings = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=models.VOCABULARY, **settings | sizes))


def distilbert(**_):
    return DistilBertModel(
        DistilBertConfig(vocab_size=models.VOCABULARY, dim=64, hidden_dim=128, n_layers=2, n_heads=2)
    )


def with_new_pooler(folder):
    return classifier(folder, skip=["pooler.dense", "bert.pooler.dense", "classifier"])


KINDS = {
    "unequal ranks": (models.llama, WIDE, load, "density=0.2"),
    "all layers": (models.llama, WIDE | {"attention_bias": True}, load, "layers=all"),
    "tied and transposed": (models.gpt2, {"n_embd": 64}, load, "layers=all"),
    "partly quantised": (models.llama, WIDE, lambda folder: load(folder, skip=["lm_head", "o_proj"]), None),
    "new head": (models.llama, WIDE, classifier, None),
    "added tokens": (models.llama, WIDE, resized, None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_everything_that_trains_is_saved_and_merged(tmp_path, kind):
    make, sizes, start, options = KINDS[kind]
    base, adapter = saved_base(tmp_path / "base", make, **sizes), tmp_path / "adapter"
    model = peft.prepare_model_for_kbit_training(start(base), use_gradient_checkpointing=False)
    data = [row | {"labels": row["input_ids"][0] % 3} if kind == "new head" else row for row in models.dataset()]
    if kind == "added tokens":
        data = [row | {"input_ids": [models.VOCABULARY, *row["input_ids"][1:]]} for row in data]
    trainer = Trainer(model, settings(tmp_path, options), train_dataset=data, processing_class=tokenizer())
    before = trainable(model)
    trainer.train()
    assert not [name for name, param in trainable(model).items() if torch.equal(param, before[name])]
    others = {name for name in before if "column_delta" not in name}
    assert len(before) - len(others) == (8 if make is models.gpt2 else 14)
    assert bool(others) == (options == "layers=all" or kind in ("new head", "added tokens"))
    trainer.save_model(adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"]
    assert "rank_pattern" not in config

    assert_same_logits(peft.PeftModel.from_pretrained(start(base), adapter), model)
    load_adapter(again := start(base), adapter)
    assert torch.equal(logits(again), logits(model))
    if start is load:
        assert_same_logits(load(adapter), model)

    main(["merge", str(base), str(adapter), "-o", str(tmp_path / "merged")])
    merged = type(model).from_pretrained(tmp_path / "merged")
    unquantised = type(model).from_pretrained(
        base, num_labels=merged.config.num_labels, pad_token_id=merged.config.pad_token_id
    )
    unquantised.resize_token_embeddings(merged.config.vocab_size)
    assert_same_logits(merged, peft.PeftModel.from_pretrained(unquantised, adapter))
    assert (tmp_path / "merged" / "tokenizer.json").exists()


@pytest.mark.one_transformers
def test_what_cannot_be_merged_or_resumed(tmp_path, base):
    trained(settings(tmp_path, save_strategy="steps", save_steps=6), load(base))
    adapter = tmp_path / "checkpoint-6"
    load(base).save_pretrained(tmp_path / "packed")
    with pytest.raises(deltas.DeltaError, match="Give the unquantised checkpoint"):
        deltas.merge(tmp_path / "packed", adapter, tmp_path / "merged")
    with pytest.raises(CheckpointError, match="does not fit"):
        deltas.merge(saved_base(tmp_path / "narrow", hidden_size=32), adapter, tmp_path / "merged")
    more_tokens = saved_base(tmp_path / "more", vocab_size=models.VOCABULARY + 5, **WIDE)
    with pytest.raises(CheckpointError, match=r"has another model\.embed_tokens\.weight"):
        deltas.merge(more_tokens, adapter, tmp_path / "merged")
    resumed = trained(settings(tmp_path, "rank=16", max_steps=7), load(base), str(adapter)).model
    assert {overlay.shape[1] for overlay in trainable(resumed).values()} == {8}
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(("optim", "refusal"), [("adamw_torch", "purely quantized"), ("nanoadam", "Choose stream_")])
def test_other_optimizers_are_refused(tmp_path, base, optim, refusal):
    with pytest.raises(ValueError, match=refusal):
        new_trainer(arguments(tmp_path, optim), model := load(base))
    assert not any("column_delta" in name for name in model.state_dict())


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["nanoadam", "apollo"])  # APOLLO would find nothing to compress
def test_a_method_without_overlays_refuses_a_quantised_model_at_once(base, caplog, name, is_frozen):
    model = peft.prepare_model_for_kbit_training(load(base)) if is_frozen else load(base)
    with pytest.raises(OptionError, match="Choose stream_"):
        create_optimizer(name, model)
    assert "compresses nothing" not in caplog.text


@pytest.mark.one_transformers
def test_a_peft_model_trains_its_adapters(tmp_path, base):
    create_optimizer(NAME, changed := load(base))
    with pytest.raises(OptionError, match="would leave out"):
        create_optimizer(NAME, peft.get_peft_model(changed, peft.LoraConfig()))
    model = trained(settings(tmp_path), peft.get_peft_model(load(base), peft.LoraConfig())).model
    assert all("lora_" in name and param.any() for name, param in trainable(model).items())


def test_other_ways_to_build_the_trainer(tmp_path, base):
    args = {"save_strategy": "steps", "save_steps": 3, "data_seed": 0}
    expected = trainable(trained(settings(tmp_path, **args), load(base)).model)
    built = Trainer(args=settings(tmp_path, **args), model_init=lambda: load(base), train_dataset=models.dataset())
    built.train()
    assert_identical(trainable(built.model), expected)
    for resume in (None, str(tmp_path / "own" / "checkpoint-3")):
        optimizer = create_optimizer(NAME, model := load(base), 1e-3)
        trained(arguments(tmp_path / "own", "adamw_torch", **args), model, resume, optimizers=(optimizer, None))
        assert_identical(trainable(model), expected)


@pytest.mark.parametrize("options", [{}, {"layers": "all"}])
def test_trl_in_bf16(tmp_path, base, options, caplog):
    with caplog.at_level(logging.INFO, "memopt"):
        trainer = sft_trainer(tmp_path, NAME, options, load(base, dtype=torch.bfloat16), bf16=True, learning_rate=1e-3)
        before = trainable(trainer.model)
        trainer.train()
    assert {param.dtype for param in before.values()} == {torch.bfloat16}
    assert not [name for name, param in trainable(trainer.model).items() if torch.equal(param, before[name])]
    assert ("lm_head.weight" in before) == bool(options)
    assert not [record for record in caplog.records if record.name == "memopt" and record.levelno > logging.INFO]


def dpo_trainer(folder, model, options=None, reference=None, **more):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    data = Dataset.from_list([{"prompt": f"{n} 3", "chosen": " 4 5", "rejected": " 6 7"} for n in range(8, 40)])
    args = settings(folder, options, kind=DPOConfig, bf16=False, **more)
    return DPOTrainer(model, reference, args=args, train_dataset=data, processing_class=tokenizer())


@pytest.mark.one_transformers
@pytest.mark.parametrize(("quantiser", "options"), [("nf4", None), ("int8", "layers=all"), ("torchao", None)])
def test_dpo_takes_the_base_for_its_reference(tmp_path, base, quantiser, options):
    trainer = dpo_trainer(tmp_path, load(base, quantiser), options)
    trainer.train()
    separate = dpo_trainer(tmp_path, load(base, quantiser), options, reference=load(base, quantiser))
    separate.train()
    assert logged(trainer, "loss") == logged(separate, "loss")
    assert logged(trainer, "loss")[-1] < 0.68
    shared = {param.data_ptr() for param in trainer.model.parameters()}
    own = [param for param in trainer.ref_model.parameters() if param.data_ptr() not in shared]
    assert {param.dim() for param in own} == {1}
    layers = [model.model.layers[0].mlp.up_proj for model in (trainer.model, trainer.ref_model)]
    assert quantiser != "int8" or layers[0].state.CB is layers[1].state.CB


@pytest.mark.one_transformers
def test_dpo_after_fine_tuning_takes_that_for_its_reference(tmp_path, base):
    sft_trainer(tmp_path, NAME, {}, model := load(base), learning_rate=1e-3).train()
    tuned = logits(model)
    trainer = dpo_trainer(tmp_path, model)
    trainer.train()
    assert torch.equal(logits(trainer.ref_model), tuned)
    assert not torch.equal(logits(model), tuned)
    with pytest.raises(OptionError, match="sync_ref_model"):
        dpo_trainer(tmp_path, model, sync_ref_model=True)


@pytest.mark.one_transformers
def test_stacked_experts_train_only_with_all_layers(tmp_path, caplog):
    base = saved_base(tmp_path / "base", mixtral, **WIDE)
    create_optimizer(NAME, load(base))
    assert "experts, are not quantised and stay frozen" in caplog.text
    model = trained(settings(tmp_path, "layers=all"), load(base)).model
    assert not torch.equal(*(each.model.layers[0].mlp.experts.down_proj for each in (model, load(base))))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter"), model)


@pytest.mark.one_transformers
def test_a_new_pooler_is_saved_whole(tmp_path):
    base = saved_base(tmp_path / "base", models.bert, **WIDE)
    with pytest.raises(OptionError, match="llm_int8_skip_modules"):
        create_optimizer(NAME, classifier(base))
    create_optimizer(NAME, model := with_new_pooler(base))
    nn.init.normal_(model.bert.pooler.dense.weight)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(with_new_pooler(base), tmp_path / "adapter"), model)


def test_what_the_user_freezes_and_unfreezes_stays_so(tmp_path, base):
    (model := load(base)).model.layers[0].requires_grad_(False)
    trainer = new_trainer(settings(tmp_path, max_steps=1), model)
    model.model.norm.requires_grad_()
    trainer.train()
    assert {name[:14] for name in trainable(model)} == {"model.layers.1", "model.norm.wei"}
    model = peft.prepare_model_for_kbit_training(load(base, dtype=torch.bfloat16), use_gradient_checkpointing=False)
    model.lm_head.requires_grad_()
    wrapper = nn.ModuleList([model])
    wrapper.temperature = nn.Parameter(torch.ones(()))
    create_optimizer(NAME, wrapper)
    assert len(trainable(wrapper)) == 14 + 2
    (model := classifier(base)).score.requires_grad_(False)
    for _ in range(2):
        create_optimizer(NAME, model)
    assert len(trainable(model)) == 14
    model.save_pretrained(tmp_path / "adapter")
    load_adapter(model := classifier(base), tmp_path / "adapter")
    assert len(trainable(model)) == 14


@pytest.mark.one_transformers
def test_no_other_way_out_drops_the_changes(tmp_path, base):
    accelerator = Accelerator(cpu=True)
    MemoptCallback(accelerator).create_optimizer(NAME, model := load(base))
    model.resize_token_embeddings(models.VOCABULARY + 5)
    accelerator.save_model(model, tmp_path / "adapter")
    load_adapter(other := resized(base), tmp_path / "adapter")
    assert torch.equal(logits(other), logits(model))
    with pytest.raises(ValueError, match="memopt merge"):
        model.dequantize()
    with pytest.raises(OptionError, match="would leave out"):
        new_trainer(arguments(tmp_path, "adamw_torch"), peft.get_peft_model(model, peft.LoraConfig()))


@pytest.mark.parametrize("make", [models.llama, distilbert])
def test_merging_keeps_bf16_and_changes_below_its_resolution(tmp_path, make):
    (base := models.seeded(make, **WIDE).bfloat16()).save_pretrained(tmp_path / "base")
    create_optimizer(NAME, model := load(tmp_path / "base", kind=type(base)), rank=64)
    model.config.use_cache = False  # as Trainer leaves it
    if model.can_generate():
        model.generation_config.eos_token_id = 9
    changes = [nn.init.constant_(param, 1e-5) for name, param in model.named_parameters() if "column_delta" in name]
    model.save_pretrained(tmp_path / "adapter")
    merged = type(base).from_pretrained(
        deltas.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out"), dtype="auto"
    )
    assert merged.dtype == torch.bfloat16
    total = sum(
        (new.float() - old.float()).sum() for new, old in zip(merged.parameters(), base.parameters(), strict=True)
    )
    assert total.item() == pytest.approx(sum(change.sum().item() for change in changes), rel=0.1)
    assert not model.can_generate() or merged.generation_config.eos_token_id == 9
