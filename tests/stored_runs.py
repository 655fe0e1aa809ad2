"""Short runs with default options, stopped midway, and the script that stores them in `tests/checkpoints`.

`python tests/stored_runs.py` writes what the present format lacks. Never rewrite a stored file.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpointer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import models
from memopt_core import REGISTRY, create_optimizer
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.state.checkpoint import FORMAT_VERSION
from support import ROOT, randn
from workers import results_of

FOLDER = ROOT / "tests" / "checkpoints"
SHARDED = ("column_adafactor", "column_adam", "nanoadam", "apollo")
FAIRSEQ_FLAGS = ["--optimizer", "column_adafactor", "--lr", 0.01, "--bf16", "--dropout", 0]


def start(name, is_sharded=False, **options):
    """The first matrix is wide enough that the default density and rank both leave something out."""
    model = nn.Sequential(nn.Linear(40, 18), nn.Tanh(), nn.Linear(18, 1))
    for seed, param in enumerate(model.parameters()):
        param.data = randn(*param.shape, seed=seed) / 4
    options |= {"m": 4, "damp": 0.1} if name == "sparse_mfac" else {}  # its default window takes 8 MB
    return model, create_optimizer(name, fully_shard(model) if is_sharded else model, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.backward(model(randn(24, 40, seed=step)[rank() :: world_size()]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(param, "full_tensor", param.clone)().detach() for param in model.parameters()]


def sharded_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def trainer_run(folder, resume=None):
    """On two processes it trains in local rounds, where each worker has a file of its own."""
    from transformers import Trainer, TrainingArguments

    import memopt_integrations.hf  # noqa: F401

    optim, options = ("local_adamw", "init_h=4") if world_size() > 1 else ("column_adafactor", None)
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = TrainingArguments(str(folder), optim=optim, optim_args=options, **settings)
    trainer = Trainer(models.seeded(models.llama, num_hidden_layers=1), args, train_dataset=models.dataset())
    trainer.train(resume and str(resume))
    return trainer.model.state_dict()


def _store_plain(name, path):
    model, optimizer = start(name)
    train(model, optimizer, range(2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    torch.save(torch.load(path) | {"later": train(model, optimizer, range(2, 4))}, path)


def _store_shards(scratch, path):
    runs = {name: start(name, is_sharded=True) for name in SHARDED}
    for run in runs.values():
        train(*run, range(2))
    checkpointer.save({name: sharded_state(*run) for name, run in runs.items()}, checkpoint_id=path)
    later = {name: train(*run, range(2, 4)) for name, run in runs.items()}
    if dist.get_rank() == 0:
        torch.save(later, Path(path) / "later.pt")


def _store_trainer(scratch, path):
    later = trainer_run("run")
    if rank() == 0:
        Path("run/checkpoint-2").rename(path)
        (Path(path) / "training_args.bin").unlink()
        torch.save(later, Path(path) / "later.pt")


def _store_fairseq(scratch, path):
    sys.path.append(str(ROOT / "tests" / "fairseq_plugin"))
    from commands import load, preprocessed_corpus, run_commands, train_command

    flags = [*FAIRSEQ_FLAGS, "--save-interval-updates", 2]
    run_commands(train_command(preprocessed_corpus(Path()), "run", *flags, updates=4))
    Path(path).mkdir()
    Path("run/checkpoint_1_2.pt").rename(Path(path, "checkpoint.pt"))
    torch.save(load("run")["model"], Path(path, "later.pt"))


def main():
    import shutil
    import tempfile

    (folder := FOLDER / f"defaults.v{FORMAT_VERSION}").mkdir(exist_ok=True)
    for name in REGISTRY:
        if not (path := folder / f"{name}.pt").exists():
            _store_plain(name, path)
    jobs = [("two_shards", _store_shards, 2), ("trainer", _store_trainer, 1), ("two_workers", _store_trainer, 2)]
    for name, store, processes in [*jobs, ("fairseq", _store_fairseq, 1)]:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)  # so that no file names a path of this machine
            if not (folder / name).exists():
                results_of(store, processes, scratch, name) if processes > 1 else store(scratch, name)
                shutil.move(name, folder / name)


if __name__ == "__main__":
    import stored_runs  # so that other processes can import the functions by their module's name

    stored_runs.main()
