"""Which of fairseq's modes an optimizer can run in. The rest are refused before training starts."""

from typing import Any

from memopt_core import OptionError
from memopt_core.binding import Entry


def keeps_master_weights(cfg: Any) -> bool:
    common = cfg.common
    return bool((common.fp16 or common.bf16) and not (common.memory_efficient_fp16 or common.memory_efficient_bf16))


def refuse_unsupported(entry: Entry, cfg: Any) -> None:
    distributed = cfg.distributed_training
    refusals = [
        (cfg.common.tpu, "--tpu", "Remove it."),
        (cfg.common.model_parallel_size > 1, "--model-parallel-size", "Set it to 1."),
        (
            distributed.ddp_backend not in ("pytorch_ddp", "c10d", "legacy_ddp", "no_c10d"),
            f"--ddp-backend {distributed.ddp_backend}",
            "Use pytorch_ddp or legacy_ddp.",
        ),
        (
            distributed.zero_sharding != "none",
            f"--zero-sharding {distributed.zero_sharding}",
            "It rebuilds the optimizer from a part of each group, which its state does not survive. Remove it.",
        ),
        (
            cfg.lr_scheduler._name == "pass_through",
            "--lr-scheduler pass_through",
            "That is for optimizers with a schedule of their own. Choose another scheduler.",
        ),
        (
            cfg.optimization.use_bmuf and (cfg.common.fp16 or cfg.common.bf16 or cfg.common.amp),
            "--use-bmuf in mixed precision",
            "fairseq's BMUF bypasses the loss scaler and the copying of weights. Use fp32.",
        ),
        (
            cfg.optimization.use_bmuf and cfg.bmuf.average_sync and not entry.optimizer.averageable_state,
            "--average-sync",
            "Its compressed state means something else on each worker. Remove that flag.",
        ),
        (
            entry.second_order and (cfg.common.fp16 or cfg.common.bf16),
            "--fp16, --bf16 or their memory-efficient forms",
            "They fold clipping into the loss scale, which would clip the curvature too. Use --amp or fp32.",
        ),
        (
            entry.second_order
            and any(getattr(cfg.model, f"{way}_activations", False) for way in ("checkpoint", "offload")),
            "--checkpoint-activations or --offload-activations",
            "fairseq's checkpointing cannot be differentiated twice. Remove that flag.",
        ),
        (
            entry.local and (cfg.common.fp16 or cfg.common.amp or keeps_master_weights(cfg)),
            "--fp16, --bf16 or --amp",
            "One worker would skip a batch alone, or only copies be averaged. Use --memory-efficient-bf16 or fp32.",
        ),
        (
            entry.capabilities.streams and keeps_master_weights(cfg),
            "--fp16 or --bf16",
            "They train copies of the weights, which no backward pass reaches. Use their --memory-efficient forms.",
        ),
        (entry.local and cfg.optimization.use_bmuf, "--use-bmuf", "It averages the workers itself. Remove that flag."),
    ]
    for applies, flag, remedy in refusals:
        if applies:
            raise OptionError(f"{entry.name} cannot run with {flag}. {remedy}")


def compact_obstacle(cfg: Any) -> str | None:
    if getattr(cfg.model, "base_layers", 0):
        return "--base-layers keeps other weights on each worker"
    if keeps_master_weights(cfg):
        return "--fp16 and --bf16 train copies of the weights; their --memory-efficient forms do not"
    return None
