"""`memopt enable` and `memopt disable`: the start-up hook of this Python environment."""

import shutil
import sysconfig
from pathlib import Path

from memopt_integrations.cli import import_hook

_MODULE = "_memopt_hook"


def _files() -> tuple[Path, Path]:
    folder = Path(sysconfig.get_path("purelib"))
    return folder / f"{_MODULE}.py", folder / "memopt_hook.pth"


def enable() -> str:
    module, trigger = _files()
    shutil.copyfile(import_hook.__file__, module)  # a copy, so that uninstalling memopt breaks nothing
    trigger.write_text(f"import {_MODULE}; {_MODULE}.install()\n")
    return f"fairseq, timm and Transformers now accept memopt's optimizers in this environment ({trigger})."


def disable() -> str:
    module, trigger = _files()
    was_enabled = trigger.exists()
    trigger.unlink(missing_ok=True)
    module.unlink(missing_ok=True)
    return "The hook is removed." if was_enabled else "The hook was not enabled in this environment."
