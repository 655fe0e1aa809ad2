"""Real Trainers, for every registry entry."""

import pytest
import torch
from transformers import HfArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainingArguments

import models
from memopt_core import REGISTRY, create_optimizer
from memopt_core.state import unwrap
from support import accumulating, assert_identical, small_options
from trainers import InOrderTrainer, arguments, every_method, logged, sft_trainer, trained


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_the_unbroken_one(name, dtype, tmp_path):
    def run(resume=None):
        args = arguments(tmp_path, name, {}, save_strategy="steps", save_steps=2, weight_decay=0.1, warmup_steps=2)
        args.gradient_accumulation_steps = 2
        return trained(args, models.seeded(models.gpt2).to(dtype), resume)

    unbroken = run()
    for step in (2, 4):
        resumed = run(str(tmp_path / f"checkpoint-{step}"))
        assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
        assert_identical(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())


@pytest.mark.parametrize("name", REGISTRY)
def test_it_equals_a_plain_loop(name, tmp_path):
    """With accumulation, clipping, a linear schedule, and no decay on norms."""
    args = arguments(
        tmp_path, name, {}, max_steps=4, gradient_accumulation_steps=2, weight_decay=0.5, max_grad_norm=0.3
    )
    trainer = trained(args, models.seeded(models.llama, attn_implementation="eager"), kind=InOrderTrainer)

    model, ids, norms = (
        models.seeded(models.llama, attn_implementation="eager"),
        models.batch(0, 32)["input_ids"],
        [],
    )
    no_decay = [key for key, _ in model.named_parameters() if "norm" in key]
    optimizer = create_optimizer(
        name, model, no_decay=no_decay, **small_options(name, weight_decay=0.5), **accumulating(name, 2)
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 4)
    for batch in ids.split(8):
        for half in batch.split(4):
            optimizer.backward(model(input_ids=half, labels=half).loss / 2)
        norms.append(optimizer.clip_grad_norm_(0.3).item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-3)


@every_method
def test_activation_checkpointing_changes_nothing(name, tmp_path):
    switch = (
        "activation_checkpointing"
        if hasattr(TrainingArguments, "activation_checkpointing")
        else "gradient_checkpointing"
    )
    runs = [
        trained(arguments(tmp_path, name, {}, max_steps=2, **{switch: on}), models.seeded(models.llama))
        for on in (True, False)
    ]
    assert runs[0].model.is_gradient_checkpointing
    torch.testing.assert_close(runs[0].model.state_dict(), runs[1].model.state_dict())


@pytest.mark.parametrize("name", REGISTRY)
def test_the_command_line_takes_the_name(name, tmp_path):
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(
        ["--output_dir", str(tmp_path), "--optim", name]
    )
    assert args.optim.value == name
    assert args.to_dict()["optim"] == name


@every_method
def test_seq2seq_trainer(name, tmp_path):
    args = arguments(tmp_path, name, {}, Seq2SeqTrainingArguments, max_steps=2)
    trainer = trained(args, models.seeded(models.t5), kind=Seq2SeqTrainer)
    assert (unwrap(trainer.optimizer).method, unwrap(trainer.optimizer).steps_taken) == (name, 2)


def plain_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])


@every_method
def test_sft_trainer(name, tmp_path):
    model = models.seeded(models.llama)
    before = model.model.layers[0].mlp.up_proj.weight.detach().clone()
    unfused = {"compute_loss_func": plain_loss} if REGISTRY[name].second_order else {}
    trainer = sft_trainer(tmp_path, name, {}, model, unfused, max_steps=2)
    trainer.train()
    assert (unwrap(trainer.optimizer).method, unwrap(trainer.optimizer).steps_taken) == (name, 2)
    assert not torch.equal(before, model.model.layers[0].mlp.up_proj.weight)
