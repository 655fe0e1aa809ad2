"""A diffusers model on the meta device, from a model's folder or a pipeline's."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from memopt_core import OptionError
from memopt_integrations._meta.model import refuse_absurd_depth

_DENOISERS = ("transformer", "unet")


def diffusion_folder(name: str) -> Path | None:
    """Return the folder of the diffusers model that is meant, which in a pipeline is the denoiser's."""
    folder = Path(name).expanduser()
    if (folder / "model_index.json").is_file():
        if not (found := [folder / part for part in _DENOISERS if (folder / part / "config.json").is_file()]):
            raise OptionError(f"The pipeline {name} has no {' or '.join(_DENOISERS)}. Give the subfolder to train.")
        return found[0]
    config = folder / "config.json"
    return folder if config.is_file() and b'"_diffusers_version"' in config.read_bytes() else None


def diffusion_model(folder: Path, dtype: torch.dtype | None) -> nn.Module:
    """Build it in `dtype`, or else in fp32, as diffusers loads it."""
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
