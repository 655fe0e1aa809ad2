"""From a base and a checkpoint that holds only a run's changes to the tuned model's files."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch

from memopt_integrations._meta.model import build_on_meta, read_config
from memopt_integrations._meta.tensors import suppress_logs
from memopt_integrations.deltas.checkpoint import TEMPLATES, Checkpoint, is_side_file
from memopt_integrations.deltas.delta_file import Delta
from memopt_integrations.deltas.files import DeltaError, PathLike
from memopt_integrations.deltas.tracking import ChangeTracker, changes_in, tensors_of

_NOT_COPIED = ("config.json", "adapter_config.json", "trainer_state.json", "modules.json")
# Where a tokenizer finds these, they win over its other files.
_OVERRIDING = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json", TEMPLATES)


def copy_side_files(base: Checkpoint, run: Path, output: Path) -> None:
    """Copy the tokenizer and the like from the base, and then from the run's folder, which wins."""
    stale = _OVERRIDING if (run / "tokenizer_config.json").is_file() else ()
    for path in (*(each for each in base.folder.iterdir() if each.name not in stale), *run.iterdir()):
        if path.name == TEMPLATES and path.is_dir():
            shutil.copytree(path, output / path.name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        elif is_side_file(path) and path.name not in _NOT_COPIED and not path.name.endswith(".index.json"):
            shutil.copyfile(path, output / path.name)


def _load_base(base: Checkpoint, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Load the base as the run did: with its class and settings, and resized afterwards."""
    config, own = copy.deepcopy(config), read_config(str(base.folder), trust_remote_code).get_text_config()
    kind: Any = type(build_on_meta(copy.deepcopy(config), torch.float32, trust_remote_code))
    if is_resized := (tokens := getattr(config.get_text_config(), "vocab_size", None)) != getattr(
        own, "vocab_size", tokens
    ):
        config.get_text_config().vocab_size = own.vocab_size
    with suppress_logs():
        try:
            model = kind.from_pretrained(base.folder, config=config, dtype=dtype, ignore_mismatched_sizes=True)
        except Exception as error:  # whatever the model's constructor makes of another model's settings
            raise DeltaError(
                f"{base.name} cannot be loaded as the {kind.__name__} that was trained: {error}"
            ) from error
        if is_resized:
            model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def _with_changes(base: Checkpoint, delta: Delta, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    model = _load_base(base, config, dtype, trust_remote_code)
    for name, tensor in tensors_of(model).items():
        if name in delta.records:
            tensor.data = tensor.data.to(delta.records[name].dtype)
    ChangeTracker(model).load(delta)
    return model


def rebuild(base: Checkpoint, changes: Path, output: Path, trust_remote_code: bool) -> None:
    """Write the tuned model into a folder. It is loaded whole, since only Transformers knows its files' form."""
    if not (changes.parent / "config.json").is_file():
        raise DeltaError(
            f"{changes.parent} has no config.json, so its model is none of Transformers'. Build the model as for "
            "training, and call memopt_integrations.deltas.load_changes(model, checkpoint)."
        )
    delta, config = Delta(changes), read_config(str(changes.parent), trust_remote_code)
    trained_in = max(delta.records.values(), key=lambda record: torch.Size(record.shape).numel()).dtype
    try:
        model = _with_changes(base, delta, config, config.dtype or trained_in, trust_remote_code)
    except DeltaError:
        if config.dtype in (None, trained_in):
            raise
        model = _with_changes(base, delta, config, trained_in, trust_remote_code)  # it was cast after it was loaded
    with suppress_logs():
        model.save_pretrained(output)
    copy_side_files(base, changes.parent, output)


def tuned_model(base: Checkpoint, tuned: PathLike, scratch: Path, trust_remote_code: bool) -> Checkpoint:
    """Open a tuned model, after rebuilding it in `scratch` if it is a run's changes."""
    if (changes := changes_in(tuned)) is None:
        return Checkpoint(tuned)
    rebuild(base, changes, scratch / "tuned", trust_remote_code)
    return Checkpoint(scratch / "tuned")
