from pathlib import Path

import pytest

from support import GPU, needs_triton, python


# Each dtype compiles for one card. The checks of the generated code are for NVIDIA's.
@needs_triton
@pytest.mark.parametrize(
    "target",
    [
        "cuda 90 32 bfloat16",
        pytest.param("cuda 80 32 float32 float64", marks=pytest.mark.exhaustive),
        pytest.param("hip gfx942 64 float16", marks=pytest.mark.exhaustive),
    ],
)
def test_every_kernel_compiles(target):
    script = Path(__file__).with_name("compile_triton.py")
    assert "compiled" in python(
        script, *target.split(), env={"TRITON_INTERPRET": None, "TRITON_DISABLE_LINE_INFO": "1"}
    )


@needs_triton
@pytest.mark.skipif(GPU, reason="with a GPU, the model could still be moved to it")
def test_an_explicit_back_end_never_falls_back():
    code = "import torch, memopt_core; memopt_core.NanoAdam(torch.nn.Linear(2, 2).parameters(), backend='triton')"
    assert "cannot update a parameter on cpu" in python("-c", code, env={"TRITON_INTERPRET": None}, succeeds=False)
