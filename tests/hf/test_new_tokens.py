"""Added tokens, and tokens that the base never trained: their rows train whole, and no others."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CLIPConfig, CLIPModel, Trainer

import models
from memopt_core import OptionError, create_optimizer, load_adapter
from memopt_integrations import deltas
from quantised import WIDE, load, logits, saved_base
from support import assert_identical
from trainers import arguments, sft_trainer, tokenizer, trained

NAME, ADDED = "column_adafactor", 4
every_tie = pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])


def grown(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(models.VOCABULARY + ADDED, mean_resizing=False)
    return model.train()


def tables(model):
    return [layer.weight.detach().clone() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


def taught(model, first, name=NAME, steps=2, **options):
    """Teach it which of the tokens from `first` on follows each question, and return their mean probability."""
    questions = torch.arange(8, 16)
    ids = torch.stack([questions, first + questions % ADDED, questions], 1)
    optimizer = create_optimizer(name, model.train(), 3e-3, **options)
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(ids).logits[:, 0].softmax(-1).gather(1, ids[:, 1:2]).mean().item()


@every_tie
@pytest.mark.parametrize("name", [NAME, "stream_adafactor"])
def test_over_4_bits_they_are_learnt_and_saved_as_rows(name, is_tied, tmp_path):
    base, adapter = saved_base(tmp_path / "base", **WIDE, tie_word_embeddings=is_tied), tmp_path / "adapter"
    before = tables(model := grown(load(base)))
    assert taught(model, models.VOCABULARY, name, steps=60) > 0.8
    for old, new in zip(before, tables(model), strict=True):
        assert (old != new).sum(1).tolist() == [0] * models.VOCABULARY + [64] * ADDED
    model.save_pretrained(adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["modules_to_save"], len(config["trainable_token_indices"])) == (None, 2 - is_tied)
    load_adapter(again := load(base), adapter)
    assert torch.equal(logits(again), logits(model))
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(grown(load(base)), adapter)), logits(model))
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, adapter, tmp_path / "merged"))
    assert_identical(tables(merged), tables(model))


@pytest.mark.parametrize("options", [{}, {"compact_grads": False}, {"grad_storage": "int8"}, {"backend": "torch"}])
def test_named_rows_take_adamws_step_beside_the_columns(options):
    before = tables(model := models.seeded(models.llama, **WIDE))
    taught(model, 60, steps=1, new_tokens=range(60, 64), **options)
    for old, new in zip(before, tables(model), strict=True):
        assert (old - new)[60:64].abs().median() == pytest.approx(3e-3, rel=0.01)
        assert (old != new)[60:64].float().mean() > 0.95
        assert (old != new)[:60].any(0).sum() == 8


def test_a_token_beyond_the_table_is_refused():
    with pytest.raises(OptionError, match="token 67, but the model's input embeddings have 67"):
        create_optimizer(NAME, models.llama(), new_tokens=[3, 67])


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_run_resumes_exactly(is_quantised, tmp_path):
    base = saved_base(tmp_path / "base")

    def run(folder, resume=None):
        model = grown(load(base) if is_quantised else AutoModelForCausalLM.from_pretrained(base))
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        args = arguments(tmp_path / folder, NAME, optim_args="new_tokens=3-5,9,save=changes", **settings)
        return trained(args, model, resume).model

    assert_identical(*(tables(each) for each in (run("first"), run("second", tmp_path / "first" / "checkpoint-2"))))


@pytest.mark.one_transformers
def test_trls_chunked_loss_gives_the_rows_their_gradient(tmp_path):
    def run(options):
        model = models.seeded(models.llama, **WIDE, tie_word_embeddings=True)
        sft_trainer(tmp_path, NAME, None, model, optim_args=f"new_tokens=3-5,eps=1e-3,{options}", max_steps=2).train()
        return tables(model)

    torch.testing.assert_close(run("compact_grads=true"), run("compact_grads=false"))


def test_tokens_that_are_added_for_a_second_stage_are_learnt(tmp_path):
    taught(model := load(saved_base(tmp_path)), 60)
    assert taught(grown(model), models.VOCABULARY, steps=60) > 0.8


@pytest.mark.parametrize(
    ("is_quantised", "is_cut", "words_in"),
    [
        (True, False, "base/weights"),
        (True, True, "base/weights"),
        (False, False, "base/weights"),
        (True, False, "elsewhere"),
        (True, False, "base"),
    ],
)
def test_tokens_that_are_added_in_spare_rows_train_and_resume(is_quantised, is_cut, words_in, tmp_path):
    base = saved_base(tmp_path / "base" / "weights", **WIDE, vocab_size=80)
    root, place = (base.parent, {"subfolder": "weights"}) if words_in == "base" else (base, {})
    tokenizer().save_pretrained(tmp_path / words_in)
    (words := AutoTokenizer.from_pretrained(tmp_path / words_in)).add_tokens(["<a>", "<b>"])
    words.add_special_tokens({"pad_token": "<pad>"})
    added = [models.VOCABULARY, models.VOCABULARY + 1]
    data = [{"input_ids": [3, *added, 4], "labels": [3, *added, 4]}] * 16

    def loaded():
        model = (load if is_quantised else AutoModelForCausalLM.from_pretrained)(root, **place)
        is_cut and model.resize_token_embeddings(len(words))
        return model

    def run(folder, resume=None):
        args = arguments(tmp_path / folder, NAME, max_steps=4, save_strategy="steps", save_steps=2)
        Trainer(model := loaded(), args, train_dataset=data, processing_class=words).train(resume)
        return tables(model)

    for old, new in zip(tables(loaded()), after := run("first"), strict=True):
        counts = (old != new).sum(1)
        assert (counts > (0 if is_quantised else 8)).nonzero().flatten().tolist() == added
        assert counts[added].tolist() == [64, 64]
    assert_identical(run("second", str(tmp_path / "first" / "checkpoint-2")), after)


def test_a_model_of_two_towers_takes_added_tokens_as_far_as_its_table_goes(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": models.VOCABULARY + 1, "max_position_embeddings": 16}
    CLIPModel(CLIPConfig(text_config=text, vision_config=tower)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (words := AutoTokenizer.from_pretrained(tmp_path)).add_tokens(["<a>", "<b>"])
    trainer = Trainer(CLIPModel.from_pretrained(tmp_path), arguments(tmp_path / "run", NAME), processing_class=words)
    trainer.create_optimizer()
    assert list(trainer.optimizer.defaults["new_tokens"]) == [models.VOCABULARY]
