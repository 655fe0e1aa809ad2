"""Labelled text from a CSV, TSV or JSON Lines file."""

import io
import re
import unicodedata
from csv import Error as CsvError
from pathlib import Path

import pandas as pd

from common import fail, read_text

GAP = re.compile(r"|nan|NaN|None|<NA>|#N/?[AV]|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write a missing label
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def _read(path: Path) -> pd.DataFrame:
    text = io.StringIO(read_text(path).lstrip("\n"))
    try:
        if path.suffix.lower() in JSON_SUFFIXES:
            return pd.read_json(text, lines=True, dtype=False, convert_dates=False)
        # Given a header, pandas would take a field too many for the row's name, and shift the rest.
        rows = pd.read_csv(text, sep=None, engine="python", header=None, dtype=str, keep_default_na=False)
    except (ValueError, CsvError) as error:
        fail(f"cannot read {path}: {error}. It must be CSV or TSV with a header, or have a JSON object on each line.")
    return rows[1:].set_axis(rows.iloc[0].str.strip(), axis=1)


def read_labelled(path: Path, text_column: str, label_column: str) -> list[tuple[str, str]]:
    table = _read(path).fillna("").map(lambda value: str(value).strip(" \t\n\xa0\ufeff")).reset_index(drop=True)
    for column, flag in ((text_column, "--text-column"), (label_column, "--label-column")):
        if list(table.columns).count(column) != 1:
            fail(f"{path} needs one column {column!r}, but has {list(table.columns)}. Name it with {flag}.")
    is_header = (table[text_column] == text_column) & (table[label_column] == label_column)  # where files were joined
    table = table[table.ne("").any(axis=1) & ~is_header]
    if table.empty:
        fail(f"{path} has no rows.")
    labels = table[label_column].str.replace(r"^(-?\d+)(\.0+|,0)$", r"\1", regex=True)  # saved as floats
    spellings: dict[str, str] = {}
    for row, text, label in zip(table.index + 1, table[text_column], labels, strict=True):
        if not text or GAP.fullmatch(label):
            fail(f"{path}, row {row} of the data: {label_column if text else text_column!r} has no value.")
        if path.suffix.lower() not in (".csv", *JSON_SUFFIXES) and "\n" in text + label and "\t" in text + label:
            fail(f"{path}, row {row} of the data: a quote joins it to later rows. Check its quotes.")
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix("."), label)
        if first != label:
            fail(f"{path} has the labels {first!r} and {label!r}, which would be two classes. Spell them alike.")
    return list(zip(table[text_column], labels, strict=True))
