"""Under Accelerate's FSDP2: compact gradients, bf16 weights, and Trainer's checkpoints on other numbers of ranks."""

import gc
import weakref

import pytest
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin

import models
from memopt_core import REGISTRY, OptionError
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.distributed.shards import local
from memopt_core.gradients.entries import CompactGradient
from memopt_integrations.accelerate import MemoptCallback
from test_fsdp2 import KINDS, allow_fsdp_on_the_cpu, reset, whole
from trainers import InOrderTrainer, arguments, new_trainer
from workers import refusal, results_of

pytestmark = [
    pytest.mark.skipif(transformers.__version__ < "5", reason="4.57 cannot resume on several CPU processes"),
    pytest.mark.filterwarnings("ignore:.*single process"),
]

FULL, SHARDED = KINDS
NAMES = [name for name, entry in REGISTRY.items() if entry.capabilities.shards and not entry.takes("k_init")]
# The column methods take both ways, and the others take turns.
SAVED = [
    (name, kind) for place, name in enumerate(NAMES) for kind in (KINDS if "column" in name else [KINDS[place % 2]])
]


def new_model():
    return models.seeded(models.llama, num_hidden_layers=1, intermediate_size=25, tie_word_embeddings=True)


class Spy(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        weight = model.get_input_embeddings().weight
        self.seen = type(local(weight.grad)) is CompactGradient, weight.dtype


def run(name, kind, folder, resume=None, model=None, options=None, **settings):
    settings = {"max_steps": 3, "save_strategy": "no" if resume else "steps", "save_steps": 2} | settings
    settings |= {"per_device_train_batch_size": 6 // world_size(), "gradient_accumulation_steps": 2}
    if world_size() > 1:
        reset()
        settings |= {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
    wanted = {"eps": 1e-2, "error_storage": "full", "backend": "torch"}
    options = {key: value for key, value in wanted.items() if REGISTRY[name].takes(key)} | (options or {})
    args, spy = arguments(folder, name, options, max_grad_norm=0.1, **settings), Spy()
    trainer = new_trainer(args, model or new_model(), InOrderTrainer, callbacks=[spy])
    trainer.train_dataset = models.dataset(36)
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-2"))
    return whole(trainer.model), spy.seen


def under_callback(keep_bf16):
    reset()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16", fsdp_plugin=plugin), new_model().bfloat16()
    plugin.set_mixed_precision("bf16")
    unsharded = weakref.ref(model.lm_head.weight)
    optimizer = MemoptCallback(accelerator).create_optimizer("column_adam", model, lr=1e-3, keep_bf16=keep_bf16)
    model, optimizer = accelerator.prepare(model, optimizer)
    gc.collect()
    accelerator.backward(model(**models.batch(rank())).loss)
    weight = model.lm_head.weight
    seen = type(local(weight.grad)) is CompactGradient, weight.dtype, unsharded() is None
    before = weight.full_tensor()
    optimizer.step()
    return *seen, int((weight.full_tensor() != before).any(0).sum())


def on_two_ranks(folder):
    allow_fsdp_on_the_cpu()
    results = {case: run(*case, folder.joinpath(*case)) for case in SAVED}
    results["from one"] = run("column_adam", SHARDED, folder / "again", folder / "column_adam")
    results["other kind"] = run("column_adam", FULL, folder / "again", folder / "column_adam" / SHARDED)
    run("nanoadam", FULL, folder / "nanoadam", max_steps=2)

    def in_bf16(options=None, resume=None):
        return run("column_adam", FULL, folder / "bf16", resume, new_model().bfloat16(), options, bf16=True)[1]

    results["bf16"] = [in_bf16(), in_bf16({"keep_bf16": False}), in_bf16(resume=folder / "bf16")]
    results["callback"] = [under_callback(keep_bf16) for keep_bf16 in (False, None)]
    return results


def on_three_ranks(folder):
    allow_fsdp_on_the_cpu()
    results = {case: run(*case, folder / "again", folder.joinpath(*case)) for case in SAVED}
    return results | {"nanoadam": refusal(lambda: run("nanoadam", FULL, folder / "again", folder / "nanoadam"))}


def test_from_one_process_to_several_and_back(tmp_path):
    expected = {name: run(name, None, tmp_path / name)[0] for name in NAMES}
    on_two, on_three = results_of(on_two_ranks, 2, tmp_path)[0], results_of(on_three_ranks, 3, tmp_path)

    def check(name, result):
        torch.testing.assert_close(result[0], expected[name], rtol=1e-3, atol=2e-5, msg=lambda text: f"{name}: {text}")
        assert result[1][0] == name.startswith("column_")

    for case in SAVED:
        for result in (on_two[case], on_three[0][case], run(*case, tmp_path / "again", tmp_path.joinpath(*case))):
            check(case[0], result)
    check("column_adam", on_two["from one"])
    check("column_adam", on_two["other kind"])
    assert all("saved in 2 shards, and now has 3" in result["nanoadam"] for result in on_three)
    assert on_two["bf16"] == [(True, torch.bfloat16), (True, torch.float32), (True, torch.float32)]
    assert on_two["callback"] == [(True, torch.float32, True, 1), (True, torch.bfloat16, True, 1)]


@pytest.mark.parametrize("form", ["keep_bf16={}".format, lambda value: {"keep_bf16": value}], ids=["text", "mapping"])
@pytest.mark.parametrize(("value", "message"), [(True, "is torch.float32"), ("maybe", "true or false")])
def test_keeping_bf16_needs_bf16(form, value, message):
    with pytest.raises(OptionError, match=message):
        MemoptCallback(Accelerator(cpu=True)).create_optimizer("column_adam", new_model(), form(value))
