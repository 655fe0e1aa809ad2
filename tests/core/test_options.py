import numpy as np
import pytest
import torch

from memopt_core import NanoAdam, OptionError, create_optimizer, state_bytes
from memopt_core.options.text import parse_options
from support import python, through_disk


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, {}),
        (" ", {}),
        ("k_init=0.02,mask_interval=50", {"k_init": 0.02, "mask_interval": 50}),
        (" betas = (0.9, 0.99) , largest=TRUE, ", {"betas": (0.9, 0.99), "largest": True}),
        ("betas=[0.9,0.99] largest=false", {"betas": (0.9, 0.99), "largest": False}),
        ("betas=0.9,0.99,total_steps=1e3", {"betas": (0.9, 0.99), "total_steps": 1000}),
        ("betas='(0.9, 0.99)',total_steps=None", {"betas": (0.9, 0.99), "total_steps": None}),
        ("exclude_layers=('Pooler', \"h.0\"),seed=3", {"exclude_layers": ("h.0", "pooler"), "seed": 3}),
        ("exclude_layers=()", {"exclude_layers": ()}),
        (
            "exclude_layers=wte,state_dtype=torch.bfloat16",
            {"exclude_layers": ("wte",), "state_dtype": "bfloat16"},
        ),
    ],
)
def test_option_text(text, expected):
    assert parse_options(NanoAdam.schema, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("largest", "name=value"),
        ("k_init=0.1,largest", "k_init must be"),
        ("kinit=0.1", "Did you mean 'k_init'"),
        ("k_init=0,02", "k_init must be"),
        ("k_init=nan", "k_init must be"),
        ("k_init=1/100", "k_init must be"),
        ("seed=1,seed=2", "twice"),
        ("mask_interval=2.5", "whole number"),
        ("largest=maybe", "true or false"),
        ("betas=(0.9", "two numbers"),
        ("exclude_layers=", "name fragments"),
        ("exclude_layers=(a,b", "name fragments"),
        ("backend=cuda", "one of auto, torch, cpu, triton"),
    ],
)
def test_bad_option_text(text, message):
    with pytest.raises(OptionError, match=message):
        parse_options(NanoAdam.schema, text)


def test_numpy_values_and_sets_become_plain_ones():
    named = [("a", torch.ones(2, requires_grad=True))]
    optimizer = NanoAdam(named, np.float32(0.5), mask_interval=np.int64(7), exclude_layers=frozenset("ba"))
    group = through_disk(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["mask_interval"], group["exclude_layers"]) == (0.5, 7, ("a", "b"))


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'nanoadam'"):
        create_optimizer("NanoAdamW", torch.nn.Linear(2, 2))


def test_state_bytes_counts_any_optimizer_and_its_caches_once():
    param = torch.ones(10, requires_grad=True)
    param.grad = torch.ones(10)
    optimizer = torch.optim.AdamW([param])
    optimizer.step()
    assert state_bytes(optimizer) == 84
    cache = torch.ones(100)
    optimizer.cache = {"whole": cache, "views": [cache[:5]]}
    assert state_bytes(optimizer) == 484


def test_the_import_loads_no_extra_and_no_kernel():
    heavy = "transformers accelerate triton wandb fairseq memopt_core.kernels.cpu"
    assert python("-c", f"import sys, memopt_core; print(set({heavy!r}.split()) & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize(
    "given",
    [
        {"k_init": 0.02, "betas": [0.8, 0.9], "eps": "1e-6"},  # YAML reads 1e-6 as text
        ["k_init=0.02", "betas=(0.8, 0.9)", "eps=1e-6"],
        [{"k_init": 0.02}, {"betas": [0.8, 0.9]}, "eps=1e-6"],
    ],
)
def test_options_as_yaml_gives_them(given):
    assert parse_options(NanoAdam.schema, given) == {"k_init": 0.02, "betas": (0.8, 0.9), "eps": 1e-6}
    with pytest.raises(OptionError, match="given twice"):
        parse_options(NanoAdam.schema, [given, "k_init=0.1"])
