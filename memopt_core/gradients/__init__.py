"""Where a gradient lives between the backward pass and the step."""

from collections.abc import Callable

from memopt_core.gradients.columns import Columns
from memopt_core.gradients.int8 import Int8Store
from memopt_core.gradients.release import ReleasingStore
from memopt_core.gradients.selected import SelectedStore
from memopt_core.gradients.selection import Selector
from memopt_core.gradients.store import GradientStore
from memopt_core.state.member import Owner


def store_for(
    owner: Owner, selector: Selector[Columns], dense: Callable[[Owner], GradientStore] | None = None
) -> GradientStore:
    """Return the store that the `grad_storage` option names. `dense` makes the one for its default value."""
    for kind in (Int8Store, ReleasingStore):
        if kind.storage == owner.defaults.get("grad_storage"):
            return kind(owner, selector)
    return SelectedStore(owner, selector) if dense is None else dense(owner)
