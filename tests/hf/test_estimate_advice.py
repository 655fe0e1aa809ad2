"""What `memopt estimate --memory` recommends."""

import json
import runpy

import pytest
import torch
import transformers

import memopt_core
import models
from memopt_core import REGISTRY
from memopt_core.binding import parse_options
from memopt_integrations.base.model import meta_model
from memopt_integrations.estimate import command as estimate_command
from memopt_integrations.estimate.peers import Packing
from memopt_integrations.estimate.recipe import Choice, code
from memopt_integrations.estimate.rows import Sizer
from memopt_integrations.estimate.trace import Workload
from test_estimate import LLAMA_3_70B, folder_with, memopt  # noqa: F401

LLAMA_3_8B = LLAMA_3_70B | {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
}  # fmt: skip


@pytest.fixture(autouse=True)
def commands_on_one_model_share_its_traces(monkeypatch):
    sizers = {}

    def shared(model, *settings):
        return sizers.setdefault((repr(model.config), settings), Sizer(model, *settings))

    monkeypatch.setattr(estimate_command, "Sizer", shared)


def test_the_advice_fits_and_says_what_it_changed(memopt, tmp_path):  # noqa: F811
    command = "estimate", folder_with(tmp_path, LLAMA_3_8B), "--optim", "nanoadam"
    text = memopt(*command, "--memory", "24GiB")
    assert "in 16.2 GiB before activations. Unlike the table, that is with compress_heads=true." in text
    assert text.endswith(
        '(optim="nanoadam", optim_args="compress_heads=true", learning_rate=2e-05, per_device_train_batch_size=1, '
        f"{'gradient' if transformers.__version__ < '5' else 'activation'}_checkpointing=True)\n"
    )
    assert "Only QLoRA fits" in memopt(*command, "--memory", "8GiB")
    assert "Nothing fits" in memopt(*command, "--memory", "4GiB")
    folder_with(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 1, "max_position_embeddings": 2048})
    command += "--memory", "8GiB", "--sequence-length", 2048, "--json", "--gradient-checkpointing"
    command += "--optim-args", "exclude_layers=(gate.0,)"
    row = memopt(*command, "--batch-size", 3)["nanoadam"]
    advised = row["recommended"]
    assert not row["fits"]
    assert advised["per_device_train_batch_size"] * advised.get("gradient_accumulation_steps", 1) == 3
    options = parse_options(REGISTRY["nanoadam"].schema, advised["optim_args"])
    assert json.dumps(options) == '{"exclude_layers": ["gate.0"], "compress_heads": true}'
    flags = "--batch-size", advised["per_device_train_batch_size"], "--optim-args", "compress_heads=true"
    assert memopt(*command, *flags)["nanoadam"]["fits"]


@pytest.mark.parametrize(
    ("name", "options", "accumulation"),
    [
        ("adamw", {}, 2),
        ("nanoadam", {"lr": 0.02, "weight_decay": 0.1, "betas": (0.8, 0.9), "backend": "torch"}, 2),
        ("ldadamw", {"rank": 2, "error_storage": "grad", "backend": "torch"}, 1),
        ("apollo", {"rank": 2, "grad_storage": "release", "backend": "torch"}, 1),
        ("lora", {}, 1),
    ],
)
def test_the_pasted_code_trains(name, options, accumulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.bert(transformers.BertForSequenceClassification).save_pretrained("model")
    sizer = Sizer(meta_model("model", None, False), 1)
    workload = Workload(2, 8, True, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    (tmp_path / "pasted.py").write_text("\n".join(code(Choice(name, options, sizer, workload, accumulation))))
    pasted = runpy.run_path("pasted.py")
    pasted["args"].max_steps, pasted["args"].report_to = 1, []
    rows = [row | {"labels": 1} for row in models.dataset(4)]
    (trainer := transformers.Trainer(pasted["model"], pasted["args"], train_dataset=rows)).train()
    group = trainer.optimizer.param_groups[0]
    assert {key: group["initial_lr" if key == "lr" else key] for key in options} == options
    trained = sum(param.nbytes for param in pasted["model"].parameters() if param.requires_grad)
    assert trained == sizer.footprint("lora" if name == "lora" else "adamw", {}).grad_bytes


@pytest.mark.one_transformers
def test_nothing_is_recommended_that_would_not_train(memopt, tmp_path):  # noqa: F811
    command = "estimate", folder_with(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2}), "--json", "--optim", "ldadamw"
    rows = memopt(*command, "--dtype", "fp16", "--memory", "80GiB")
    assert rows["ldadamw"]["recommended_dtype"] == "bfloat16"
    command += "--optim-args", "error_storage=grad,compress_heads=true", "--memory", "7GiB"
    assert memopt(*command)["ldadamw"]["recommended"]["max_grad_norm"] == 0


@pytest.mark.one_transformers
def test_gradients_are_stored_leaner_only_as_far_as_needed(memopt, tmp_path):  # noqa: F811
    sizes = {"num_hidden_layers": 4, "vocab_size": 32000, "max_position_embeddings": 256}  # 2.1 GiB of weights
    folder = folder_with(tmp_path, LLAMA_3_8B | sizes)
    command = "estimate", folder, "--optim", "apollo", "--memory"

    def advised(*flags):
        return memopt(*command, *flags, "--json")["apollo"].get("recommended")

    assert advised("5GiB")["optim_args"] == "compress_heads=true"
    assert advised("4GiB")["optim_args"] == "compress_heads=true,grad_storage=int8"
    for flags in ([], ["--sequence-length", 256, "--gradient-checkpointing"]):
        arguments = advised("3GiB", *flags)
        assert (arguments["optim_args"], arguments["max_grad_norm"]) == ("compress_heads=true,grad_storage=release", 0)
    # It can neither accumulate nor be sharded.
    assert advised("3GiB", "--sequence-length", 256, "--batch-size", 8, "--gradient-checkpointing") is None
    assert advised("3GiB", "--shards", 2, "--optim-args", "grad_storage=release") is None
    assert "also needs 250.0 MiB for one" in memopt(*command, "3GiB", "--optim-args", "grad_storage=release")


@pytest.mark.one_transformers
def test_the_best_quality_that_fits_is_recommended(memopt, tmp_path):  # noqa: F811
    command = "estimate", folder_with(tmp_path, LLAMA_3_8B), "--optim=column_adafactor", "--memory"

    def advised(*flags):
        rows = memopt(*command, *flags, "--json")
        ((name, row),) = ((name, row) for name, row in rows.items() if "recommended" in row)
        return name, row["recommended"].get("optim_args")

    assert advised("160GiB", "--dtype=fp32") == ("column_adafactor", "density=1")
    assert advised("80GiB") == advised("40GiB") == ("column_adafactor", "density=1")
    assert advised("32GiB") == ("column_adafactor", "density=1,grad_storage=int8")
    assert advised("24GiB") == ("column_adafactor", "density=1,grad_storage=release")
    assert "estimate again with --optim-args grad_storage=int8." in memopt(*command, "24GiB")
    assert advised("24GiB", "--optim-args", "grad_storage=int8") == (
        "column_adafactor",
        "density=0.5,grad_storage=int8",
    )
    assert advised("24GiB", "--optim-args", "grad_storage=dense") == (
        "column_adafactor",
        "density=0.1,grad_storage=dense",
    )


@pytest.mark.one_transformers
@pytest.mark.parametrize(
    ("flags", "name"),
    [([], "adamw"), (["--optim=stream_adafactor"], "stream_adafactor"), (["--optim=adahessian"], "adamw")],
)
def test_adamw_is_recommended_unless_a_smaller_method_was_named(flags, name, memopt, tmp_path):  # noqa: F811
    models.llama().save_pretrained(tmp_path)
    text = memopt("estimate", tmp_path, "--memory=1GiB", *flags)
    assert f"Recommended: {name}," in text
    assert ("does not need memopt" in text) == (name == "adamw")


@pytest.mark.one_transformers
@pytest.mark.parametrize(("batch_size", "step"), [(1, 128), (8, 16)])
def test_the_longest_sequence_fits_and_the_next_does_not(batch_size, step, memopt, tmp_path):  # noqa: F811
    folder = folder_with(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 1, "max_position_embeddings": 2**17})
    command = "estimate", folder, "--optim=adamw", "--json", "--device=cuda", "--memory=24GiB", "--dtype=fp32"
    longest = memopt(*command, "--sequence-length", 16, "--batch-size", batch_size)["adamw"]["longest_sequence"]
    sizer = Sizer(meta_model(str(folder), torch.float32, False), 1)
    peaks = [
        sizer.row("adamw", {}, Workload(batch_size, length, device="cuda")).peak_bytes
        for length in (longest, longest + step)
    ]
    assert peaks[0] <= 0.9 * 24 * 2**30 < peaks[1]


def test_version(memopt, capsys):  # noqa: F811
    with pytest.raises(SystemExit, match="0"):
        memopt("--version")
    assert capsys.readouterr().out == f"memopt {memopt_core.__version__}\n"


@pytest.mark.one_transformers
@pytest.mark.parametrize(("bits", "is_saved_quantised"), [(4, False), (8, False), (4, True)])
def test_a_quantised_row_is_what_its_code_trains(memopt, tmp_path, monkeypatch, bits, is_saved_quantised):  # noqa: F811
    from quantised import load, saved_base

    monkeypatch.chdir(tmp_path)
    folder, row = saved_base(tmp_path / "base"), f"column_adafactor_{bits}bit"
    if is_saved_quantised:
        load(folder, "fp4", skip=["lm_head", "o_proj"]).save_pretrained(folder := tmp_path / "packed")
        text = memopt("estimate", folder, "--memory", "1GiB")
        assert "Recommended: stream_adafactor_4bit," in text
        fitting = {line.split()[0] for line in text.splitlines() if "yes, leaving" in line}
        assert fitting == {"stream_adafactor_4bit", row, "qlora"}
    sizer = Sizer(meta_model(str(folder), None, False), 1)
    (tmp_path / "pasted.py").write_text("\n".join(code(Choice(row, {}, sizer, None))))
    pasted = runpy.run_path("pasted.py")
    model, args = pasted["model"], pasted["args"]
    args.max_steps, args.report_to = 1, []
    (trainer := transformers.Trainer(model, args, train_dataset=models.dataset(4))).train()
    counted, tables = sizer.footprint(row, {}), ("quant_map", "quant_state", "weight_format", "columns")
    assert counted.weight_bytes == sum(
        each.nbytes for key, each in model.state_dict().items() if not any(map(key.__contains__, tables))
    )
    assert counted.grad_bytes == sum(param.nbytes for param in model.parameters() if param.requires_grad)
    assert counted.state_bytes == memopt_core.state_bytes(trainer.optimizer)


@pytest.mark.one_transformers
@pytest.mark.parametrize(
    ("sizes", "memory"),
    [
        ({"num_hidden_layers": 2, "vocab_size": 1000, "max_position_embeddings": 128}, "0.7GiB"),
        pytest.param({"max_position_embeddings": 2048}, "12GiB", marks=pytest.mark.exhaustive),
    ],
)
def test_a_quantised_base_is_recommended_where_bf16_does_not_fit(memopt, tmp_path, sizes, memory):  # noqa: F811
    command = "estimate", folder_with(tmp_path, LLAMA_3_8B | sizes), "--optim=column_adafactor", "--optim=qlora"
    flags = "--sequence-length", sizes["max_position_embeddings"], "--gradient-checkpointing", "--device=cuda"
    rows = memopt(*command, *flags, "--memory", memory, "--json")
    advised = rows["column_adafactor_4bit"]["recommended"]
    assert (advised["optim"], advised["learning_rate"]) == ("column_adafactor", 2e-5)
    for size in ("peak_bytes", "total_bytes"):
        assert rows["column_adafactor_4bit"][size] < rows["qlora"][size]


def test_a_recipe_for_a_gpu_has_bf16_and_the_accumulation_that_was_given(memopt, tmp_path):  # noqa: F811
    models.llama(max_position_embeddings=16).bfloat16().save_pretrained(tmp_path)
    flags = "--optim=stream_adafactor", "--memory=1GiB", "--device=cuda", "--chunked-loss", "--accumulation=4", "--json"
    advised = memopt("estimate", tmp_path, *flags)["stream_adafactor"]["recommended"]
    assert (advised["bf16"], advised["gradient_accumulation_steps"]) == (True, 4)


@pytest.mark.one_transformers
@pytest.mark.parametrize("family", ["falcon", "t5", "bert", "gpt2", "whisper", "mixtral", "gemma3"])
def test_the_quantised_layers_are_those_of_a_loaded_model(family, tmp_path):
    from families import tiny
    from quantised import load

    (saved := tiny(family)).save_pretrained(tmp_path)
    model = meta_model(str(tmp_path), None, False)
    counted = set(Packing(4).layers(model))
    loaded = {name for name, each in load(tmp_path, kind=type(saved)).named_modules() if hasattr(each, "quant_storage")}
    assert {name for name, each in model.named_modules() if each in counted} == loaded


@pytest.mark.one_transformers
@pytest.mark.parametrize(
    ("memory", "row", "dtype"), [("12GiB", "stream_adafactor", "float32"), ("4GiB", "stream_adafactor_4bit", "float16")]
)
def test_a_card_without_bf16_is_given_none(memory, row, dtype, memopt, tmp_path):  # noqa: F811
    command = "estimate", folder_with(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2}), "--json", "--memory", memory
    found = memopt(*command, "--optim", "stream_adafactor", "--autocast", "fp16", "--device", "cuda")[row]
    assert (found["recommended_dtype"], found["recommended"]["fp16"]) == (dtype, True)
    assert "bf16" not in found["recommended"]
