"""Real offline wandb runs, read back from their files."""

import json
import struct

import pytest
import torch
import wandb
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from transformers import Trainer, TrainingArguments
from wandb.proto.wandb_internal_pb2 import Record

import memopt_integrations.hf  # noqa: F401
import models
from memopt_core import OptionError, create_optimizer
from memopt_integrations.accelerate import MemoptCallback
from memopt_integrations.wandb import log_to_wandb
from support import python

_BLOCK, _HEADER, _ENDS_A_RECORD = 32768, 7, (1, 4)


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CONSOLE", "off")
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()
    AcceleratorState._reset_state(reset_partial_state=True)


def finished_history():
    """The file is a LevelDB log of protocol buffers, for which wandb ships no reader."""
    path = wandb.run.settings.sync_file
    wandb.finish()
    wandb.teardown()
    with open(path, "rb") as file:
        data, place, pending, rows = file.read(), _HEADER, b"", []
    while place + _HEADER <= len(data):
        if (left := _BLOCK - place % _BLOCK) < _HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        place += _HEADER + length
        pending += data[place - length : place]
        if kind in _ENDS_A_RECORD:
            items, pending = Record.FromString(pending).history.item, b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def column(rows, key):
    return [row[key] for row in rows if key in row]


def steps(model, optimizer, count, backward=torch.Tensor.backward):
    for step in range(count):
        backward(model(**models.batch(step)).loss)
        optimizer.step()
        optimizer.zero_grad()
        yield step


@pytest.mark.parametrize("script_logs", ["nothing", "without steps", "with steps from 0"])
def test_a_plain_loop_loses_neither_our_rows_nor_its_own(script_logs):
    optimizer = create_optimizer("ldadamw", model := models.gpt2(), rank=2, log_every=1)
    log_to_wandb(optimizer)  # before the run exists
    wandb.init()
    norms = []
    for step in steps(model, optimizer, 4):
        norms.append(optimizer.stats()["error_norm"])
        if script_logs != "nothing":
            wandb.log({"own": step}, step=step if "from 0" in script_logs else None)
    rows = finished_history()
    assert column(rows, "memopt/step") == [1, 2, 3, 4]
    assert column(rows, "memopt/error_norm") == norms
    assert column(rows, "own") == ([] if script_logs == "nothing" else [0, 1, 2, 3])


def test_trainer_reports_to_wandb(tmp_path):
    args = TrainingArguments(
        tmp_path, optim="nanoadam", optim_args="log_every=2", max_steps=5, report_to="wandb", use_cpu=True
    )
    Trainer(models.gpt2(), args, train_dataset=models.dataset()).train()
    rows = [row for row in finished_history() if "train/memopt/density" in row]
    assert column(rows, "train/global_step") == column(rows, "train/memopt/step") == [2, 4]


class ListTracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.steps = []

    def log(self, values, step=None):
        self.steps += [step] * ("memopt/density" in values)


def test_accelerate_reports_to_every_tracker():
    accelerator, model = Accelerator(cpu=True, log_with=["wandb", other := ListTracker()]), models.gpt2()
    optimizer = MemoptCallback(accelerator).create_optimizer("nanoadam", model, log_every=2)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.init_trackers("project")
    for step in steps(model, optimizer, 5, accelerator.backward):
        accelerator.log({"own": step}, step=step)
    rows = finished_history()
    assert column(rows, "memopt/step") == other.steps == [2, 4]
    assert column(rows, "own") == list(range(5))


def test_without_a_run_nothing_is_logged_and_none_is_started():
    optimizer = create_optimizer("nanoadam", model := models.gpt2(), log_every=1)
    log_to_wandb(optimizer)
    assert list(steps(model, optimizer, 2)) == [0, 1]
    assert wandb.run is None
    accelerator = Accelerator(cpu=True)  # and no tracker
    optimizer = MemoptCallback(accelerator).create_optimizer("nanoadam", model, log_every=1)
    assert list(steps(model, optimizer, 2, accelerator.backward)) == [0, 1]
    with pytest.raises(OptionError, match="AdamW is not one of memopt's"):
        log_to_wandb(torch.optim.AdamW(model.parameters()))


def test_without_wandb_training_goes_on_and_says_how_to_install_it():
    script = """if True:
        import sys, torch
        sys.modules["wandb"] = None
        from memopt_core import NanoAdam
        from memopt_integrations.wandb import log_to_wandb
        weight = torch.nn.Parameter(torch.ones(4, 4))
        log_to_wandb(optimizer := NanoAdam([weight], log_every=1, backend="torch"))
        weight.sum().backward()
        optimizer.step()
    """
    assert "pip install 'wandb>=" in python("-c", script)
