"""Saved bases and fine-tunes."""

import copy

import torch

import models
from memopt_core import create_optimizer

WIDE = {"hidden_size": 64, "intermediate_size": 96}


def trained(base, name="nanoadam", steps=2, **options):
    model = copy.deepcopy(base)
    optimizer = create_optimizer(name, model, lr=1e-2, backend="torch", **{"weight_decay": 0.0} | options)
    for step in range(steps):
        batch = models.batch(step)
        if "Classification" in type(model).__name__:
            batch["labels"] = batch["labels"][:, 0] % model.config.num_labels
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def saved(folder, base, tuned, **options):
    base.save_pretrained(folder / "base", **options)
    tuned.save_pretrained(folder / "tuned", **options)
    return folder / "base", folder / "tuned"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exactly(tensors):
    return {
        name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }
