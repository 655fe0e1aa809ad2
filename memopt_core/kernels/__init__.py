"""Stateless kernels in three back ends, and the choice between them."""

import functools
import importlib
import importlib.util
import os
from typing import Literal, cast

import numba  # noqa: F401  (so that a broken installation fails now, not at the first step)
import torch

from memopt_core.kernels.interface import Kernels

__all__ = ["Backend", "Kernels", "kernels_for", "require_backend"]

Backend = Literal["auto", "torch", "cpu", "triton"]

_PACKAGES = {"torch": "reference", "cpu": "cpu", "triton": "triton"}


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _fastest(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    if device.type == "cuda" and _has_triton() and torch.cuda.get_device_capability(device) >= (8, 0):
        return "triton"
    return "torch"


def require_backend(backend: Backend, device_type: str) -> None:
    """Refuse an explicit back end that cannot run on this kind of device."""
    if backend == "cpu" and device_type != "cpu":
        raise ValueError(f"backend='cpu' cannot update a parameter on {device_type}. Use backend='auto'.")
    if backend != "triton":
        return
    if not _has_triton():
        raise ValueError("backend='triton' needs Triton. Run `pip install triton`, or use backend='auto'.")
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"backend='triton' cannot update a parameter on {device_type}. Move the model to a GPU, "
            "use backend='auto', or set TRITON_INTERPRET=1 to test the kernels without a GPU."
        )


@functools.cache
def kernels_for(backend: Backend, device: torch.device) -> Kernels:
    require_backend(backend, device.type)
    package = _PACKAGES[_fastest(device) if backend == "auto" else backend]
    return cast(Kernels, importlib.import_module(f"{__name__}.{package}"))
