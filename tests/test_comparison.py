"""The benchmark that compares our methods with their peers."""

import math
import random
import re

import pytest
import torch

import models
from comparison import costs, plots, report, search
from comparison.language import batched
from comparison.methods import METHODS
from comparison.quality import Study
from comparison.records import Records
from comparison.tasks import TASKS
from processes import run_script
from support import ROOT

RECORDED = ROOT / "benchmarks" / "results" / "comparison.jsonl"


def searched(merit, first, reach=1):
    merits = {}
    while rate := search.next_rate(merits, first, reach=reach):
        merits[rate] = merit(rate)
    return list(merits), search.best_rate(merits), not search.untried_neighbours(merits)


def test_the_search_walks_until_its_best_rate_has_a_worse_one_on_each_side():
    def peak_at(best):
        return lambda rate: -abs(math.log(rate / best))

    assert searched(peak_at(1e-3), 1e-3) == ([1e-3, 3e-3, 3e-4], 1e-3, True)
    assert searched(peak_at(1e-2), 1e-3) == ([1e-3, 3e-3, 1e-2, 3e-2], 1e-2, True)
    assert searched(lambda rate: -math.inf if rate > 2e-4 else rate, 1e-3) == ([1e-3, 3e-4, 1e-4, 3e-5], 1e-4, True)
    assert sorted(searched(peak_at(3e-3), 1e-3, reach=2)[0]) == [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
    assert searched(peak_at(100), 1e-3)[1:] == (1, False)


def test_a_second_run_adds_only_what_is_missing(tmp_path):
    (tmp_path / "wikitext2").mkdir()
    for name in ("valid.txt", "test.txt"):
        (tmp_path / "wikitext2" / name).write_text(" ".join(random.Random(name).choices("abcdefg", k=3000)))

    results = tmp_path / "results.jsonl"

    def compare(*flags, **keywords):
        common = ["--tasks=scratch", "--methods=adamw", "--size=0.01", "--jobs=1", "--rates=1", "--no-costs"]
        return run_script(
            ROOT / "benchmarks" / "compare.py", tmp_path, *common, "--output", results, *flags, **keywords
        )

    compare("--seeds=1")
    first = Records(results).rows
    assert "A small Llama from scratch" in compare("--seeds=2")
    rows = Records(results).rows
    assert rows[: len(first)] == first
    assert [(row["shared_lr"], row["seed"]) for row in rows[len(first) :]] == [(1e-3, 1), (None, 1)]
    assert rows[-1]["test"] < math.log(2000)


def test_the_docs_show_the_recorded_results(tmp_path):
    """Going through the recipe again also shows that every search in it ran to its end."""
    records = Records(RECORDED)
    page = (ROOT / "docs" / "comparison.md").read_text() + RECORDED.with_name("README.md").read_text()
    shown = [name for name, task in TASKS.items() if task.title in page]
    studies = [Study(task, lambda trial, to_beat: records.scores(trial), seeds=2) for task in shown]
    quality = {}
    for study in studies:  # a method has its row once both seeds have run
        quality |= report.outcomes(
            [study], [name for name in METHODS if records.find(task=study.task, method=name, seed=1)]
        )
    assert [
        table for table in (*report.tables(quality, records), report.names_table(studies, METHODS)) if table not in page
    ] == []
    assert all(records.find(kind="cost", method=method) for method in quality[costs.TASK])
    plots.draw(quality, records, tmp_path)
    assert (tmp_path / "loss-time.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in tmp_path.glob("*.png")} == set(
        re.findall(r"loss-\w+\.png", page + (ROOT / "README.md").read_text())
    )


def test_an_answer_counts_as_exact_if_greedy_decoding_gives_it():
    model, rows = models.seeded(models.gpt2).eval(), []
    for length in range(2, 8):
        ids = model.generate(torch.arange(1, length + 1)[None], min_new_tokens=3, max_new_tokens=3, do_sample=False)[0]
        ids[-1] = (ids[-1] + (length % 3 == 0)) % models.VOCABULARY
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < length, -100)})
    (batch,) = batched(rows, len(rows))
    assert TASKS["intents"].score(model(**batch), batch) == (4, 6)


@pytest.mark.parametrize(("flag", "message"), [("--seeds=0", "at least 1"), ("--seeds=1", "train.en is missing")])
def test_a_mistake_is_refused_before_any_training(flag, message, tmp_path, monkeypatch, capsys):
    import compare

    monkeypatch.setattr("sys.argv", ["compare.py", str(tmp_path), flag])
    with pytest.raises(SystemExit):
        compare.main()
    assert message in capsys.readouterr().err
