"""`MemoptCallback` with a real `Accelerator`, for every registry entry."""

import argparse
import os

import pytest
import torch
from accelerate import Accelerator

import models
from memopt_core import REGISTRY, LocalOptimizer, create_optimizer
from memopt_core.distributed.averaging import rank, world_size
from memopt_integrations.accelerate import MemoptCallback
from support import accumulating, as_text, assert_identical, small_options
from workers import refusal, results_of


def options_of(name):
    wanted = {"eps": 1e-2, "error_storage": "full", "init_h": 3}
    return small_options(name, **{option: value for option, value in wanted.items() if REGISTRY[name].takes(option)})


def loss_of(model, index):
    ids = models.batch(index, 4)["input_ids"][rank() :: world_size()]
    return model(input_ids=ids, labels=ids).loss


def script(name, folder, resume=False, scaled=False, look=None):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), models.seeded(models.llama)
    assert accelerator.num_processes == world_size()
    if scaled:  # Accelerate builds a scaler only on a GPU, so give it the one that it would build
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer.optimizer)
    callback = MemoptCallback(accelerator)
    if name == "wrapper":
        callback.attach(optimizer := LocalOptimizer(torch.optim.AdamW(model.parameters(), 0.01), 0, 4, init_h=3), model)
    else:
        MemoptCallback.add_arguments(parser := argparse.ArgumentParser())
        args = parser.parse_args(["--optim", name, "--optim-args", as_text(options_of(name))])
        optimizer = callback.create_optimizer(args.optim, model, args.optim_args, total_steps=4)
    prepared, optimizer = accelerator.prepare(model, optimizer)
    if resume:
        accelerator.load_state(str(folder / name))
    for index in range(4 if resume else 0, 8):
        with accelerator.accumulate(prepared):
            accelerator.backward(loss_of(prepared, index))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(prepared.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
        if index == 3:
            accelerator.save_state(str(folder / name))
            accelerator.wait_for_everyone()
            if look:
                look(callback, model)
    assert optimizer.param_groups[0].get("compact_grads", True)
    return model.state_dict()


def plain_loop(name):
    model = models.seeded(models.llama)
    optimizer = create_optimizer(name, model, **options_of(name), **accumulating(name, 2))
    for step in range(4):
        for index in (2 * step, 2 * step + 1):
            optimizer.backward(loss_of(model, index) / 2)
        optimizer.clip_grad_norm_(0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("name", REGISTRY)
def test_one_process_equals_a_plain_loop_also_when_scaled_or_resumed(name, tmp_path):
    result = script(name, tmp_path)
    torch.testing.assert_close(result, plain_loop(name), rtol=1e-4, atol=1e-5)
    assert_identical(script(name, tmp_path, resume=True), result)
    torch.testing.assert_close(script(name, tmp_path, scaled=True), result)


def on_each_rank(folder):
    os.environ["ACCELERATE_USE_CPU"], seen = "true", {}

    def look(callback, model):
        with torch.no_grad():
            seen["alone"] = refusal(lambda: model.eval()(**models.batch(0)))
            with callback.averaged():
                seen["loss"] = model(**models.batch(0)).loss
        model.train()

    runs = {name: [script(name, folder), script(name, folder, resume=True)] for name in [*REGISTRY, "wrapper"]}
    return {"runs": runs, "looked": script("local_adamw", folder, look=look), "seen": seen}


def test_two_processes(tmp_path):
    first, second = results_of(on_each_rank, 2, tmp_path)
    assert_identical(first, second)
    for name, (unbroken, resumed) in first["runs"].items():
        assert_identical(resumed, unbroken)
        if name in REGISTRY and not REGISTRY[name].local:
            torch.testing.assert_close(unbroken, plain_loop(name), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(
        first["runs"]["local_adamw"][0]["lm_head.weight"], plain_loop("local_adamw")["lm_head.weight"]
    )
    assert_identical(first["looked"], first["runs"]["local_adamw"][0])
    assert "callback.averaged()" in first["seen"]["alone"]
