"""Folders and names as people have them, and input that is bad or large."""

import json
import signal
import subprocess
import sys
import time
import zlib

import diffusers
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import models
from memopt_integrations import deltas
from memopt_integrations.deltas import DeltaError
from tuning import llava, mixtral, needs_transformers_5, saved, trained


def tree(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tune(model):
    for param in model.parameters():
        param.data[..., 0] += 0.1


def round_trip(folder):
    report = deltas.diff(folder / "base", folder / "tuned", folder / "delta")
    assert tree(deltas.apply(folder / "base", folder / "delta", folder / "rebuilt")) == tree(folder / "tuned")
    assert 0 < report.changed_weights < 0.5 * report.weights


def test_a_sentence_transformer(model_folder, tmp_path):
    model = SentenceTransformer(
        modules=[modules.Transformer(str(model_folder)), modules.Pooling(16), modules.Dense(16, 8)], device="cpu"
    )
    model.save(str(tmp_path / "base"), create_model_card=False)
    tune(model)
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    round_trip(tmp_path)
    with pytest.raises(DeltaError, match="subfolder"):
        deltas.export_peft(tmp_path / "base", tmp_path / "tuned", tmp_path / "adapter")
    with pytest.raises(DeltaError, match="memopt apply"):
        deltas.apply_delta(transformers.AutoModel.from_pretrained(tmp_path / "base"), tmp_path / "delta")


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"max_shard_size": "20KB"}])
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_diffusers(is_pipeline, options, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "norm_num_groups": 4}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], **blocks)
    whole = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()) if is_pipeline else unet
    whole.save_pretrained(tmp_path / "base", **options)
    tune(unet)
    whole.save_pretrained(tmp_path / "tuned", **options)
    round_trip(tmp_path)
    with pytest.raises(DeltaError, match="diffusers model"):
        deltas.export_peft(tmp_path / "base", tmp_path / "tuned", tmp_path / "adapter")
    if not is_pipeline:
        unet.register_to_config(flip_sin_to_cos=False)
        unet.save_pretrained(tmp_path / "flipped", **options)
        deltas.diff(tmp_path / "base", tmp_path / "flipped", tmp_path / "flip")
        served = type(unet).from_pretrained(tmp_path / "base", variant=options.get("variant"))
        with pytest.raises(DeltaError, match="flip_sin_to_cos=False"):
            deltas.apply_delta(served, tmp_path / "flip")
        deltas.apply_delta(served, tmp_path / "delta")
    else:
        with pytest.raises(DeltaError, match=r"Give \S*base/unet in place"):
            deltas.diff(tmp_path / "base", tmp_path / "tuned" / "unet", tmp_path / "part")


@needs_transformers_5
@pytest.mark.parametrize("make", [llava, mixtral])
def test_a_model_that_was_saved_under_its_names_in_memory(make, tmp_path):
    (model := make()).save_pretrained(tmp_path / "base")
    type(model).from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "tuned", save_original_format=False)
    report = deltas.diff(tmp_path / "base", tmp_path / "tuned", tmp_path / "delta")
    assert (report.changed_weights > 0) == ("save_original_format" in str(report)) == (make is mixtral)
    assert tree(deltas.apply(tmp_path / "base", tmp_path / "delta", tmp_path / "rebuilt")) == tree(tmp_path / "tuned")


def test_only_causes_that_were_seen_are_given(tmp_path):
    base = models.llama(hidden_size=64)
    by_columns = trained(base, "column_adafactor", density=0.25)
    for cause, tuned in (("whole columns", by_columns), ("do not resemble", models.llama(hidden_size=64))):
        text = str(deltas.diff(*saved(tmp_path, base, tuned), tmp_path / cause))
        assert cause in text.partition("Why it is large")[2]
        assert "selections" not in text


def roberta():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.RobertaForCausalLM(transformers.RobertaConfig(vocab_size=32, is_decoder=True, **sizes))


@pytest.mark.parametrize(
    "make", [lambda: models.llama(transformers.LlamaForSequenceClassification), roberta, models.t5]
)
def test_a_special_token_that_the_model_reads_must_be_the_tuned_one(make, tmp_path):
    (model := make()).save_pretrained(tmp_path / "base")
    model.config.pad_token_id = 5
    model.save_pretrained(tmp_path / "tuned")
    deltas.diff(tmp_path / "base", tmp_path / "tuned", tmp_path / "delta")
    with pytest.raises(DeltaError, match="Load the base with pad_token_id=5"):
        deltas.apply_delta(type(model).from_pretrained(tmp_path / "base"), tmp_path / "delta")
    deltas.apply_delta(type(model).from_pretrained(tmp_path / "base", pad_token_id=5), tmp_path / "delta")


def with_tensors(folder, count):
    tensors = {f"layers.{number}.weight": torch.rand(4, 4) for number in range(count)}
    for name in ("base", "tuned"):
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
        for tensor in tensors.values():
            tensor[:, 1] += 1
    return folder / "base", folder / "tuned"


def test_a_header_is_not_read_again_for_each_tensor(tmp_path, monkeypatch):
    (base, tuned), opened, safe_open = with_tensors(tmp_path, 200), [], safetensors.safe_open
    monkeypatch.setattr(
        safetensors, "safe_open", lambda path, *args: opened.append(path.name) or safe_open(path, *args)
    )
    deltas.diff(base, tuned, tmp_path / "delta")
    deltas.apply(base, tmp_path / "delta", tmp_path / "rebuilt")
    assert (opened.count("model.safetensors"), opened.count("delta")) == (3, 1)


CLAIMS = [
    {"shape": [100_000, 100_000]},
    {"shape": [100_000, 100_000], "kept": [100_000, 100_000]},
    {"shape": [100_000, 100_000], "source": None},
    *({key: value} for key in ("shape", "kept") for value in ([-4, 4], [4], "ab", [4.0, 4], [2, 4])),
    *(
        {key: "other"}
        for key in ("form", "dtype_name", "rounded_to", "stored_as", "file", "dim", "start_digests", "new")
    ),
    {"dim": 7},
    {"dim": 0},
    {"form": "whole"},
    {"dtype_name": "float64"},
    {"source": 3},
]


@pytest.mark.parametrize("claim", CLAIMS, ids=str)
def test_a_false_claim_in_the_manifest_is_refused(claim, tmp_path):
    base, tuned = with_tensors(tmp_path, 1)
    deltas.diff(base, tuned, tmp_path / "delta")
    parts = load_file(tmp_path / "delta")
    manifest = json.loads(zlib.decompress(parts["manifest"].numpy().tobytes()))
    manifest["tensors"]["layers.0.weight"] |= claim
    parts["manifest"] = torch.tensor(list(zlib.compress(json.dumps(manifest).encode())), dtype=torch.uint8)
    save_file(parts, tmp_path / "false", {"memopt_delta": "1"})
    with pytest.raises(DeltaError, match=r"damaged|not this delta's base"):
        deltas.apply(base, tmp_path / "false", tmp_path / "out")


def test_a_damaged_base(tmp_path):
    base, tuned = saved(tmp_path, model := models.llama(), trained(model))
    deltas.diff(base, tuned, tmp_path / "delta")
    data, before = (base / "model.safetensors").read_bytes(), set(tmp_path.iterdir())
    for damaged in (b"", data[:-1], data[:100], data.replace(b'"F32"', b'"F16"'), data.replace(b'"F32"', b'"F4" ')):
        (base / "model.safetensors").write_bytes(damaged)
        for command, second in ((deltas.diff, tuned), (deltas.apply, tmp_path / "delta"), (deltas.export_peft, tuned)):
            with pytest.raises(DeltaError, match=r"model\.safetensors is damaged"):
                command(base, second, tmp_path / "out")
    assert set(tmp_path.iterdir()) == before


def test_sigterm_leaves_nothing_behind(tmp_path):
    program = "import sys, time; from memopt_integrations.base.tensor_files import staged\n"
    program += "with staged(sys.argv[1], True): time.sleep(99)"
    process = subprocess.Popen([sys.executable, "-c", program, tmp_path / "out"])
    while not any(tmp_path.glob("*/draft")):
        assert process.poll() is None
        time.sleep(0.05)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert not any(tmp_path.iterdir())
