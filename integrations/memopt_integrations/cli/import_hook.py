"""Written by `memopt enable`; `memopt disable` removes it, and MEMOPT_DISABLE=1 switches it off.

It runs at every start of Python, so it imports nothing that is not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WAITING = {
    "fairseq": "memopt_fairseq",
    "timm.optim": "memopt_integrations.timm",
    "transformers.training_args": "memopt_integrations.hf_names",
    "transformers.trainer": "memopt_integrations.hf",
}


def _find(name: str, path: "Any" = None) -> "ModuleSpec | None":
    finders = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
    return next(
        filter(None, (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))), None
    )


class _Loader:
    """Imports the integration, which imports the framework itself, with any fixes that must come first."""

    def __init__(self, real: "Any") -> None:
        self._real = real

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def exec_module(self, module: "ModuleType") -> None:
        name = module.__name__
        if name not in _WAITING or name not in sys.modules:
            self._real.exec_module(module)
            return
        integration = _WAITING.pop(name)
        del sys.modules[name]
        try:
            __import__(integration)
        except ImportError as error:  # a program that does not use memopt must still run
            print(f"memopt's optimizers are not available: {error}", file=sys.stderr)
        finally:
            sys.modules.setdefault(name, module)  # the import system expects an entry, even after a failure
        if sys.modules[name] is module:
            self._real.exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WAITING or _find(_WAITING[name].partition(".")[0]) is None:
            return None
        spec = _find(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def install() -> None:
    if os.environ.get("MEMOPT_DISABLE", "") in ("", "0"):
        sys.meta_path.insert(0, _Finder())
