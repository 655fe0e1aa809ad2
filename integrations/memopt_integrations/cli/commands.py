"""What each subcommand does and prints. Each imports what it needs itself, since torch takes seconds to load."""

import shutil
import sysconfig
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from memopt_integrations.cli import import_hook

_HOOK = "_memopt_hook"


def _as_text(value: object) -> str:
    """Format a value as `optim_args` takes it."""
    return f"({','.join(map(str, value))})" if isinstance(value, tuple) else str(value).lower()


def _section(title: str, specs: Iterable[Any]) -> str:
    lines = (f"  {f'{spec.name}={_as_text(spec.default_by_name)}':28} {spec.help} ({spec.accepts})" for spec in specs)
    return "\n".join([title, *lines]).replace("`", "")


def _list(args: Namespace) -> str:
    from memopt_core import REGISTRY
    from memopt_core.binding import KernelOptions, lookup

    common = KernelOptions.specs()
    entries = list(map(lookup, args.names or REGISTRY))
    own = [[spec for spec in each.schema.specs().values() if spec != common.get(spec.name)] for each in entries]
    shared = [spec for spec in common.values() if any(spec in each.schema.specs().values() for each in entries)]
    sections = [_section(f"{each.name}: {each.purpose}", specs) for each, specs in zip(entries, own, strict=True)]
    return "\n\n".join([*sections, _section("Every method also takes:", shared)])


def _estimate(args: Namespace) -> str:
    from memopt_integrations.estimate import estimate

    return estimate(args)


def _diff(args: Namespace) -> str:
    from memopt_integrations import deltas

    if args.format == "peft":
        options = {"merges": not args.no_merge, "rank": args.rank, "trust_remote_code": args.trust_remote_code}
        return str(deltas.export_peft(args.base, args.tuned, args.output, **options))
    if args.no_merge or args.rank:
        raise ValueError("--no-merge and --rank have no effect without --format peft.")
    return str(deltas.diff(args.base, args.tuned, args.output, trust_remote_code=args.trust_remote_code))


def _apply(args: Namespace) -> str:
    from memopt_integrations import deltas

    folder = deltas.apply(args.base, args.delta, args.output, trust_remote_code=args.trust_remote_code)
    return f"Wrote {folder}. Each tensor has the tuned model's checksum."


def _merge(args: Namespace) -> str:
    from memopt_integrations import deltas

    return f"Wrote {deltas.merge(args.base, args.adapter, args.output, trust_remote_code=args.trust_remote_code)}."


def _hook_files() -> tuple[Path, Path]:
    folder = Path(sysconfig.get_path("purelib"))
    return folder / f"{_HOOK}.py", folder / "memopt_hook.pth"


def _enable(_: Namespace) -> str:
    module, trigger = _hook_files()
    shutil.copyfile(import_hook.__file__, module)  # a copy, so that uninstalling memopt breaks nothing
    trigger.write_text(f"import {_HOOK}; {_HOOK}.install()\n")
    return f"fairseq, timm and Transformers now accept memopt's optimizers in this environment ({trigger})."


def _disable(_: Namespace) -> str:
    module, trigger = _hook_files()
    was_enabled = trigger.exists()
    trigger.unlink(missing_ok=True)
    module.unlink(missing_ok=True)
    return "The hook is removed." if was_enabled else "The hook was not enabled in this environment."


COMMANDS = {
    "list": _list,
    "estimate": _estimate,
    "diff": _diff,
    "apply": _apply,
    "merge": _merge,
    "enable": _enable,
    "disable": _disable,
}
