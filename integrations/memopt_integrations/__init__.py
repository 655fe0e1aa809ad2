"""Adapters for training frameworks. Importing this package alone changes no other program."""

import sys
from importlib.machinery import ModuleSpec
from typing import Any


class _OldPaths:
    """Finds modules that have moved. It is asked last, so that the core and torch load only for such a module."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        from memopt_core._moved import OldPaths

        return OldPaths.find_spec(name)


sys.meta_path.append(_OldPaths)
