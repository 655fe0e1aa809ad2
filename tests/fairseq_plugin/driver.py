"""Runs the entry points of several fairseq commands in turn. A command that starts with `!` must be refused."""

import gc
import importlib
import json
import sys

import torch

import memopt_fairseq
from memopt_core import OptionError

_, commands, prelude = sys.argv
gc.freeze()  # no collection need visit fairseq's modules

if prelude == "cpu_amp":  # fairseq asks for CUDA's scaler, which switches itself off without a GPU
    torch.cuda.amp.GradScaler = lambda **options: torch.amp.GradScaler("cpu", **options)

if prelude == "norm_check":  # only on a GPU does fairseq check that the workers' gradient norms agree
    from fairseq.trainer import Trainer

    @memopt_fairseq.compat.around(Trainer, "__init__")
    def initialise(original, trainer, *args, **kwargs):
        original(trainer, *args, **kwargs)
        trainer._grad_norm_buf = torch.zeros(trainer.data_parallel_world_size, dtype=torch.float64)


for name, *flags in json.loads(commands):
    print("=== command", flush=True)
    sys.argv = [name, *flags]
    try:
        importlib.import_module(f"fairseq_cli.{name.lstrip('!')}").cli_main()
    except (OptionError, SystemExit) as error:
        if not name.startswith("!"):
            raise
        print(f"refused: {error}", flush=True)
    else:
        assert not name.startswith("!"), f"accepted: {flags}"
