"""Which methods run on which task. docs/comparison.md states the recipe in words."""

from typing import NamedTuple

from comparison.methods import METHODS
from memopt_core import REGISTRY


class Plan(NamedTuple):
    first_rate: float  # where AdamW's search starts
    methods: list[str]
    has_new_weights: bool = False  # which need a learning rate of their own
    untrained: tuple[str, ...] = ()  # methods whose model is also scored before training


# Densities, and the methods that have them.
DENSITIES = {
    0.05: "column_adafactor",
    0.2: "column_adafactor_20",
    0.5: "column_adafactor_50",
    1: "column_adafactor_100",
}
# These are plotted against the learning rate, so on these tasks their searches go two rates past the best.
SWEPT_METHODS, SWEPT_TASKS = ["adamw", "column_adafactor", "lora_equal"], ["german", "long"]

_COLUMNS = ["adamw", *DENSITIES.values(), "column_adafactor_int8"]
_LOW_RANK = ["apollo", "apollo_int8", "ldadamw", "dct_adamw"]
_ADAPTERS = ["lora", "lora_equal", "paca", "shira"]
_SECOND_ORDER = ["sparse_mfac", "adahessian"]
_LINEAR_ONLY = ["adamw_linear", "column_adafactor_linear"]
_PEERS = ["adafactor", "galore"]
_FEW = ["adamw", "column_adafactor", "column_adam", "nanoadam"]
_STREAMS = ["stream_adafactor", "stream_adafactor_bf16", "stream_adafactor_nf4"]
_IN_4_BITS = ["column_adafactor_nf4", "qlora", "column_adafactor_nf4_11", "qlora_2"]
UNTUNED = _STREAMS  # these run only at AdamW's rate, unless the task needs two rates

PLANS = {
    **dict.fromkeys(("translation_8", "translation_32"), Plan(3e-4, ["adamw", *_STREAMS])),
    **dict.fromkeys(("long_8", "long_32"), Plan(1e-3, ["adamw", *_STREAMS])),
    "translation": Plan(3e-4, [*SWEPT_METHODS, *_STREAMS, *_IN_4_BITS], untrained=("lora_equal", "qlora")),
    "long": Plan(
        3e-4,
        [*_COLUMNS, "column_adafactor_release", "column_adam", "lora_equal", *_STREAMS, _IN_4_BITS[0], "qlora_6"],
    ),
    "german": Plan(
        1e-3, [*_COLUMNS, "column_adam", "column_adafactor_linear", "nanoadam", *_LOW_RANK, *_ADAPTERS, *_PEERS]
    ),
    "english": Plan(3e-4, [*SWEPT_METHODS, *_LINEAR_ONLY, "lora_1", "lora_fixed", "paca"]),
    "banking77": Plan(1e-3, [*_FEW, "stream_adafactor", "lora_equal"], has_new_weights=True),
    "intents": Plan(3e-4, [*SWEPT_METHODS, *_STREAMS[1:], *_IN_4_BITS[:2]]),
    "scratch": Plan(
        1e-3,
        [
            *_FEW,
            "column_adafactor_100",
            *_LOW_RANK,
            "ldadamw_int8",
            *_SECOND_ORDER,
            *_PEERS,
            "adamw_8bit",
            "apollo_torch",
        ],
        has_new_weights=True,
    ),
}

# Each of our names with no options, and the method that stands for it. Each runs once on these tasks, with no search.
NAMES = {name: f"{name}_plain" if f"{name}_plain" in METHODS else name for name in ("adamw", *REGISTRY)}
NAMED_TASKS = ["german", "banking77"]
