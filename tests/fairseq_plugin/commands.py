"""fairseq's real commands, in processes of their own, on a toy corpus."""

import argparse
import importlib.util
import json
import random
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from processes import run_script
from support import small_options

needs_fairseq = pytest.mark.skipif(not importlib.util.find_spec("fairseq"), reason="fairseq is not installed")

MODEL = shlex.split("""
    --arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --decoder-embed-dim 16
    --encoder-ffn-embed-dim 24 --decoder-ffn-embed-dim 24 --encoder-attention-heads 2 --decoder-attention-heads 2
    --batch-size 8 --num-workers 0 --cpu --disable-validation --log-format json --log-interval 1
""")
TWO_PROCESSES = ["--distributed-backend", "gloo", "--distributed-world-size", 2]
# A buffer of uninitialised memory, and the fast path's copies, which fairseq fills only when it loads.
_UNUSED = re.compile(r"_float_tensor|_(weight|bias)$")
DRIVER = Path(__file__).with_name("driver.py")


def write_corpus(folder):
    words, generator = [f"w{index}" for index in range(20)], random.Random(0)
    for split, size in (("train", 96), ("valid", 8), ("test", 8)):
        sentences = [" ".join(generator.choices(words, k=5)) for _ in range(size)]
        for language in ("de", "en"):
            (folder / f"{split}.{language}").write_text("\n".join(sentences) + "\n")


def preprocessed_corpus(folder):
    write_corpus(folder)
    prefixes = [f"--{split}pref={folder / split}" for split in ("train", "valid", "test")]
    run_commands(["preprocess", "-s", "de", "-t", "en", *prefixes, "--destdir", folder / "bin"])
    return folder / "bin"


def optimizer_flags(name, **options):
    flags = ["--optimizer", name]
    for option, value in small_options(name, **options).items():
        flag = "adam-eps" if option == "eps" else option.replace("_", "-")
        flags += [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
    return flags


def train_command(data, folder, *flags, updates=6):
    return ["train", data, *MODEL, "--save-dir", folder, "--max-update", updates, *flags]


def run_commands(*commands, processes=1, prelude="", **keywords):
    """Starting Python and fairseq takes most of a toy run's time, so one process runs several commands."""
    arguments = [DRIVER, json.dumps([list(map(str, command)) for command in commands]), prelude]
    output = run_script(*arguments, processes=processes, **keywords)
    return output.split("=== command")[1:] if processes == 1 else output


def installed(command):
    return Path(sys.executable).with_name(command)


def load(folder, name="checkpoint_last.pt"):
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(Path(folder) / name, weights_only=True)
    return saved | {"model": {key: value for key, value in saved["model"].items() if not _UNUSED.search(key)}}


def logged(output, key):
    lines = [line for line in output.splitlines() if "| train_inner |" in line]
    entries = [json.loads(line[line.index("{") :]) for line in lines]
    return [float(entry[key]) for entry in entries if key in entry]
