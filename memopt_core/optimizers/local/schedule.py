"""The length of each round. Gu and others, "A Quadratic Synchronization Rule", arXiv 2310.14423."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from memopt_core.options import Options, option

_whole = partial(option, per_group=False)


@dataclass(frozen=True)
class RoundOptions(Options):
    warmup_steps: int | None = _whole(
        None, "Steps during which rounds last `init_h`; integrations supply it", at_least=0
    )
    total_steps: int | None = _whole(None, "Length of the run, which ends averaged; integrations supply it", at_least=1)
    alpha: float = _whole(0.0, "A round lasts `(alpha / lr) ** power` steps; 0 keeps it at `init_h`", at_least=0)
    power: float = _whole(2.0, "Exponent of the rule", above=0)
    min_h: int = _whole(1, "Shortest round under the rule", at_least=1)
    init_h: int = _whole(1, "Steps in a round during warm-up, or always if `alpha` is 0", at_least=1)

    @property
    def averaged_fields(self) -> Sequence[str]:
        """The state that is averaged with the weights."""
        return ()

    def sharding_obstacle(self) -> str | None:
        return "local rounds need a whole model on each worker; use DDP, or ldadamw"

    def round_length(self, steps_done: int) -> int:
        remaining = math.inf if self.total_steps is None else self.total_steps - steps_done
        length: float = self.init_h
        if self.alpha and steps_done >= (self.warmup_steps or 0):
            exponent = self.power * (math.log(self.alpha) - math.log(self.lr)) if self.lr > 0 else math.inf
            # The small factor keeps (0.3 / 0.1) ** 2, which is 8.999..., from becoming 8.
            length = max(math.exp(exponent) * (1 + 1e-12), self.min_h) if exponent < 40 else math.inf
        length = min(length, remaining)
        return max(1, self.min_h if length == math.inf else int(length))
