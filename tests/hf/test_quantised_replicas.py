"""A quantised base on two processes, in Trainer, Accelerate and a plain loop."""

import pytest
import torch
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

import models
from memopt_core import create_optimizer, wrap_ddp
from memopt_core.distributed.averaging import rank, world_size
from memopt_integrations.accelerate import MemoptCallback
from quantised import load, saved_base, trainable
from support import assert_identical
from trainers import InOrderTrainer, arguments, new_trainer, trained
from workers import refusal, results_of

NAME = "column_adafactor"


def own_part(step):
    return {key: ids[rank() :: world_size()] for key, ids in models.batch(step).items()}


def with_trainer(folder, options):
    backend = "gloo" if world_size() > 1 else None
    args = arguments(
        folder, NAME, options, per_device_train_batch_size=4 // world_size(), learning_rate=1e-3, ddp_backend=backend
    )
    return trainable(trained(args, load(folder / "base"), kind=InOrderTrainer).model)


def with_accelerate(folder, steps, resumes=False):
    accelerator = Accelerator(cpu=True)
    optimizer = MemoptCallback(accelerator).create_optimizer(NAME, model := load(folder / "base"), lr=1e-3)
    wrapped, optimizer = accelerator.prepare(model.train(), optimizer)
    if resumes:
        accelerator.load_state(folder / "state")
    for step in steps:
        if step == 2 and not resumes:
            accelerator.save_state(folder / "state")
            accelerator.wait_for_everyone()
        accelerator.backward(wrapped(**own_part(step)).loss)
        accelerator.clip_grad_norm_(wrapped.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return trainable(model)


def with_own_seeds(folder):
    optimizer = create_optimizer(NAME, model := load(folder / "base", "int8").train(), 1e-3, seed=rank())
    wrapped = wrap_ddp(model, optimizer, broadcast_buffers=False)
    wrapped(**own_part(0)).loss.backward()
    optimizer.step()
    return {key: value for key, value in model.state_dict().items() if "column_delta" in key}


def wrapped_first(folder):
    wrapped = DistributedDataParallel(load(folder / "base"))
    create_optimizer(NAME, wrapped.module, layers="all")
    wrapped(**own_part(0))


def on_each_rank(folder):
    return {
        "trainer": [with_trainer(folder, options) for options in ({}, {"layers": "all"})],
        "accelerate": with_accelerate(folder, range(4)),
        "resumed": with_accelerate(folder, range(2, 4), resumes=True),
        "seeds": with_own_seeds(folder),
        "wrapped first": refusal(lambda: wrapped_first(folder)),
        "sharded": refusal(lambda: new_trainer(arguments(folder, NAME, fsdp="full_shard"), load(folder / "base"))),
    }


@pytest.mark.one_transformers
def test_two_processes_train_as_one(tmp_path):
    saved_base(tmp_path / "base")
    first, second = results_of(on_each_rank, 2, tmp_path)
    for key in ("trainer", "accelerate", "seeds"):
        assert_identical(first[key], second[key])
    assert_identical(first["resumed"], first["accelerate"])
    alone = [with_trainer(tmp_path, options) for options in ({}, {"layers": "all"})]
    torch.testing.assert_close(first["trainer"], alone, atol=2e-5, rtol=1e-3)
    torch.testing.assert_close(first["accelerate"], with_accelerate(tmp_path, range(4)), atol=2e-5, rtol=1e-3)
    assert "Create the optimizer first" in first["wrapped first"]
    assert "FSDP2 would shard" in first["sharded"]
