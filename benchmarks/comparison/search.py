"""The learning-rate search, which is the same for every method.

It walks along 1e-3, 3e-3, 1e-2, ... from the method's usual rate, until the best rate has a worse one on each side.
"""

import math
from collections.abc import Mapping

MOST_RATES = 7


def _neighbour(rate: float, direction: int) -> float:
    place = round(2 * math.log10(rate)) + direction
    return float(f"{(1, 3)[place % 2]}e{place // 2}")


def nearest(rate: float) -> float:
    return _neighbour(rate, 0)


def best_rate(merits: Mapping[float, float]) -> float:
    """Of equals the lowest, so that a search in which everything diverges moves down."""
    return max(sorted(merits), key=merits.__getitem__)


def untried_neighbours(merits: Mapping[float, float], reach: int = 1) -> list[float]:
    best = best_rate(merits)
    directions = (-1,) if merits[best] == -math.inf else (1, -1, 2, -2)[: 2 * reach]
    return [rate for direction in directions if (rate := _neighbour(best, direction)) not in merits]


def next_rate(merits: Mapping[float, float], first: float, most: int = MOST_RATES, reach: int = 1) -> float | None:
    """`merits` holds the rates tried so far; higher is better. None means that the search is over."""
    if not merits:
        return first
    return next(iter(untried_neighbours(merits, reach)), None) if len(merits) < most else None
