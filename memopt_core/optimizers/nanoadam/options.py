"""NanoAdam's options, and the schedules that follow from them."""

from dataclasses import dataclass
from typing import Literal

import torch

from memopt_core.kernels.jobs import ConfinedSelection
from memopt_core.kernels.layout import MAX_BLOCK_SIZE, BlockSelection
from memopt_core.options import AdamOptions, Betas, Fragments, OptionError, option


@dataclass(frozen=True)
class NanoAdamOptions(AdamOptions):
    # Ages stop at 65535, where only a slower decay than this would still need correcting.
    betas: Betas = option((0.9, 0.999), "Decay rates of the two moments", at_least=0, at_most=0.9999)
    k_init: float = option(0.01, "Density: the share of each block that is trained", above=0, at_most=1)
    block_size: int = option(
        4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE, fixed=True
    )
    largest: bool = option(False, "Select the largest magnitudes, not the smallest")
    mask_criterion: Literal["weights", "gradients"] = option("weights", "What the selection ranks")
    mask_interval: int = option(100, "Steps between selections; 0 or less means `total_steps // 2`")
    dynamic_density: bool = option(False, "Shrink the density linearly to `end_density`")
    end_density: float = option(0.04, "Density at `total_steps`", above=0, at_most=1)
    density_interval: int = option(100, "Steps between changes of density", at_least=1)
    total_steps: int | None = option(None, "Length of the run, for the schedules; integrations supply it", at_least=1)
    exclude_layers: Fragments = option(("classifier", "layernorm"), "Further name fragments that stay dense")
    dense_lr_scale: float = option(1.0, "Multiplies `lr` for the dense parameters", at_least=0)
    compress_heads: bool = option(False, "Make a large untied head sparse too")
    compact_grads: bool = option(
        False,
        "Keep only the selected entries of each gradient; integrations turn it on",
        per_group=False,
        saved=False,
    )
    state_dtype: Literal["float32", "bfloat16"] = option("float32", "Precision of the moments")
    track_updates: bool = option(False, "Count each sparse weight's updates, in 4 more bytes", per_group=False)
    decay_selected_only: bool = option(False, "Decay only the selected weights, which keeps a delta small", added=True)

    def check_combination(self) -> None:
        if self.total_steps is None and (self.dynamic_density or self.mask_interval <= 0):
            cause = "dynamic_density" if self.dynamic_density else f"mask_interval={self.mask_interval}"
            raise OptionError(f"{cause} needs total_steps, the number of optimizer steps in the run.")
        if not self.dynamic_density:
            self.refuse_idle(("end_density", "density_interval"), "set dynamic_density=True")
        elif self.k_init <= self.end_density:
            raise OptionError(
                f"dynamic_density shrinks the density, so k_init ({self.k_init}) must be above "
                f"end_density ({self.end_density})."
            )

    @property
    def dense_adam(self) -> tuple[float, Betas, float]:
        return self.lr * self.dense_lr_scale, self.betas, self.eps

    def moment_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.state_dtype == "bfloat16" else super().moment_dtype(weights)

    def reach(self, selection: BlockSelection) -> BlockSelection:
        """Return the selection to update, confined so that the other weights do not decay if `decay_selected_only`."""
        return ConfinedSelection(selection.layout, selection.offsets) if self.decay_selected_only else selection

    def changes_density_at(self, step: int) -> bool:
        return self.dynamic_density and step % self.density_interval == 0

    def selects_at(self, step: int) -> bool:
        interval = self.mask_interval if self.mask_interval > 0 else max(1, (self.total_steps or 0) // 2)
        return step == 1 or step % interval == 0 or self.changes_density_at(step)

    def density_at(self, step: int) -> float:
        if not self.dynamic_density or self.total_steps is None:
            return self.k_init
        progress = min(1, (step - step % self.density_interval) / self.total_steps)
        return self.k_init - (self.k_init - self.end_density) * progress
