"""A kernel never trusts a size: whatever is resized, replaced or edited between steps is refused by name."""

import copy
import sys
from functools import partial

import pytest
import torch

from harness import loss_of, snapshot, train, waiting_for_the_step
from memopt_core import OptionError
from memopt_core.state import Buffer
from support import assert_identical

NAME = "tall.weight"


def refuses(params, optimizer, edit, cause, after_backward):
    """Nothing moves."""
    before = {name: value for name, value in snapshot(params).items() if name != NAME}

    after_backward and waiting_for_the_step(optimizer)

    def step():
        after_backward or edit()
        optimizer.backward(loss_of(params, 1))
        after_backward and edit()
        optimizer.step()

    with pytest.raises(ValueError, match=cause):
        step()
    assert_identical({name: params[name].detach() for name in before}, before)


@pytest.mark.parametrize("rows", [3, 5000])
@pytest.mark.parametrize(("steps", "after_backward"), [(0, True), (1, True), (1, False)])
def test_a_resized_parameter(variant, steps, after_backward, rows):
    params, optimizer = variant.start()
    train(params, optimizer, steps)
    refuses(params, optimizer, lambda: setattr(params[NAME], "data", torch.ones(rows, 7)), NAME, after_backward)


def test_a_parameter_that_is_resized_once_its_gradient_is_cleared_trains_afresh(variant):
    params, optimizer = variant.start_waiting()
    optimizer.backward(loss_of(params, 0))
    torch.nn.ParameterList(params.values()).zero_grad()
    fresh = variant.params({name: (30, 7) if name == NAME else param.shape for name, param in params.items()})
    params[NAME].data = fresh[NAME].detach().clone()
    assert_identical(train(params, optimizer, 3), train(fresh, variant.build(fresh), 3))


def test_a_gradient_of_another_size(variant):
    params, optimizer = variant.start_waiting()
    optimizer.backward(loss_of(params, 0))
    params[NAME].grad = torch.ones(12, 7)
    params[NAME].grad.data = torch.ones(2)
    with pytest.raises(ValueError, match=NAME):
        optimizer.step()


EDITS = {
    "shortened": lambda tensor: tensor.flatten()[1:],
    "converted": lambda tensor: tensor.to(torch.uint8),
    "expanded": lambda tensor: tensor.flatten()[0].expand(tensor.shape),
    "removed": lambda tensor: None,
}


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_replaced_state(variant, edit, after_backward):
    params, optimizer = variant.start()
    train(params, optimizer, 1)
    for key in [key for key, value in optimizer.state[params[NAME]].items() if torch.is_tensor(value)]:
        own, copied = copy.deepcopy((params, optimizer))
        state = copied.state[own[NAME]]
        if edit == "expanded" and state[key].numel() == 1:
            continue
        change = lambda state=state, key=key: state.update({key: EDITS[edit](state[key])})  # noqa: E731
        refuses(own, copied, change, f"{NAME}.*{key}", after_backward)


# Whole numbers that no kernel follows. Nor does one follow int8, which holds quantised values.
COUNTS = {"ages", "update_counts"}


def index_keys(optimizer, param):
    """Those that the method declares, which must be all its other whole numbers: none is left out unnoticed."""
    (member,) = (each for each in optimizer.members() if each.param is param)
    buffers = {key: each for key, each in optimizer.declare(member).items() if isinstance(each, Buffer)}
    declared = {key for key, each in buffers.items() if each.is_safe}
    whole = {key for key, each in buffers.items() if not each.dtype.is_floating_point and each.dtype != torch.int8}
    assert whole - COUNTS <= declared, "give indices an `is_safe`, or add what is no index to COUNTS"
    return sorted(declared)


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("value", [-1, 30000])
def test_indices_that_are_edited_in_place(variant, value, after_backward):
    params, optimizer = variant.start()
    train(params, optimizer, 1)
    for key in index_keys(optimizer, params[NAME]):
        own, copied = copy.deepcopy((params, optimizer))
        train(own, copied, [1])  # so that it has seen the copied indices, and must notice the edit
        refuses(own, copied, partial(copied.state[own[NAME]][key].fill_, value), NAME, after_backward)


def other_values(spec, value):
    if spec.choices:
        return [choice for choice in spec.choices if choice != value]
    if spec.kind in (int, float):
        return {value * 2, spec.kind(value / 2)} - {value} or [spec.kind(1)]
    return [not value] if spec.kind is bool else []


@pytest.mark.parametrize("after_backward", [False, True])
def test_any_edited_option_takes_effect_or_is_refused_by_name(variant, after_backward):
    start = variant.start(backend="torch")  # where a wrong size is an error and not a crash
    train(*start, 2)
    for name, spec in variant.entry.schema.specs().items():
        held = start[1].param_groups[0].get(name, spec.default)
        for value in other_values(spec, held) if spec.saved and held is not None else ():
            params, optimizer = copy.deepcopy(start)
            train(params, optimizer, [2])
            try:
                after_backward and optimizer.backward(loss_of(params, 3))
                optimizer.param_groups[0][name] = value
                after_backward or optimizer.backward(loss_of(params, 3))
                optimizer.step()
                optimizer.zero_grad()
                message = None if all(each.isfinite().all() for each in train(params, optimizer, 3).values()) else ""
            except ValueError as error:
                message = str(error)
            assert (message is None and not spec.fixed) or name in message, (name, value)


def test_an_option_out_of_range_and_an_edited_list_of_parameters(variant):
    params, optimizer = variant.start()
    optimizer.param_groups[0]["weight_decay"] = -1
    with pytest.raises(OptionError, match="weight_decay must be"):
        train(params, optimizer, 1)
    optimizer.param_groups[0].update(weight_decay=0, params=[*params.values(), torch.ones(2, requires_grad=True)])
    with pytest.raises(OptionError, match="add_param_group"):
        train(params, optimizer, 1)


@pytest.mark.parametrize("shapes", [{NAME: (12, 7)}, {NAME: (12, 7), "wide.weight": (9, 14)}])
def test_groups_that_are_flattened_as_deepspeed_does(variant, shapes):
    params, optimizer = variant.start(shapes)
    flattened = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(params.values()))
    optimizer.param_groups[0]["params"], flattened.grad = [flattened], torch.ones_like(flattened)
    with pytest.raises(OptionError, match="does not run under DeepSpeed"):
        optimizer.step()


def test_set_up_grows_no_faster_than_the_number_of_groups(variant):
    def calls(count):
        groups, events = [{"params": [torch.ones(8, 8, requires_grad=True)]} for _ in range(count)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            variant.build(groups)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(200) < 11 * calls(20)
