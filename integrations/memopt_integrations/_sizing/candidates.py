"""What may be recommended, from the best quality to the worst."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from memopt_core import REGISTRY, OptionError
from memopt_integrations._sizing.quantised import QUANTISED
from memopt_integrations._sizing.rows import Sizer

Options = dict[str, Any]
Candidate = tuple[str, Options]

# In the order of what they cost in quality and convenience. Each keeps those before it.
_LEANER = (("compress_heads", True), ("grad_storage", "int8"), ("grad_storage", "release"))
_DENSITIES = (0.5, 0.25, 0.1)  # between every weight and the default


def _variants(sizer: Sizer, name: str, given: Options, is_traced: bool) -> list[Candidate]:
    """Return the options as given, and then ever leaner ones. What the user has set stays."""
    variants = [given]
    for option, value in _LEANER:
        if REGISTRY[name].takes(option) and option not in given:
            leaner = variants[-1] | {option: value}
            with suppress(OptionError):  # it clashes with a given option
                if sizer.footprint(name, leaner).total_bytes < sizer.footprint(name, variants[-1]).total_bytes:
                    variants.append(leaner)
    if not is_traced and len(variants) > 1 and "compress_heads" in variants[1].keys() - given.keys():
        del variants[0]  # unknown activations want the room
    return [(name, options) for options in variants]


def _by_weights_trained(methods: dict[str, Options]) -> list[Candidate]:
    usable = [name for name, entry in REGISTRY.items() if name in methods and not (entry.local or entry.second_order)]
    low_rank = [name for name in usable if REGISTRY[name].takes("grad_storage") and name != "column_adafactor"]
    given = methods.get("column_adafactor")
    denser: list[Candidate] = []
    if given is not None and not given.keys() & {"density", "rank"}:
        denser = [("column_adafactor", {"density": density} | given) for density in (1, *_DENSITIES)]
    every_weight = [*denser[:1], *((name, methods[name]) for name in low_rank)]
    return [*every_weight, *denser[1:], *((name, methods[name]) for name in usable if name not in low_rank)]


def unquantised(sizer: Sizer, methods: dict[str, Options], is_traced: bool) -> Iterator[Candidate]:
    """Yield AdamW, and then those of these methods that take less memory: first all that train every weight."""
    yield "adamw", {}
    adamw = sizer.footprint("adamw", {}).total_bytes
    for name, given in _by_weights_trained(methods):
        yield from (
            each for each in _variants(sizer, name, given, is_traced) if sizer.footprint(*each).total_bytes < adamw
        )


def over_a_quantised_base(methods: dict[str, Options]) -> list[Candidate]:
    """8 bits are slower than 4, so they are for a checkpoint that has them, or for those who ask for nothing else."""
    rows = ((row, methods.get(row, methods.get(name))) for row, (name, _) in QUANTISED.items())
    return [(row, options) for row, options in rows if options is not None]
