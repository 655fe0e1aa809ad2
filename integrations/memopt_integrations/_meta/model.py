"""A Transformers model on the meta device, from its configuration alone."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from memopt_core import OptionError
from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    import transformers

# For a configuration that names no class. Those that keep an encoder or a vision tower come first.
_USUAL_HEADS = [
    f"AutoModel{task}"
    for task in ("ForSeq2SeqLM", "ForSpeechSeq2Seq", "ForImageTextToText", "ForMaskedLM", "ForCausalLM", "")
]

_DEPTH = re.compile(r"(^|_)(layers?|depths?|blocks|experts)(_per_block)?$")
_MOST_REPEATS = 2048


def refuse_absurd_depth(settings: Any, name: str, key: str = "") -> None:
    """Refuse a configuration whose layers would take hours to build. Even reading it may make a list of them."""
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


def _build(config: Any, trust_remote_code: bool, **settings: Any) -> Any:
    own_code = getattr(config, "auto_map", {}) if trust_remote_code else {}
    for architecture in () if own_code else config.architectures or ():
        kind: Any = getattr(transformers, architecture, None)
        if transformers.PreTrainedModel in getattr(kind, "__mro__", ()):
            return kind._from_config(config, **settings)
    for head in _USUAL_HEADS:
        auto = getattr(transformers, head)
        if head in own_code or (not own_code and type(config) in auto._model_mapping):
            return auto.from_config(config, trust_remote_code=trust_remote_code, **settings)
    raise ValueError("its class is unknown, so add `architectures` to config.json")


def with_parts(config: Any) -> list[Any]:
    """Return a configuration and those nested in it, with the language model's first among them."""
    parts = [part for key in config.sub_configs if (part := getattr(config, key, None)) is not None]
    parts.sort(key=lambda part: part is not config.get_text_config())
    return [config, *(each for part in parts for each in with_parts(part))]


def build_on_meta(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> nn.Module:
    for part in with_parts(config):  # as `from_pretrained` does
        part.dtype = dtype
    # A configuration may name an attention that is not installed, or one that would be fetched from the hub.
    with torch.device("meta"):
        try:
            try:
                model: nn.Module = _build(config, trust_remote_code, dtype=dtype, attn_implementation="sdpa")
            except ValueError:  # as in Transformers, which takes SDPA wherever the model has it
                model = _build(config, trust_remote_code, dtype=dtype, attn_implementation="eager")
        except Exception as error:  # whatever the model's constructor makes of a wrong configuration
            raise OptionError(f"Cannot build {config.name_or_path} in {dtype}: {error}") from error
    return model


def meta_model(name: str, dtype: torch.dtype | None, trust_remote_code: bool) -> nn.Module:
    """Build the model of a folder or hub name on the meta device, in `dtype`, or else its configuration's, or fp32."""
    config = read_config(name, trust_remote_code)
    saved = next((part.dtype for part in with_parts(config) if part.dtype), torch.float32)
    return build_on_meta(
        config, dtype or (getattr(torch, saved) if isinstance(saved, str) else saved), trust_remote_code
    )
