"""A CUDA driver that accepts every call and runs no kernel, so that Triton's real launchers work without a GPU."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from memopt_core import kernels

_SUCCEEDING = """cuInit cuLaunchKernelEx cuStreamIsCapturing cuPointerGetAttribute cuGetErrorString cuModuleUnload
    cuCtxSetCurrent cuCtxGetLimit cuCtxSetLimit cuDevicePrimaryCtxRetain cuFuncSetAttribute cuFuncSetCacheConfig"""
_HANDLES = "cuCtxGetCurrent cuModuleLoadData cuModuleGetFunction"  # these must write a pointer that is not null
_NUMBERS = {"cuCtxGetDevice": 0, "cuDeviceGet": 0, "cuDriverGetVersion": 13000}
_LIMITS = "cuDeviceGetAttribute cuFuncGetAttribute"  # these are generous, so that every kernel fits


def _source() -> str:
    numbers = _NUMBERS | dict.fromkeys(_LIMITS.split(), 1 << 16)
    return "\n".join(
        [
            *(f"int {name}() {{ return 0; }}" for name in _SUCCEEDING.split()),
            *(f"int {name}(void **out) {{ *out = out; return 0; }}" for name in _HANDLES.split()),
            *(f"int {name}(int *out) {{ *out = {value}; return 0; }}" for name, value in numbers.items()),
        ]
    )


def install() -> None:
    """Make memopt launch its Triton kernels on CPU tensors, compiled for an H100. It needs a C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=_source(), text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    torch.Tensor.is_cpu = property(lambda _: False)
    kernels._fastest = lambda device: "triton"
