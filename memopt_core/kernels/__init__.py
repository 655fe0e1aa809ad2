"""Stateless kernels in three back ends, and the choice between them."""

import functools
import importlib
import importlib.util
import os
from typing import Literal, cast

import torch

from memopt_core._logs import logger
from memopt_core.kernels.interface import Kernels

__all__ = ["Backend", "Kernels", "is_reference", "kernels_for", "require_backend"]

Backend = Literal["auto", "torch", "cpu", "triton"]

_PACKAGES = {"torch": "reference", "cpu": "cpu", "triton": "triton"}
_OLDEST_TRITON = (3, 4)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_obstacle(device: torch.device) -> str | None:
    if not _has_triton():
        return "Triton is not installed"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"Triton needs compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    try:
        _require_recent_triton()
        trial = torch.zeros(1, device=device)
        _load("triton").add_rounded(trial, trial + 1, 0)
    except Exception as error:  # such as a missing C compiler or driver, which only a launch shows
        return f"Triton cannot run here ({' '.join(str(error).split())[:200]})"
    return None if trial.item() == 1 else "a trial of Triton gave a wrong result"


def _numba_obstacle() -> str | None:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        return f"Numba cannot be imported ({error})"
    return None


def _fastest(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        return "torch"
    backend, obstacle = ("cpu", _numba_obstacle()) if device.type == "cpu" else ("triton", _triton_obstacle(device))
    if obstacle:
        _warn_of_fallback(obstacle)
    return "torch" if obstacle else backend


@functools.cache
def _warn_of_fallback(obstacle: str) -> None:
    logger.warning("Using plain torch operations, which are slower than memopt's kernels: %s.", obstacle)


def _require_recent_triton() -> None:
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:  # older ones narrow float64 arguments
        raise ValueError(f"memopt needs Triton 3.4, which comes with torch 2.8; this is {version}")


@functools.cache
def _load(backend: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}.{_PACKAGES[backend]}"))


def is_reference(kernels: Kernels) -> bool:
    """Whether this back end is plain torch."""
    return kernels is _load("torch")


def require_backend(backend: Backend, device_type: str) -> None:
    """Refuse an explicit back end that cannot run on this kind of device."""
    if backend == "cpu" and device_type != "cpu":
        raise ValueError(f"backend='cpu' cannot update a parameter on {device_type}. Use backend='auto'.")
    if backend != "triton":
        return
    if not _has_triton():
        raise ValueError("backend='triton' needs Triton. Run `pip install triton`, or use backend='auto'.")
    _require_recent_triton()
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"backend='triton' cannot update a parameter on {device_type}. Move the model to a GPU, "
            "use backend='auto', or set TRITON_INTERPRET=1 to test the kernels without a GPU."
        )


@functools.cache
def kernels_for(backend: Backend, device: torch.device) -> Kernels:
    require_backend(backend, device.type)
    return _load(_fastest(device) if backend == "auto" else backend)
