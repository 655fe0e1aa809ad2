"""The benchmark that compares our methods with their peers."""

import json
import math
import random

import pytest

from comparison import report, search
from comparison.methods import METHODS
from processes import run_script
from support import ROOT

RECORDED = ROOT / "benchmarks" / "results" / "cpu.json"


def searched(merit, first):
    merits = {}
    while rate := search.next_rate(merits, first):
        merits[rate] = merit(rate)
    return list(merits), search.best_rate(merits), not search.untried_neighbours(merits)


def test_the_search_walks_until_its_best_rate_has_a_worse_one_on_each_side():
    def peak_at(best):
        return lambda rate: -abs(math.log(rate / best))

    assert searched(peak_at(1e-3), 1e-3) == ([1e-3, 3e-3, 3e-4], 1e-3, True)
    assert searched(peak_at(1e-2), 1e-3) == ([1e-3, 3e-3, 1e-2, 3e-2], 1e-2, True)
    assert searched(lambda rate: -math.inf if rate > 2e-4 else rate, 1e-3) == ([1e-3, 3e-4, 1e-4, 3e-5], 1e-4, True)
    assert searched(peak_at(100), 1e-3)[1:] == (0.3, False)


def test_a_second_run_adds_only_what_is_missing(tmp_path):
    (tmp_path / "wikitext2").mkdir()
    for name in ("valid.txt", "test.txt"):
        (tmp_path / "wikitext2" / name).write_text(" ".join(random.Random(name).choices("abcdefg", k=3000)))

    def compare(*flags, **keywords):
        common = ["--tasks=wikitext2", "--methods", "adamw", "lora", "--size=0.01", "--jobs=1", "--models"]
        script = ROOT / "benchmarks" / "compare.py"
        return run_script(script, tmp_path, *common, "--output", tmp_path / "results.json", *flags, **keywords)

    assert compare("--rates=1").count("searches done") == 2
    output = compare("--rates=2", "--seeds=2")
    assert output.count("searches done") == 4
    assert "WikiText-2 loss (seeds: 2)" in output
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(trial["lr"], trial["seed"]) for trial in results["trials"]["wikitext2"]["adamw"]] == [
        (1e-3, 0), (3e-3, 0), (3e-3, 1),
    ]  # fmt: skip
    assert results["quality"]["wikitext2"]["adamw"]["test"] < math.log(2000)
    assert "Choose a new --output" in compare("--size=0.02", succeeds=False)


def test_the_docs_show_the_recorded_results(tmp_path):
    results = json.loads(RECORDED.read_text())
    page = (ROOT / "docs" / "comparison.md").read_text()
    assert [table for table in report.tables(results).split("\n\n") if table not in page] == []
    assert all(set(methods) == set(METHODS) for part in ("trials", "costs") for methods in results[part].values())
    report.plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flag", "message"), [("--seeds=0", "at least 1"), ("--seeds=1", "train.csv is missing")])
def test_a_mistake_is_refused_before_any_training(flag, message, tmp_path, monkeypatch, capsys):
    import compare

    monkeypatch.setattr("sys.argv", ["compare.py", str(tmp_path), flag])
    with pytest.raises(SystemExit):
        compare.main()
    assert message in capsys.readouterr().err
