"""Particular ways in which a fine-tune or its base could be lost. `test_base_record.py` draws the general ones."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import models
from memopt_core import CheckpointError, OptionError, create_optimizer, load_adapter
from memopt_core.binding import LOADED_WITH, overlays_in
from memopt_integrations import deltas
from quantised import QUANTISERS, WIDE, load, logits, saved_base, trainable
from rl import rl_trainer
from support import assert_identical
from trainers import arguments, tokenizer, trained

NAME = "column_adafactor"
on_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="it needs what only Transformers 5 has")


@pytest.fixture
def base(tmp_path):
    return saved_base(tmp_path / "base")


def tuned(model, **options):
    optimizer = create_optimizer(NAME, model.train(), 1e-3, **options)
    for step in range(2):
        model(**models.batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def saving(folder, **options):
    return arguments(folder, NAME, options, max_steps=2, save_strategy="steps", save_steps=2)


def with_adapter(model, folder):
    load_adapter(model, folder)
    return model


def held_whole(folder):
    return json.loads((folder / "adapter_config.json").read_text())["modules_to_save"]


def near(base, folder):
    """Save the base with a small change in one linear layer."""
    model = AutoModelForCausalLM.from_pretrained(base)
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight.mul_(1 + 0.03 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_seen", [True, False], ids=["imported first", "imported later"])
@pytest.mark.parametrize("place", ["revision", "subfolder", "cache_dir"])
def test_a_base_from_the_hub_is_found(place, is_seen, base, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    cache, inner = tmp_path / ("own" if place == "cache_dir" else "default"), "inner" * (place == "subfolder")
    snapshots, revision = cache / "models--someone--model" / "snapshots", "1" * 40
    shutil.copytree(base, snapshots / revision / inner)
    near(base, snapshots / ("2" * 40) / inner)

    def start(tokens):
        model = load("someone/model", revision=revision, subfolder=inner, cache_dir=cache, local_files_only=True)
        if not is_seen:
            delattr(model, LOADED_WITH)
        if tokens:
            model.resize_token_embeddings(models.VOCABULARY + tokens)
        return model

    for tokens in (0, 3):
        (model := tuned(start(tokens))).save_pretrained(adapter := tmp_path / f"adapter{tokens}")
        assert bool(tokens) == ("trainable_token_indices" in (adapter / "adapter_config.json").read_text())
        assert torch.equal(logits(with_adapter(start(0), adapter)), logits(model))
    where = f", revision {revision}" + f", subfolder {inner}" * bool(inner) if is_seen or place != "cache_dir" else ""
    with pytest.raises(CheckpointError, match=f"trained on someone/model{where}:"):
        load_adapter(load(snapshots / ("2" * 40) / inner), adapter)


def test_a_base_that_was_saved_quantised_merges_into_its_original_alone(base, tmp_path):
    load(base).save_pretrained(tmp_path / "packed")
    packed = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", device_map="cpu", dtype=torch.float32)
    tuned(packed).save_pretrained(adapter := tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, adapter, tmp_path / "merged"))
    torch.testing.assert_close(
        logits(merged), logits(with_adapter(AutoModelForCausalLM.from_pretrained(base), adapter))
    )
    torch.manual_seed(5)
    models.llama(**WIDE).save_pretrained(tmp_path / "other")
    with pytest.raises(CheckpointError, match="has another"):
        deltas.merge(tmp_path / "other", adapter, tmp_path / "wrong")


def test_a_merged_model_has_the_licence_of_its_base_but_not_its_card(tmp_path):
    models.llama(**WIDE).save_pretrained(base := tmp_path / "base")
    for name in ("README.md", "LICENSE.md"):
        (base / name).write_text("Of the base")
    tuned(load(base)).save_pretrained(tmp_path / "adapter")
    merged = deltas.merge(base, tmp_path / "adapter", tmp_path / "merged")
    assert [path.name for path in merged.glob("*.md")] == ["LICENSE.md"]


def test_an_adapter_goes_on_its_base_in_any_precision_and_under_any_head(base, tmp_path):
    tuned(load(base)).save_pretrained(tmp_path / "adapter")
    for options in ({"dtype": torch.bfloat16}, {"quantiser": "int8"}, {"kind": AutoModelForSequenceClassification}):
        assert len(overlays_in(with_adapter(load(base, **options), tmp_path / "adapter"))) == 14
    (edited := load(base)).model.norm.weight.data[0] += 0.01
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight has other values"):
        load_adapter(edited, tmp_path / "adapter")


def test_a_second_adapter_replaces_the_first_and_a_second_stage_keeps_it(base, tmp_path):
    (first := tuned(load(base), layers="all", rank=16)).save_pretrained(tmp_path / "first")
    (second := tuned(load(base))).save_pretrained(tmp_path / "second")
    model = with_adapter(with_adapter(load(base), tmp_path / "first"), tmp_path / "second")
    assert torch.equal(logits(model), logits(second))
    tuned(with_adapter(model, tmp_path / "first"), seed=1).save_pretrained(both := tmp_path / "both")
    assert torch.equal(model.lm_head.weight, first.lm_head.weight)
    assert torch.equal(logits(with_adapter(load(base), both)), logits(model))
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(load(base), both)), logits(model))
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, both, tmp_path / "merged"))
    unquantised = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), both)
    torch.testing.assert_close(logits(merged), logits(unquantised))


def test_a_state_dict_is_saved_in_place_of_the_models_own_values(tmp_path):
    model = tuned(load(base := saved_base(tmp_path / "base", tie_word_embeddings=True, **WIDE)), layers="all")
    halved = {name: values / 2 for name, values in trainable(model).items()}
    model.save_pretrained(tmp_path / "adapter", state_dict=model.state_dict() | halved)
    assert_identical(trainable(with_adapter(load(base), tmp_path / "adapter")), halved)
    with pytest.raises(ValueError, match="which the model lacks"):
        model.save_pretrained(
            tmp_path / "adapter", state_dict={f"module.{name}": each for name, each in halved.items()}
        )


def test_over_a_frozen_backbone_only_the_head_trains(base, tmp_path, caplog):
    (model := load(base)).model.requires_grad_(False)
    trained(saving(tmp_path / "run"), model)
    assert list(trainable(model)) == ["lm_head.weight"]
    assert "none of those layers trains" in caplog.text
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "run" / "checkpoint-2")), logits(model)
    )


@pytest.mark.parametrize("loading", [load, AutoModelForCausalLM.from_pretrained])
def test_nothing_is_saved_over_the_base(loading, base, tmp_path):
    inside = shutil.copytree(base, tmp_path / "run" / "checkpoint-9")
    for output, folder in ((tmp_path / "run", inside), (base, base)):
        with pytest.raises(OptionError, match="need their base"):
            trained(saving(output, save="changes"), loading(folder))
    before = {path: path.read_bytes() for path in base.iterdir()}
    trainer = trained(saving(tmp_path / "elsewhere", save="changes"), loading(base))
    with pytest.raises(ValueError, match="holds the base"):
        trainer.save_model(base)
    assert {path: path.read_bytes() for path in base.iterdir()} == before
    if loading is load:
        (rescued,) = tmp_path.glob("base-adapter-*")
        assert torch.equal(logits(with_adapter(load(base), rescued)), logits(trainer.model))


def test_the_latest_result_in_a_folder_wins(base, tmp_path):
    plain, checkpoint = AutoModelForCausalLM.from_pretrained, tmp_path / "run" / "checkpoint-2"
    for number, kind in enumerate(["changes", "whole", "adapter", "whole", "changes", "adapter", "changes"]):
        args = saving(tmp_path / "run", save="changes" if kind == "changes" else "whole", lr=1e-3 * (number + 1))
        expected = logits(trained(args, (load if kind == "adapter" else plain)(base)).model)
        assert len([*checkpoint.glob("*.safetensors")]) == 1
        folder = deltas.apply(base, checkpoint, tmp_path / str(number)) if kind == "changes" else checkpoint
        torch.testing.assert_close(logits((load if kind == "adapter" else plain)(folder)), expected)


def test_changes_hold_an_earlier_stage_and_what_was_frozen(base, tmp_path):
    model = tuned(AutoModelForCausalLM.from_pretrained(base), seed=5)
    model.lm_head.requires_grad_(False)
    args = arguments(tmp_path / "run", NAME, {"save": "changes"}, max_steps=4, save_strategy="steps", save_steps=2)
    expected = trained(args, model).model.state_dict()
    resumed = trained(args, AutoModelForCausalLM.from_pretrained(base), str(tmp_path / "run" / "checkpoint-2"))
    assert_identical(resumed.model.state_dict(), expected)


def test_only_what_was_never_trained_trains_whole(base):
    def share_that_moves(model):
        before = {name: param.detach().clone() for name, param in model.named_parameters() if "up_proj" in name}
        return [round(float((tuned(model).get_parameter(name) != old).float().mean())) for name, old in before.items()]

    deeper = AutoModelForCausalLM.from_pretrained(base, num_hidden_layers=3)
    assert share_that_moves(deeper) == [0, 0, 1]
    del (pruned := AutoModelForCausalLM.from_pretrained(base)).model.layers[0]
    assert share_that_moves(pruned) == [0]
    assert share_that_moves(AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))) == [0, 0]


@on_transformers_5
def test_the_text_model_of_a_multimodal_base_merges(tmp_path):
    text = {"vocab_size": models.VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(
        text_config=text | WIDE | {"layer_types": ["full_attention"]}, vision_config=vision
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")
    tuned(load(base)).save_pretrained(adapter := tmp_path / "adapter")
    assert not held_whole(adapter)
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, adapter, tmp_path / "merged"))
    torch.testing.assert_close(
        logits(merged), logits(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter))
    )


@on_transformers_5
def test_a_sentence_transformer_resumes_and_merges_with_its_other_modules(tmp_path):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules

    tokenizer().save_pretrained(
        encoder := saved_base(
            tmp_path / "encoder", lambda **sizes: models.bert(transformers.BertModel, **sizes), **WIDE
        )
    )
    parts = [modules.Transformer(str(encoder)), modules.Pooling(64, "cls"), modules.Dense(64, 8)]
    library.SentenceTransformer(modules=parts, device="cpu").save(
        str(base := tmp_path / "base"), create_model_card=False
    )
    texts = [f"{start} {start + 1} 7" for start in range(3, 19)]

    def in_4_bits():
        nf4 = {"quantization_config": transformers.BitsAndBytesConfig(**QUANTISERS["nf4"]), "device_map": "cpu"}
        return library.SentenceTransformer(str(base), model_kwargs=nf4)

    def train(output, resume=None):
        model, kind = in_4_bits(), library.SentenceTransformerTrainingArguments
        args = arguments(
            tmp_path / output, NAME, kind=kind, max_steps=4, save_strategy="steps", save_steps=2, learning_rate=1e-2
        )
        pairs, loss = (
            Dataset.from_dict({"anchor": texts, "positive": texts[::-1]}),
            losses.MultipleNegativesRankingLoss(model),
        )
        library.SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=loss).train(resume)
        return model

    model = train("run")
    assert_identical(train("resumed", str(tmp_path / "run" / "checkpoint-2")).state_dict(), model.state_dict())
    merged = library.SentenceTransformer(
        str(deltas.merge(base, tmp_path / "run" / "checkpoint-4", tmp_path / "merged"))
    )
    assert_identical(merged[2].state_dict(), model[2].state_dict())
    assert abs(merged.encode(texts) - model.encode(texts)).max() < 0.05

    load_adapter(loaded := in_4_bits(), tmp_path / "run" / "checkpoint-4")
    assert abs(loaded.encode(texts) - model.encode(texts)).max() < 1e-5
    (other := in_4_bits())[2] = modules.Dense(64, 4)
    with pytest.raises(CheckpointError, match=r"has no linear.weight of the shape \(4, 64\)"):
        load_adapter(other, tmp_path / "run" / "checkpoint-4")
    assert not overlays_in(other)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_the_users_own_layers_around_a_model_train_whole(is_quantised, base):
    inner = load(base) if is_quantised else AutoModelForCausalLM.from_pretrained(base)
    own = torch.nn.Sequential(torch.nn.LayerNorm(67), torch.nn.Conv1d(8, 40, 1), torch.nn.Linear(67, 3))
    before, optimizer = trainable(own), create_optimizer(NAME, torch.nn.ModuleList([inner, own]))
    own(inner(**models.batch(0)).logits).sin().sum().backward()
    optimizer.step()
    assert all((param != before[name]).all() for name, param in own.named_parameters())


def test_quantised_layers_without_biases_stay_frozen_in_each_stage(base):
    (model := load(base)).model.layers[0].mlp.requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight.requires_grad = False
    for _ in range(2):
        assert [name[13:] for name in overlays_in(tuned(model)) if "mlp" in name] == [
            "1.mlp.gate_proj",
            "1.mlp.down_proj",
        ]


@pytest.mark.parametrize("is_quantised", [False, True])
def test_grpos_reference_is_the_tuned_model_under_any_trl(is_quantised, base, tmp_path):
    expected = logits(model := tuned(load(base) if is_quantised else AutoModelForCausalLM.from_pretrained(base)))
    assert torch.equal(logits(rl_trainer("GRPO", tmp_path / "run", model).ref_model), expected)
