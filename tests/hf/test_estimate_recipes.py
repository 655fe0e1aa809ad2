"""A printed recipe, run as it stands, stays within the figure that is printed beside it."""

import contextlib
import gc
import io
import runpy
import weakref

import pytest
import torch
import transformers
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import models
from memopt_core.distributed.averaging import rank
from memopt_core.distributed.shards import local
from memopt_integrations.base.model import meta_model
from memopt_integrations.estimate.advice import needed_bytes
from memopt_integrations.estimate.recipe import Choice, code
from memopt_integrations.estimate.rows import Sizer
from memopt_integrations.estimate.trace import Workload
from test_fsdp2 import allow_fsdp_on_the_cpu, reset
from workers import results_of

pytestmark = pytest.mark.one_transformers

LENGTH, WORDS = 64, 2048


class LiveMemory(TorchDispatchMode, transformers.TrainerCallback):
    """The most bytes of tensors that were alive after any operation of training. FSDP2 resizes storages in place."""

    def __init__(self, model):
        super().__init__()
        self.peak, self.storages = 0, weakref.WeakSet(param.untyped_storage() for param in model.parameters())

    def on_train_begin(self, *_, **__):
        gc.collect()  # the estimate's own traces
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not {torch.Tensor, torch.nn.Parameter, FakeTensor}.issuperset(types):
            return NotImplemented
        result = operation(*args, **kwargs or {})
        made = [each.untyped_storage() for each in tree_leaves(result) if type(each) is torch.Tensor and each.is_cpu]
        self.storages.update(made)
        if any(storage.nbytes() > 2**15 for storage in made) and not operation.is_view:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def save_model(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": WORDS}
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
    with LiveMemory(model) as memory, contextlib.redirect_stdout(io.StringIO()):
        trainer.add_callback(memory)
        trainer.train()
    assert all(local(param).dtype == torch.bfloat16 for param in model.parameters())
    return memory.peak / needed_bytes(choice)


@pytest.mark.parametrize(
    ("name", "options", "accumulation"),
    [
        pytest.param("adamw", {}, 2, marks=pytest.mark.exhaustive),
        ("column_adafactor", {"density": 1, "grad_storage": "release"}, 1),
        ("column_adafactor", {"density": 1, "grad_storage": "int8"}, 2),
        pytest.param("column_adafactor", {"density": 0.25}, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_on_one_device(name, options, accumulation, tmp_path):
    save_model(tmp_path)
    assert 0.9 < measured_over_printed(tmp_path, name, options, Workload(2, LENGTH, True), accumulation) < 1.05


@pytest.mark.parametrize("name", [pytest.param("adamw", marks=pytest.mark.exhaustive), "column_adafactor"])
def test_with_trls_chunked_loss(name, tmp_path, model_folder):
    save_model(tmp_path)
    workload, tokenizer = (
        Workload(4, LENGTH, chunked_loss=True),
        transformers.AutoTokenizer.from_pretrained(model_folder),
    )
    assert 0.8 < measured_over_printed(tmp_path, name, {}, workload, tokenizer=tokenizer) < 1.05


SHARDED = [("adamw", {}), ("column_adafactor", {}), ("column_adafactor", {"density": 1})]


def on_each_shard(folder, *cases):
    allow_fsdp_on_the_cpu()
    ratios = {}
    for name, options in (SHARDED[int(case)] for case in cases):
        reset()
        workload = Workload(1, LENGTH, True, torch.bfloat16)
        ratios[f"{name} {options}"] = measured_over_printed(folder, name, options, workload, accumulation=2, shards=2)
    return ratios


@pytest.mark.parametrize("cases", [(0, 1), pytest.param((2,), marks=pytest.mark.exhaustive)], ids=str)
def test_under_fsdp2(cases, tmp_path):
    save_model(tmp_path)
    for ratios in results_of(on_each_shard, 2, tmp_path, *cases):
        assert all(0.5 < ratio < 1.05 for ratio in ratios.values()), ratios
