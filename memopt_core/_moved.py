"""Where the modules of release 0.1 went. Their old paths still import, for programs and for pickles."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module, and the modules that now hold its names. An old package's modules moved along with it.
_CORE = {
    "adapting": ["binding.binding"],
    "base": ["engine.optimizer"],
    "checkpoint": ["state.checkpoint"],
    "clipping": ["gradients.clipping", "stats.norms"],
    "compact": ["gradients.compact"],
    "compact.buffers": ["gradients.compact.owners"],
    "compact.guards": ["gradients.compact.owners"],
    "compact.optimizer": ["gradients.compact.store"],
    "compact.products": ["gradients.block_entries"],
    "compact.tracking": ["optimizers.nanoadam.observers"],
    "ddp": ["binding.ddp"],
    "dense": ["engine.dense", "options"],
    "devices": ["stats.devices"],
    "feedback": ["stats.feedback"],
    "footprint": ["binding.sizes"],
    "grouping": ["engine.roles"],
    "groups": ["engine.groups"],
    "hessian": ["gradients.probed"],
    "hessian.optimizer": ["gradients.probed.store"],
    "hooks": ["gradients.hooks", "_compat"],
    "local": ["optimizers.local"],
    "local.files": ["binding.worker_files"],
    "lowrank": ["optimizers.lowrank"],
    "lowrank.grad_storage": ["gradients.in_error"],
    "lowrank.optimizer": ["optimizers.lowrank.layout", "optimizers.lowrank.options"],
    "member": ["state.member", "engine.checks"],
    "mfac": ["optimizers.sparse_mfac"],
    "norms": ["stats.norms"],
    "option_text": ["options.text"],
    "recording": ["stats.recording"],
    "scaler": ["gradients.scaler"],
    "sharded_state": ["state.sharded"],
    "summary": ["binding.summary"],
}
_INTEGRATIONS = {
    "binding": ["_hf.accelerator"],
    "estimate": ["cli.estimate"],
    "extras": ["_extras"],
    "hf_meta": ["cli.meta_model"],
    "hf_run": ["_hf.run"],
    "hf_stats": ["_hf.stats"],
    "import_hook": ["cli.import_hook"],
    "listing": ["cli.listing"],
    "switch": ["cli.switch"],
}
MODULES = {
    f"{package}.{old}": [f"{package}.{new}" for new in homes]
    for package, table in (("memopt_core", _CORE), ("memopt_integrations", _INTEGRATIONS))
    for old, homes in table.items()
} | {
    "memopt_integrations.logs": ["memopt_core._logs"],
    "memopt_integrations.overrides": ["memopt_core.binding.overrides"],
}

# Methods of an optimizer that its gradient store now answers.
STORE_METHODS = {
    *("before_unscaling", "declared_gradient_bytes", "discard_held_gradients", "gradients", "refuse_scaling"),
    *("scaling_obstacle", "compact_obstacle", "compact_parameters", "declared_compact_bytes", "start_replicas"),
    "use_compact_grads",
}


def _homes(name: str) -> list[str]:
    package, _, last = name.rpartition(".")
    moved_along = [f"{home}.{last}" for home in MODULES.get(package, ())]
    return MODULES.get(name) or [home for home in moved_along if importlib.util.find_spec(home)]


class OldPaths:
    """A finder and loader of modules that look each name up in its new home."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.startswith(("memopt_core.", "memopt_integrations."))
        return ModuleSpec(name, cls, is_package=True) if is_ours and _homes(name) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        for home in map(importlib.import_module, reversed(_homes(module.__name__))):
            names = {name: value for name, value in vars(home).items() if not name.startswith("__")}
            vars(module).update({name: value for name, value in names.items() if not isinstance(value, ModuleType)})


def install() -> None:
    sys.meta_path.insert(0, OldPaths)  # first, since an emptied folder would import as a namespace package


def attribute(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: importing the package used to import these modules too."""
    if f"{package}.{name}" not in MODULES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
