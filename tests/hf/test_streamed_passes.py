"""StreamAdafactor in Trainer, TRL and Accelerate, against a plain loop."""

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import models
from memopt_core import OptionError, create_optimizer
from memopt_integrations.accelerate import MemoptCallback
from support import assert_identical
from trainers import InOrderTrainer, arguments, logged, new_trainer, sft_trainer, trained

NAME = "stream_adafactor"
SETTINGS = {"gradient_accumulation_steps": 3, "max_steps": 3, "lr_scheduler_type": "constant", "max_grad_norm": 1.0}


def llama():
    return models.seeded(models.llama, tie_word_embeddings=True)


def by_hand():
    """Eight micro-batches, so the last step has two. Returns the weights, and the norms for losses that are means."""
    model, norms = llama().train(), []
    optimizer = create_optimizer(NAME, model, 0.01, accumulation_steps=3)
    for batches in models.batch(0, 32)["input_ids"].view(8, 4, 8).split(3):
        for ids in batches:
            (model(ids, labels=ids).loss / 3).backward()
        optimizer.scale_gradients_(3 / len(batches))
        norms.append(float(optimizer.clip_grad_norm_(1.0)))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), norms


class Saliency(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        with torch.enable_grad():
            model(**models.batch(9)).loss.backward()


@pytest.mark.parametrize("callbacks", [[], [Saliency]], ids=["plain", "saliency"])
def test_trainer_supplies_the_passes_and_keeps_the_rate_in_a_short_step(callbacks, tmp_path, caplog):
    args = arguments(tmp_path, NAME, gradient_checkpointing=True, **SETTINGS)
    trainer, (weights, norms) = trained(args, llama(), kind=InOrderTrainer, callbacks=callbacks), by_hand()
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=1e-3, atol=1e-4)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert "replaces clipping by the global norm" in caplog.text
    assert ("outside training" in caplog.text) == bool(callbacks)


def test_the_documented_sft_settings_resume_exactly_in_bf16(tmp_path):
    def run(resume):
        settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "bf16": True}
        settings |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer = sft_trainer(tmp_path, NAME, None, llama().bfloat16(), **settings)
        trainer.train(resume)
        return trainer.model.state_dict()

    unbroken = run(None)
    assert_identical(run(str(tmp_path / "checkpoint-2")), unbroken)
    assert not torch.equal(unbroken["lm_head.weight"], llama().bfloat16().lm_head.weight)


def test_after_ctrl_c_between_passes_the_model_is_saved(tmp_path):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = new_trainer(arguments(tmp_path, NAME, **SETTINGS), llama(), callbacks=[Interrupt])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model(tmp_path / "saved")
    saved = type(trainer.model).from_pretrained(tmp_path / "saved")
    assert_identical(saved.state_dict(), trainer.model.state_dict())
    assert not torch.equal(saved.lm_head.weight, llama().lm_head.weight)


def test_a_contradicting_number_of_passes_is_refused(tmp_path):
    with pytest.raises(OptionError, match="accumulation_steps=2 contradicts gradient_accumulation_steps=3"):
        trained(arguments(tmp_path, NAME, optim_args="accumulation_steps=2", **SETTINGS))


def test_accelerate():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), llama().train()
    optimizer = MemoptCallback(accelerator).create_optimizer(NAME, model, lr=0.01)
    loader = torch.utils.data.DataLoader(models.batch(0, 32)["input_ids"], 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(ids, labels=ids).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model(**models.batch(9)).loss.backward()  # not through the accelerator
    matrices = [name for name, value in model.state_dict().items() if value.dim() > 1]
    found, expected = model.state_dict(), by_hand()[0]
    torch.testing.assert_close(*([each[name] for name in matrices] for each in (found, expected)), rtol=1e-3, atol=1e-4)
