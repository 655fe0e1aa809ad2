"""Each method's state, peak memory and time, in the very runs of one task."""

from functools import partial

import torch

from comparison.methods import optimizers_for
from comparison.tasks import TASKS
from comparison.training import Setting, splits_of, training_step
from memopt_core import state_bytes
from memory import forget_peak, in_new_process, peak_bytes
from timing import interleaved

TASK = "german"
ROUNDS = 5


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
