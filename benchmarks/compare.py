"""Our methods beside their peers: quality on seven tasks, state, peak memory and step time.

DATA holds banking77, multi30k and wikitext2. Results go into --output as they come, and running the command again goes
on from there. A peer that is not installed is left out.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from comparison import costs, plots, report, search
from comparison.methods import METHODS
from comparison.quality import Study
from comparison.recipe import PLANS
from comparison.records import Records
from comparison.tasks import TASKS
from comparison.training import Scores, Setting, Trial, run_trial
from timing import machine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output", type=Path, default=Path("runs/comparison.jsonl"))
    parser.add_argument("--plots", type=Path, help="a folder for the plots")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=list(TASKS), help="to measure quality on")
    parser.add_argument("--no-costs", action="store_true", help="leave out memory and time, which need an idle machine")
    parser.add_argument("--seeds", type=int, default=2, help="runs at each reported learning rate")
    parser.add_argument("--rates", type=int, default=search.MOST_RATES, help="the most that a search may try")
    parser.add_argument("--size", type=float, default=1.0, help="the share of each task's data to use")
    parser.add_argument("--jobs", type=int, help="training runs at once; by default one per thread, or one on a GPU")
    args = parser.parse_args()
    args.jobs = (torch.get_num_threads() if args.device == "cpu" else 1) if args.jobs is None else args.jobs
    if min(args.seeds, args.rates, args.jobs) < 1 or not 0 < args.size <= 1:
        parser.error("--seeds, --rates and --jobs must be at least 1, and --size above 0 and at most 1")
    if args.device != "cpu" and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"there is no {args.device} device here; use --device cpu")
    if args.plots and (costs.TASK not in args.tasks or args.no_costs or not find_spec("matplotlib")):
        parser.error(f"--plots needs the task {costs.TASK}, the costs, and `pip install matplotlib`")
    for task in [*args.tasks, *[costs.TASK] * (not args.no_costs)]:
        for path in (args.data / name for name in TASKS[task].files):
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


def opened(args: argparse.Namespace, methods: list[str]) -> Records:
    records, settings = Records(args.output), {"kind": "settings", "device": args.device, "size": args.size}
    if (earlier := records.find(kind="settings")) is None:
        records.add(**settings)
    elif earlier != settings:
        sys.exit(f"error: {args.output} holds a run with {earlier}, not {settings}. Choose a new --output.")
    for package in dict.fromkeys(["torch", "transformers", *filter(None, (METHODS[name].package for name in methods))]):
        if records.find(**(row := {"kind": "package", "name": package, "version": version(package)})) is None:
            records.add(**row)
    return records


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def measure_quality(args: argparse.Namespace, methods: list[str], records: Records) -> tuple[report.Quality, str]:
    """Return the outcomes of the searches, and the table of every name."""
    setting, threads = Setting(args.data, args.device, args.size), max(1, torch.get_num_threads() // args.jobs)
    workers = ProcessPoolExecutor(args.jobs, get_context("spawn"), _start_worker, (threads,))

    def run(trial: Trial, to_beat: float) -> Scores:
        scores = records.scores(trial)
        if scores is None or scores.lacks_test(trial, to_beat):
            scores = workers.submit(run_trial, trial, setting, to_beat).result()
            records.add(kind="trial", **trial._asdict(), **scores._asdict())
        return scores

    studies = [Study(task, run, args.seeds, args.rates) for task in args.tasks]
    with workers, ThreadPoolExecutor(args.jobs) as searches:
        list(searches.map(Study.baseline, studies))
        return report.outcomes(studies, methods, searches.map), report.names_table(studies, methods, searches.map)


def main() -> None:
    args = parse_arguments()
    methods = installed(args.methods)
    records = opened(args, methods)
    quality, names = measure_quality(args, methods, records)
    for method in [] if args.no_costs else methods:
        if method in PLANS[costs.TASK].methods and records.find(kind="cost", method=method) is None:
            measured = costs.measure(method, Setting(args.data, args.device, args.size))
            records.add(kind="cost", method=method, machine=machine(args.device), **measured)
    for method in costs.ESTIMATED.keys() & quality.get(costs.ESTIMATED_TASK, ()):
        if records.find(kind="estimate", method=method) is None:
            records.add(kind="estimate", method=method, peak_bytes=costs.estimated_peak(method))
    print("\n\n".join([*report.tables(quality, records), names]).strip())
    if args.plots:
        plots.draw(quality, records, args.plots)


if __name__ == "__main__":
    main()
