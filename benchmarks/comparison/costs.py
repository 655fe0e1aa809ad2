"""Each method's state, peak memory and time in the very runs of one task, and its estimated peak in another."""

from functools import partial

import torch

from comparison.methods import optimizers_for
from comparison.tasks import TASKS
from comparison.training import Setting, splits_of, training_step
from memopt_core import state_bytes
from memopt_integrations.base.model import meta_model
from memopt_integrations.estimate.rows import Sizer
from memopt_integrations.estimate.trace import Workload
from memory import forget_peak, in_new_process, peak_bytes
from timing import interleaved

TASK = "german"
ROUNDS = 5
ESTIMATED_TASK = "translation"
# The methods in the README's picture, each with its row of `memopt estimate` and its options.
ESTIMATED = {
    "adamw": ("adamw", {}),
    "stream_adafactor_bf16": ("stream_adafactor", {}),
    "stream_adafactor_nf4": ("stream_adafactor_4bit", {}),
    "column_adafactor": ("column_adafactor", {}),
    "column_adafactor_nf4_11": ("column_adafactor_4bit", {"rank": 11}),
    "lora_equal": ("lora", {"rank": 25}),
    "qlora": ("qlora", {"rank": 20}),
    "qlora_2": ("qlora", {"rank": 2}),
}


class _Run:
    def __init__(self, method: str, setting: Setting) -> None:
        self.setting, splits = setting._replace(autocast=TASKS[TASK].autocast), splits_of(TASKS[TASK], setting, 0)
        self.model, self.batch = TASKS[TASK].model(splits).to(setting.device).train(), splits.train[0]
        for param in self.model.parameters():
            param.data = param.data.clone()  # out of the mapped file, whose pages would count or not by chance
        self.optimizers = optimizers_for(method, self.model, 1e-6, None, pretrained=True)

    def step(self) -> None:
        training_step(self.setting, self.model, self.optimizers, self.batch)


def _timed(method: str, setting: Setting) -> dict[str, float]:
    run, peer = _Run(method, setting), _Run("adamw", setting)
    seconds = interleaved({"own": run.step, "peer": peer.step}, ROUNDS, setting.device, warm_up=1)
    ratio = (torch.tensor(seconds["own"]) / torch.tensor(seconds["peer"])).median()
    return {"state_bytes": sum(map(state_bytes, run.optimizers)), "time_over_adamw": round(float(ratio), 3)}


def _two_steps(method: str, setting: Setting) -> None:
    run = _Run(method, setting)
    forget_peak(setting.device)
    run.step()
    run.step()


def measure(method: str, setting: Setting) -> dict[str, float]:
    timed = in_new_process(partial(_timed, method, setting))  # first, so that the peak includes no compiling
    return timed | {"peak_bytes": peak_bytes(partial(_two_steps, method, setting), setting.device)}


def estimated_peak(method: str) -> int:
    """Return the bytes that a GPU would need for this method's run, with checkpointing."""
    task, (row, options) = TASKS[ESTIMATED_TASK], ESTIMATED[method]
    model = meta_model(task.name, torch.float32 if method == "adamw" else torch.bfloat16, False)
    return Sizer(model, 1).row(row, options, Workload(task.rows, 64, True, torch.bfloat16, "cuda")).peak_bytes
