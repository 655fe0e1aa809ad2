"""A printed recipe, run as it stands, stays within the figure that is printed beside it."""

import contextlib
import gc
import io
import runpy

import pytest
import torch
import transformers

import models
from memopt_core.distributed.averaging import rank
from memopt_core.distributed.shards import local
from memopt_integrations._meta.model import meta_model
from memopt_integrations._sizing.advice import needed_bytes
from memopt_integrations._sizing.recipe import Choice, code
from memopt_integrations._sizing.rows import Sizer
from memopt_integrations._sizing.workload import Workload
from test_estimate_peaks import allocated_peak
from test_fsdp2 import allow_fsdp_on_the_cpu, reset
from workers import results_of

pytestmark = pytest.mark.one_transformers

LENGTH, WORDS = 64, 2048


def save_model(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "vocab_size": WORDS}
    models.llama(**sizes, max_position_embeddings=LENGTH, use_cache=False).bfloat16().save_pretrained(folder)


def measured_over_printed(folder, name, options, workload, accumulation=1, shards=1, tokenizer=None):
    choice = Choice(name, options, Sizer(meta_model(str(folder), None, False), shards), workload, accumulation)
    (script := folder / f"pasted_{rank()}.py").write_text("\n".join(code(choice)))
    pasted = runpy.run_path(str(script))
    model, args = pasted["model"], pasted["args"]
    args.max_steps, args.report_to, args.save_strategy, args.output_dir = 2, [], "no", str(folder / "run")
    rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(3, WORDS, (32, LENGTH)).tolist()]
    if workload.chunked_loss:
        import datasets

        trainer = pasted["trl"].SFTTrainer(model, args, None, datasets.Dataset.from_list(rows), None, tokenizer)
    else:
        trainer = transformers.Trainer(model, args, train_dataset=rows)
    weights = sum(param.nbytes for param in model.parameters()) if shards == 1 else 0  # shards are made in `train()`
    with contextlib.redirect_stdout(io.StringIO()):
        peak = allocated_peak(trainer.train)
    assert all(local(param).dtype == torch.bfloat16 for param in model.parameters())
    return (weights + peak) / needed_bytes(choice)


@pytest.mark.parametrize(
    ("name", "options", "accumulation"),
    [
        ("adamw", {}, 2),
        ("column_adafactor", {"density": 1, "grad_storage": "release"}, 1),
        ("column_adafactor", {"density": 1, "grad_storage": "int8"}, 2),
        ("column_adafactor", {"density": 0.25}, 2),
    ],
)
def test_on_one_device(name, options, accumulation, tmp_path):
    save_model(tmp_path)
    assert 0.7 < measured_over_printed(tmp_path, name, options, Workload(2, LENGTH, True), accumulation) < 1.05


@pytest.mark.parametrize("name", ["adamw", "column_adafactor"])
def test_with_trls_chunked_loss(name, tmp_path, model_folder):
    save_model(tmp_path)
    workload, tokenizer = (
        Workload(4, LENGTH, chunked_loss=True),
        transformers.AutoTokenizer.from_pretrained(model_folder),
    )
    assert 0.8 < measured_over_printed(tmp_path, name, {}, workload, tokenizer=tokenizer) < 1.05


def on_each_shard(folder):
    allow_fsdp_on_the_cpu()
    ratios = {}
    for name, options in (("adamw", {}), ("column_adafactor", {}), ("column_adafactor", {"density": 1})):
        reset()
        gc.collect()  # or the last run would be freed during this one
        workload = Workload(1, LENGTH, True, torch.bfloat16)
        ratios[f"{name} {options}"] = measured_over_printed(folder, name, options, workload, accumulation=2, shards=2)
    return ratios


def test_under_fsdp2(tmp_path):
    save_model(tmp_path)
    for ratios in results_of(on_each_shard, 2, tmp_path):
        assert all(0.5 < ratio < 1.05 for ratio in ratios.values()), ratios
