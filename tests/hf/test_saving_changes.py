"""`save=changes`: small checkpoints that resume exactly, refuse another base, and give the tuned model."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from transformers import TrainerCallback

import models
from memopt_core import CheckpointError, OptionError
from memopt_core.distributed.averaging import world_size
from memopt_integrations import deltas
from memopt_integrations.cli import main
from support import assert_identical
from test_fsdp2 import KINDS, allow_fsdp_on_the_cpu, reset
from trainers import InOrderTrainer, arguments, new_trainer, sft_trainer, trained
from workers import refusal, results_of

NAMES = ["column_adafactor", "column_adam", "nanoadam"]
UNEVEN = {"intermediate_size": 25, "num_hidden_layers": 1, "tie_word_embeddings": True}  # over two shards
on_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="4.57 does this another way")


def saving(folder, name="column_adafactor", options=None, **more):
    return arguments(
        folder, name, {"save": "changes"} | (options or {}), **{"save_strategy": "steps", "save_steps": 2} | more
    )


def weights(model):
    return {
        name: each.full_tensor() if hasattr(each, "placements") else each for name, each in model.state_dict().items()
    }


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=models.VOCABULARY, num_hidden_layers=1, num_local_experts=2, **sizes)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("name", "make"),
    [*((name, models.gpt2) for name in NAMES), *((NAMES[0], make) for make in (models.bert, models.ConvNet, mixtral))],
)
def test_a_resume_is_exact_and_so_are_its_checkpoints(name, make, tmp_path):
    expected = trained(saving(tmp_path / "first", name), models.seeded(make)).model
    assert not list(tmp_path.rglob("model.safetensors"))
    resumed = trained(saving(tmp_path / "second", name), models.seeded(make), str(tmp_path / "first" / "checkpoint-2"))
    assert_identical(weights(resumed.model), weights(expected))
    deltas.load_changes(fresh := models.seeded(make), tmp_path / "second" / "checkpoint-6")
    assert_identical(weights(fresh), weights(expected))


@pytest.mark.parametrize(
    ("name", "options"), [("stream_adafactor", {"density": 0.3}), ("column_adafactor", {"grad_storage": "release"})]
)
def test_weights_that_move_in_the_backward_pass_are_saved_as_changes(name, options, tmp_path):
    def run(folder, resume=None):
        return trained(saving(tmp_path / folder, name, options, max_grad_norm=0), None, resume).model

    expected = weights(run("first"))
    assert_identical(weights(run("second", str(tmp_path / "first" / "checkpoint-2"))), expected)
    deltas.load_changes(fresh := models.seeded(models.gpt2), tmp_path / "second" / "checkpoint-6")
    assert_identical(weights(fresh), expected)


def test_the_runs_tokenizer_and_settings_win_over_the_bases(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    tokenizer, model = (
        kind.from_pretrained(base) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": tokenizer.eos_token}))
    tokenizer.eos_token, tokenizer.chat_template = models.WORDS[5], {"default": "a", "tool_use": "b"}
    tokenizer.pad_token = tokenizer.eos_token
    trained(saving(tmp_path / "run", max_steps=2), model, processing_class=tokenizer)
    rebuilt = deltas.apply(base, checkpoint := tmp_path / "run" / "checkpoint-2", tmp_path / "rebuilt")
    loaded = transformers.AutoTokenizer.from_pretrained(rebuilt)
    assert (loaded.eos_token, loaded.chat_template) == (tokenizer.eos_token, tokenizer.chat_template)
    with pytest.raises(deltas.DeltaError, match="Load the base with activation_function="):
        deltas.load_changes(type(model).from_pretrained(base, activation_function="relu"), checkpoint)


def test_a_checkpoint_is_under_a_tenth_of_the_model_and_the_final_model_is_whole(tmp_path):
    sizes = {"hidden_size": 640, "intermediate_size": 1280, "num_hidden_layers": 1}
    args = arguments(
        tmp_path,
        "column_adafactor",
        optim_args="save=changes",
        max_steps=2,
        save_strategy="steps",
        save_steps=1,
        save_total_limit=1,
        learning_rate=1e-4,
    )
    trained(args, models.llama(**sizes)).save_model(tmp_path / "whole")
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    assert (
        sum(path.stat().st_size for path in checkpoint.iterdir())
        < 0.1 * (tmp_path / "whole" / "model.safetensors").stat().st_size
    )


def test_another_base_is_refused_and_left_as_it_was(tmp_path):
    trained(saving(tmp_path, max_steps=2))
    (near := models.seeded(models.gpt2)).transformer.h[1].mlp.c_proj.weight.data[:, 3] *= 1 + 1e-6
    for other in (near, models.seeded(models.gpt2).bfloat16(), models.llama()):
        before = copy.deepcopy(weights(other))
        with pytest.raises(CheckpointError, match="not this delta's base"):
            trained(saving(tmp_path), other, resume=True)
        assert_identical(weights(other), before)


class SecondStepIsBest(InOrderTrainer):
    def evaluate(self, *args, **kwargs):
        self.seen = getattr(self, "seen", {}) | {self.state.global_step: copy.deepcopy(weights(self.model))}
        return {"eval_loss": abs(self.state.global_step - 2)}


def keeping_the_best(folder, name, resume=None, **more):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 2} | more
    trainer = new_trainer(
        saving(folder, name, **settings), models.seeded(models.llama), SecondStepIsBest, eval_dataset=[0]
    )
    trainer.add_callback(OnlyOneEvaluation)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


class OnlyOneEvaluation(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_evaluate = False


@pytest.mark.parametrize("name", NAMES)
def test_the_best_model_comes_back_after_the_selection_has_moved_and_after_a_resume(name, tmp_path):
    first = keeping_the_best(tmp_path, name)
    assert_identical(weights(first.model), first.seen[2])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]
    assert_identical(weights(keeping_the_best(tmp_path, name, True, max_steps=10).model), first.seen[2])


class Editing(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.transformer.wpe.weight.data.mul_(0.5)


def test_what_the_optimizer_did_not_change_is_saved_too(tmp_path):
    expected = trained(saving(tmp_path, "column_adam"), callbacks=[Editing]).model
    deltas.load_changes(fresh := models.seeded(models.gpt2), tmp_path / "checkpoint-6")
    assert_identical(weights(fresh), weights(expected))


def with_added_tokens(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(models.VOCABULARY + 3, mean_resizing=False)
    return model


def with_a_new_head(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, tie_word_embeddings=False)


def in_bf16(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)


@pytest.mark.parametrize("load", [with_added_tokens, pytest.param(with_a_new_head, marks=on_transformers_5), in_bf16])
def test_a_model_that_is_not_quite_its_files_resumes_and_is_rebuilt(load, tmp_path):
    models.llama(tie_word_embeddings=load is not with_added_tokens).save_pretrained(base := tmp_path / "base")
    expected = weights(trained(saving(tmp_path), load(base)).model)
    torch.manual_seed(7)  # so that whatever is new is drawn anew
    assert_identical(weights(trained(saving(tmp_path), load(base), str(tmp_path / "checkpoint-4")).model), expected)
    main(["apply", str(base), str(tmp_path / "checkpoint-6"), "-o", str(tmp_path / "rebuilt")])
    rebuilt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rebuilt", dtype="auto")
    assert_identical(weights(rebuilt), expected)


def test_from_trl_to_a_delta_and_an_adapter(tmp_path):
    models.llama().save_pretrained(base := tmp_path / "base")
    load, options = transformers.AutoModelForCausalLM.from_pretrained, {"save": "changes", "layers": "linear"}
    trainer = sft_trainer(tmp_path, "column_adafactor", options, load(base), save_strategy="steps", save_steps=6)
    trainer.train()
    checkpoint, ids = tmp_path / "checkpoint-6", models.batch(0)["input_ids"]
    deltas.export_peft(base, checkpoint, tmp_path / "adapter")
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")(ids).logits, trainer.model.eval()(ids).logits
    )
    assert (tmp_path / "adapter" / "tokenizer.json").exists()
    deltas.diff(base, checkpoint, tmp_path / "delta")
    deltas.apply_delta(served := load(base), tmp_path / "delta")
    assert_identical(weights(served), weights(trainer.model))
    models.llama().save_pretrained(tmp_path / "other")
    with pytest.raises(deltas.DeltaError, match="not this delta's base"):
        deltas.apply(tmp_path / "other", checkpoint, tmp_path / "out")


def test_between_whole_checkpoints_and_small_ones(tmp_path, caplog):
    whole = {"save": "whole"}
    expected = weights(trained(saving(tmp_path / "small")).model)
    assert_identical(
        weights(trained(saving(tmp_path, options=whole), resume=str(tmp_path / "small" / "checkpoint-2")).model),
        expected,
    )
    assert_identical(
        weights(trained(saving(tmp_path / "again"), resume=str(tmp_path / "checkpoint-4")).model), expected
    )
    assert "will be whole too" in caplog.text
    assert (tmp_path / "again" / "checkpoint-6" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("apollo", {}, "changes every weight"), ("nanoadam", {"weight_decay": 0.1}, "decay_selected_only")],
)
def test_a_run_that_changes_everything_is_refused(name, settings, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        trained(saving(tmp_path, name, **settings))


def on_ranks(folder, name, kind, resume=None, model=None):
    settings = {"per_device_train_batch_size": 4 // world_size(), "max_steps": 4}
    if world_size() > 1:
        reset()
        settings |= {"ddp_backend": "gloo"}
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}} if kind else {}
    args = saving(folder, name, {"eps": 1e-2, "backend": "torch"}, **settings)
    return weights(trained(args, model or new_model(), resume and str(resume), kind=InOrderTrainer).model)


def new_model():
    return models.seeded(models.llama, **UNEVEN)


CASES = [("column_adafactor", None), ("column_adafactor", KINDS[1]), ("column_adam", KINDS[0]), ("nanoadam", KINDS[1])]


def on_two_ranks(folder):
    allow_fsdp_on_the_cpu()
    results = {}
    for number, case in enumerate(CASES):
        first = on_ranks(folder / str(number), *case)
        results[case] = first, on_ranks(folder / "again", *case, folder / str(number) / "checkpoint-2")
    other = models.llama(**UNEVEN)
    results["other"] = refusal(lambda: on_ranks(folder / "again", *CASES[1], folder / "1" / "checkpoint-2", other))
    reset()
    sharded = {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"version": 2}}
    best = keeping_the_best(folder / "best", "column_adam", max_steps=4, **sharded)
    return results | {"best": (weights(best.model), best.seen[2])}


@on_transformers_5
@pytest.mark.filterwarnings("ignore:.*single process")
def test_ddp_and_fsdp2(tmp_path):
    results = results_of(on_two_ranks, 2, tmp_path)
    assert not [*tmp_path.rglob("model.safetensors"), *tmp_path.rglob("pytorch_model*")]
    for number, case in enumerate(CASES):
        assert_identical(*results[0][case])
        deltas.load_changes(fresh := new_model(), tmp_path / str(number) / "checkpoint-4")
        assert_identical(weights(fresh), results[0][case][0])
    assert all("not this delta's base" in each["other"] for each in results)
    assert_identical(*results[1]["best"])
    alone = on_ranks(tmp_path / "alone", "column_adafactor", None, tmp_path / "1" / "checkpoint-2")
    torch.testing.assert_close(alone, results[0][CASES[1]][0], rtol=1e-3, atol=2e-5)
