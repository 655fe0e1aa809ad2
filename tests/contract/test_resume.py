import copy

import pytest
import torch

from harness import SHAPES, as_parameters, snapshot, train
from memopt_core import REGISTRY, CheckpointError, state_bytes
from support import assert_identical, every_dtype, small_options, through_disk


@every_dtype
def test_resume_is_exact_from_every_step(method, dtype):
    params, optimizer = method.start(dtype=dtype, weight_decay=0.1)
    stops = []
    for step in range(5):
        stops.append((snapshot(params), through_disk(optimizer.state_dict())))
        final = train(params, optimizer, [step])
    interpreted = method.options.get("backend") == "triton" and method.device == "cpu"
    for step, (weights, saved) in list(enumerate(stops))[:: 4 if interpreted else 1]:
        resumed_params = as_parameters(weights)
        resumed = method.build(resumed_params, weight_decay=0.1)
        resumed.load_state_dict(saved)
        assert_identical(resumed.state_dict(), saved)
        assert_identical(train(resumed_params, resumed, range(step, 5)), final)
        assert_identical(resumed.state_dict(), optimizer.state_dict())
        assert state_bytes(resumed) == state_bytes(optimizer)


def test_checkpoints_move_between_back_ends(method):
    if "backend" not in method.options:
        pytest.skip("this variant names no back end")
    params, optimizer = method.start(backend="torch")
    moved_params = as_parameters(train(params, optimizer, 2))
    moved = method.build(moved_params)
    moved.load_state_dict(through_disk(optimizer.state_dict()))
    assert moved.param_groups[0]["backend"] == method.options["backend"]
    expected = train(params, optimizer, range(2, 5))
    torch.testing.assert_close(train(moved_params, moved, range(2, 5)), expected, rtol=1e-4, atol=1e-5)


def test_a_load_shares_no_tensor_with_its_source(auto):
    params, optimizer = auto.start()
    other_params = as_parameters(train(params, optimizer, 1))
    other, saved = auto.build(other_params), copy.deepcopy(optimizer.state_dict())
    other.load_state_dict(optimizer.state_dict())
    train(other_params, other, 1)
    assert_identical(optimizer.state_dict(), saved)


def _stepped(auto, shapes):
    params, optimizer = auto.start(shapes)
    train(params, optimizer, 1)
    return optimizer.state_dict()


def _edited(auto, edit):
    saved = _stepped(auto, SHAPES)
    edit(saved)
    return saved


def _truncate(saved):
    state = saved["state"][2]
    name = next(name for name, value in state.items() if isinstance(value, torch.Tensor) and value.numel() > 1)
    state[name] = state[name].flatten()[1:]


WRONG_CHECKPOINTS = {
    "another library": lambda auto: torch.optim.AdamW(auto.params().values()).state_dict(),
    "Upgrade memopt": lambda auto: _edited(auto, lambda saved: saved["param_groups"][0].update(format_version=99)),
    r"tall.weight is for shape \(7, 12\)": lambda auto: _stepped(auto, SHAPES | {"tall.weight": (7, 12)}),
    "groups of": lambda auto: _stepped(auto, {"wide.weight": (9, 14)}),
    "another order": lambda auto: _stepped(auto, dict(reversed(SHAPES.items()))),
    "damaged": lambda auto: _edited(auto, _truncate),
}


@pytest.mark.parametrize("cause", WRONG_CHECKPOINTS)
def test_a_wrong_checkpoint_changes_nothing(auto, cause):
    params, optimizer = auto.start(lr=0.02)
    train(params, optimizer, 2)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(CheckpointError, match=cause):
        optimizer.load_state_dict(WRONG_CHECKPOINTS[cause](auto))
    assert_identical(optimizer.state_dict(), before)


DAMAGE = {
    "keys as text": lambda saved: saved.update(state={str(key): value for key, value in saved["state"].items()}),
    "no state": lambda saved: saved.pop("state"),
    "no groups": lambda saved: saved.pop("param_groups"),
    "negative step": lambda saved: saved["state"][0].update(step=-3),
    "fractional step": lambda saved: saved["state"][0].update(step=0.5),
    "no state of one parameter": lambda saved: saved["state"].update({0: None}),
    "a parameter twice": lambda saved: saved["param_groups"][0].update(params=[0, 0, 2]),
    "lr": lambda saved: saved["param_groups"][0].update(lr="fast"),
    "an option": lambda saved: saved["param_groups"][0].update(seed=-1),
    **{
        f"no {key}": lambda saved, key=key: saved["param_groups"][0].pop(key)
        for key in ("names", "roles", "compressed", "format_version", "params")
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused(auto, damage):
    with pytest.raises(CheckpointError, match="damaged"):
        auto.start()[1].load_state_dict(_edited(auto, DAMAGE[damage]))


def test_every_entry_of_the_state_is_needed_and_checked(auto):
    saved = _stepped(auto, SHAPES)
    for holder in (saved["state"][0], *(saved["param_groups"][0].get(key, {}) for key in ("shared", "rounds"))):
        for key, value in list(holder.items()):
            for wrong in (None, -1, "text"):
                holder[key] = wrong
                with pytest.raises(CheckpointError, match="damaged"):
                    auto.start()[1].load_state_dict(saved)
            holder[key] = value


def test_a_checkpoint_keeps_the_layout_that_it_was_saved_with(auto):
    if (switch := auto.entry.optimizer.group_switch) is None:
        pytest.skip("it treats all parameters alike")
    shapes = {"pooler.weight": (9, 14), "q.lora_B.weight": (12, 7)}
    optimizer = auto.build([{"params": list((params := auto.params(shapes)).items()), switch: True}])
    resumed = auto.build(copies := as_parameters(train(params, optimizer, 2)))
    assert not any(resumed.param_groups[0]["compressed"])
    saved = through_disk(optimizer.state_dict())
    del saved["param_groups"][0][switch]
    resumed.load_state_dict(saved)
    assert_identical(train(copies, resumed, range(2, 4)), train(params, optimizer, range(2, 4)))


def test_no_other_method_takes_the_checkpoint(auto):
    saved = _stepped(auto, SHAPES)
    for name in REGISTRY.keys() - {auto.name}:
        other = REGISTRY[name].optimizer(auto.params().items(), **small_options(name))
        with pytest.raises(CheckpointError, match=f"written by {auto.name}"):
            other.load_state_dict(saved)
    saved["param_groups"][0]["method"] = "future_method"
    with pytest.raises(CheckpointError, match="written by future_method"):
        auto.start()[1].load_state_dict(saved)


def test_options_that_the_checkpoint_overrides_are_logged(auto, caplog):
    auto.start(weight_decay=0.5)[1].load_state_dict(_stepped(auto, SHAPES))
    assert "weight_decay=0.0 (not 0.5)" in caplog.text


def test_load_hooks_surround_the_whole_load(auto):
    saved, (_, optimizer), seen = _stepped(auto, SHAPES), auto.start(), []
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(state_dict={"inner": saved})
    assert seen == [3]


def test_an_option_that_is_newer_than_the_checkpoint_takes_its_default(auto):
    params, optimizer = auto.start()
    train(params, optimizer, 2)
    older = through_disk(optimizer.state_dict())
    del older["param_groups"][0]["seed"]
    resumed = auto.build(copies := as_parameters(snapshot(params)), seed=5)
    resumed.load_state_dict(older)
    assert resumed.param_groups[0]["seed"] == 0
    assert_identical(train(copies, resumed, [2]), train(params, optimizer, [2]))
