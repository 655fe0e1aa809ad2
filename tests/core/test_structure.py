"""What the page on contributing promises about a method."""

import inspect

import pytest

from memopt_core import REGISTRY, LocalOptimizer, MemoptOptimizer, create_optimizer
from memopt_core.gradients.selected import SelectedStore
from memopt_core.registry import Capabilities, capabilities_of
from models import ConvNet
from support import ENTRIES, ROOT, small_options


@pytest.mark.parametrize("name", ENTRIES)
def test_a_method_writes_at_most_five_functions(name):
    kind = ENTRIES[name].optimizer
    assert 2 <= sum(map(inspect.isfunction, vars(kind).values())) <= 5
    assert kind.__bases__ == (MemoptOptimizer,) or ENTRIES[name].local


@pytest.mark.parametrize("name", REGISTRY)
def test_declared_capabilities_are_true(name):
    entry, model = REGISTRY[name], ConvNet()
    optimizer = create_optimizer(name, model, **small_options(name))
    assert capabilities_of(optimizer) == entry.capabilities
    assert entry.capabilities.compact == entry.takes("compact_grads") == isinstance(optimizer.store, SelectedStore)
    assert entry.capabilities.shards == (optimizer.sharding_obstacle(next(optimizer.members())) is None)
    assert entry.local == (not optimizer.replicated)
    assert optimizer.needs_integration == (entry.local or entry.second_order or entry.capabilities.streams)


def test_a_wrapper_needs_what_its_optimizer_does():
    wrapper = LocalOptimizer(create_optimizer("adahessian", ConvNet()), 0, 1)
    assert capabilities_of(wrapper) == Capabilities(shards=False, second_order=True, local=True, wraps=True)


def test_the_worked_example_is_the_tested_one():
    assert (ROOT / "tests" / "lion.py").read_text() in (ROOT / "docs" / "contributing.md").read_text()
