"""Trainer under DDP."""

import shutil

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

import models
from memopt_core import REGISTRY
from memopt_core.distributed.averaging import rank, world_size
from support import assert_identical
from traffic import bytes_sent
from trainers import InOrderTrainer, arguments, logged, trained
from workers import results_of

# Transformers 4.57 cannot resume any optimizer on several CPU processes.
CAN_RESUME = not transformers.__version__.startswith("4.")


class Watcher(TrainerCallback):
    def __init__(self):
        self.sent, self.weights = [], []

    def on_step_begin(self, *_, **__):
        self.before = bytes_sent()

    def on_step_end(self, *_, model, **__):
        self.sent.append(bytes_sent() - self.before)
        self.weights.append(model.lm_head.weight.detach().clone())


def run(name, folder, options=None, resume=None, model=None, **more):
    settings = {
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3,
    }
    settings |= {"per_device_train_batch_size": 4 // world_size(), "ddp_backend": "gloo" if world_size() > 1 else None}
    wanted = {
        option: value
        for option, value in {"eps": 1e-2, "error_storage": "full"}.items()
        if REGISTRY[name].takes(option)
    }
    args, watcher = arguments(folder, name, wanted | (options or {}), **settings | more), Watcher()
    extras = {"kind": InOrderTrainer, "callbacks": [watcher], "eval_dataset": models.dataset(8)}
    trainer = trained(args, model or models.seeded(models.llama), resume, **extras)
    assert trainer.args.world_size == world_size()
    return {"final": trainer.model.state_dict(), **vars(watcher), "eval_loss": logged(trainer, "eval_loss")}


def edited(checkpoint):
    """A copy of a checkpoint from mid-round, with 1 added to the head."""
    if rank() == 0:
        weights = load_file(path := shutil.copytree(checkpoint, checkpoint.with_name("edited")) / "model.safetensors")
        save_file(weights | {"lm_head.weight": weights["lm_head.weight"] + 1}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    torch.distributed.barrier()
    return str(checkpoint.with_name("edited"))


def on_each_rank(folder):
    torch.manual_seed(0)
    results = {name: run(name, folder) for name, entry in REGISTRY.items() if not entry.local}
    results["dense"] = run("nanoadam", folder, {"compact_grads": False})
    results["adapters"] = run("nanoadam", folder, model=peft.get_peft_model(models.llama(), peft.LoraConfig(r=4)))
    matrices = models.seeded(models.llama, tie_word_embeddings=True)
    for param in matrices.parameters():
        param.requires_grad_(param.dim() > 1)
    results["matrices only"] = run("nanoadam", folder, model=matrices)
    rounds, stops = (
        {"init_h": 3},
        {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
    )
    results["local"] = run("local_adamw", folder, rounds)
    results["local, stopping"] = run("local_adamw", folder, rounds, **stops)
    if CAN_RESUME:
        results["local, resumed"] = run("local_adamw", folder / "resumed", rounds, str(folder / "checkpoint-2"))
        results["edited"] = run("local_adamw", folder / "resumed", rounds, edited(folder / "checkpoint-2"))
    return results


def test_two_processes(tmp_path):
    first, second = results_of(on_each_rank, 2, tmp_path)
    for name, result in first.items():
        assert_identical(result["final"], second[name]["final"])
        if name in REGISTRY:
            torch.testing.assert_close(result["final"], run(name, tmp_path)["final"], rtol=1e-3, atol=1e-4)
        elif name.startswith("local"):
            assert_identical(result["final"], first["local"]["final"])
    assert not CAN_RESUME or first["edited"]["final"]["lm_head.weight"].mean() > 0.9
    assert first["nanoadam"]["sent"][-1] < 0.6 * first["dense"]["sent"][-1]
    assert [sent > first["dense"]["sent"][-1] / 4 for sent in first["local"]["sent"]] == [False, False, True, True]

    saved = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    own = [each["local"]["weights"][1] for each in (first, second)]
    assert not torch.equal(*own)
    torch.testing.assert_close(saved["lm_head.weight"], sum(own) / 2)
    model = models.llama()
    model.load_state_dict(saved)
    torch.testing.assert_close(
        first["local, stopping"]["eval_loss"][0], model(**models.batch(0, 8)).loss.item(), rtol=1e-5, atol=0
    )
