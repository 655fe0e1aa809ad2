"""Turning a missing optional dependency into the command that installs it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

# Spelt out, because memopt is on no package index and a user of a wheel has no checkout.
PACKAGES = {
    "hf": ["transformers>=4.57,<6", "accelerate>=1.3", "safetensors>=0.6.1"],
    "lightning": ["lightning>=2.6,<3"],
    "timm": ["timm>=1.0.12"],
    "wandb": ["wandb>=0.19"],
}


def install_hint(extra: str) -> str:
    return f"Run `pip install {shlex.join(PACKAGES[extra])}`, or `pip install '.[{extra}]'` in memopt's checkout."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if install_hint(extra) in str(error):  # from an inner block
            raise
        raise ModuleNotFoundError(f"{error}. {install_hint(extra)}", name=error.name) from error
