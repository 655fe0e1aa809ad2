"""Real timm builds our optimizers by name. `scripts/test.sh` runs this with timm on the path."""

import importlib.util
import re
import runpy

import pytest
import torch

if importlib.util.find_spec("timm") is None:
    pytest.skip("timm is not installed", allow_module_level=True)

import without_vision_operators  # noqa: F401

# isort: split
import timm
from timm.optim import create_optimizer_v2, list_optimizers
from timm.scheduler import CosineLRScheduler

import memopt_integrations.timm  # noqa: F401
from memopt_core import REGISTRY, OptionError
from support import ROOT, python, randn

NAMES = [name for name, entry in REGISTRY.items() if not entry.local and name != "adahessian"]


def vit():
    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=32, depth=2, num_classes=5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layer_decay", [None, 0.5])
def test_each_name_trains_at_the_rates_that_adamw_gets(name, layer_decay):
    rates = []
    for opt in ("adamw", name):
        model = vit()
        optimizer = create_optimizer_v2(model, opt, lr=1e-4, weight_decay=0.05, layer_decay=layer_decay)
        CosineLRScheduler(optimizer, t_initial=10).step(3)
        rates.append([(group["lr"], group["weight_decay"]) for group in optimizer.param_groups])
    assert type(optimizer) is REGISTRY[name].optimizer
    assert rates[0] == rates[1]
    assert name in list_optimizers()
    members = {member.name: member for member in optimizer.members()}
    assert members["blocks.0.mlp.fc1.weight"].compressed
    assert members["head.weight"].role == "task_head"
    assert getattr(members["blocks.0.mlp.fc1.weight"].options, "lr_scale", None) is None
    model(randn(2, 3, 32, 32)).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model.head.weight, vit().head.weight)


def test_layer_decay_is_no_option_of_ours_by_the_class_either():
    groups = timm.optim.param_groups_layer_decay(vit(), layer_decay=0.5)
    optimizer = timm.optim.get_optimizer_class("column_adafactor")(groups, lr=1e-4)
    CosineLRScheduler(optimizer, t_initial=10).step(0)
    assert {group["lr_scale"] for group in optimizer.param_groups} == {None}
    assert [group["lr"] for group in optimizer.param_groups] == [1e-4 * group["lr_scale"] for group in groups]


def test_the_recipe_trains(tmp_path):
    (tmp_path / "recipe.py").write_text(re.search(r"import timm\n[^`]*", (ROOT / "docs" / "recipes.md").read_text())[0])
    optimizer = runpy.run_path(str(tmp_path / "recipe.py"), {"image_loader": randn(2, 2, 3, 32, 32)})["optimizer"]
    assert optimizer.method == "column_adafactor"
    assert {member.steps_taken for member in optimizer.members()} == {2}


def test_options_and_bare_parameters():
    optimizer = create_optimizer_v2(vit().parameters(), "Column_Adam", lr=1e-4, eps=1e-6, betas=(0.8, 0.9), density=0.5)
    assert [optimizer.defaults[key] for key in ("eps", "betas", "density")] == [1e-6, (0.8, 0.9), 0.5]


@pytest.mark.parametrize("name", ["local_sgd", "local_adamw", "lookahead_column_adam"])
def test_what_timm_would_misread_is_refused(name):
    with pytest.raises(OptionError, match="timm's"):
        create_optimizer_v2(vit(), name)


@pytest.mark.parametrize("name", ["adam", "lookahead_adam", "adahessian", "adafactor"])
def test_timms_own_names_stay(name):
    assert "memopt" not in type(create_optimizer_v2(vit(), name)).__module__


def test_the_start_up_hook_registers_them():
    program = (
        "import without_vision_operators; from memopt_integrations.cli import import_hook; import_hook.install(); "
        "import timm.optim, torch; "
        "print(timm.optim.create_optimizer_v2(torch.nn.Linear(4, 4), 'column_adafactor').method)"
    )
    assert python("-c", program, cwd=ROOT / "tests").endswith("column_adafactor\n")
