import os

# Tests run in several processes at once, where idle OpenMP threads that spin would starve the others.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch

# Triton reads this when kernels are defined. With a GPU, the same tests run compiled on it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def kernel_tests_split_their_work(request):
    torch.set_num_threads(3 if request.path.parent.name == "kernels" else 1)
