"""The fine-tunes that releases saved still open, whole, and resume as they did then. `stored.py` wrote them."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from memopt_core import load_adapter
from memopt_integrations import deltas
from memopt_integrations.cli import main
from quantised import load, logits, trainable
from stored import FOLDER, SAVED_AT, STEPS, OverQuantised, checksum, file_checksums, fit, train

BASE = FOLDER / "base"


def expected(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=True)


def assert_moved_alike(model, saved, later):
    """The error is measured against the distance that the resumed steps cover, since CPUs round differently."""
    now = trainable(model)
    assert now.keys() == later.keys()
    now, saved, later = (parameters_to_vector(each[name] for name in later) for each in (now, saved, later))
    assert (now - later).norm() < 0.003 * (later - saved).norm()


@pytest.mark.parametrize(("version", "base"), [("1", "base"), ("2", "base_with_parts")])
def test_a_delta_gives_the_tuned_files(version, base, tmp_path):
    with safe_open(delta := FOLDER / f"delta_v{version}", "pt") as file:
        assert file.metadata() == {"memopt_delta": version}
    assert file_checksums(deltas.apply(FOLDER / base, delta, tmp_path / "tuned")) == expected(delta.name)["files"]


def test_a_delta_goes_on_a_loaded_model():
    deltas.apply_delta(model := AutoModelForCausalLM.from_pretrained(BASE), FOLDER / "delta_v1")
    assert checksum(model.state_dict()) == expected("delta_v1")["weights"]


@pytest.mark.parametrize("optim", ["column_adafactor", "nanoadam"])
def test_a_checkpoint_of_changes_loads_and_resumes(optim, tmp_path):
    checkpoint, then = FOLDER / f"changes_{optim}", expected(f"changes_{optim}")
    deltas.load_changes(loaded := AutoModelForCausalLM.from_pretrained(BASE), checkpoint)
    rebuilt = AutoModelForCausalLM.from_pretrained(deltas.apply(BASE, checkpoint, tmp_path / "rebuilt"))
    assert checksum(loaded.state_dict()) == checksum(rebuilt.state_dict()) == then["weights"]
    resumed = train(AutoModelForCausalLM.from_pretrained(BASE), tmp_path, optim, "save=changes", checkpoint)
    assert_moved_alike(resumed, trainable(loaded), then["later"])


@pytest.mark.parametrize(
    ("name", "optim"), [("adapter_4bit", "column_adafactor"), ("adapter_stream_adafactor", "stream_adafactor")]
)
def test_an_adapter_over_4_bits_loads_merges_and_resumes(name, optim, tmp_path):
    checkpoint, then = FOLDER / name, expected(name)
    load_adapter(loaded := load(BASE), checkpoint)
    assert checksum(trainable(loaded)) == then["weights"]
    torch.testing.assert_close(logits(loaded), then["logits"], atol=1e-4, rtol=0)
    main(["merge", str(BASE), str(checkpoint), "--output", str(tmp_path / "merged")])
    assert checksum(load_file(tmp_path / "merged" / "model.safetensors")) == then["merged"]
    resumed = train(load(BASE), tmp_path, optim, resume=checkpoint)
    assert_moved_alike(resumed, trainable(loaded), then["later"])
    with_rows = train(load(BASE), tmp_path, optim, "new_tokens=3", resume=checkpoint)
    assert trainable(with_rows).keys() == trainable(resumed).keys()


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_over_4_bits_resumes():
    then = expected("lightning_4bit")
    fit(module := OverQuantised(BASE), range(SAVED_AT, STEPS), FOLDER / "lightning_4bit")
    assert_moved_alike(module, then["saved"], then["later"])
