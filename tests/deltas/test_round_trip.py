"""`memopt diff` and `memopt apply`, on folders and on loaded models."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import models
from memopt_integrations import deltas
from memopt_integrations.cli import main
from memopt_integrations.deltas import DeltaError, apply_delta, forms, remove_delta
from tuning import WIDE, contents, exactly, llava, mixtral, needs_transformers_5, pythia, saved, trained


def weights(folder):
    return exactly({name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()})


def plain():
    base = models.llama()
    return base, trained(base)


def tied():
    base = models.gpt2()
    return base, trained(base)


def resized(size):
    base = models.bert()
    tuned = copy.deepcopy(base)
    tuned.resize_token_embeddings(size, mean_resizing=False)
    return base, trained(tuned) if size > models.VOCABULARY else tuned


def cast(stored, trained_in, saved_in):
    base = models.llama().to(stored)
    return base, trained(copy.deepcopy(base).to(trained_in)).to(saved_in)


CASES = {
    "plain": plain,
    "tied": tied,
    "renamed": lambda: (base := pythia(), trained(base)),
    "decayed where selected": lambda: (
        base := models.llama(),
        trained(base, weight_decay=0.1, decay_selected_only=True),
    ),
    "grown": lambda: resized(70),
    "shrunk": lambda: resized(60),
    "widened": lambda: cast(torch.bfloat16, torch.float32, torch.float32),
    "narrowed": lambda: cast(torch.float32, torch.bfloat16, torch.bfloat16),
    "narrowed and widened": lambda: cast(torch.float32, torch.bfloat16, torch.float32),
}


@pytest.fixture
def made(tmp_path):
    base, tuned = models.seeded(plain)
    deltas.diff(*saved(tmp_path, base, tuned), tmp_path / "delta")
    return base, tuned, tmp_path / "delta"


@pytest.mark.parametrize("case", CASES)
def test_a_delta_gives_the_tuned_model_and_comes_off_again(case, tmp_path):
    base, tuned = models.seeded(CASES[case])
    folders = saved(tmp_path, base, tuned, max_shard_size="4KB")
    report = deltas.diff(*folders, tmp_path / "delta")
    assert sum(report.causes.values()) < 0.25 * report.model_bytes
    stored = contents(folders[0])
    rebuilt = deltas.apply(folders[0], tmp_path / "delta", tmp_path / "rebuilt")
    assert contents(folders[0]) == stored
    assert len(list(rebuilt.glob("*.safetensors"))) > 1
    assert contents(rebuilt) == contents(folders[1])
    before = exactly(base.state_dict())
    with apply_delta(base, tmp_path / "delta"):
        assert exactly(base.state_dict()) == exactly(tuned.to(base.dtype).state_dict())
        ids = models.batch(0)["input_ids"] % 60
        assert base(ids, labels=ids).logits.shape[-1] == tuned.config.vocab_size
    assert exactly(base.state_dict()) == before
    assert base.config.vocab_size == models.VOCABULARY


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("where", "form"),
    [
        ((slice(0),), "same"),
        ((slice(None), [3, 200]), "columns"),
        (([0, 299],), "columns"),
        (([0, 0, 1, 150, 299], [0, 255, 212, 7, 299]), "entries"),
        ((slice(None, None, 3), slice(None, None, 7)), "entries"),
        ((), "whole"),
    ],
)
def test_each_change_takes_its_smallest_form(dtype, where, form, monkeypatch):
    monkeypatch.setattr(forms, "_CHUNK", 1000)
    old = torch.full((300, 300), 1.0)
    new = old.clone()
    new[where] = 2.0
    change = forms.encode(old != new, new.to(dtype))
    assert change.form == form
    assert torch.equal(forms.patch_(old.to(dtype, copy=True), change).float(), new)


def test_odd_tensors_in_a_pickled_base_survive(tmp_path):
    old = {
        "zero": torch.zeros(9),
        "nan": torch.full((3, 3), torch.nan),
        "scalar": torch.tensor(1),
        "gone": torch.ones(2),
    }
    old |= {"empty": torch.zeros(0, 3), "flags": torch.zeros(40, dtype=torch.bool), "turned": torch.rand(4, 5).T}
    new = {name: each.contiguous().clone() for name, each in old.items() if name != "gone"}
    new["zero"][4], new["flags"][7], new["scalar"] = -0.0, True, torch.tensor(2)
    for name in ("base", "tuned"):
        (tmp_path / name).mkdir()
    torch.save(old, tmp_path / "base" / "pytorch_model.bin")
    save_file(new, tmp_path / "tuned" / "model.safetensors")
    report = deltas.diff(tmp_path / "base", tmp_path / "tuned", tmp_path / "delta")
    assert report.changed_weights == 3
    assert weights(deltas.apply(tmp_path / "base", tmp_path / "delta", tmp_path / "out")) == exactly(new)


def test_a_new_head_on_a_base_without_a_prefix(tmp_path):
    kind = transformers.BertForSequenceClassification
    base = models.bert(transformers.BertModel)
    base.save_pretrained(tmp_path / "base")
    tuned = trained(kind.from_pretrained(tmp_path / "base", num_labels=3))
    report = deltas.diff(*saved(tmp_path, base, tuned), tmp_path / "delta")
    assert sum(report.causes.values()) < 0.25 * report.model_bytes
    assert weights(deltas.apply(tmp_path / "base", tmp_path / "delta", tmp_path / "out")) == weights(tmp_path / "tuned")
    with pytest.raises(DeltaError, match=r"classifier\.\w+, which this model lacks"):
        apply_delta(base, tmp_path / "delta")
    with pytest.raises(DeltaError, match="num_labels"):
        apply_delta(kind.from_pretrained(tmp_path / "base"), tmp_path / "delta")
    apply_delta(model := kind.from_pretrained(tmp_path / "base", num_labels=3), tmp_path / "delta")
    assert exactly(model.state_dict()) == exactly(tuned.state_dict())


def test_a_head_that_was_untied_starts_from_the_embedding(tmp_path):
    base, untied = models.llama(tie_word_embeddings=True), models.llama()
    untied.load_state_dict(base.state_dict())
    report = deltas.diff(*saved(tmp_path, base, untied), tmp_path / "same")
    assert report.changed_weights == 0
    deltas.diff(*saved(tmp_path, base, trained(untied)), tmp_path / "delta")
    with pytest.raises(DeltaError, match="ties"):
        apply_delta(base, tmp_path / "delta")


def test_the_commands_and_what_they_say(tmp_path, capsys):
    base = models.llama(**WIDE)
    options = {"exclude_layers": ("layernorm",), "compress_heads": True}
    runs = {"decay_selected_only": {"weight_decay": 0.1}, "many selections": {"mask_interval": 1, "steps": 8}}
    for cause, own in runs.items():
        folders = saved(tmp_path / cause, base, trained(base, **options | own))
        (folders[1] / "optimizer.pt").touch()
        main(["diff", *map(str, folders), "--output", str(tmp_path / cause / "delta")])
        text = capsys.readouterr().out
        assert [each for each in runs if each in text.partition("\n")[2]] == [cause]
        assert "Not in the delta: optimizer.pt" in text
    main(["apply", str(folders[0]), str(tmp_path / cause / "delta"), "--output", str(tmp_path / "out")])
    assert weights(tmp_path / "out") == weights(folders[1])


def test_a_wrong_base_is_refused_and_nothing_changes(made, tmp_path):
    base, _, delta = made
    with torch.no_grad():
        base.model.norm.weight[3] += 1e-6  # late in the file, so that most tensors have been written
    base.save_pretrained(tmp_path / "near")
    models.gpt2().save_pretrained(tmp_path / "far")
    before, files = exactly(base.state_dict()), set(tmp_path.iterdir())
    for folder in ("near", "far", "tuned"):
        with pytest.raises(DeltaError, match="not this delta's base"):
            deltas.apply(tmp_path / folder, delta, tmp_path / "out")
    with pytest.raises(DeltaError, match=r"model\.norm\.weight"):
        apply_delta(base, delta)
    with pytest.raises(DeltaError, match="in common"):
        deltas.diff(tmp_path / "far", tmp_path / "tuned", tmp_path / "out")
    assert (exactly(base.state_dict()), set(tmp_path.iterdir())) == (before, files)


def test_damage_anywhere_is_refused(made, tmp_path):
    data = made[2].read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in range(1, len(data), len(data) // 40)]
    for damaged in (b"", data[:-1], (tmp_path / "base" / "model.safetensors").read_bytes(), *flips):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(DeltaError, match="damaged"):
            deltas.apply(tmp_path / "base", tmp_path / "damaged", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(made, tmp_path):
    base, tuned, delta = tmp_path / "base", tmp_path / "tuned", made[2]
    before = contents(base), delta.read_bytes()
    for command in (
        ["diff", base, tuned, "-o", delta],
        ["diff", base, tuned, "-o", base, "--format", "peft"],
        ["apply", base, delta, "-o", base],
    ):
        with pytest.raises(SystemExit, match="overwrites nothing"):
            main(list(map(str, command)))
    assert (contents(base), delta.read_bytes()) == before


def test_a_missing_shard_is_named(tmp_path):
    base, tuned = saved(tmp_path, *plain(), max_shard_size="4KB")
    shard = json.loads((tuned / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    (tuned / shard).unlink()
    with pytest.raises(DeltaError, match=shard):
        deltas.diff(base, tuned, tmp_path / "delta")


def test_a_model_served_in_half_precision_takes_one_delta_at_a_time(made):
    base, tuned, delta = made
    before = exactly(base.bfloat16().state_dict())
    first = apply_delta(base, delta)
    assert exactly(base.state_dict()) == exactly(tuned.bfloat16().state_dict()) != before
    with pytest.raises(DeltaError, match="remove_delta"):
        apply_delta(base, delta)
    remove_delta(base)
    assert exactly(base.state_dict()) == before
    apply_delta(base, delta)
    first.remove()  # it is off already, and must leave its successor alone
    base.lm_head.weight.data[0, 0] += 1
    with pytest.raises(DeltaError, match="trained or cast"):
        remove_delta(base)


@needs_transformers_5
def test_a_model_that_transformers_converts_as_it_loads(tmp_path):
    base = llava()
    deltas.diff(*saved(tmp_path, base, tuned := trained(base)), tmp_path / "renamed")
    apply_delta(loaded := type(base).from_pretrained(tmp_path / "base"), tmp_path / "renamed")
    assert exactly(loaded.state_dict()) == exactly(tuned.state_dict())
    folders = saved(tmp_path, base := mixtral(), trained(base))
    deltas.diff(*folders, tmp_path / "fused")
    assert weights(deltas.apply(folders[0], tmp_path / "fused", tmp_path / "out")) == weights(folders[1])
    with pytest.raises(DeltaError, match=r"fuses or rearranges .*memopt apply"):
        apply_delta(base, tmp_path / "fused")


def test_a_loaded_base_must_have_the_settings_that_the_fine_tune_changed(tmp_path):
    base, tuned = plain()
    tuned.config.rms_norm_eps, tuned.config.pad_token_id = 0.1, 3
    deltas.diff(*saved(tmp_path, base, tuned), tmp_path / "delta")
    with pytest.raises(DeltaError, match=r"Load the base with rms_norm_eps=0\.1\."):
        apply_delta(base, tmp_path / "delta")
    loaded = type(base).from_pretrained(tmp_path / "base", rms_norm_eps=0.1, max_position_embeddings=9999)
    apply_delta(loaded, tmp_path / "delta")
    assert exactly(loaded.state_dict()) == exactly(tuned.state_dict())


def test_decay_is_blamed_for_a_resized_embedding_too(tmp_path):
    base = models.gpt2()
    (tuned := copy.deepcopy(base)).resize_token_embeddings(70, mean_resizing=False)
    report = deltas.diff(*saved(tmp_path, base, trained(tuned, weight_decay=0.1)), tmp_path / "delta")
    assert not any("lacks" in cause for cause in report.causes)
    assert weights(deltas.apply(tmp_path / "base", tmp_path / "delta", tmp_path / "out")) == weights(tmp_path / "tuned")


@pytest.mark.parametrize(
    ("inside", "remedy"), [("adapter_config.json", "merge_and_unload"), ("checkpoint-10/x", "checkpoint-10")]
)
def test_a_folder_without_a_model_gets_its_remedy(inside, remedy, made, tmp_path):
    (tmp_path / "run" / inside).parent.mkdir(parents=True)
    (tmp_path / "run" / inside).touch()
    with pytest.raises(DeltaError, match=remedy):
        deltas.diff(tmp_path / "base", tmp_path / "run", tmp_path / "out")
