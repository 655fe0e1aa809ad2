"""Every test here runs for each registry entry; those that take `method` also for each of its variants."""

import re

import pytest

from harness import Method
from support import ENTRIES, GPU, TARGETS


def _variants():
    for name, entry in ENTRIES.items():
        for target in TARGETS if entry.takes("backend") else [(None, "cpu")]:
            (backend, device), marks = (target.values, target.marks) if hasattr(target, "marks") else (target, ())
            options = {"backend": backend} if backend else {}
            yield pytest.param(Method(name, device, options), marks=marks, id=f"{name}-{backend}-{device}")
        if entry.capabilities.compact:
            yield pytest.param(Method(name, "cpu", {"compact_grads": True}), id=f"{name}-compact")
        if name == "apollo":  # the store is the same under the other methods that take it
            yield pytest.param(Method(name, "cpu", {"grad_storage": "int8"}), id=f"{name}-int8")
        if entry.capabilities.compact and GPU:
            yield pytest.param(
                Method(name, "cuda", {"compact_grads": True, "backend": "auto"}), id=f"{name}-compact-cuda"
            )


@pytest.fixture(params=list(_variants()))
def method(request):
    return request.param


@pytest.fixture(params=list(ENTRIES))
def auto(request):
    """Each method once, on its default back end."""
    return Method(request.param, "cpu", {})


@pytest.fixture(params=[each for each in _variants() if each.values[0].options.get("backend", "cpu") == "cpu"])
def variant(request):
    """Each method on the CPU kernels, with each of its gradient stores."""
    return request.param


# Triton's interpreter is slow, so it leaves out what no kernel decides, and the dtypes that tests/kernels covers.
_ONLY_COMPILED = re.compile(r"stock_tools|scheduler|grad_scaler|deep_copy|frozen_unfrozen|-float16|-float64")


def pytest_collection_modifyitems(config, items):
    interpreted = (item for item in items if item.path.parent.name == "contract" and "triton-cpu" in item.name)
    dropped = {item for item in interpreted if _ONLY_COMPILED.search(item.nodeid)}
    items[:] = [item for item in items if item not in dropped]
    config.hook.pytest_deselected(items=list(dropped))
