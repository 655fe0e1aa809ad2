"""docs/reference.md, from the public names' signatures and docstrings."""

import importlib
import inspect
import re

import memopt_core
from memopt_core import REGISTRY, LocalOptimizer, MemoptOptimizer, RetryingScaler
from memopt_integrations import deltas
from memopt_integrations.accelerate import MemoptCallback

MODULES = {
    "memopt_core": memopt_core.__all__,
    "memopt_integrations.accelerate": ["MemoptCallback"],
    "memopt_integrations.deltas": deltas.__all__,
    "memopt_integrations.hf_factory": ["make_optimizer"],
    "memopt_integrations.lightning": ["MemoptCallback", "setup_fabric"],
    "memopt_integrations.wandb": ["log_to_wandb"],
}
METHODS = {
    MemoptOptimizer: "attach backward clip_grad_norm_ grad_norm remove_hooks scale_gradients_ set_options stats",
    LocalOptimizer: "averaged finish_round get_local_step step",
    RetryingScaler: "accumulate",
    MemoptCallback: "add_arguments attach averaged create_optimizer remove",
}
NAMES = {entry.optimizer: name for name, entry in REGISTRY.items()}
SURFACE = """\
A program that uses only what the manual shows keeps working in later releases: the names on this page and in the
manual's examples, the optimizers' names and options, the fairseq flags and the `memopt` command. Where a change is
worth breaking one, the [changelog](../CHANGELOG.md) gives the upgrade step. Checkpoints, deltas and adapters open in
every later release, and resume with the options that they had.

Everything else is internal, and may move or go."""


def call_of(value):
    if value is MemoptOptimizer:
        return "(params, lr, **options)"
    if inspect.isclass(value) and issubclass(value, Exception):
        return ""
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described(value):
    """The docstring, with its arguments as a list. A method's options have a table on its own page."""
    text = inspect.cleandoc(value.__doc__).partition("\n\nOptions:")[0]
    text, _, arguments = text.partition("\n\nArgs:\n")
    items = re.sub(r"^    ([*\w, ]+): ", r"- `\1`: ", re.sub(r"\n {8}", " ", arguments), flags=re.MULTILINE)
    return f"{text}\n\n{items}".strip()


def entries(name, value, level="###"):
    if value is REGISTRY:
        classes = ", ".join(f"`{kind.__name__}` (`{name}`)" for kind, name in NAMES.items())
        yield f"{level} `REGISTRY`\n\nEach optimizer's class, options and capabilities, by name."
        yield f"The classes take the arguments of `MemoptOptimizer`, and have pages of their own: {classes}."
    if value is REGISTRY or value in NAMES:
        return
    assert value.__doc__, f"{name} has no docstring"
    yield f"{level} `{name}{call_of(value)}`\n\n{described(value)}"
    for method in METHODS.get(value, "").split():
        yield from entries(f"{name}.{method}", getattr(value, method), "####")


def page():
    parts = [
        "# API reference",
        "Made from the docstrings by `python tests/test_docs.py`. Each method's page lists its options.",
        SURFACE,
    ]
    for module, names in MODULES.items():
        parts.append(f"## {module}")
        for name in names:
            parts += entries(name, getattr(importlib.import_module(module), name))
    return "\n\n".join(parts) + "\n"
