"""`memopt list`."""

from collections.abc import Iterable, Sequence

from memopt_core import REGISTRY
from memopt_core.binding import KernelOptions, OptionSpec, lookup


def _as_text(value: object) -> str:
    """Format a value as `optim_args` takes it."""
    return f"({','.join(map(str, value))})" if isinstance(value, tuple) else str(value).lower()


def _section(title: str, specs: Iterable[OptionSpec]) -> str:
    lines = (f"  {f'{spec.name}={_as_text(spec.default)}':28} {spec.help} ({spec.accepts})" for spec in specs)
    return "\n".join([title, *lines]).replace("`", "")


def listing(names: Sequence[str]) -> str:
    common = KernelOptions.specs()
    sections = [
        _section(
            f"{entry.name}: {entry.purpose}",
            (spec for spec in entry.schema.specs().values() if spec != common.get(spec.name)),
        )
        for entry in map(lookup, names or REGISTRY)
    ]
    return "\n\n".join([*sections, _section("Every method also takes:", common.values())])
