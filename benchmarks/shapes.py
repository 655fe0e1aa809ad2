"""The parameters of distilgpt2 and of a Llama, with random values and gradients."""

import torch
from torch import Tensor

Named = list[tuple[str, Tensor]]

WIDTH = 768
BLOCK_MATRICES = {
    "attn.c_attn": (WIDTH, 3 * WIDTH),
    "attn.c_proj": (WIDTH, WIDTH),
    "mlp.c_fc": (WIDTH, 4 * WIDTH),
    "mlp.c_proj": (4 * WIDTH, WIDTH),
}

LLAMA = {  # 137M weights
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 10,
    "num_attention_heads": 16,
    "vocab_size": 8192,
    "tie_word_embeddings": True,
    "use_cache": False,
}


def llama_matrices() -> dict[str, tuple[int, ...]]:
    width, inner = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    block = [(width, width)] * 4 + [(inner, width)] * 2 + [(width, inner)]
    shapes = [(LLAMA["vocab_size"], width), *block * LLAMA["num_hidden_layers"]]
    return {f"matrix.{index}": shape for index, shape in enumerate(shapes)}


def block_matrices() -> dict[str, tuple[int, ...]]:
    return {f"h.{layer}.{name}.weight": shape for layer in range(6) for name, shape in BLOCK_MATRICES.items()}


def distilgpt2() -> dict[str, tuple[int, ...]]:
    matrices = block_matrices()
    biases = {name.replace("weight", "bias"): shape[1:] for name, shape in matrices.items()}
    norms = {f"ln_{index}.{part}": (WIDTH,) for index in range(13) for part in ("weight", "bias")}
    return {"wte.weight": (50257, WIDTH), "wpe.weight": (1024, WIDTH)} | matrices | biases | norms


def random_parameters(shapes: dict[str, tuple[int, ...]], device: str, dtype: torch.dtype = torch.float32) -> Named:
    named = []
    for name, shape in shapes.items():
        param = torch.empty(shape, device=device, dtype=dtype).normal_(std=0.02).requires_grad_()
        param.grad = torch.empty_like(param).normal_(std=1e-3)
        named.append((name, param))
    return named
