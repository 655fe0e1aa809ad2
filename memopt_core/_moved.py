"""Where the modules and names of earlier releases went. The old ones still work, for programs and for pickles."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module, and the modules that now hold its names. An old package's modules moved along with it.
_CORE = {
    "adapting": ["binding.binding"],
    "base": ["engine.optimizer", "engine.method"],
    "binding.overrides": ["_overrides"],
    "binding.rehearsal": ["binding.dry_run"],
    "checkpoint": ["state.checkpoint"],
    "clipping": ["gradients.clipping", "stats.norms"],
    "compact": ["gradients.compact"],
    "compact.buffers": ["gradients.compact.owners"],
    "compact.guards": ["gradients.compact.owners"],
    "compact.optimizer": ["gradients.compact.store"],
    "compact.products": ["gradients.block_entries"],
    "compact.tracking": ["optimizers.nanoadam.observers"],
    "ddp": ["binding.ddp"],
    "dense": ["engine.adam", "options"],
    "devices": ["stats.devices"],
    "engine.admission": ["engine.method"],
    "engine.dense": ["engine.adam"],
    "engine.gradient_calls": ["engine.optimizer"],
    "engine.groups": ["engine.param_groups"],
    "engine.launches": ["engine.adam"],
    "engine.parts": ["engine.method"],
    "engine.replaced": ["engine.checks"],
    "engine.roster": ["engine.members"],
    "engine.step": ["engine.optimizer"],
    "feedback": ["stats.feedback"],
    "footprint": ["binding.sizes"],
    "gradients.stand_in": ["gradients.virtual"],
    "grouping": ["engine.roles"],
    "groups": ["engine.param_groups"],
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
    "_hf.fused_weights": ["_hf.checkpoints"],
    "_hf.loading": ["_hf.checkpoints"],
    "binding": ["_hf.accelerator"],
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
    "memopt_integrations.overrides": ["memopt_core._overrides"],
}

# What an old module called a name of its new home.
_FORMER_NAMES = {"dry_run": "rehearsal", "MemberIndex": "Places", "VirtualGradient": "StandIn"}

# Methods that every store had in release 0.2, and that have since become its limits or gone to a subclass.
_FORMER_STORE_METHODS: dict[str, Callable[..., Any]] = {
    "before_unscaling": lambda store: store.limits.refuse_scaling("Loss scaling") or store.held_gradients(),
    "compact_obstacle": lambda store: f"{store.owner.method} reads the whole gradient",
    "compact_parameters": lambda store: [],
    "declared_compact_bytes": lambda store, member: store.declared_gradient_bytes(member),
    "refuse_scaling": lambda store, cause: store.limits.refuse_scaling(cause),
    "scaling_obstacle": lambda store: store.limits.scaling,
}
# Methods that an optimizer had in release 0.1, and that its store now answers.
STORE_METHODS = {"declared_gradient_bytes", "discard_held_gradients", "gradients", "start_replicas"}
STORE_METHODS |= {"use_compact_grads", *_FORMER_STORE_METHODS}


def former_store_method(store: Any, name: str) -> Any:
    if name in _FORMER_STORE_METHODS:
        return functools.partial(_FORMER_STORE_METHODS[name], store)
    return object.__getattribute__(store, name)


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
            names |= {old: names[new] for new, old in _FORMER_NAMES.items() if new in names}
            vars(module).update({name: value for name, value in names.items() if not isinstance(value, ModuleType)})


def install() -> None:
    sys.meta_path.insert(0, OldPaths)  # first, since an emptied folder would import as a namespace package


def attribute(package: str, name: str) -> ModuleType:
    """Import an old module as a package's attribute, which importing the package used to make it."""
    if f"{package}.{name}" not in MODULES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
