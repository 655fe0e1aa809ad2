"""Refusing parameters that FSDP2 has replaced in the model, which would silently never get a gradient."""

import weakref

from torch import nn

from memopt_core._compat import fsdp_units
from memopt_core.options import OptionError
from memopt_core.state.part import Members, Owner, Part


class ReplacedParameters(Part):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._unchecked: weakref.ref[nn.Module] | None = None
        self._were_the_models: set[int] = set()

    def attach(self, model: nn.Module) -> None:
        self._unchecked, self._were_the_models = weakref.ref(model), set(map(id, model.parameters()))

    def prepare(self, members: Members) -> None:
        model = None if self._unchecked is None else self._unchecked()
        if model is not None and (pairs := [pair for unit in fsdp_units(model) for pair in unit.parameters()]):
            trained = {shard for shard, _ in pairs} | (set(model.parameters()) - {copy for _, copy in pairs})
            replaced = self._were_the_models - set(map(id, trained))
            for member in self.owner.members():
                if member.param.requires_grad and id(member.param) in replaced:
                    raise OptionError(
                        f"FSDP2 has replaced {member.label} in the model, so it would never be trained. Create the "
                        "optimizer after fully_shard(), and call model.reshard() first if the model has already run."
                    )
        self._unchecked = None
