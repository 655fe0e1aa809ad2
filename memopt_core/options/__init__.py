"""Typed option schemas. Constructors, groups, flags, `optim_args` and the docs all read the same one."""

from memopt_core.options.schema import (
    AdamOptions,
    Betas,
    Fragments,
    Group,
    Indices,
    KernelOptions,
    OptionError,
    Options,
    OptionSpec,
    OptionsT,
    option,
    suggestion,
)

__all__ = [
    "AdamOptions",
    "Betas",
    "Fragments",
    "Group",
    "Indices",
    "KernelOptions",
    "OptionError",
    "OptionSpec",
    "Options",
    "OptionsT",
    "option",
    "suggestion",
]
