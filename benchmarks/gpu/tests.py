"""The kernels' and the contract's tests on CUDA, in several processes. tests.json counts those that did not run.

This module is also the pytest plug-in that gives each process its share, and notes each outcome as it comes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

SECONDS, MOST_PROCESSES = 550, 12
TESTS = Path(__file__).parents[2] / "tests"
FILES = [
    *(f"kernels/test_{name}.py" for name in ("adam", "selection", "products", "thin_products")),
    *(f"optimizers/test_{name}.py" for name in ("stream_adafactor", "column_adafactor", "apollo", "grad_storage")),
    *(path for path in sorted(TESTS.glob("contract/test_*.py")) if path.stem != "test_properties"),
]


def _note(test: str, outcome: str, message: str = "") -> None:
    with open(os.environ["MEMOPT_OUTCOMES"], "a") as file:
        print(json.dumps([test, outcome, message[-1500:]]), file=file)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    place, processes = map(int, os.environ["MEMOPT_SHARE"].split("/"))
    items[:] = items[place::processes]
    for item in items:
        _note(item.nodeid, "not run")


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _note(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _note(report.nodeid, report.outcome, report.longreprtext)


def _start(chosen: str, share: str, outcomes: Path) -> subprocess.Popen:
    outcomes.touch()
    command = [sys.executable, "-m", "pytest", "-p", "gpu.tests", "-q", "--tb=short", "-m", "", "-k", chosen]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider", *(TESTS / name for name in FILES)]
    own = {"MEMOPT_SHARE": share, "MEMOPT_OUTCOMES": str(outcomes), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dry-run", action="store_true", help="a few tests on the CPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which the rest are left")
    args = parser.parse_args()
    chosen = "test_it_descends and torch-cpu" if args.dry_run else "cuda or gpu or several_devices"
    count, deadline = min(2 if args.dry_run else MOST_PROCESSES, os.cpu_count() or 1), time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(place)) for place in range(count)]
        processes = [_start(chosen, f"{place}/{count}", file) for place, file in enumerate(files)]
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        codes = [process.poll() for process in processes]
        for process in processes:
            process.kill()
        notes = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    last = {test: (outcome, message) for own in notes for test, outcome, message in own}
    totals = Counter(outcome for outcome, _ in last.values())
    counts = {outcome: totals[outcome] for outcome in ("passed", "failed", "skipped", "not run")}
    counts["processes that crashed"] = crashed = sum(code not in (None, 0, 1) for code in codes)
    counts["processes out of time"] = codes.count(None)
    others = {test: each for test, each in last.items() if each[0] != "passed"}
    (args.folder / "tests.json").write_text(json.dumps(counts | {"others": others}, indent=2))
    print(", ".join(f"{number} {outcome}" for outcome, number in counts.items()))
    sys.exit(not counts["passed"] or counts["failed"] + counts["not run"] + crashed > 0)


if __name__ == "__main__":
    main()
