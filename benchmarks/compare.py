"""Our methods beside their peers: quality on Banking77 and WikiText-2, state, peak memory and step time.

DATA holds banking77/{train,test}.csv and wikitext2/{valid,test}.txt. Results go into --output as they come, and
running the command again goes on from there. A peer that is not installed is left out.
"""

import argparse
import json
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from comparison import costs, report, search
from comparison.methods import METHODS
from comparison.quality import run_trials
from comparison.tasks import TASKS, Setting
from timing import machine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output", type=Path, default=Path("runs/comparison.json"))
    parser.add_argument("--plot", type=Path, help="draw Banking77's accuracy against peak memory, as this PNG")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=list(TASKS), help="to measure quality on")
    parser.add_argument("--models", nargs="*", default=list(costs.MODELS), choices=list(costs.MODELS), help="for costs")
    parser.add_argument("--seeds", type=int, default=1, help="runs at each method's best rate")
    parser.add_argument("--rates", type=int, default=search.MOST_RATES, help="the most that a search may try")
    parser.add_argument("--size", type=float, default=1.0, help="the share of each task's data to use")
    parser.add_argument("--jobs", type=int, help="training runs at once; by default one per thread, or one on a GPU")
    args = parser.parse_args()
    args.jobs = (torch.get_num_threads() if args.device == "cpu" else 1) if args.jobs is None else args.jobs
    if min(args.seeds, args.rates, args.jobs) < 1 or not 0 < args.size <= 1:
        parser.error("--seeds, --rates and --jobs must be at least 1, and --size above 0 and at most 1")
    if args.device != "cpu" and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"there is no {args.device} device here; use --device cpu")
    if args.plot and not ("banking77" in args.tasks and "minilm" in args.models and find_spec("matplotlib")):
        parser.error("--plot needs the task banking77, the model minilm, and `pip install matplotlib`")
    for path in (args.data / task / name for task in args.tasks for name in TASKS[task].files):
        if not path.is_file():
            parser.error(f"{path} is missing; docs/comparison.md says where the data comes from")
    return args


def installed(methods: list[str]) -> list[str]:
    found = []
    for name in methods:
        try:
            METHODS[name].load()
            found.append(name)
        except ImportError as error:
            print(f"Leaving out {name}: {error}. docs/comparison.md says how to install it.", file=sys.stderr)
    return found


def earlier_results(args: argparse.Namespace) -> dict[str, Any]:
    settings = {"machine": machine(args.device), "device": args.device, "size": args.size}
    if not args.output.exists():
        return {"settings": settings, "versions": {}, "trials": {}, "costs": {}}
    results: dict[str, Any] = json.loads(args.output.read_text())
    if results["settings"] != settings:
        sys.exit(f"error: {args.output} holds a run with {results['settings']}, not {settings}. Choose a new --output.")
    return results


def main() -> None:
    args, started = parse_arguments(), time.monotonic()
    results, methods = earlier_results(args), installed(args.methods)
    packages = ["transformers", *filter(None, (METHODS[name].package for name in methods))]
    results["versions"] |= {package: version(package) for package in packages}

    def save(progress: str) -> None:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        draft = args.output.with_suffix(".part")
        draft.write_text(json.dumps(results | {"quality": report.quality(results)}, indent=1) + "\n")
        draft.replace(args.output)
        print(f"[{(time.monotonic() - started) / 60:5.1f} min] {progress}", file=sys.stderr, flush=True)

    trials = {
        (task, method): results["trials"].setdefault(task, {}).setdefault(method, [])
        for task in args.tasks
        for method in methods
    }
    setting = Setting(args.data, args.device, args.size)
    for task, method, trial, complete in run_trials(trials, setting, args.rates, args.seeds, args.jobs):
        score = "diverged" if trial["choosing"] is None else f"{trial['choosing']:.4f}"
        save(f"{complete}/{len(trials)} searches done; {task}, {method}, lr {trial['lr']:g}: {score}")
    pairs = [(model, method) for model in args.models for method in methods]
    for done, (model, method) in enumerate(pairs, 1):
        if method not in results["costs"].setdefault(model, {}):
            results["costs"][model][method] = costs.measure(model, method, args.device)
            save(f"{done}/{len(pairs)} costs done; {model}, {method}")
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    main()
