"""Accelerate's real FSDP2 code under Trainer and `MemoptCallback`, on CPU processes."""

import os
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import models
from memopt_core import REGISTRY, OptionError
from memopt_core.distributed.averaging import rank, world_size
from memopt_integrations._hf import accelerator as glue
from memopt_integrations.accelerate import MemoptCallback
from support import assert_identical, one_of_each_kind, share_of, small_options
from trainers import InOrderTrainer, arguments, logged, trained
from workers import results_of

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="4.57 cannot resume on several CPU processes")

NAMES = [name for name, entry in REGISTRY.items() if entry.capabilities.shards]
KINDS = ["FULL_STATE_DICT", "SHARDED_STATE_DICT"]


def allow_fsdp_on_the_cpu():
    """Accelerate turns it on only for accelerators."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **keywords):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp
    os.environ["ACCELERATE_USE_CPU"] = "true"


def reset():
    AcceleratorState._reset_state()
    PartialState._shared_state and PartialState._shared_state.update(distributed_type=DistributedType.MULTI_CPU)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def new_model():
    return models.seeded(models.llama, num_hidden_layers=1, intermediate_size=25)


def whole(model):
    assert all(isinstance(param, DTensor) for param in model.parameters()) == (world_size() > 1)
    return [(param.full_tensor() if world_size() > 1 else param).detach() for param in model.parameters()]


def options_of(name):
    """Dense enough not to depend on where the shards end."""
    wanted = {"k_init": 1, "eps": 1e-2, "error_storage": "full"}
    return {key: value for key, value in wanted.items() if REGISTRY[name].takes(key)}


def under_trainer(name, kind, folder, resume=None):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "max_grad_norm": 0.1}
    settings |= {"per_device_train_batch_size": 4 // world_size()}
    if world_size() > 1:
        reset()
        settings |= {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
    trainer = trained(arguments(folder, name, options_of(name), **settings), new_model(), resume, kind=InOrderTrainer)
    return whole(trainer.model), logged(trainer, "grad_norm")


def under_callback(name, kind, folder, resume=False, mesh=None, **options):
    plugin = None
    if world_size() > 1:
        reset()
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator, model = Accelerator(cpu=True, fsdp_plugin=plugin), new_model()
    if mesh:
        accelerator.state.device_mesh = init_device_mesh("cpu", mesh, mesh_dim_names=("dp_replicate", "dp_shard_cp"))
        accelerator.state.parallelism_config = ParallelismConfig(dp_replicate_size=mesh[0], dp_shard_size=mesh[1])
    options = small_options(name, **options_of(name) | options)
    optimizer = MemoptCallback(accelerator).create_optimizer(name, model, **options)
    model, optimizer = accelerator.prepare(model, optimizer)
    assert not mesh or next(model.parameters()).device_mesh.shape == mesh
    resume and accelerator.load_state(str(folder))
    for step in range(2 * resume, 4):
        ids = models.batch(step)["input_ids"][rank() :: world_size()]
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        step == 1 and accelerator.save_state(str(folder))
    return whole(model)


def on_two_ranks(folder):
    allow_fsdp_on_the_cpu()
    results = {}
    for name in NAMES:
        for kind in share_of(name, KINDS, NAMES):
            here = folder / name / kind
            unbroken, norms = under_trainer(name, kind, here)
            resumed, _ = under_trainer(name, kind, here / "again", str(here / "checkpoint-2"))
            by_callback = [under_callback(name, kind, here / "callback", resume) for resume in (False, True)]
            results[name, kind] = unbroken, resumed, norms, by_callback
    layouts = [{"exclude_layers": "mlp"}, {}]  # as if the defaults had changed in between
    results["layout"] = [
        under_callback("nanoadam", KINDS[1], folder / "layout", resume, **layouts[resume]) for resume in (False, True)
    ]
    return results


def test_two_shards(tmp_path):
    results = results_of(on_two_ranks, 2, tmp_path)[0]
    assert_identical(*results.pop("layout"))
    for (name, _), (unbroken, resumed, norms, by_callback) in results.items():
        assert_identical(resumed, unbroken)
        assert_identical(*by_callback)
        torch.testing.assert_close((unbroken, norms), under_trainer(name, None, tmp_path), rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(by_callback[0], under_callback(name, None, tmp_path), rtol=1e-3, atol=1e-4)


def on_four_ranks(folder):
    allow_fsdp_on_the_cpu()
    return {
        name: [under_callback(name, KINDS[place % 2], folder / name, resume, (2, 2)) for resume in (False, True)]
        for place, name in enumerate(one_of_each_kind(NAMES))
    }


def test_two_replicas_of_two_shards(tmp_path):
    first, *others = results_of(on_four_ranks, 4, tmp_path)
    assert_identical(others, [first] * 3)
    for name, (unbroken, resumed) in first.items():
        assert_identical(resumed, unbroken)
        torch.testing.assert_close(unbroken, under_callback(name, None, tmp_path), rtol=1e-3, atol=1e-4)


def test_an_accelerate_that_drops_the_state_is_refused(monkeypatch):
    monkeypatch.setattr(glue, "version", lambda _: "1.12.0")
    sharding = SimpleNamespace(distributed_type=DistributedType.FSDP, is_fsdp2=True)
    with pytest.raises(OptionError, match=r"accelerate>=1\.13"):
        MemoptCallback(sharding).create_optimizer("ldadamw", new_model())
