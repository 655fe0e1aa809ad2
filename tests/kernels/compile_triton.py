"""Compile, for one GPU, every kernel that the back end's functions launch. This needs no GPU.

python compile_triton.py cuda 80 32 float32 bfloat16
"""

import importlib
import math
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from memopt_core.kernels import triton as kernels
from memopt_core.kernels.adafactor import BAND, AdafactorJob, Matrices
from memopt_core.kernels.interface import Curvature, SparseMoments, compute_dtype
from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.kernels.layout import BlockLayout, ColumnLayout, LowBits, Window
from memopt_core.kernels.matrices import MatrixSum

backend, architecture, warp_size, *dtypes = sys.argv[1:]
TARGET = GPUTarget(backend, int(architecture) if architecture.isdigit() else architecture, int(warp_size))
SHARED_BYTES = {"cuda": 99 * 1024, "hip": 64 * 1024}  # what the smallest supported cards give one program
MULTIPLYING = ("_project", "_store", "_norms")
compiled = set()
torch.version.hip = "6" if backend == "hip" else None


def check_adafactor(binary, name):
    """It spills no registers, and a warp reads and writes runs of neighbouring entries."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        dump = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
        usage = subprocess.run([dump, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    print(name, registers, "registers")
    assert stack == 0, f"{name} spills {stack} bytes"
    code = binary.asm["ttgir"]
    threads = dict(re.findall(r"(#\w+) = #ttg.blocked<.*threadsPerWarp = \[([\d, ]+)\]", code))
    accesses = re.findall(r"tt\.(?:load|store) .*tensor<([\dx]+)x!tt\.ptr<\w+>, (#\w+)>", code)
    tiles = [layout for shape, layout in accesses if math.prod(map(int, shape.split("x"))) >= 16 * BAND]
    assert tiles or name.startswith("_column_moments")
    for layout in tiles:  # a tile's last dimension is contiguous
        assert int(threads[layout].split(",")[-1]) >= 8, f"{name} spreads a warp over rows: {threads[layout]}"


def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    signature, divisible = {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=False):
        signature[parameter.name] = parameter.annotation_type or mangle_type(value)
        if value is None or (type(value) is int and value == 1 and not parameter.do_not_specialize):
            constants[parameter.name] = value  # as a real launch does
        elif torch.is_tensor(value) or (type(value) is int and value % 16 == 0 and not parameter.do_not_specialize):
            divisible[(parameter.num,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, divisible)
    binary = triton.compile(source, target=TARGET, options={"num_warps": num_warps})
    assert binary.asm["cubin" if backend == "cuda" else "hsaco"]
    compiled.add(kernel)
    assert binary.metadata.shared <= SHARED_BYTES[backend], f"{kernel.fn.__name__} needs {binary.metadata.shared} bytes"
    if backend == "cuda" and constants.get("REAL") == triton.language.float32 and arguments[0].numel() > 1:
        code, name = binary.asm["ptx"], kernel.fn.__name__
        assert "mma" in code or name not in MULTIPLYING or constants.get("left", 1) is None, (
            f"{name} misses the tensor cores"
        )
        assert ".v4." in code or not constants.get("ALIGNED"), f"{name} loads one entry at a time"
        if kernel.fn.__module__.endswith("adafactor"):
            check_adafactor(binary, f"{name} {constants}")


def launch_all(dtype, rows, columns, block_size):
    weights, real = torch.ones(rows * columns, dtype=dtype), compute_dtype(dtype)
    state_dtype = dtype if dtype == torch.bfloat16 else real
    step = AdamStep(0.1, 0.9, 0.999, 1e-8, 0.99, 5)
    selection = kernels.select_blocks(weights, BlockLayout(len(weights), block_size, 0.01), dtype == torch.float16)
    compact = torch.ones(selection.layout.count, dtype=real)
    moments = SparseMoments(compact.to(state_dtype), compact.to(state_dtype), compact.short())
    kernels.gather_add(compact, weights, selection)
    kernels.move_moments(moments, selection, selection, 3)
    is_compact = dtype == torch.bfloat16
    grad = compact if is_compact else weights
    kernels.adamw_many([AdamJob(weights, grad, *moments[:2], 1, step, selection, moments.ages, is_compact)])
    kernels.adamw_many([AdamJob(weights, weights, weights.to(state_dtype), weights.to(state_dtype), 1, step)])
    first_column = ColumnLayout(rows, columns, 1, torch.zeros(1, dtype=torch.int32))
    state = weights[:rows].to(state_dtype)
    kernels.adamw_many([AdamJob(weights, compact[:1].repeat(rows), state, state, 1, step, first_column, None, True)])
    factors = torch.ones(rows, dtype=real), *torch.ones(2, 1, dtype=real)
    shapes, scalars = (first_column, Matrices(1, rows, rows, rows)), (1, 0.1, 0.999, 1e-8, 0.99, 2.0, 5)
    kernels.adafactor_many([AdafactorJob(weights, factors[0], True, *factors, *shapes, *scalars)])
    every_column = ColumnLayout(rows, columns, 1, torch.arange(columns, dtype=torch.int32))
    whole = AdafactorJob(
        weights,
        weights,
        False,
        factors[0],
        torch.ones(columns, dtype=real),
        factors[2],
        every_column,
        shapes[1],
        *scalars,
    )
    kernels.adafactor_many([whole._replace(low_bits=LowBits(weights, 2) if dtype == torch.bfloat16 else None)])
    codes = factors[0].to(torch.int8)
    if dtype != torch.bfloat16:
        shapes = ColumnLayout(1, columns, rows, first_column.columns), shapes[1]
    kernels.adafactor_many([AdafactorJob(weights, codes, True, *factors, *shapes, *scalars, torch.ones(rows))])
    matrix, ids = weights.view(rows, columns), torch.arange(rows + 1)
    kernels.sampled_row_sums(compact, matrix, ids, ids, selection)
    thin, quantised = matrix.to(real), MatrixSum(matrix, matrix.to(torch.int8), torch.ones(rows, 1))
    codes = MatrixSum(quantised.stored, matrix, grad_scales=quantised.scales, is_float64=real == torch.float64)
    kernels.read_sum(quantised, slice(None), slice(None))
    kernels.project([quantised], thin[None, :16], True, thin[:1])
    kernels.project([codes._replace(stored=None)], thin[None], False)
    kernels.store_sums([quantised], [5], lowrank=(thin[None], thin[None]))
    for factors in (thin[None, :1], thin[None, :, :1]):
        kernels.store_sums([codes], [5], 0.99, factors)
    kernels.dct_l1_norms([MatrixSum(torch.ones(4096, 2, dtype=dtype), None)], True)
    kernels.add_rounded(weights, weights, 5)
    starts = torch.zeros(2, 2, dtype=torch.int64) if dtype == torch.bfloat16 else None
    window = Window(moments.exp_avg, selection.offsets, rows, selection.layout, starts)
    kernels.add_combination(weights, window, 0, kernels.window_products(window, 1, 2), 0.99, 5)
    kernels.fill_signs(weights, 5)
    for estimate, run, power in ((thin.view(-1), columns // 4 + 1, 0.5), (None, 1, 1.0)):
        kernels.hessian_update(weights, weights, thin.view(-1), Curvature(compact, estimate, run, 1, power), 1, step)
    if dtype == torch.float64:  # which it leaves to torch
        compact, matrix = compact.float(), matrix.float()
    kernels.sampled_product(compact, matrix, matrix, selection)


JITFunction.run = compile_instead
for dtype in dtypes:
    # Triton makes an argument of 1 a constant, which some code cannot take. The rarest dtype tries that.
    launch_all(getattr(torch, dtype), *(1, 1, 1) if dtype == "float64" else (128, 128, 4096))

for module_info in pkgutil.iter_modules(kernels.__path__):
    module = importlib.import_module(f"{kernels.__name__}.{module_info.name}")
    for name, value in vars(module).items():
        is_entry_point = isinstance(value, JITFunction) and value.fn.__annotations__.get("return") is None
        if is_entry_point and name.startswith("_"):
            assert value in compiled, f"{module.__name__}.{name} was never launched"
print(f"compiled {len(compiled)} kernels")
