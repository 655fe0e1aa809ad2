"""Building a model on the meta device from its configuration alone."""

import copy
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn

from memopt_core import OptionError
from memopt_integrations.base.config import read_config, refuse_absurd_depth, with_parts

# For a configuration that names no class. Those that keep an encoder or a vision tower come first.
_USUAL_HEADS = [
    f"AutoModel{task}"
    for task in ("ForSeq2SeqLM", "ForSpeechSeq2Seq", "ForImageTextToText", "ForMaskedLM", "ForCausalLM", "")
]
_DENOISERS = ("transformer", "unet")


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Silence logs and warnings, while running or loading a model in a way that the user did not ask for."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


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


def holds_diffusers(folder: Path) -> bool:
    """Return whether a folder holds a diffusers pipeline or model."""
    config = folder / "config.json"
    is_model = config.is_file() and b'"_diffusers_version"' in config.read_bytes()
    return is_model or (folder / "model_index.json").is_file()


def meta_diffusion_model(folder: Path, dtype: torch.dtype | None) -> nn.Module:
    """Build a diffusers model, or a pipeline's denoiser, on the meta device: in `dtype`, or else in fp32."""
    if (folder / "model_index.json").is_file():
        if not (found := [folder / part for part in _DENOISERS if (folder / part / "config.json").is_file()]):
            raise OptionError(f"The pipeline {folder} has no {' or '.join(_DENOISERS)}. Give the subfolder to train.")
        folder = found[0]
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        refuse_absurd_depth(settings, str(folder))
        import diffusers

        kind: Any = getattr(diffusers, settings["_class_name"])
        with torch.device("meta"):
            model: Any = kind.from_config(settings)
    except ImportError as error:
        raise OptionError(f"{folder} holds a diffusers model, which needs `pip install diffusers`: {error}") from error
    except Exception as error:  # whatever the model's constructor makes of a wrong configuration
        raise OptionError(f"Cannot build {folder}: {error}") from error
    model.register_to_config(_name_or_path=str(folder))
    return cast(nn.Module, nn.Module.to(model, dtype or torch.float32))


def is_diffusion_model(model: nn.Module) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__)


def all_tensors(model: nn.Module) -> list[Tensor]:
    """Return a model's parameters and buffers, and the meta tensors that its modules hold as plain attributes."""
    loose = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    return [*model.parameters(), *model.buffers(), *(each for each in loose if each.is_meta)]


def copy_with_tensors(model: nn.Module, make: Callable[[Tensor], Tensor]) -> Any:
    """Copy a model, with `make(tensor)` in place of each of its tensors."""
    copies = {id(each): make(each) for each in all_tensors(model)}
    copies |= {id(each): nn.Parameter(copies[id(each)], each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, copies)
