"""Time and memory of a Llama of 1B weights in bf16 under each method, and the dense kernels' bandwidth.

`scripts/gpu.sh` runs this after the tests. It needs no network, and writes one JSON file.
"""

import argparse
import gc
import importlib.util
import json
import platform
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from memopt_core import REGISTRY, OptionError, create_optimizer, state_bytes
from memopt_core.kernels import kernels_for
from memopt_core.kernels.jobs import AdamJob, AdamStep
from packing import in_nf4
from timing import interleaved

FULL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
OVER_4BIT = ("frozen", "lora", "column_adafactor")
OPTIONS = {"sparse_mfac": {"m": 64}}  # its default window would fill any card


def training_step(method: str, args: argparse.Namespace) -> tuple[Callable[[], None], torch.optim.Optimizer]:
    config = LlamaConfig(num_key_value_heads=8, tie_word_embeddings=True, **TINY if args.dry_run else FULL)
    make = partial(LlamaForCausalLM._from_config, config, dtype=torch.bfloat16)
    with torch.device(args.device):
        model = in_nf4(make, args.device) if args.load_in_4bit else make()
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    for param in model.parameters() if method == "frozen" else ():
        param.requires_grad_(param.dim() < 2)
    params = [param for param in model.parameters() if param.requires_grad]
    if method in REGISTRY:
        options = OPTIONS.get(method, {}) | ({"compact_grads": True} if REGISTRY[method].capabilities.compact else {})
        optimizer: Any = create_optimizer(method, model, **options)
    else:
        optimizer = torch.optim.AdamW(params, weight_decay=0, fused=True)
    ids = torch.randint(config.vocab_size, (2, args.tokens // 2), device=args.device)

    def step() -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        optimizer.backward(loss) if method in REGISTRY else loss.backward()
        optimizer.clip_grad_norm_(1.0) if method in REGISTRY else torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def median_seconds(job: Callable[[], object], args: argparse.Namespace) -> float:
    return statistics.median(interleaved({"": job}, args.rounds, args.device)[""])


def measure(method: str, args: argparse.Namespace) -> dict[str, Any]:
    on_gpu = args.device != "cpu"
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        step, optimizer = training_step(method, args)
        figures = {"step_seconds": median_seconds(step, args), "state_bytes": state_bytes(optimizer)}
    except (OptionError, torch.OutOfMemoryError) as error:
        return {"did_not_fit": str(error)[:300]}
    except Exception as error:  # the report is most useful where something is broken
        return {"error": repr(error)[:2000]}
    return figures | {"peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None}


def bandwidths(args: argparse.Namespace) -> dict[str, float]:
    """Return each kernel's bandwidth as a share of a plain copy's."""
    size, kernels = 2**12 if args.dry_run else 2**27, kernels_for("auto", torch.empty(0, device=args.device).device)
    weights, grad = (torch.randn(size, dtype=torch.bfloat16, device=args.device) for _ in range(2))
    first, second = (torch.zeros(size, device=args.device) for _ in range(2))
    step = AdamStep(1e-3, 0.9, 0.999, 1e-8, 1.0, 1)
    jobs = {
        "dense_adamw": (22, lambda: kernels.adamw_many([AdamJob(weights, grad, first, second, 1, step)])),
        "add_rounded": (6, lambda: kernels.add_rounded(weights, grad, 1)),
    }
    copying = 8 / median_seconds(lambda: first.copy_(second), args)
    return {name: moved / median_seconds(job, args) / copying for name, (moved, job) in jobs.items()}


def test_results(path: Path | None) -> dict[str, Any] | str:
    if path is None or not path.exists():
        return "not run: pytest is missing, or it ran out of time"
    cases = list(ElementTree.parse(path).iter("testcase"))
    failures = {case.get("name"): each.get("message") for case in cases for each in case if each.tag != "skipped"}
    return {"passed": sum(len(case) == 0 for case in cases), "failures": failures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="a tiny model on the CPU")
    parser.add_argument("--load-in-4bit", action="store_true", help="NF4 weights, which make `lora` QLoRA")
    parser.add_argument("--tests", type=Path, help="pytest's JUnit file")
    parser.add_argument("--output", type=Path, default=Path("memopt-gpu.json"))
    args = parser.parse_args()
    if args.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
        parser.error("--load-in-4bit needs bitsandbytes")
    args.device, args.tokens, args.rounds = ("cpu", 8, 1) if args.dry_run else ("cuda", 2048, 5)
    packages = [name for name in ("torch", "triton", "transformers", "peft") if importlib.util.find_spec(name)]
    report: dict[str, Any] = {
        "card": f"none: a dry run on {platform.machine()}" if args.dry_run else torch.cuda.get_device_name(),
        "versions": {name: importlib.import_module(name).__version__ for name in packages},
        "kernels": kernels_for("auto", torch.empty(0, device=args.device).device).__name__.rpartition(".")[2],
        "tokens": args.tokens,
        "load_in_4bit": args.load_in_4bit,
        "tests": test_results(args.tests),
        "share_of_copy_bandwidth": bandwidths(args),
        "methods": {},
    }
    methods = ["frozen", "adamw", *(["lora"] if "peft" in packages else []), *REGISTRY]
    for method in [each for each in methods if each in OVER_4BIT or not args.load_in_4bit]:
        figures = report["methods"][method] = measure(method, args)
        if "step_seconds" in figures and "step_seconds" in report["methods"]["frozen"]:
            figures["over_frozen"] = figures["step_seconds"] / report["methods"]["frozen"]["step_seconds"]
        shown = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
        )
        print(f"{method:12}", ", ".join(shown), flush=True)
        args.output.write_text(json.dumps(report, indent=2))  # each time, in case a later method hangs
    print(f"The report is in {args.output}.")


if __name__ == "__main__":
    main()
