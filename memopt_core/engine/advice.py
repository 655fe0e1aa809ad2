"""Warnings for the runs in which any method would save nothing, or train next to nothing."""

import difflib

import torch
from torch import Tensor, nn

from memopt_core.distributed.shards import local
from memopt_core.engine.quantised import quantised_tensors
from memopt_core.state.part import Members, Part
from memopt_core.stats.devices import format_bytes

_SAMPLE = 256
_KINDS = {"adapter": "adapters", "delta": "adapters", "embedding": "embeddings", "norm": "norms", "pooler": "poolers"}


def _upcast_bytes(model: nn.Module) -> int:
    """Return the size of the fp32 matrices, if they are most of the model and a sample shows them to be bf16 values."""
    matrices = [param for param in model.parameters() if param.dim() > 1]
    wide = [local(param) for param in matrices if param.dtype == torch.float32]
    wide = [each for each in wide if type(each) in (Tensor, nn.Parameter) and each.numel() and not each.is_meta]
    if 2 * sum(map(Tensor.numel, wide)) <= sum(local(param).numel() for param in matrices):
        return 0
    sample = torch.cat([each.detach()[-1].flatten()[:_SAMPLE].cpu() for each in wide[:: len(wide) // 8 + 1]])
    values = sample.unique()  # zeros and constants say nothing, and a new head has not been rounded
    is_upcast = len(values) > 16 and (values.bfloat16() == values).float().mean() > 0.5
    return sum(each.nbytes for each in wide) if is_upcast else 0


class GeneralAdvice(Part):
    def admit(self, members: Members) -> None:
        trainable = [member for member in members if member.param.requires_grad]
        is_everything = len(members) == sum(len(group["params"]) for group in self.owner.param_groups)
        if is_everything and trainable and not any(member.compressed for member in trainable):
            kinds = {
                "vectors"
                if member.param.dim() < 2
                else "heads"
                if member.role.endswith("head")
                else _KINDS.get(member.role, "matrices that are excluded or too small")
                for member in trainable
            }
            self.owner.warn(
                f"{self.owner.method} compresses nothing here, and is plain AdamW: all that is trainable is "
                f"{', '.join(sorted(kinds))}. To save memory, let it train the model's own matrices"
                f"{', with a rank below their dimensions' * ('compress_heads' in self.owner.defaults)}."
            )

    def attach(self, model: nn.Module) -> None:
        roles = {member.role for member in self.owner.members() if member.param.requires_grad}
        if roles.isdisjoint(("adapter", "delta")) and (layers := list(quantised_tensors(model))):
            self.owner.warn(
                f"{len(layers)} of this model's matrices are quantised, such as {layers[0]}, and {self.owner.method} "
                "will not train them. Only the rest, such as embeddings and norms, will move. To train them, choose "
                "column_adafactor by name, as in optim= or create_optimizer()."
            )
        if "delta" not in roles and (size := _upcast_bytes(model)):
            self.owner.warn(
                f"This model's weights were saved in bf16 but loaded in fp32, and take {format_bytes(size)} for "
                f"{format_bytes(size // 2)}. memopt trains bf16 weights, with stochastic rounding. Load them with "
                "dtype=torch.bfloat16: in TRL, model_init_kwargs={'dtype': 'bfloat16'}; in LLaMA-Factory, "
                "pure_bf16: true."
            )


class FragmentAdvice(Part):
    """Refuses `exclude_layers` where parameters have no names, and warns of a fragment that matches none."""

    def _refuse_unnamed(self, members: Members) -> None:
        for member in (each for each in members if each.compressed and each.param.requires_grad):
            if member.options.exclude_layers and not any(member.group["names"]) and "sparse" not in member.group:
                member.options.refuse_idle(["exclude_layers"], "pass model.named_parameters() so that it has names")

    def admit(self, members: Members) -> None:
        self._refuse_unnamed(members)
        asked = {fragment for member in members for fragment in member.options.exclude_layers}
        asked -= set(members[0].options.spec("exclude_layers").default) if members else set()
        names = [name.lower() for group in self.owner.param_groups for name in group["names"]] if asked else []
        for fragment in sorted(asked):
            if any(names) and not any(fragment in name for name in names):
                parts = {part for name in names for part in name.split(".") if not part.isdigit()}
                close = difflib.get_close_matches(fragment, [*parts, *names], n=1, cutoff=0)
                self.owner.warn(f"exclude_layers={fragment!r} matches no parameter. Did you mean {close[0]!r}?")
