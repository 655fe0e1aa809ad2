"""Labelled text from a CSV, TSV or JSON Lines file."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import fail, read_text

DELIMITERS = {".csv": ",", ".tsv": "\t"}
GAPS = ("nan", "NaN", "<NA>", "#N/A")  # as pandas and spreadsheets write a missing value
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def _is_shifted(row: list[str], header: list[str]) -> bool:
    """One field too many is a stray separator at the end only if it has not pushed a value into the last column."""
    return len(row) > len(header) > 2 and bool(header[-1] and row[len(header) - 1].strip())


def _label(value: Any) -> str:
    """A column with gaps comes out of pandas as floats."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def _delimited_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    delimiter = DELIMITERS[path.suffix.lower()]
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=delimiter, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = [name.strip() for name in next(rows, [])]
        if len(header) == 1 and (other := set(header[0]) & set(";,\t")):
            fail(f"{path} separates its fields with {min(other)!r}. Save it as .csv with commas, or .tsv with tabs.")
        if repeated := [name for name in header if name and header.count(name) > 1]:
            fail(f"{path} has two columns named {repeated[0]!r}.")
        for row in rows:
            where = f"{path}, line {reader.line_num}"
            if [field.strip().lstrip("\ufeff").lower() for field in row] == [
                name.lower() for name in header
            ]:  # where two files were joined
                continue
            if len(header) > 1 and ("".join(row[len(header) :]).strip() or _is_shifted(row, header)):
                fail(f"{where}: more fields than the header has. Put the text in quotes.")
            if delimiter == "\t" and any("\n" in field and "\t" in field for field in row):
                fail(f"{where}: a quote joins this line to earlier rows. Check its quotes, or save it as .csv.")
            yield reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        fail(f"{path}, line {reader.line_num}: {error}. Check its quotes and separators.")


def _json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            fail(f"{path}, line {number}: {error.msg}. Each line must be one JSON object.")
        if not isinstance(row, dict):
            fail(f"{path}, line {number}: each line must be one JSON object.")
        yield number, row


def read_labelled(path: Path, text_column: str, label_column: str) -> list[tuple[str, str]]:
    suffix = path.suffix.lower()
    if suffix not in (*DELIMITERS, *JSON_SUFFIXES):
        fail(f"{path} must end in .csv, .tsv or .jsonl.")
    examples = []
    for line, row in _delimited_rows(path) if suffix in DELIMITERS else _json_rows(path):
        for column, flag in ((text_column, "--text-column"), (label_column, "--label-column")):
            if column not in row:
                fail(f"{path} has no column {column!r} on line {line}, only {list(row)}. Name it with {flag}.")
            is_gap = str(row[column]).strip() in GAPS and (column == label_column or row[column] != row[column])
            if not isinstance(row[column], str | int | float) or not str(row[column]).strip() or is_gap:
                fail(f"{path}, line {line}: {column!r} must hold one value, but holds {row[column]!r}.")
        examples.append((str(row[text_column]).strip(), _label(row[label_column])))
    if not examples:
        fail(f"{path} has no rows.")
    spellings: dict[str, str] = {}
    for _, label in examples:
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix("."), label)
        if first != label:
            fail(f"{path} has the labels {first!r} and {label!r}, which would be two classes. Spell them alike.")
    return examples
