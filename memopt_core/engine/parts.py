"""How a method names what it is given."""

from collections.abc import Callable
from typing import NamedTuple

from memopt_core.gradients.store import GradientStore
from memopt_core.state.part import Owner, Part


class Parts(NamedTuple):
    """Each is called with the optimizer, once."""

    store: Callable[[Owner], GradientStore] = GradientStore
    others: tuple[Callable[[Owner], Part], ...] = ()  # observers, and keepers of state that no one parameter owns
