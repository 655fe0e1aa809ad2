"""Real Lightning and Fabric, on one process and under DDP, against a plain loop on one process."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

import models
from memopt_core import REGISTRY, OptionError, create_optimizer
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.gradients.entries import CompactGradient
from memopt_integrations.lightning import MemoptCallback, setup_fabric
from support import accumulating, assert_identical, randn, small_options
from workers import refusal, results_of

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

STEPS, PASSES, MAX_NORM = 4, 2, 0.1
REPLICATED = [name for name, entry in REGISTRY.items() if not entry.local]


class Module(lightning.LightningModule):
    def __init__(self, name, manual=False, **options):
        super().__init__()
        self.layers = models.seeded(lambda: nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)))
        self.method, self.automatic_optimization = name, not manual
        exact = {"error_storage": "full"} if REGISTRY[name].takes("error_storage") else {}
        self.options = small_options(name, **{"backend": "torch"} | exact | options)
        if not REGISTRY[name].takes("backend"):
            del self.options["backend"]

    def forward(self, inputs):
        return (self.layers(inputs) - inputs.flip(1)).square().mean()

    def configure_optimizers(self):
        return create_optimizer(self.method, self, **self.options)

    def training_step(self, batch, index):
        if self.automatic_optimization:
            return self(batch)
        self.manual_backward(self(batch) / PASSES)
        if index % PASSES == PASSES - 1:
            self.clip_gradients(optimizer := self.optimizers(), MAX_NORM, "norm")
            optimizer.step()
            optimizer.zero_grad()
        return None

    def on_after_backward(self):
        self.is_compact = type(self.layers[0].weight.grad) is CompactGradient

    def weights(self):
        return [param.detach() for param in self.parameters()]


def batches(steps=range(STEPS)):
    return [randn(4, 8, seed=PASSES * step + each)[rank() :: world_size()] for step in steps for each in range(PASSES)]


def plain_loop(name, autocast=None):
    module = Module(name, **accumulating(name, PASSES))
    optimizer = module.configure_optimizers()
    for step in range(STEPS):
        for batch in batches([step]):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = module(batch)
            optimizer.backward(loss / PASSES)
        if REGISTRY[name].capabilities.compact:  # by the selected entries, as torch's is with compact gradients
            optimizer.clip_grad_norm_(MAX_NORM)
        else:
            nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return module.weights()


class StartedOutside(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self):
        """It would unset WORLD_SIZE, which later runs in this process need."""


def devices(plugins=()):
    several = {"strategy": "ddp", "plugins": [StartedOutside(), *plugins]}
    return {"accelerator": "cpu", "devices": world_size()} | (
        several if world_size() > 1 else {"plugins": list(plugins)}
    )


def fit(module, folder, resume=None, callback=True, plugins=(), **settings):
    if module.automatic_optimization:
        settings = {"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": PASSES} | settings
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)]
    callbacks += [MemoptCallback()] if callback else []
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=callbacks, **devices(plugins) | quiet | settings)
    trainer.fit(module, iter(batches(range(2 if resume else 0, STEPS))), ckpt_path=resume)
    return module.weights(), module.is_compact


class OverQuantised(Module):
    def __init__(self):
        super().__init__("column_adafactor")
        bitsandbytes = pytest.importorskip("bitsandbytes")
        sides = (8, 64), (64, 8)
        self.layers = models.seeded(lambda: nn.Sequential(*(bitsandbytes.nn.Linear4bit(*each) for each in sides))).to(
            "cpu"
        )

    def weights(self):
        return [layer.column_delta.weight.detach() for layer in self.layers]


def test_a_quantised_base_trains_and_resumes(tmp_path):
    changes, _ = fit(OverQuantised(), tmp_path)
    assert all(change.all() for change in changes)
    assert_identical(fit(OverQuantised(), tmp_path / "resumed", tmp_path / "step=2.ckpt")[0], changes)


def under_fabric(name, folder, resume=False, **settings):
    fabric, module = lightning.Fabric(**devices() | settings), Module(name, **accumulating(name, PASSES))
    fabric.launch()
    model, optimizer = setup_fabric(fabric, module, module.configure_optimizers())
    state = {"model": model, "optimizer": optimizer}
    resume and fabric.load(folder / "fabric.pt", state)
    for step in range(2 * resume, STEPS):
        for number, batch in enumerate(batches([step])):
            with fabric.no_backward_sync(model, enabled=number < PASSES - 1):
                fabric.backward(model(batch) / PASSES)
        module.on_after_backward()
        fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        step == 1 and fabric.save(folder / "fabric.pt", state)
    return module.weights(), module.is_compact


def every_way(folder, name):
    folder /= name
    return {
        "trainer": fit(Module(name), folder),
        "resumed": fit(Module(name), folder / "again", folder / "step=2.ckpt"),
        "manual": fit(Module(name, manual=True, **accumulating(name, PASSES)), folder / "manual"),
        "fabric": under_fabric(name, folder),
        "fabric resumed": under_fabric(name, folder, resume=True),
    }


def in_lower_precision(folder):
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    return [
        (torch.bfloat16, fit(Module("column_adam"), folder / "bf16", precision="bf16-mixed")),
        (torch.bfloat16, under_fabric("column_adam", folder, precision="bf16-mixed")),
        (torch.float16, fit(Module("column_adam"), folder / "fp16", plugins=[scaling])),
    ]


def with_freed_gradients(folder):
    """By Lightning, and by a plain loop on all of each batch."""
    results = []
    for storage in ("int8", "release") if world_size() == 1 else ("int8",):
        module, alone = (Module("apollo", grad_storage=each) for each in (storage, "dense"))
        weights, _ = fit(module, folder / storage, gradient_clip_val=None, accumulate_grad_batches=1)
        optimizer = alone.configure_optimizers()
        for step in range(STEPS):
            alone(randn(4, 8, seed=step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((weights, alone.weights()))
    return results


def check(name, results):
    expected, can = plain_loop(name), REGISTRY[name].capabilities
    assert_identical(results["resumed"], results["trainer"])
    assert_identical(results["fabric resumed"], results["fabric"])
    for way, (weights, is_compact) in results.items():
        assert is_compact == (can.compact and not can.streams), (name, way)
        torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-5, msg=f"{name}, {way}")


def check_precision(results):
    def moves(weights):
        return torch.cat(
            [(now - then).flatten() for now, then in zip(weights, Module("column_adam").weights(), strict=True)]
        )

    for dtype, (weights, is_compact) in results:
        expected = moves(plain_loop("column_adam", dtype))
        assert is_compact
        assert (moves(weights) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", REGISTRY)
def test_one_device(name, tmp_path):
    check(name, every_way(tmp_path, name))


def test_lower_precision(tmp_path):
    check_precision(in_lower_precision(tmp_path))


def test_freed_gradients(tmp_path):
    int8, released = with_freed_gradients(tmp_path)
    torch.testing.assert_close(*int8, rtol=0, atol=6e-3)
    torch.testing.assert_close(*released)
    with pytest.raises(OptionError, match="accumulate_grad_batches=2"):
        fit(Module("apollo", grad_storage="release"), tmp_path, gradient_clip_val=None)


def on_each_rank(folder):
    return {name: every_way(folder, name) for name in REPLICATED} | {
        "precision": in_lower_precision(folder),
        "int8": with_freed_gradients(folder)[0],
        "local": refusal(lambda: fit(Module("local_sgd"), folder)),
        "no callback": refusal(lambda: fit(Module("nanoadam", compact_grads=True), folder, callback=False)),
    }


def test_ddp(tmp_path):
    first, second = results_of(on_each_rank, 2, tmp_path)
    assert_identical(first, second)
    for name in REPLICATED:
        check(name, first[name])
    check_precision(first["precision"])
    torch.testing.assert_close(*first["int8"], rtol=0, atol=6e-3)
    assert "would validate and save one process's" in first["local"]
    assert "memopt_integrations.lightning" in first["no callback"]


def test_stats_reach_the_logger_and_the_module_is_left_as_it_was(tmp_path):
    fit(module := Module("column_adam", log_every=2), tmp_path, logger=CSVLogger(tmp_path, "", ""))
    assert "density" in (tmp_path / "metrics.csv").read_text()
    assert not module.layers[0]._forward_pre_hooks


def test_optimizers_that_are_made_again_in_mid_run_are_used(tmp_path):
    module, seen = Module("column_adam"), []

    def again():
        module.trainer.strategy.setup_optimizers(module.trainer)
        seen.append(module.trainer.optimizers[0])

    module.on_train_start = module.on_train_end = again
    assert fit(module, tmp_path)[1]
    assert [optimizer.steps_taken for optimizer in seen] == [STEPS, 0]


def test_the_packages_other_name(tmp_path):
    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = nn.ModuleDict({"layers": Module("column_adafactor").layers})

        def training_step(self, batch, index):
            self.is_compact = type(self.inner.layers[0].weight.grad) is CompactGradient
            return (self.inner.layers(batch) - batch.flip(1)).square().mean()

        def configure_optimizers(self):
            return create_optimizer("column_adafactor", self, **Module("column_adafactor").options)

    settings = {"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": PASSES, "enable_checkpointing": False}
    trainer = pytorch_lightning.Trainer(
        accelerator="cpu", logger=False, callbacks=[MemoptCallback()], max_steps=STEPS, **settings
    )
    trainer.fit(module := Older(), iter(batches()))
    assert module.is_compact
    torch.testing.assert_close([param.detach() for param in module.parameters()], plain_loop("column_adafactor"))


@pytest.mark.parametrize("fails", [False, True])
def test_no_gradient_is_left_for_the_move_to_the_cpu_to_make_dense(fails, tmp_path):
    module, left = Module("column_adafactor", compact_grads=True), []
    module.cpu = lambda: left.extend(param.grad for param in module.parameters())
    module.on_before_optimizer_step = lambda optimizer: 1 / (not fails)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        fit(module, tmp_path)
    assert left == [None] * 4


def test_refusals(tmp_path):
    with pytest.raises(OptionError, match=r"gradient_clip_val=0\.1 cannot be right"):
        fit(Module("ldadamw", error_storage="grad"), tmp_path)
    with pytest.raises(OptionError, match="ModelParallelStrategy"):
        MemoptCallback().setup(SimpleNamespace(strategy=ModelParallelStrategy()), Module("ldadamw"), "fit")
    module, fabric = Module("adahessian"), lightning.Fabric(accelerator="cpu")
    with pytest.raises(OptionError, match="only optimizer"):
        setup_fabric(fabric, module, module.configure_optimizers(), torch.optim.SGD(module.parameters()))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters())
    with pytest.raises(OptionError, match="none of memopt's"):
        fit(module, tmp_path)
