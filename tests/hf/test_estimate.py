"""`memopt estimate` and `memopt list`."""

import json
import runpy

import pytest
import torch
import transformers

import models
from memopt_core import REGISTRY, create_optimizer, state_bytes
from memopt_core.options.text import parse_options
from memopt_integrations.cli import main
from memopt_integrations.estimate.peers import PEERS, QUANTISED

LLAMA_3_70B = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip


@pytest.fixture
def memopt(capsys):
    def call(*arguments):
        main(list(map(str, arguments)))
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return call


def folder_with(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (models.gpt2, "float32", {"rank": 2, "m": 4}),
        (models.t5, "float32", {"m": 4, "block_length": 8, "rank": 4, "momentum": 0.9, "track_updates": True}),
        (models.llama, "bfloat16", {"m": 4, "strategy": "global", "rank": 2, "compress_heads": True}),
        (models.bert, "float32", {"m": 4, "k_init": 0.1, "compact_grads": False, "error_storage": "full", "rank": 3}),
    ],
)
def test_it_matches_a_real_run(make, dtype, options, memopt, tmp_path):
    make().save_pretrained(tmp_path)
    text = ",".join(f"{name}={value}" for name, value in options.items())
    estimates = memopt("estimate", tmp_path, "--dtype", dtype, "--optim-args", text, "--json")
    assert list(estimates) == ["adamw", *REGISTRY, *QUANTISED, *PEERS]
    for name in ("adamw", *REGISTRY):
        estimate, model = estimates[name], make().to(getattr(torch, dtype))
        if name == "adamw":
            optimizer = torch.optim.AdamW(model.parameters())
            model(**models.batch(0)).loss.backward()
            gradients = [param.grad for param in model.parameters()]
        else:
            wanted = {"compact_grads": True, "backend": "torch"} | options  # a count of bytes needs no compiling
            own = {key: value for key, value in wanted.items() if REGISTRY[name].takes(key)}
            optimizer = create_optimizer(name, model, **own)
            optimizer.backward(model(**models.batch(0)).loss)
            gradients = list(optimizer.store.gradients())
            if REGISTRY[name].capabilities.streams:  # of the others it keeps only a norm
                gradients = [param.grad for param in model.parameters() if type(param.grad) is torch.Tensor]
        optimizer.step()
        assert [estimate[key] for key in ("weight_bytes", "grad_bytes", "state_bytes")] == [
            sum(param.nbytes for param in model.parameters()),
            sum(grad.nbytes for grad in gradients),
            state_bytes(optimizer),
        ], name


def test_seventy_billion_weights_and_what_fits(memopt, tmp_path):
    folder = folder_with(tmp_path, LLAMA_3_70B)
    methods = "--optim=nanoadam", "--optim=local_adamw"
    whole = memopt("estimate", folder, *methods, "--json", "--memory", "180GB")
    assert whole["adamw"]["weight_bytes"] == 2 * 70_553_706_496
    assert [name for name, each in whole.items() if each["fits"]] == ["nanoadam"]
    sharded = memopt("estimate", folder, *methods, "--json", "--shards", 8)
    assert sharded["nanoadam"]["grad_bytes"] == sharded["nanoadam"]["weight_bytes"] == 2 * 70_553_706_496 // 8
    assert sharded["local_adamw"]["state_bytes"] == whole["local_adamw"]["state_bytes"]
    text = memopt("estimate", folder, "--memory", "80 GiB", "--shards", 8, "--optim", "adahessian")
    assert "Activations come on top" in text
    assert "adahessian is shown unsharded" in text
    assert [line.split()[0] for line in text.splitlines() if "yes, leaving 14.3 GiB" in line] == ["adamw"]


def test_a_configuration_without_architectures_gets_its_usual_head(memopt, tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    assert memopt("estimate", tmp_path, "--optim=adamw").startswith("GPT2LMHeadModel, 46,473,216 weights in float32")
    transformers.WhisperConfig().save_pretrained(tmp_path)
    assert memopt("estimate", tmp_path, "--optim=adamw").startswith("WhisperForConditionalGeneration")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('\ufeff{"model_type": "gpt2"}', [], "BOM"),
        ('{"model_type": "gpt2",\n}', [], "line 2"),
        ('{"model_type": "gpt2", "n_embd": -12}', [], "Cannot build"),
        ('{"model_type": "gpt2"}', ["--shards", 2, "--optim-args", "compact_grads=true"], "FSDP2 reduces dense"),
    ],
)
def test_what_cannot_be_estimated_gets_its_cause(text, flags, message, memopt, tmp_path):
    (tmp_path / "config.json").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        memopt("estimate", tmp_path, *flags)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen2", "num_hidden_layers": 10**8},
        {"model_type": "llava", "vision_config": {"num_hidden_layers": 10**8}},
        {"model_type": "convnext", "depths": [1, 10**8, 1, 1]},
        {"_class_name": "DiTTransformer2DModel", "_diffusers_version": "0.30", "num_layers": 10**8},
    ],
)
def test_an_absurd_depth_is_refused_before_anything_is_built(config, memopt, tmp_path):
    with pytest.raises(SystemExit, match="100,000,000, and memopt builds at most"):
        memopt("estimate", folder_with(tmp_path, config))


def test_a_nested_configuration_gives_one_dtype_and_its_quantiser(memopt, tmp_path):
    text = {"model_type": "llama", "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
    config = {"model_type": "llava", "text_config": text, "vision_config": {"num_hidden_layers": 1, "dtype": "float16"}}
    sizes = [
        memopt("estimate", folder_with(tmp_path, config), "--optim=adamw", "--json", *flags)["adamw"]["weight_bytes"]
        for flags in ([], ["--dtype=bf16"], ["--dtype=fp32"])
    ]
    assert 2 * sizes[0] == 2 * sizes[1] == sizes[2]
    text["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert "This checkpoint is quantised" in memopt("estimate", folder_with(tmp_path, config), "--optim=adamw")


@pytest.mark.one_transformers
def test_a_diffusers_pipeline_is_sized_by_its_denoiser(memopt, tmp_path):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 2, "sample_size": 8}
    diffusers.DiTTransformer2DModel(**sizes).save_pretrained(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text("{}")
    rows = memopt("estimate", tmp_path, "--json", "--dtype=bf16")
    memory = rows["adamw"]["total_bytes"] // 3
    text = memopt(
        "estimate", tmp_path, "--memory", f"{memory / 2**20:.1f}MiB", "--optim", "column_adafactor", "--optim", "lora"
    )
    (tmp_path / "pasted.py").write_text(text[text.index("import diffusers") :])
    pasted = runpy.run_path(str(tmp_path / "pasted.py"))
    assert pasted["optimizer"].method == "column_adafactor"
    assert sum(param.nbytes for param in pasted["model"].parameters()) == rows["adamw"]["weight_bytes"]
    with pytest.raises(SystemExit, match="without activations"):
        memopt("estimate", tmp_path, "--batch-size", 2)


def test_a_models_own_code_runs_only_when_asked(memopt, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder_with(tmp_path, {"model_type": "gpt2", "auto_map": own, "n_layer": 1, "architectures": ["Model"]})
    assert memopt("estimate", tmp_path, "--optim=adamw").startswith("GPT2LMHeadModel")
    folder_with(tmp_path, {"model_type": "own", "auto_map": own, "n_layer": 1})
    with pytest.raises(SystemExit, match="add --trust-remote-code"):
        memopt("estimate", tmp_path)
    assert not (tmp_path / "ran").exists()
    assert memopt("estimate", tmp_path, "--optim=adamw", "--trust-remote-code").startswith("Model,")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--optim-args", "rnak=8"], "Did you mean 'rank'"),
        (["--optim", "nanoadam", "--optim-args", "rank=8"], "no option of nanoadam"),
        (["--optim-args", "k_init=2"], "k_init must be"),
        (["--optim", "nanadam"], "Did you mean 'nanoadam'"),
        (["--memory", "24"], "such as 24GiB"),
        (["--shards", "0"], "at least 1"),
        ([], "has no config.json"),
    ],
)
@pytest.mark.one_transformers
def test_a_mistake_gets_its_cause(flags, message, memopt, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        memopt("estimate", tmp_path, *flags)
    assert message in str(stop.value) + capsys.readouterr().err


@pytest.mark.parametrize("name", REGISTRY)
@pytest.mark.one_transformers
def test_list_shows_each_default_as_optim_args_takes_it(name, memopt):
    entry, text = REGISTRY[name], memopt("list", name)
    assert f"{name}: {entry.purpose}" in text
    assert f"{name}: {entry.purpose}" in memopt("list")
    shown = [line.split()[0] for line in text.splitlines() if line.startswith("  ")]
    assert entry.schema.validated(parse_options(entry.schema, ",".join(shown))) == entry.schema(
        **entry.options_for(None, {})
    )
    assert {option.partition("=")[0] for option in shown} == set(entry.schema.specs())


def test_a_reference_counts_as_what_it_holds(memopt, tmp_path):
    models.llama(hidden_size=160, intermediate_size=320).save_pretrained(tmp_path)
    alone, beside = (memopt("estimate", tmp_path, "--json", *flags) for flags in ([], ["--reference"]))
    growth = {name: beside[name]["weight_bytes"] / alone[name]["weight_bytes"] for name in alone}
    assert growth["column_adafactor"] == pytest.approx(1.05, abs=0.005)
    assert [growth[name] for name in ("adamw", "stream_adafactor", "lora", "column_adafactor_4bit")] == [2, 2, 1, 1]
