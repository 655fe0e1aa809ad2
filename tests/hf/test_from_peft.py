"""Going on from a LoRA adapter that peft trained, with peft as the oracle."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import models
from memopt_core import CheckpointError, OptionError, create_optimizer, load_adapter
from memopt_core.binding import overlays_in
from memopt_integrations import deltas
from quantised import WIDE, load, logits, saved_base
from rl import rl_trainer
from support import assert_identical
from trainers import arguments, logged, trained

pytestmark = pytest.mark.one_transformers
NAME = "column_adafactor"
CONFIGS = {
    "plain": {},
    "some layers, scaled apart": {
        "target_modules": ["q_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
    },
    "a head of its own": {"modules_to_save": ["lm_head", "model.norm"]},
    "an embedding of its own": {"modules_to_save": ["embed_tokens"]},
    "tied tables": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "some rows": {"trainable_token_indices": [9, 4]},
}


def with_peft(base, folder, config):
    """Save an adapter of random values, and return its model's logits."""
    model = peft.get_peft_model(load(base), config)
    for param in (each for each in model.parameters() if each.requires_grad):
        param.data += 0.03 * torch.randn_like(param)
    model.save_pretrained(folder)
    return logits(model)


def lora(**more):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | more)


@pytest.fixture
def base(tmp_path):
    return saved_base(tmp_path / "base", **WIDE, tie_word_embeddings=True)


def start(way, base, folder):
    if way == "load_adapter":
        load_adapter(model := load(base), folder)
        return model
    return peft.PeftModel.from_pretrained(load(base), folder) if way == "PeftModel" else load(folder)


@pytest.mark.filterwarnings("ignore:.*(tie|tied|tying)")
@pytest.mark.parametrize(
    ("config", "way"),
    [*((name, way) for name in CONFIGS for way in ("load_adapter", "PeftModel")), ("a head of its own", "native")],
)
def test_one_adapter_holds_both_stages(config, way, base, tmp_path):
    expected = with_peft(base, first := tmp_path / "first", lora(**CONFIGS[config]))
    optimizer = create_optimizer(NAME, model := start(way, base, first), 1e-3)
    torch.testing.assert_close(logits(model), expected)
    model.train()(**models.batch(0)).loss.backward()
    optimizer.step()
    assert not torch.allclose(logits(model), expected, atol=1e-3)
    model.save_pretrained(both := tmp_path / "both")
    for again in (start("load_adapter", base, both), start("PeftModel", base, both)):
        torch.testing.assert_close(logits(again), logits(model))
    assert sum(len(overlay.columns) > 0 for overlay in overlays_in(model).values()) == 14
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, both, tmp_path / "merged"))
    load_adapter(unquantised := AutoModelForCausalLM.from_pretrained(base), both)
    torch.testing.assert_close(logits(merged), logits(unquantised))


@pytest.mark.filterwarnings("ignore:.*(tie|tied|tying)")
@pytest.mark.parametrize("config", CONFIGS)
def test_merging_gives_what_peft_computes(config, base, tmp_path):
    with_peft(base, first := tmp_path / "first", lora(**CONFIGS[config]))
    merged = AutoModelForCausalLM.from_pretrained(deltas.merge(base, first, tmp_path / "merged"))
    expected = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), first)
    torch.testing.assert_close(logits(merged), logits(expected))


def test_a_run_from_a_frozen_adapter_resumes(base, tmp_path):
    with_peft(base, first := tmp_path / "first", lora())

    def run(folder, resume=None):
        args = arguments(tmp_path / folder, NAME, max_steps=4, save_strategy="steps", save_steps=2)
        return logits(trained(args, start("PeftModel", base, first), resume).model)

    assert_identical(run("unbroken"), run("resumed", tmp_path / "unbroken" / "checkpoint-2"))


@pytest.mark.skipif(transformers.__version__ < "5", reason="TRL 0.24 makes its references itself")
def test_dpos_reference_has_the_adapter(base, tmp_path):
    expected = with_peft(base, first := tmp_path / "first", lora())
    (trainer := rl_trainer("DPO", tmp_path / "dpo", start("PeftModel", base, first))).train()
    torch.testing.assert_close(logits(trainer.ref_model), expected)
    assert logged(trainer, "rewards/margins")[0] == 0 < logged(trainer, "rewards/margins")[-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lora(use_dora=True), "use_dora"),
        (lora(target_modules=["embed_tokens"]), "an embedding"),
        (lora(target_modules=["lm_head"]), "the vocabulary head"),
        (peft.IA3Config(), "IA3, not LoRA"),
    ],
)
def test_what_is_more_than_two_factors_is_refused(config, cause, base, tmp_path):
    expected = with_peft(base, tmp_path / "first", config)
    with pytest.raises(CheckpointError, match=f"{cause}.*merge_and_unload"):
        start("load_adapter", base, tmp_path / "first")
    with pytest.raises(OptionError, match=f"{cause}.*merge_and_unload"):
        create_optimizer(NAME, model := start("PeftModel", base, tmp_path / "first"))
    torch.testing.assert_close(logits(model), expected)
