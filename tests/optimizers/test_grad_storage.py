"""`grad_storage`: int8 is near the dense run, release equals it, and what release cannot do is refused."""

import copy
import weakref
from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments
from transformers.pytorch_utils import Conv1D

import memopt_integrations.hf  # noqa: F401
import models
from memopt_core import REGISTRY, OptionError, create_optimizer, wrap_ddp
from memopt_core.distributed.averaging import rank, world_size
from memopt_integrations.accelerate import MemoptCallback
from support import assert_identical, every_backend, randn, through_disk
from workers import refusal, results_of

NAMES = [name for name, entry in REGISTRY.items() if entry.takes("grad_storage")]
COLUMNS = {
    "column_adafactor": {"density": 0.25, "compact_grads": True},
    "column_adafactor, not routed": {"density": 0.25},
    "column_adafactor, whole": {"density": 1, "compact_grads": True},
}
every_method = pytest.mark.parametrize("name", list(dict.fromkeys([*NAMES, *COLUMNS])))
each_store = pytest.mark.parametrize("name", ["apollo", "column_adafactor", "column_adafactor, whole"])


def llama():
    return models.seeded(partial(models.llama, tie_word_embeddings=True))


def start(name, storage, model=None, **options):
    model = llama() if model is None else model
    settings = COLUMNS.get(name, {"rank": 4, "compress_heads": True}) | {"weight_decay": 0.1, "log_every": 1} | options
    return model, create_optimizer(name.partition(",")[0], model, 0.01, grad_storage=storage, **settings)


def trained(model, optimizer, steps=range(3), passes=1, before_step=lambda: None, set_to_none=True):
    for step in steps:
        for index in range(passes):
            model(**models.batch(step * passes + index)).loss.backward()
        before_step()
        optimizer.step()
        model.zero_grad(set_to_none)
    return model.state_dict()


def distance(first, second):
    return float(torch.cat([(first[key].double() - second[key]).ravel() for key in first]).norm())


@every_method
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_release_equals_the_dense_run(name, reentrant):
    def run(storage):
        model, optimizer = start(name, storage)
        if reentrant is not None:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
        weights = trained(model.train(), optimizer, set_to_none=bool(reentrant))
        return weights, {key: value for key, value in optimizer.stats().items() if key.endswith("_norm")}

    torch.testing.assert_close(run("release"), run("dense"), rtol=1e-4, atol=1e-5)


@each_store
@pytest.mark.parametrize("storage", ["int8", "release"])
def test_no_two_dense_gradients_are_alive_at_once(name, storage):
    model, seen, alive = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4))), [], []

    def count(grad):
        alive.append(sum(earlier() is not None for earlier in seen))

    for param in model.parameters():
        param.register_hook(count)
        param.register_post_accumulate_grad_hook(lambda param: seen.append(weakref.ref(param.grad.untyped_storage())))
    _, _optimizer = start(name, storage, model)
    model(randn(2, 16)).sum().backward()
    assert alive == [0, 0, 0, 0]


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_sums_64_micro_batches_without_bias(backend, device, dtype):
    layer = nn.Linear(200, 24, bias=False).to(device, dtype)
    _, _optimizer = start("apollo", "int8", layer, backend=backend)
    grads = (randn(64, 24, 200) + randn(24, 200, seed=1) / 4).to(device, dtype)
    for grad in grads:
        layer.weight.backward(grad)
    exact = grads.float().sum(0)
    error = layer.weight.grad.float() - exact
    assert error.norm() < 0.06 * exact.norm()
    assert abs((error * exact).sum()) < 0.003 * exact.square().sum()


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_int8_step_applies_what_grad_shows(name, dtype):
    (model, optimizer), (twin, dense) = (start(name, kind, llama().to(dtype)) for kind in ("int8", "dense"))

    def step_twin():
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        assert dense.grad_norm().item() == pytest.approx(0.01, rel=1e-3)
        dense.step()

    torch.testing.assert_close(trained(model, optimizer, range(2), 2, step_twin), twin.state_dict(), rtol=0, atol=2e-3)


@every_backend
@pytest.mark.parametrize("density", [0.6, 1])
def test_column_kernels_read_int8_in_every_layout(backend, device, density):
    def layers():
        return nn.ModuleList([nn.Linear(260, 5), Conv1D(140, 9), nn.Conv2d(20, 3, 2)]).to(device)

    (model, optimizer), (twin, dense) = (
        start("column_adafactor", kind, models.seeded(layers), density=density, backend=kernels)
        for kind, kernels in (("int8", backend), ("dense", "torch"))
    )
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        ours.backward(randn(*ours.shape).exp().to(device))
        theirs.grad = ours.grad.clone()
    optimizer.step(), dense.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("storage", ["dense", "int8", "release"])
@pytest.mark.parametrize("density", [0.25, 1])
def test_columns_cost_their_own_products_and_hold_what_they_declare(storage, density):
    model = nn.Sequential(nn.Linear(512, 256, bias=False), nn.Linear(256, 512, bias=False))
    _, optimizer = start("column_adafactor", storage, model, density=density)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(torch.ones(1, 512, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 512 * 256 * (2 + density)
    held = sum(grad.nbytes for grad in optimizer.store.gradients() if storage != "release")
    held += sum(param.grad.contents.values.nbytes for param in model.parameters() if storage == "int8")
    assert held == sum(map(optimizer.store.declared_compact_bytes, optimizer.members()))
    assert held / (2 * 512 * 256 * density) == pytest.approx(
        {"dense": 4, "int8": 1.04, "release": 0}[storage], abs=0.01
    )


@pytest.mark.parametrize("storage", ["dense", "int8"])
def test_a_step_on_every_column_forms_nothing_the_size_of_a_matrix(storage):
    layer, optimizer = start("column_adafactor, whole", storage, nn.Linear(2048, 4096, bias=False))
    layer(torch.ones(2048)).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.clip_grad_norm_(0.1)
        optimizer.step()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= layer.weight.nbytes / 4


def test_a_pass_that_fails_leaves_nothing_behind_after_clearing():
    model, optimizer = start("column_adafactor", "int8")
    hook = model.model.norm.weight.register_hook(lambda _: 1 / 0)  # after the tied head, and before the embedding
    for set_to_none in (True, False):
        with pytest.raises(ZeroDivisionError):
            model(**models.batch(5)).loss.backward()
        model.zero_grad(set_to_none)
    hook.remove()
    assert_identical(trained(model, optimizer), trained(*start("column_adafactor", "int8")))


@pytest.mark.parametrize("storage", ["int8", "release"])
def test_compiled_columns_equal_eager_ones(storage):
    def run(prepare):
        model = models.seeded(lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)))
        model, optimizer = start("column_adafactor", storage, model)
        forward = prepare(model)
        for step in range(2):
            forward(randn(4, 32, seed=step)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(run(partial(torch.compile, backend="aot_eager")), run(lambda model: model))


@each_store
def test_int8_under_loss_scaling_skips_an_overflow(name):
    (model, optimizer), scaler = start(name, "int8"), torch.amp.GradScaler("cpu", init_scale=1024)
    for step, factor in ((0, 1), (7, torch.inf), (1, 1)):
        scaler.scale(model(**models.batch(step)).loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
    assert scaler.get_scale() == 512
    assert_identical(model.state_dict(), trained(*start(name, "int8"), range(2)))


@every_method
@pytest.mark.parametrize("storage", ["int8", "release"])
def test_a_resume_is_exact(name, storage):
    passes, (model, optimizer) = 2 if storage == "int8" else 1, start(name, storage)
    trained(model, optimizer, range(2), passes, set_to_none=False)
    twin, resumed = start(name, storage, copy.deepcopy(model))
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert_identical(trained(twin, resumed, range(2, 4), passes), trained(model, optimizer, range(2, 4), passes))


def test_the_storage_belongs_to_the_run_and_not_to_the_checkpoint():
    (model, optimizer), (_, dense) = start("ldadamw", "int8"), start("ldadamw", "dense")
    trained(model, optimizer, range(1))
    dense.load_state_dict(optimizer.state_dict())
    assert all(group["grad_storage"] == "dense" for group in dense.state_dict()["param_groups"])
    optimizer.set_options(grad_storage="release")
    with pytest.raises(OptionError, match="make a new one"):
        trained(model, optimizer)
    with pytest.raises(OptionError, match="error_storage='int8'"):
        start("dct_adamw", "int8", error_storage="grad")


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        lambda model, optimizer: nn.utils.clip_grad_value_(model.parameters(), 1),
        lambda model, optimizer: optimizer.clip_grad_norm_(1),
        lambda model, optimizer: model(**models.batch(1)).loss.backward(),
        lambda model, optimizer: (optimizer.zero_grad(), model(**models.batch(1)).loss.backward()),
        lambda model, optimizer: ((scaler := torch.amp.GradScaler("cpu")).scale(randn(1)), scaler.step(optimizer)),
        lambda model, optimizer: (optimizer.set_options(lr=0.5), optimizer.step()),
        lambda model, optimizer: (optimizer.zero_grad(), optimizer.step()),
        lambda model, optimizer: (model.lm_head.weight.grad.zero_(), optimizer.step()),
        lambda model, optimizer: (setattr(head := model.lm_head.weight, "grad", 0 * head.detach()), optimizer.step()),
    ],
)
@each_store
def test_release_refuses_what_it_cannot_do(name, misuse):
    model, optimizer = start(name, "release")
    model(**models.batch(0)).loss.backward()
    with pytest.raises((RuntimeError, OptionError), match="grad_storage='int8'"):
        misuse(model, optimizer)


@pytest.mark.parametrize("reentrant", [False, True])
@each_store
def test_release_refuses_to_recompute_with_a_weight_that_has_stepped(name, reentrant):
    layer, _optimizer = start(name, "release", nn.Linear(16, 16))
    inputs = randn(4, 16).requires_grad_()
    hidden = checkpoint(lambda inputs: (inputs @ layer.weight.detach()).tanh(), inputs, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match=r"Reading a weight that has stepped.*grad_storage='int8'"):
        layer(hidden).sum().backward()


@each_store
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_release_waits_with_a_weight_that_has_an_alias(name, alias):
    def run(storage):
        layer, optimizer = start(name, storage, models.seeded(lambda: nn.Linear(16, 16)))
        inputs, weight = randn(4, 16).requires_grad_(), alias(layer.weight)
        layer(checkpoint(lambda inputs: (inputs @ weight).tanh(), inputs, use_reentrant=False)).sum().backward()
        optimizer.step()
        return inputs.grad, layer.weight

    torch.testing.assert_close(run("release"), run("dense"))


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are plain layers")
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_release_frees_the_columns_of_stacked_experts(implementation):
    def run(storage):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
        sizes |= {"vocab_size": models.VOCABULARY, "num_hidden_layers": 1, "num_local_experts": 3}
        config = transformers.MixtralConfig(experts_implementation=implementation, **sizes)
        model, optimizer = start(
            "column_adafactor", storage, models.seeded(lambda: transformers.MixtralForCausalLM(config))
        )
        model(**models.batch(0)).loss.backward()
        kinds = {type(param.grad).__name__ for param in model.parameters() if param.dim() == 3}
        optimizer.step()
        return model.state_dict(), kinds

    (released, kinds), (dense, _) = run("release"), run("dense")
    assert kinds == {"ReleasedGradient"}
    assert_identical(released, dense)


@each_store
def test_release_says_when_no_step_follows(name, caplog):
    model, optimizer = start(name, "release")
    trained(model, optimizer, range(1))
    model(**models.batch(0)).loss.backward()
    assert "no step()" not in caplog.text
    optimizer.zero_grad()
    assert "no step()" in caplog.text
    with pytest.raises(RuntimeError, match="Saving after a backward pass"):
        optimizer.state_dict()


@pytest.mark.parametrize("storage", ["dense", "int8", "release"])
@pytest.mark.parametrize("older", ["ldadamw", "column_adafactor"])
def test_a_newer_optimizer_takes_over(older, storage):
    model, _older = start(older, "release")
    assert_identical(trained(*start("apollo", storage, model)), trained(*start("apollo", storage)))


def with_trainer(name, folder, storage, **arguments):
    settings = {"max_steps": 3, "max_grad_norm": 0, "logging_steps": 1, "report_to": [], "use_cpu": True} | arguments
    options = f"{'density=1' if 'whole' in name else 'rank=4'},grad_storage={storage}"
    args = TrainingArguments(folder, optim=name.partition(",")[0], optim_args=options, **settings)
    trainer = Trainer(llama(), args, train_dataset=models.dataset())
    trainer.train()
    return trainer


@each_store
def test_trainer(name, tmp_path):
    dense, released = (with_trainer(name, tmp_path, storage) for storage in ("dense", "release"))
    released.model(**models.batch(0)).loss.backward()  # after training, this is no step
    torch.testing.assert_close(released.model.state_dict(), dense.model.state_dict())
    for setting in ({"max_grad_norm": 1.0}, {"gradient_accumulation_steps": 2}):
        with pytest.raises(OptionError, match=f"{next(iter(setting))}=.*grad_storage='int8'"):
            with_trainer(name, tmp_path, "release", **setting)
    both = {"max_grad_norm": 0.1, "gradient_accumulation_steps": 2}
    dense, quantised = (
        with_trainer(name, tmp_path, storage, **both).model.state_dict() for storage in ("dense", "int8")
    )
    assert 0 < distance(quantised, dense) < 0.1 * distance(dense, llama().state_dict())


def test_accelerate_refuses_release_with_accumulation():
    callback = MemoptCallback(Accelerator(cpu=True, gradient_accumulation_steps=2))
    with pytest.raises(OptionError, match="gradient_accumulation_steps=2"):
        callback.create_optimizer("apollo", llama(), grad_storage="release")


def on_replicas(folder=None):
    return {name: replicas_of(name) for name in ("apollo", *COLUMNS)}


def replicas_of(name):
    results = {}
    for storage in ("dense", "int8", "release"):
        model, optimizer = start(name, storage)
        wrapped = wrap_ddp(model, optimizer)
        for step in range(3):
            wrapped(**models.batch(step * world_size() + rank())).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        results[storage] = model.state_dict(), len(wrapped.parameters_to_ignore)
    model, _optimizer = start(name, "release")
    results["unwrapped"] = refusal(lambda: model(**models.batch(0)).loss.backward())
    return results


def test_replicas_stay_equal_without_ddps_buckets(tmp_path):
    ranks = results_of(on_replicas, 2, tmp_path)
    assert_identical(*ranks)
    for name, found in ranks[0].items():
        dense = found["dense"][0]
        torch.testing.assert_close(found["release"][0], dense, rtol=1e-4, atol=1e-4, msg=name)
        assert 0 < distance(found["int8"][0], dense) < 0.1 * distance(dense, llama().state_dict()), name
        assert (found["dense"][1] > 0) == (name in ("column_adafactor", "column_adafactor, not routed"))
        assert 0 < found["int8"][1] <= found["release"][1]
        assert "wrap_ddp" in found["unwrapped"]
