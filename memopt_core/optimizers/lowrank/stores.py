"""The store that `grad_storage` names."""

from memopt_core.gradients.freed.int8 import Int8Store
from memopt_core.gradients.freed.release import ReleasingStore
from memopt_core.gradients.store import GradientStore
from memopt_core.optimizers.lowrank.layout import geometry_of
from memopt_core.state.part import Owner


def store_for(owner: Owner, dense: type[GradientStore] = GradientStore) -> GradientStore:
    storage = owner.defaults.setdefault("grad_storage", "dense")  # an optimizer pickled by 0.1 has none
    if storage == "int8":
        return Int8Store(owner, lambda member: geometry_of(member).columns)
    return ReleasingStore(owner) if storage == "release" else dense(owner)
