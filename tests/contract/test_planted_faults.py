"""The contract tests can fail: for each of its lines, a Lion with that fault is caught by the test that states it."""

import contextlib
from functools import partial

import pytest
import torch

import test_edits
import test_interruptions
import test_parameters
import test_resume
import test_stock_tools
import test_torch_optimizer
from harness import Method
from lion import Lion
from memopt_core.state import Buffer
from test_interruptions import ctrl_c_raises  # noqa: F401


class KeepsStateAside(Lion):
    def update(self, bucket):
        for member in bucket:
            momentum = vars(self).setdefault(member.name, torch.zeros_like(member.read_grad()))
            member.apply(momentum.lerp_(member.read_grad(), 0.5))


class IgnoresItsGroups(Lion):
    def members(self, groups=None):
        for member in super().members(groups):
            member.options = self.schema.of_group(self.defaults)
            yield member


def with_rule(rule):
    return type("Faulty", (Lion,), {"update": lambda self, bucket: [rule(member) for member in bucket]})


def signs(member):
    return member.read_grad().sign() * member.options.lr


class ReadsAnEarlyCopy(Lion):
    def backward(self, loss):
        loss.backward()
        self.copies = {member.param: member.grad.clone() for member in self.members()}

    def update(self, bucket):
        for member in bucket:
            member.apply(self.copies[member.param])


class TrustsSizes(Lion):
    def _check_member_now(self, member):
        pass

    def update(self, bucket):
        for member in bucket:
            member.apply(member.read_grad())


class TrustsIndices(Lion):
    is_safe = None

    def declare(self, member):
        return super().declare(member) | {"order": Buffer((3,), torch.int32, self.is_safe)}


class TakesAnyIndices(TrustsIndices):
    def is_safe(self):
        return True


class StopsAnywhere(Lion):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._interruptions.whole_step = contextlib.nullcontext


class SwallowsOptions(Lion):
    def __init__(self, params, lr=None, **options):
        super().__init__(params, lr, **{name: options[name] for name in options.keys() & self.schema.specs().keys()})


class JoinsAllGradients(Lion):
    def finish(self, members):
        torch.cat([member.grad.flatten() for member in members])


EDITS_INDICES = partial(test_edits.test_indices_that_are_edited_in_place, value=-1, after_backward=False)

FAULTS = {
    "resume is exact": (
        KeepsStateAside,
        partial(test_resume.test_resume_is_exact_from_every_step, dtype=torch.float32),
    ),
    "a normal optimizer": (IgnoresItsGroups, test_torch_optimizer.test_groups_have_their_own_options),
    "any parameter": (
        with_rule(lambda member: member.weights.reshape(-1).sub_(signs(member).flatten())),
        partial(test_parameters.test_strides_do_not_matter, dtype=torch.float32),
    ),
    "small updates survive": (
        with_rule(lambda member: member.weights.sub_(signs(member))),
        partial(test_parameters.test_small_updates_survive_in_bf16, cause="gradient"),
    ),
    "our own randomness": (
        with_rule(lambda member: member.apply(torch.rand(member.weights.shape))),
        test_torch_optimizer.test_randomness_is_our_own,
    ),
    "zero gradients": (
        with_rule(lambda member: member.apply(member.read_grad() / member.read_grad().norm())),
        partial(test_parameters.test_zero_tiny_rank_one_and_huge_gradients, size=0.0),
    ),
    "non-finite gradients": (
        with_rule(lambda member: member.apply(member.read_grad().sign())),
        partial(test_parameters.test_a_non_finite_gradient_crashes_nothing_and_is_not_hidden, poison=torch.nan),
    ),
    "version counters": (
        with_rule(lambda member: member.weights.data.sub_(signs(member))),
        test_torch_optimizer.test_a_step_bumps_version_counters,
    ),
    "stock tools": (ReadsAnEarlyCopy, partial(test_stock_tools.test_clipping_by_norm_bounds_the_step, foreach=None)),
    "sizes": (TrustsSizes, partial(test_edits.test_replaced_state, edit="shortened", after_backward=False)),
    "undeclared indices": (TrustsIndices, EDITS_INDICES),
    "unchecked indices": (TakesAnyIndices, EDITS_INDICES),
    "interruptions": (StopsAnywhere, partial(test_interruptions.test_ctrl_c_waits_for_the_end_of_the_step, step=2)),
    "options": (SwallowsOptions, test_torch_optimizer.test_options_are_checked_in_the_constructor_and_in_groups),
    "flat memory": (KeepsStateAside, test_torch_optimizer.test_state_is_as_declared_and_stays_flat),
    "no large temporary": (JoinsAllGradients, test_torch_optimizer.test_a_step_allocates_nothing_the_size_of_the_model),
}


@pytest.mark.parametrize("line", FAULTS)
def test_a_planted_fault_is_caught(line):
    faulty, test = FAULTS[line]
    test(Method("lion", "cpu", {}))
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(Method("lion", "cpu", {}, faulty))
