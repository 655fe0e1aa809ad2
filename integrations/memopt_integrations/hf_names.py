"""Importing this makes `TrainingArguments` accept our names. `hf` does so, and makes `Trainer` follow."""

from typing import Any

from memopt_core import REGISTRY
from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    import transformers
    import transformers.training_args as training_args


def require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise ImportError(
                f"memopt needs {owner.__name__}.{name}, which Transformers {transformers.__version__} lacks. "
                "Install a supported version: pip install 'transformers>=4.57,<6'."
            )


def _add_member(enum: Any, value: str) -> None:
    """Add a member to an enum in place, so that every reference to the enum sees it."""
    if value in enum._value2member_map_:
        raise ImportError(f"Transformers or another library already has an optimizer named {value!r}.")
    name = value.upper()
    member = str.__new__(enum, value)
    member._name_, member._value_, member._sort_order_ = name, value, len(enum._member_names_)
    # As a plain string, so that `training_args.bin` opens where memopt is not installed.
    member.__reduce_ex__ = lambda protocol: (str, (value,))
    setattr(enum, name, member)
    enum._member_names_.append(name)
    enum._member_map_[name] = enum._value2member_map_[value] = member


require(training_args, "OptimizerNames")
for _name in REGISTRY:
    _add_member(training_args.OptimizerNames, _name)
