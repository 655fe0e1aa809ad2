"""Operations, Triton launches and waits for the host in each phase of a training step, as a GPU would see them.

It needs no GPU. The model is Llama-3-8B with every dimension over 32, so it has the same tensors and almost no
arithmetic. memopt takes its GPU branches, with tiles scaled alike, and Triton's launches are recorded and not run.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime.jit import JITFunction

from memopt_core import REGISTRY, create_optimizer
from memopt_core.gradients import block_entries

NARROWED = {"vocab_size": 4008, "hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4}
# NanoAdam's choice of the largest weights skips a check that would read what no kernel has written.
OPTIONS = {"nanoadam": {"block_size": 1024, "largest": True}, "sparse_mfac": {"m": 4}, "ldadamw": {"rank": 4}}
OPTIONS["dct_adamw"] = {"sim_type": "makhoul"}  # as `auto` does on a GPU
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "repeat_interleave", "_linalg_check_errors")

counts: Counter[str] = Counter()
specialisations: set[tuple[Any, ...]] = set()


def record_launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **constants: Any) -> None:
    """Triton compiles anew for each dtype, constant, alignment to 16, integer width, and integer that is 1."""

    def kind(parameter: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if isinstance(value, int):
            return abs(value) >= 2**31, not parameter.do_not_specialize and (value == 1, value % 16 == 0)
        return type(value)

    key = kernel.fn, *map(kind, kernel.params, arguments), *map(str, constants.items())
    counts.update(launches=1, compilations=key not in specialisations)
    specialisations.add(key)


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a compact gradient's own operations come back here
        name = operation.overloadpacket.__name__
        is_free = operation.is_view or "empty" in name or name == "_unsafe_view" or operation.namespace != "aten"
        counts.update(operations=not is_free, waits=name in WAITS)
        result = operation(*args, **kwargs or {})
        return result.zero_() if "empty" in name else result  # no kernel will fill it, and it may hold indices


def act_as_on_a_gpu() -> None:
    JITFunction.run = record_launch
    torch.Tensor.is_cpu = property(lambda _: False)
    block_entries._SAMPLED_UP_TO.clear()
    block_entries._GPU_TILE_ENTRIES //= 32 * 32
    from memopt_core import kernels

    kernels._fastest = lambda device: "triton"


def phases_of(method: str, layers: int) -> dict[str, Callable[[], Any]]:
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, num_key_value_heads=1, **NARROWED)).bfloat16()
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    params, ids, losses = [each for each in model.parameters() if each.requires_grad], torch.tensor([[1, 2]]), []
    if method in REGISTRY:
        options = OPTIONS.get(method, {}) | ({"compact_grads": True} if REGISTRY[method].capabilities.compact else {})
        no_decay = [name for name, _ in model.named_parameters() if "norm" in name]
        optimizer: Any = create_optimizer(method, model, weight_decay=0.1, no_decay=no_decay, **options)
    else:
        optimizer = torch.optim.AdamW(params, fused=True)
    return {
        "forward": lambda: losses.append(model(ids, labels=ids, use_cache=False).loss),
        "backward": lambda: losses.pop().backward(),
        "clip": lambda: torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True),
        "own clip": lambda: optimizer.clip_grad_norm_(1.0) if method in REGISTRY else None,
        "step": lambda: (optimizer.step(), optimizer.zero_grad()),
    }


def count(method: str, layers: int) -> dict[str, dict[str, int]]:
    """Of the third step, with the compilations of the second too."""
    phases, results = phases_of(method, layers), {}
    for step in range(3):
        for name, phase in phases.items():
            counts.clear()
            with Counting():
                phase()
            counts["compilations"] += results[name]["compilations"] if step == 2 else 0
            results[name] = {key: int(counts[key]) for key in ("operations", "launches", "waits", "compilations")}
    return results


def code_in_a_step(method: str) -> dict[str, int]:
    """Return how many of memopt's files and named functions the third step passes through, and the calls."""
    phases, calls = phases_of(method, layers=2), Counter[Any]()

    def note(frame: Any, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "call" and "memopt_core" in code.co_filename and not code.co_name.startswith("<"):
            calls[code] += 1

    for step in range(3):
        sys.setprofile(note if step == 2 else None)
        for phase in phases.values():
            phase()
    sys.setprofile(None)
    return {"files": len({code.co_filename for code in calls}), "functions": len(calls), "calls": calls.total()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["adamw", "lora", "column_adafactor", "column_adam", "nanoadam"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--code", action="store_true", help="also count memopt's files and functions in a step")
    args = parser.parse_args()
    act_as_on_a_gpu()
    for method in args.methods:
        row = {"method": method} | count(method, args.layers)
        print(json.dumps(row | ({"code": code_in_a_step(method)} if args.code else {})), flush=True)


if __name__ == "__main__":
    main()
