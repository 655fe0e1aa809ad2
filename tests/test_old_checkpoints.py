"""Checkpoints of every released format load whole, and continue as they did then.

`tests/stored_runs.py` writes the files that the present format lacks. Never rewrite one.
"""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as checkpointer
from torch.distributed.checkpoint.state_dict import set_state_dict

import stored_runs
from memopt_core import REGISTRY, OptionError
from memopt_core.state.checkpoint import FORMAT_VERSION, upgraded
from support import assert_identical, small_options
from workers import results_of

FOLDER = stored_runs.FOLDER
DEFAULTS = sorted(FOLDER.glob("defaults.v*"))


def start(name, weights):
    params = {key: torch.nn.Parameter(value.clone()) for key, value in weights.items()}
    return params, REGISTRY[name].optimizer(params.items(), **small_options(name))


def train(params, optimizer, targets):
    for target in targets:
        optimizer.backward(
            sum((param - target[: param.numel()].view_as(param)).pow(4).sum() for param in params.values())
        )
        optimizer.step()
        optimizer.zero_grad()
    return {key: param.detach().clone() for key, param in params.items()}


def test_every_optimizer_has_one_in_the_present_format():
    assert {path.stem for path in FOLDER.glob(f"defaults.v{FORMAT_VERSION}/*.pt")} == set(REGISTRY)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_it_loads_and_continues(path):
    saved = torch.load(path, weights_only=True)
    params, optimizer = start(path.name.partition(".")[0], saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_identical(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    torch.testing.assert_close(train(params, optimizer, saved["targets"]), saved["later"], rtol=1e-4, atol=1e-4)


def with_other_defaults(name, monkeypatch):
    """Change each default that can change alone, and return the new values."""
    schema, changed = REGISTRY[name].schema, {}
    for option, spec in schema.specs().items():
        for value in (*spec.choices, not spec.default, 0.25, 3, (0.5, 0.5), ("0.",)):
            with suppress(OptionError):
                if spec.saved and value != spec.default and schema.validated(changed | {option: value}):
                    changed[option] = value
                    break
    for option, value in changed.items():
        monkeypatch.setitem(schema.specs(), option, replace(schema.spec(option), default=value))
    monkeypatch.setattr("memopt_core.optimizers.column_adafactor._DENSITY", 0.5)
    return changed


@pytest.mark.parametrize("defaults_change", [False, True])
@pytest.mark.parametrize("path", sorted(FOLDER.glob("defaults.v*/*.pt")), ids=lambda path: path.parent.name + path.stem)
def test_a_run_with_default_options_keeps_them(path, defaults_change, monkeypatch):
    saved, options = torch.load(path, weights_only=True), {}
    if defaults_change:
        options = with_other_defaults(path.stem, monkeypatch)
    model, optimizer = stored_runs.start(path.stem, **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(stored_runs.train(model, optimizer, range(2, 4)), saved["later"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "path", sorted([*FOLDER.glob("*.pt"), *FOLDER.glob("defaults.v*/*.pt")]), ids=lambda path: path.name
)
def test_no_option_comes_from_todays_defaults(path, monkeypatch):
    """A new option needs a line in the table of each format that lacks it."""
    saved, schema = torch.load(path, weights_only=True)["optimizer"], REGISTRY[path.name.partition(".")[0]].schema
    for option, spec in schema.specs().items():
        if spec.saved:
            monkeypatch.setitem(schema.specs(), option, replace(spec, default="today's"))
    for group in upgraded(saved, schema)["param_groups"]:
        assert "today's" not in group.values()
        assert schema.resolved(group) == group


def shards_resumed(scratch, folder):
    later = {}
    for name in stored_runs.SHARDED:
        model, optimizer = stored_runs.start(name, is_sharded=True)
        checkpointer.load(saved := {name: stored_runs.sharded_state(model, optimizer)}, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved[name]["model"], optim_state_dict=saved[name]["optimizer"]
        )
        later[name] = stored_runs.train(model, optimizer, range(2, 4))
    return later


def on_two_processes(scratch):
    return {
        f"{folder.name}/{name}": resume(scratch, folder / name)
        for folder in DEFAULTS
        for name, resume in (("two_shards", shards_resumed), ("two_workers", stored_runs.trainer_run))
    }


def test_shards_and_workers_continue(tmp_path):
    for name, later in results_of(on_two_processes, 2, tmp_path)[0].items():
        torch.testing.assert_close(later, torch.load(FOLDER / name / "later.pt"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("folder", DEFAULTS, ids=lambda folder: folder.name)
def test_trainers_checkpoint_continues(folder, tmp_path):
    later = stored_runs.trainer_run(tmp_path, folder / "trainer")
    torch.testing.assert_close(later, torch.load(folder / "trainer" / "later.pt"), rtol=1e-4, atol=1e-5)
