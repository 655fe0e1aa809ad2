"""The reference is the model as it was when the trainer was built, and holds only what training changes."""

import copy

import pytest
import torch
import transformers
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

import models
from memopt_core.distributed.averaging import rank
from memopt_integrations.hf import make_optimizer
from quantised import WIDE, load, logits, saved_base
from rl import KINDS, rl_trainer
from support import assert_identical
from trainers import arguments, logged, sft_trainer, tokenizer, trained
from workers import results_of

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="TRL 0.24 makes its references itself")


def llama(**more):
    return models.seeded(models.llama, **{"hidden_size": 160, "intermediate_size": 160, "num_hidden_layers": 1} | more)


def mixtral():
    sizes = {
        "vocab_size": models.VOCABULARY,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    return models.seeded(
        transformers.MixtralForCausalLM, transformers.MixtralConfig(**WIDE, **sizes, num_local_experts=2)
    )


def own_share(trainer):
    """The bytes that the reference holds apart from the model, over the model's."""
    holders = [vars(module) for module in trainer.ref_model.modules()]
    leaves = torch.utils._pytree.tree_leaves([[*each.values()] for each in holders])
    sizes = {each.data_ptr(): each.nbytes for each in leaves if isinstance(each, torch.Tensor)}
    weights = {param.data_ptr(): param.nbytes for param in trainer.model.parameters()}
    return sum(size for place, size in sizes.items() if place not in weights) / sum(weights.values())


def assert_keeps(trainer, first):
    assert torch.equal(logits(trainer.ref_model), first)
    assert not torch.equal(logits(trainer.model), first)


@pytest.mark.parametrize("kind", KINDS)
def test_after_fine_tuning_it_equals_a_copy_and_holds_a_tenth(kind, tmp_path):
    sft_trainer(tmp_path, "column_adafactor", None, model := llama(), max_steps=2, learning_rate=1e-3).train()
    first, trainer = logits(model), rl_trainer(kind, tmp_path, model, seed=1)
    trainer.train()
    assert_keeps(trainer, first)
    assert 0.05 < own_share(trainer) < 0.1


def test_the_run_is_that_with_a_real_copy_which_is_left_alone(tmp_path):
    (shared := rl_trainer("DPO", tmp_path, llama())).train()
    (separate := rl_trainer("DPO", tmp_path, llama(), extras={"ref_model": (given := llama())})).train()
    assert logged(shared, "loss") == logged(separate, "loss")
    assert separate.ref_model is given


CASES = {
    "tied, in bf16": (lambda: llama(tie_word_embeddings=True).bfloat16(), "column_adafactor", "", 0.1),
    "transposed": (lambda: models.seeded(models.gpt2, n_embd=160), "column_adafactor", "", 0.1),
    "experts": (mixtral, "column_adafactor", "", 0.2),
    "new rows, a dense layer": (llama, "column_adafactor", "new_tokens=4-7,exclude_layers=q_proj", 0.25),
    "moving columns": (llama, "column_adam", "interval=1", 1.05),
    "some streamed": (llama, "stream_adafactor", "density=0.05", 0.1),
    "all streamed": (llama, "stream_adafactor", "", 1.05),
    "scattered": (llama, "nanoadam", "", 1.05),
    "low rank": (llama, "apollo", "", 1.05),
}


@pytest.mark.parametrize("case", CASES)
def test_any_model_and_method(case, tmp_path):
    make, name, options, most = CASES[case]
    first = logits(model := make())
    trainer = rl_trainer("DPO", tmp_path, model, name, optim_args=options, gradient_accumulation_steps=2)
    trainer.train()
    assert_keeps(trainer, first)
    assert own_share(trainer) < most


@pytest.mark.parametrize("options", ["", "save=changes"])
def test_a_resumed_run_has_the_first_runs_reference_and_columns(options, tmp_path):
    base, saving = tmp_path / "base", {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    llama().save_pretrained(base)
    runs = [
        rl_trainer(
            "DPO",
            tmp_path / f"run{seed}",
            AutoModelForCausalLM.from_pretrained(base),
            optim_args=f"seed={seed},{options}",
            **saving,
        )
        for seed in (1, 2)
    ]
    runs[0].train()
    runs[1].train(tmp_path / "run1" / "checkpoint-2")
    assert_identical(runs[1].model.state_dict(), runs[0].model.state_dict())
    assert_keeps(runs[1], logits(llama()))
    assert own_share(runs[1]) < 0.1


@pytest.mark.parametrize("name", ["column_adafactor", "adamw_torch"])
def test_another_trainer_does_not_move_it(name, tmp_path):
    first = logits(model := llama())
    trainer = rl_trainer("DPO", tmp_path, model)
    trained(arguments(tmp_path, name, max_steps=2, seed=5), model)
    trainer.train()
    assert_keeps(trainer, first)


def test_an_edit_that_it_cannot_undo_is_an_error(tmp_path):
    trainer = rl_trainer("DPO", tmp_path, model := llama())
    model.lm_head.weight.data[3, 5] += 1
    with pytest.raises(RuntimeError, match=r"changed lm_head\.weight since the trainer was built"):
        trainer.train()


def test_with_an_optimizer_of_ones_own_and_an_fp32_head(tmp_path):
    model = llama(tie_word_embeddings=True).bfloat16()
    optimizer, twin = make_optimizer("column_adafactor", model, arguments(tmp_path)), copy.deepcopy(model)
    trainer = rl_trainer("GRPO", tmp_path, model, "adamw_torch", {"optimizers": (optimizer, None)})
    trainer.train()
    assert_keeps(trainer, logits(twin))
    assert own_share(trainer) < 0.1
    trainer = rl_trainer("GRPO", tmp_path, twin, cast_lm_head_to_fp32=True)
    first = logits(twin)
    trainer.train()
    assert_keeps(trainer, first)


def test_a_reference_that_follows_the_model_is_a_whole_copy(tmp_path):
    following = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0}
    (trainer := rl_trainer("DPO", tmp_path, llama(), **following)).train()
    assert_identical(trainer.ref_model.state_dict(), trainer.model.state_dict())
    assert logged(trainer, "rewards/margins") == [0, 0, 0]


def on_each_rank(folder):
    (model := llama()).lm_head.weight.data[-1] = rank()  # as with added tokens, each drawn on its own rank
    trainer = rl_trainer("DPO", folder, model, ddp_backend="gloo")
    first = logits(model)
    trainer.train()
    assert_keeps(trainer, first)
    before, over_4_bits = (
        logits(quantised := load(folder / "base")),
        rl_trainer("DPO", folder, quantised, ddp_backend="gloo"),
    )
    over_4_bits.train()
    assert_keeps(over_4_bits, before)
    return first, model.state_dict(), logits(quantised), own_share(trainer)


def test_under_ddp(tmp_path):
    saved_base(tmp_path / "base")
    first, second = results_of(on_each_rank, 2, tmp_path)
    assert_identical(first, second)
    assert first[-1] < 0.1


def test_trl_loads_bf16_weights_as_they_are_and_resumes_an_fp32_run_in_fp32(tmp_path):
    base = saved_base(tmp_path / "base", lambda **sizes: models.llama(**sizes).bfloat16())
    tokenizer().save_pretrained(base)

    def run(name="column_adafactor", resume=None, **more):
        saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "bf16": True}
        (trainer := sft_trainer(tmp_path / ("b" if resume else "a"), name, None, str(base), **saving | more)).train(
            resume
        )
        return trainer.model

    assert (run().dtype, run("adamw_torch").dtype) == (torch.bfloat16, torch.float32)
    in_fp32 = run(model_init_kwargs={"dtype": "float32"})
    assert_identical(run(resume=tmp_path / "a" / "checkpoint-1").state_dict(), in_fp32.state_dict())


def test_it_is_a_model_of_its_own_under_device_hooks_and_when_saved(tmp_path):
    model = dispatch_model(llama(tie_word_embeddings=True), {"": "cpu"}, force_hooks=True)
    sft_trainer(tmp_path, "column_adafactor", None, model, max_steps=1).train()
    first, trainer = logits(model), rl_trainer("DPO", tmp_path, model)
    trainer.train()
    assert_keeps(trainer, first)
    trainer.ref_model.save_pretrained(tmp_path / "reference")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "reference")), first)
