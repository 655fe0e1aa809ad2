"""Helpers that several test files share."""

import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lion import Lion
from memopt_core import REGISTRY
from memopt_core.registry import Entry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "benchmarks/results/README.md"]
# The contract and distributed tests also hold the manual's worked example to everything.
ENTRIES = REGISTRY | {"lion": Entry(Lion, "An example")}
GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

on_recent_torch = pytest.mark.skipif(torch.__version__ < "2.8", reason="older torch lacks this")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
TRITON = pytest.param("triton", "cuda" if GPU else "cpu", marks=needs_triton)
COMPILED_TARGETS = [("cpu", "cpu"), TRITON]
TARGETS = [("torch", "cpu"), *([("torch", "cuda")] if GPU else []), *COMPILED_TARGETS]

every_backend = pytest.mark.parametrize(("backend", "device"), TARGETS)
compiled_backends = pytest.mark.parametrize(("backend", "device"), COMPILED_TARGETS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def exhaustive(*values):
    """A case for `scripts/test.sh exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def sampled(cases, *default):
    """The cases, of which only these are in the default tier."""
    return [case if case in default else exhaustive(case) for case in cases]


def randn(*shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def through_disk(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_identical(actual, expected):
    """Nested containers of tensors and primitives are equal bit for bit, in the same dtypes."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_identical(left, right)
    else:
        assert actual == expected


def run(*command, env=None, cwd=None, succeeds=True, timeout=900):
    """Run a command and return all it printed. A variable set to None is removed from the environment."""
    variables = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    result = subprocess.run(
        list(map(str, command)), env=variables, cwd=cwd, timeout=timeout, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert (result.returncode == 0) == succeeds, result.stdout[-6000:]
    return result.stdout


def python(*arguments, **keywords):
    return run(sys.executable, *arguments, **keywords)


# Values that make a few steps on tiny tensors reach every branch, for whichever methods take them.
_SMALL_SCALE = {
    "lr": 0.01,
    "k_init": 0.25,
    "block_size": 32,
    "mask_interval": 3,
    "density": 0.25,
    "interval": 3,
    "rank": 2,
    "m": 3,
    "damp": 0.1,
    "momentum": 0.5,
}


def small_options(name, **more):
    more = {"eps": 1e-2} | more if ENTRIES[name].second_order else more  # toy models have flat directions
    small = {option: value for option, value in _SMALL_SCALE.items() if ENTRIES[name].takes(option)}
    if small.keys() >= {"density", "rank"}:  # it takes only one, and rounds a density up to all of a tiny matrix
        del small["density"], small["rank"]
        small |= {} if "density" in more else {"rank": 3}
    return small | more


def accumulating(name, passes):
    """The option that a plain loop needs for so many backward passes in a step."""
    return {"accumulation_steps": passes} if ENTRIES[name].capabilities.streams else {}


def kind_of(name):
    """Frameworks treat methods alike that have the same capabilities and the same choice of gradient stores."""
    return ENTRIES[name].capabilities, ENTRIES[name].takes("grad_storage")


def kinds_among(names):
    return [[name for name in names if kind_of(name) == kind] for kind in dict.fromkeys(map(kind_of, names))]


def one_of_each_kind(names=REGISTRY, turn=0):
    """Tests that give different turns get different methods."""
    return [alike[turn % len(alike)] for alike in kinds_among(names)]


def share_of(name, modes, names=REGISTRY):
    """The methods of a kind take turns, so that the kind meets every mode and each method at least one."""
    (alike,) = (each for each in kinds_among(names) if name in each)
    return modes[alike.index(name) % len(modes) :: len(alike)]


def as_text(options):
    return ",".join(f"{name}={value}" for name, value in options.items())


def documented_commands(start):
    lines = [line for page in PAGES for line in re.findall(rf"^{start}.*", page.read_text(), re.MULTILINE)]
    assert lines
    return [shlex.split(line, comments=True) for line in lines]
