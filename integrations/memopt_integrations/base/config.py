"""Reading a model's config.json, and telling which settings of two configurations differ in their effect."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from memopt_core import OptionError

_DEPTH = re.compile(r"(^|_)(layers?|depths?|blocks|experts)(_per_block)?$")
_MOST_REPEATS = 2048
_NO_EFFECT = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "gradient_checkpointing"),
    *("label2id", "problem_type", "finetuning_task", "task_specific_params", "initializer_range"),
}


def refuse_absurd_depth(settings: Any, name: str, key: str = "") -> None:
    """Refuse a configuration whose layers would take hours to build. Even to read it can take that long."""
    if isinstance(settings, dict | list):
        for inner, value in settings.items() if isinstance(settings, dict) else ((key, each) for each in settings):
            refuse_absurd_depth(value, name, inner)
    elif isinstance(settings, int | float) and settings > _MOST_REPEATS and _DEPTH.search(key):
        raise OptionError(
            f"{name} has {key}={settings:,}, and memopt builds at most {_MOST_REPEATS:,}. Check that file."
        )


def read_config(name: str, trust_remote_code: bool) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise OptionError(f"{name} has no config.json. Give a model's folder, or its name on the Hugging Face hub.")
    if not path.exists() and (path.is_absolute() or name.startswith((".", "~"))):
        raise OptionError(f"There is no folder {name}.")
    source = path if path.exists() else name
    try:
        refuse_absurd_depth(transformers.PretrainedConfig.get_config_dict(source)[0], name)
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except OptionError:
        raise
    except Exception as error:  # Transformers has no one type for a configuration that it cannot read
        if "trust_remote_code" in str(error):
            raise OptionError(f"{name} needs its own code. If you trust it, add --trust-remote-code.") from error
        cause = error.__context__ if isinstance(error.__context__, ValueError) else ""  # where the JSON is wrong
        raise OptionError(" ".join(f"Cannot read the configuration of {name}: {error} {cause}".split())) from error


def with_parts(config: Any) -> list[Any]:
    """Return a configuration and those nested in it, with the language model's first among them."""
    parts = [part for key in config.sub_configs if (part := getattr(config, key, None)) is not None]
    parts.sort(key=lambda part: part is not config.get_text_config())
    return [config, *(each for part in parts for each in with_parts(part))]


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "model_type" in value:  # such as a vision tower's
            flat |= _flat(value, f"{prefix}{key}.")
        elif key[0] != "_" and key not in _NO_EFFECT and "drop" not in key:
            flat[prefix + key] = value
    return flat


def with_infinities(entries: dict[str, Any]) -> Any:
    """Read a float that JSON lacks, as Transformers writes it."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def settings_like(own: Any, text: str | bytes) -> Any:
    """Read a config.json as the same kind of configuration as `own`. In diffusers, that is a mapping."""
    entries = json.loads(text, object_hook=with_infinities)
    return entries if isinstance(own, Mapping) else own.from_dict(entries)


def _entries(config: Any) -> dict[str, Any]:
    return _flat(json.loads(json.dumps(config, default=str)) if isinstance(config, Mapping) else config.to_dict())


def changed_settings(old: Any, new: Any) -> dict[str, Any]:
    """Return the settings that differ between two configurations, defaults included."""
    before = _entries(old)
    return {key: value for key, value in _entries(new).items() if before.get(key) != value}


def is_vocabulary_size(key: str) -> bool:
    return key.rpartition(".")[2] == "vocab_size"


def is_label(key: str) -> bool:
    """Return whether a setting only names a class or a special token, and so is free to choose at loading."""
    return key.endswith(("id2label", "_token_id"))


def _counts_positions_from_padding(module: nn.Module) -> bool:
    names = [type(module).__name__, *dict(module.named_children())]
    return getattr(module, "padding_idx", None) is not None and any("position" in name.lower() for name in names)


def _is_free(key: str, model: Any) -> bool:
    """Return whether a setting has no effect on this model's outputs.

    Classifiers pool at special tokens, and decoders shift by them. Only a plain language model leaves them to
    `generate()`.
    """
    if not key.endswith(("bos_token_id", "eos_token_id", "pad_token_id")):
        return key.endswith("id2label")
    is_plain = model.can_generate() and not model.config.is_encoder_decoder
    return bool(is_plain) and not any(map(_counts_positions_from_padding, model.modules()))


def as_keywords(settings: Mapping[str, Any], model: Any) -> str:
    """Format those settings that affect a model's outputs as arguments of `from_pretrained`."""
    return ", ".join(f"{key}={settings[key]!r}" for key in sorted(settings) if not _is_free(key, model))
