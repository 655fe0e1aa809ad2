"""Speed, memory and loss of our two Adafactors, LoRA and the frozen model, in bf16 and in 4 bits.

The model has Llama-3-8B's shape, with fewer layers if the card needs that. Each run has a process of its own, and adds
a line to headline.jsonl when it ends.
"""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from gpu import bandwidth, training
from gpu.training import RATES, Run

SECONDS, SECONDS_FOR_ONE = 540, 120
PACKAGES = ("torch", "triton", "transformers", "accelerate", "peft", "bitsandbytes")
Result = dict[str, Any]


def _card(device: str) -> Result:
    if device == "cpu":
        return {"card": "none: a dry run", "free_bytes": 2**30}
    return {"card": torch.cuda.get_device_name(), "free_bytes": torch.cuda.mem_get_info()[0]}


def _depth(run: Run, memory: int) -> Result:
    """Return the most layers with which this run leaves a tenth of the memory free."""
    depths = range(run.layers, 0, -4)
    fitting = (each for each in depths if training.estimated_bytes(run._replace(layers=each)) <= 0.9 * memory)
    return {"layers": next(fitting, 1)}


def _send_result(connection: Any, function: Callable[..., Result], *args: Any) -> None:
    try:
        with redirect_stdout(sys.stderr):
            connection.send(function(*args))
    except Exception:  # the report is most useful where something is broken
        connection.send({"error": traceback.format_exc()[-3000:]})


class Report:
    def __init__(self, path: Path, device: str) -> None:
        self._context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")  # CUDA survives no fork
        self._path, self._deadline, self.has_errors = path, time.monotonic() + SECONDS, False

    def add(self, row: Result) -> Result:
        self.has_errors |= "error" in row or row.get("loss_falls") is False
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)
        print(json.dumps(row), flush=True)
        return row

    def add_from_new_process(self, row: Result, function: Callable[..., Result], *args: Any) -> Result:
        if (seconds := min(SECONDS_FOR_ONE, self._deadline - time.monotonic())) <= 0:
            return self.add(row | {"skipped": "no time was left"})
        context = self._context
        ours, theirs = context.Pipe(duplex=False)
        (process := context.Process(target=_send_result, args=(theirs, function, *args))).start()
        theirs.close()
        try:
            return self.add(row | (ours.recv() if ours.poll(seconds) else {"error": f"not done in {seconds:.0f} s"}))
        except EOFError:
            return self.add(row | {"error": "its process died"})
        finally:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dry-run", action="store_true", help="a tiny model on the CPU")
    args = parser.parse_args()
    device = "cpu" if args.dry_run else "cuda"
    report = Report(args.folder / "headline.jsonl", device)
    providers = packages_distributions()  # Triton has several
    versions = {name: " ".join(map(version, providers.get(name, ()))) for name in PACKAGES if find_spec(name)}
    memory = report.add_from_new_process({"versions": versions}, _card, device).get("free_bytes", 0)
    for in_4bit in (False, True):
        largest = Run("stream_adafactor", in_4bit, 1 if args.dry_run else 32, device)
        layers = report.add_from_new_process({"in_4bit": in_4bit}, _depth, largest, memory).get("layers")
        for run in (largest._replace(method=method, layers=layers or largest.layers) for method in RATES):
            needs = ["bitsandbytes"] * in_4bit + ["peft"] * (run.method == "lora")
            if missing := [name for name in needs if name not in versions]:
                report.add(run._asdict() | {"skipped": f"{' and '.join(missing)} not installed"})
            else:
                report.add_from_new_process(run._asdict(), training.measure, run)
        if not in_4bit:
            report.add_from_new_process({"bandwidth": "as a share of a copy's"}, bandwidth.measure, device)
    sys.exit(report.has_errors)


if __name__ == "__main__":
    main()
