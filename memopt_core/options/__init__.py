"""Typed option schemas. Constructors, groups, flags, `optim_args` and the docs all read the same one."""

from memopt_core.options.schema import AdamOptions, Group, KernelOptions, Options, OptionsT
from memopt_core.options.spec import Betas, Fragments, OptionError, OptionSpec, option, suggestion

__all__ = [
    "AdamOptions",
    "Betas",
    "Fragments",
    "Group",
    "KernelOptions",
    "OptionError",
    "OptionSpec",
    "Options",
    "OptionsT",
    "option",
    "suggestion",
]
