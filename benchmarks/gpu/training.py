"""One run of the headline: a Llama with random weights goes through Trainer, as users set it up."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import memopt_integrations.hf  # noqa: F401
from memopt_core import REGISTRY
from memopt_integrations.estimate.rows import Sizer
from memopt_integrations.estimate.trace import Workload
from packing import in_nf4

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
RATES = {"frozen": 1e-2, "stream_adafactor": 2e-5, "column_adafactor": 2e-5, "lora": 2e-4}
# The numbers of the steps. On a few tokens the device has little to do, so those steps bound the host's time.
TIMED, SHORT, PROFILED = range(3, 7), range(7, 11), 11
FEW_TOKENS, ACCUMULATION = 8, 2


class Run(NamedTuple):
    method: str  # `frozen` trains only the norms, and `lora` has rank 16
    in_4bit: bool
    layers: int
    device: str

    @property
    def config(self) -> LlamaConfig:
        sizes = TINY if self.device == "cpu" else LLAMA_3_8B
        return LlamaConfig(num_hidden_layers=self.layers, use_cache=False, **sizes)

    @property
    def tokens(self) -> int:
        return 16 if self.device == "cpu" else 2048


def estimated_bytes(run: Run) -> int | None:
    """Return the peak that `memopt estimate` gives, with the gradients once more for accumulation."""
    if run.method == "frozen":
        return None
    row = run.method if not run.in_4bit else "qlora" if run.method == "lora" else f"{run.method}_4bit"
    with torch.device("meta"):
        model = LlamaForCausalLM._from_config(run.config, dtype=torch.bfloat16)
    found = Sizer(model, 1).row(row, {}, Workload(1, run.tokens, True, torch.bfloat16, run.device))
    return found.needed_bytes + found.footprint.grad_bytes


def _model(run: Run) -> torch.nn.Module:
    make = partial(LlamaForCausalLM._from_config, run.config, dtype=torch.bfloat16)
    with torch.device(run.device):
        model = in_nf4(make, run.device) if run.in_4bit else make()
    if run.method == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    for param in model.parameters() if run.method == "frozen" else ():
        param.requires_grad_(param.dim() < 2)
    return model


class _Counting(torch.utils.data.IterableDataset):
    """Rows that count through a few tokens, which any method learns at once."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for row in range(PROFILED * ACCUMULATION):
            is_short = row // ACCUMULATION + 1 in SHORT
            ids = torch.arange(FEW_TOKENS if is_short else self._run.tokens) % 8
            yield {"input_ids": ids, "labels": ids}


class _Clock(TrainerCallback):
    def __init__(self, on_gpu: bool) -> None:
        self.ends: dict[int, float] = {}
        self._on_gpu, self.device_seconds = on_gpu, None
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if on_gpu else None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        self.ends[state.global_step] = time.perf_counter()
        if self._profile and state.global_step == PROFILED - 1:
            self._profile.start()
        elif self._profile and state.global_step == PROFILED:
            self._profile.stop()
            on_device = (each for each in self._profile.events() if each.device_type.name == "CUDA")
            self.device_seconds = sum(each.time_range.elapsed_us() for each in on_device) / 1e6

    def median_seconds(self, steps: range) -> float:
        return statistics.median(self.ends[step] - self.ends[step - 1] for step in steps)


def measure(run: Run) -> dict[str, Any]:
    torch.manual_seed(0)
    on_gpu = run.device != "cpu"
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            optim=run.method if run.method in REGISTRY else "adamw_torch_fused",
            learning_rate=RATES[run.method] * (1 if on_gpu else 30),
            lr_scheduler_type="constant",
            max_steps=PROFILED,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=ACCUMULATION,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            max_grad_norm=1.0,
            bf16=True,
            use_cpu=not on_gpu,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(_model(run), args, train_dataset=_Counting(run), callbacks=[clock := _Clock(on_gpu)])
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][: TIMED[-1]]
    return {
        "tokens_per_second": run.tokens * ACCUMULATION / clock.median_seconds(TIMED),
        "step_seconds": clock.median_seconds(TIMED),
        "device_seconds": clock.device_seconds,
        "host_seconds": clock.median_seconds(SHORT[1:]),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "estimated_bytes": estimated_bytes(run),
        "losses": losses,
        "loss_falls": losses[-1] < losses[0] and all(map(math.isfinite, losses)),
    }
