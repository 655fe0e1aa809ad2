"""Trainer under DDP. This file is also what each process runs."""

import sys
from pathlib import Path

import torch

import models
from memopt_core import REGISTRY
from support import assert_identical, torchrun
from trainers import InOrderTrainer, arguments, trained


def weights_after_training(name, folder, processes):
    settings = {
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3,
        "ddp_find_unused_parameters": False,
    }
    settings |= {"per_device_train_batch_size": 4 // processes, "ddp_backend": "gloo" if processes > 1 else None}
    options = {"eps": 1e-2} if REGISTRY[name].takes("eps") else {}
    options |= {"error_storage": "full"} if REGISTRY[name].takes("error_storage") else {}
    trainer = trained(arguments(folder, name, options, **settings), models.seeded(models.llama), kind=InOrderTrainer)
    assert trainer.args.world_size == processes
    return trainer.model.state_dict()


def test_two_processes_equal_one_with_the_combined_batch(tmp_path):
    torchrun(2, __file__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    torch.testing.assert_close(
        first, {name: weights_after_training(name, tmp_path, 1) for name in REGISTRY}, rtol=1e-3, atol=1e-4
    )


if __name__ == "__main__":
    results = {name: weights_after_training(name, sys.argv[1], 2) for name in REGISTRY}
    torch.save(results, Path(sys.argv[1]) / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
