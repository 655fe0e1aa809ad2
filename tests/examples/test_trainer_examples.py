"""The examples as commands, on a tiny model in a folder."""

import json
import re

import pytest
from safetensors.torch import load_file

import models
from models import WORDS
from processes import run_script
from support import ROOT, assert_identical
from tables import read_labelled

ROWS = [('red, green\n"blue"', "colour"), ("cat dog é", "NA")]


def before_and_after(output):
    return tuple(map(float, re.search(r"([\d.]+)%? before, ([\d.]+)%? after", output).groups()))


def test_finetune_lm_learns_resumes_and_guards_its_folder(model_folder, text_file, tmp_path):
    command = [
        ROOT / "examples" / "finetune_lm.py",
        "--model",
        model_folder,
        "--text",
        text_file,
        "--output",
        "out",
    ]
    command += ["--max-length", 8, "--lr", 0.03, "--steps"]
    first = run_script(*command, 10, cwd=tmp_path)
    before, after = before_and_after(first)
    assert after < before
    assert "AdamW: 63.9 KiB" in first
    assert "Resuming from out/checkpoint-10" in (second := run_script(*command, 20, cwd=tmp_path))
    assert before_and_after(second)[1] < after
    weights = load_file(tmp_path / "out" / "model.safetensors")
    assert "another seed" in run_script(*command, 20, "--seed", 1, cwd=tmp_path, succeeds=False)
    assert_identical(load_file(tmp_path / "out" / "model.safetensors"), weights)


def test_finetune_lm_in_four_bits(model_folder, text_file, tmp_path):
    pytest.importorskip("bitsandbytes")
    models.seeded(models.gpt2, n_embd=64).save_pretrained(model_folder)
    command = [ROOT / "examples" / "finetune_lm.py", "--model", model_folder, "--text", text_file, "--output", "out"]
    command += ["--max-length", 8, "--lr", 0.002, "--steps", 10, "--load-in-4bit"]
    before, after = before_and_after(run_script(*command, cwd=tmp_path))
    assert after < before
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
    assert before_and_after(run_script(*command, cwd=tmp_path)) == (before, after)  # a finished run is only evaluated


def test_classify_learns(model_folder, tmp_path):
    rows = [{"words": f"{word} {word}", "kind": index < 3} for index, word in enumerate(WORDS[1:])] * 30
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [
        "--text-column",
        "words",
        "--label-column",
        "kind",
        "--epochs",
        12,
        "--warmup-steps",
        0,
        "--lr",
        0.01,
    ]
    options += ["--optim-args", "density=0.5", "--lr", 0.01]
    output = run_script(
        ROOT / "examples" / "classify.py", "rows.jsonl", "--model", model_folder, *options, cwd=tmp_path
    )
    assert before_and_after(output)[1] == 100


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", 'text,label\n"red, green\n""blue""",colour\ncat dog é,NA\n'),
        (
            "excel.CSV",
            '\ufeff\r\nlabel , text,\r\ncolour ,"red, green\r\n""blue""",\r\n,,\r\nNA,cat dog é,\r\n',
        ),
        ("joined.csv", 'text,label\n"red, green\n""blue""",colour\n\ufefftext,label\ncat dog é,NA\n'),
        ("semicolons.csv", 'text;label\n"red, green\n""blue""";colour\ncat dog é;NA\n'),
        ("tabs.tsv", 'text\tlabel\n"red, green\n""blue"""\tcolour\ncat dog é\tNA'),
        ("lines.jsonl", "\n\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS)),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labelled(tmp_path / name, "text", "label") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.csv", None, r"cannot read .*absent\.csv"),
        ("a.csv", b"text,class\nred,1\n", r"one column 'label'.*\['text', 'class'\]"),
        ("a.csv", b"text,label,label\nred,1,2\n", "one column 'label'"),
        ("a.csv", b"text,label\nred,Card\nblue,card\n", "'Card' and 'card'"),
        ("a.csv", b"text,label\nred, green,1\n", "2 fields in line 2, saw 3"),
        ("a.csv", b"text,label\nred,\n", "row 1 of the data: 'label'"),
        ("a.tsv", b'text\tlabel\n"red\t1\nblue\t2\n', "cannot read"),
        ("a.csv", "text,label\né,1".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"text,label\n", "no rows"),
        ("a.jsonl", b'{"text": "red", "label": null}', "row 1 of the data: 'label'"),
        ("a.jsonl", b'{"text": "red", "label": NaN}', "row 1 of the data: 'label'"),
        ("a.csv", b"text,label\nred,1\nblue,NaN\n", "row 2 of the data: 'label'"),
        ("a.csv", b"text,label,note\nhello, world,pos,\n", "3 fields in line 2, saw 4"),
        ("a.tsv", b'text\tlabel\n"Great\tpos\nboring\tneg\na classic"\tneg\n', "a quote joins"),
        ("a.tsv", b'label\ttext\npos\t"Great\nneg\ta classic"\n', "a quote joins"),
        ("a.json", b"[\n]", "a JSON object on each line"),
        ("a.xlsx", b"", "must be CSV"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_labelled(tmp_path / name, "text", "label")


def test_a_whole_number_is_one_class_however_it_is_written(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\nb,1.0\nc,10\nd,1.5\n")
    assert [label for _, label in read_labelled(tmp_path / "a.csv", "text", "label")] == ["1", "1", "10", "1.5"]
