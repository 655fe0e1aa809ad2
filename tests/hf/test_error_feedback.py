"""Trainer clears and clips `.grad`, which is where the published code keeps its error."""

import pytest
import torch

import models
from memopt_core import OptionError, create_optimizer
from trainers import InOrderTrainer, arguments, trained

pytestmark = pytest.mark.parametrize("name", ["ldadamw", "dct_adamw"])


def weights(model):
    return torch.cat([param.detach().flatten() for key, param in model.named_parameters() if "proj" in key])


def plain_loop(name, max_norm, **options):
    model = models.seeded(models.llama)
    optimizer = create_optimizer(name, model, lr=0.01, rank=2, **options)
    for batch in models.batch(0, 32)["input_ids"].split(8):
        for half in batch.split(4):
            (model(input_ids=half, labels=half).loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def under_trainer(name, folder, storage, **settings):
    settings |= {"max_steps": 4, "gradient_accumulation_steps": 2, "lr_scheduler_type": "constant"}
    args = arguments(folder, name, {"error_storage": storage}, **settings)
    return weights(trained(args, models.seeded(models.llama), kind=InOrderTrainer).model)


def test_the_error_is_kept_under_default_clipping_and_accumulation(name, tmp_path):
    exact = plain_loop(name, 1.0, error_storage="full")
    effect = (plain_loop(name, 1.0, error_feedback=False) - exact).norm()
    assert effect > 0.05 * (exact - weights(models.seeded(models.llama))).norm()
    assert (under_trainer(name, tmp_path, "full") - exact).norm() < 0.002 * effect
    assert (under_trainer(name, tmp_path, "int8") - exact).norm() < 0.3 * effect


def test_the_error_in_the_gradient_needs_clipping_off(name, tmp_path):
    with pytest.raises(OptionError, match=r"max_grad_norm=1\.0 cannot be right"):
        under_trainer(name, tmp_path, "grad")
    exact = plain_loop(name, 1e9, error_storage="full")
    torch.testing.assert_close(under_trainer(name, tmp_path, "grad", max_grad_norm=0), exact, rtol=1e-3, atol=1e-4)
