"""The results file: JSON Lines, to which each run is added as it ends."""

import json
import sys
from pathlib import Path
from typing import Any

from comparison.training import Scores, Trial


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.rows: list[dict[str, Any]] = [json.loads(line) for line in lines]

    def find(self, **wanted: Any) -> dict[str, Any] | None:
        return next((row for row in reversed(self.rows) if row.items() >= wanted.items()), None)

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        print(*(f"{key}={value}" for key, value in row.items()), file=sys.stderr, flush=True)

    def scores(self, trial: Trial) -> Scores | None:
        row = self.find(kind="trial", **trial._asdict())
        return None if row is None else Scores(*map(row.get, Scores._fields))
