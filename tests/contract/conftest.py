"""Every test here runs for each registry entry; those that take `method` also for each of its variants."""

import re
import zlib
from collections import defaultdict

import pytest

from harness import Method
from memopt_core import REGISTRY
from support import ENTRIES, GPU, TARGETS, kind_of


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
# Methods of one kind may differ in their kernels, so each meets these. In the rest, one stands for its kind.
_EACH_METHOD = re.compile(r"between_back_ends|any_shape|non_finite|zero_tiny")


def _interpreted_once(items):
    """Of the cases that differ only in dtype, or in methods that are alike, one is chosen by the case's name."""
    alike = defaultdict(list)
    for item in items:
        name, params = item.callspec.params["method"].name, item.callspec.params
        case = item.originalname, *(params[key] for key in sorted(params.keys() - {"method", "dtype"}))
        if _EACH_METHOD.search(item.name):
            alike[case, name].append(item)
        elif name in REGISTRY:
            alike[case, kind_of(name)].append(item)
    return {each[zlib.crc32(each[0].name.encode()) % len(each)] for each in alike.values()}


def pytest_collection_modifyitems(config, items):
    interpreted = [item for item in items if item.path.parent.name == "contract" and "triton-cpu" in item.name]
    dropped = set(interpreted) - _interpreted_once(
        each for each in interpreted if not _ONLY_COMPILED.search(each.nodeid)
    )
    items[:] = [item for item in items if item not in dropped]
    config.hook.pytest_deselected(items=list(dropped))
