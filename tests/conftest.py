import os

import torch

# Triton reads this when kernels are defined. With a GPU, the same tests run compiled on it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
