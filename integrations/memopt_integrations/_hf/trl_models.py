"""The models that TRL's trainers load: the one to train, in the precision that it was saved in, and its reference."""

import json
import sys
import weakref
from contextlib import ExitStack
from functools import partial
from inspect import isfunction
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from transformers import AutoConfig, TrainerCallback

from memopt_core import MemoptOptimizer
from memopt_core.binding import (
    SHARING,
    Original,
    Overrides,
    Shared,
    Sharing,
    capabilities_of,
    changes_few_columns,
    frozen_copy,
    is_sharded,
    overlays_in,
    unwrap,
    whole_values,
)
from memopt_integrations._hf.arguments import chosen_entry, given_options, options_from
from memopt_integrations._hf.quantised import bound_arguments

_WITH_REFERENCE = {f"trl.trainer.{name}_trainer" for name in ("dpo", "kto", "grpo", "rloo")}
_KEPT_IN_BF16: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the trainers whose model TRL would have loaded in fp32


def _load_as_saved(trainer: Any, load: Original, name: str, *args: Any, **kwargs: Any) -> Any:
    """TRL loads in fp32 unless it is told otherwise, which AdamW needs and memopt does not."""
    if kwargs.keys().isdisjoint(("dtype", "torch_dtype", "quantization_config")):
        config = AutoConfig.from_pretrained(name, **{key: kwargs.get(key) for key in ("revision", "trust_remote_code")})
        if config.dtype == torch.bfloat16 and not hasattr(config, "quantization_config"):
            kwargs["dtype"] = torch.bfloat16
            _KEPT_IN_BF16.add(trainer)
    return load(name, *args, **kwargs)


def use_saved_precision(trainer: Any, checkpoint: Path) -> None:
    """Let a run that had fp32 weights, as TRL's had by default, resume with them."""
    path = checkpoint / "config.json"
    if trainer in _KEPT_IN_BF16 and path.is_file() and json.loads(path.read_bytes()).get("dtype") == "float32":
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            model.float().config.dtype = torch.float32


def _what_to_share(trainer: Any) -> Shared:
    args = trainer.args
    if trainer.is_fsdp_enabled or getattr(args, "sync_ref_model", False):
        return "nothing"
    if overlays_in(trainer.model):
        return "all"
    if entry := chosen_entry(args):
        options = entry.schema.validated(options_from(entry, args, given_options(entry, args.optim_args)[0]))
    elif isinstance(optimizer := unwrap(trainer.optimizer), MemoptOptimizer):
        options = next(optimizer.members()).options
    else:
        return "frozen"
    return "all" if changes_few_columns(options) else "frozen"


@torch.no_grad()
def _reference(trainer: Any, load: Original) -> Any:
    """Return the model as it is now. TRL would load its name from disk, which misses any training since."""
    model = trainer.model
    if any(map(is_sharded, model.parameters())):  # FSDP2 allows no copy of its modules
        (reference := load()).resize_token_embeddings(len(model.get_input_embeddings().weight), mean_resizing=False)
        own = reference.state_dict()
        for name, tensor in model.state_dict().items():
            own[name].copy_(whole_values(tensor))
        return reference
    for param in model.parameters() if trainer.args.world_size > 1 and not trainer.is_fsdp_enabled else ():
        if param.is_floating_point() and type(param) is torch.nn.Parameter:
            torch.distributed.broadcast(param.data, 0)  # as DDP will. Added tokens may start differently on each rank
    reference = frozen_copy(model, _what_to_share(trainer))
    # What an earlier Trainer or a device map has wrapped, such as `forward` and `to`, would reach the trained model.
    wrapped = [name for name, each in vars(reference).items() if isfunction(each) and hasattr(type(reference), name)]
    for name in (*wrapped, "forward", "_old_forward", "_original_forward", "_is_accelerate_prepared"):
        vars(reference).pop(name, None)
    hook = vars(reference).pop("_hf_hook", None)
    return reference if hook is None else add_hook_to_module(reference, hook)


def _build(module: Any, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    given = (bound := bound_arguments(original, trainer, *args, **kwargs)).arguments
    entry = given.get("args") and chosen_entry(given["args"])

    def load(load_model: Original, *args: Any, **kwargs: Any) -> Any:
        if "model" not in vars(trainer):
            is_ours = entry and given["args"].bf16 and given.get("peft_config") is None
            return (partial(_load_as_saved, trainer, load_model) if is_ours else load_model)(*args, **kwargs)
        is_ours = entry or capabilities_of(unwrap(trainer.optimizer)) or overlays_in(trainer.model)
        from_disk = partial(load_model, *args, **kwargs)
        return _reference(trainer, from_disk) if is_ours and module.__name__ in _WITH_REFERENCE else from_disk()

    if hasattr(module, "create_model_from_path"):
        with Overrides().add(module, "create_model_from_path", load):
            original(*bound.args, **bound.kwargs)
        return
    original(*bound.args, **bound.kwargs)
    is_ours = entry or capabilities_of(unwrap(trainer.optimizer))
    if is_ours and given.get("ref_model") is None and trainer.ref_model is not None and not trainer.is_fsdp_enabled:
        loaded = trainer.ref_model  # by an older TRL, which we cannot stop
        reference = trainer.accelerator.prepare_model(_reference(trainer, lambda: loaded), evaluation_mode=True)
        for holder in (trainer, *trainer.callback_handler.callbacks):
            if getattr(holder, "ref_model", None) is loaded:
                holder.ref_model = reference


def load_models_for(kind: type[Any]) -> None:
    """Take over the loading of models in this subclass of Trainer, if it is one of TRL's."""
    module = sys.modules.get(kind.__module__)
    loads_by_name = kind.__module__.startswith("trl.") and hasattr(module, "create_model_from_path")
    if loads_by_name or (kind.__module__ in _WITH_REFERENCE and kind.__name__ in ("GRPOTrainer", "RLOOTrainer")):
        Overrides().add(kind, "__init__", partial(_build, module))


class _Follower(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, sharing: Sharing, stack: ExitStack) -> None:
        self._trainer, self._sharing, self._stack = trainer, sharing, stack

    def load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._sharing.loading():
            return original(*args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        is_own = getattr(getattr(self._trainer, "ref_model", None), SHARING, None) is self._sharing
        self._stack.enter_context(self._sharing.following(unwrap(self._trainer.optimizer), is_own))


def protect_references(trainer: Any, stack: ExitStack) -> None:
    """Tell each reference that shares this model's weights what a run changes, until the stack closes."""
    for sharing in Sharing.with_model(trainer.model):
        trainer.add_callback(follower := _Follower(trainer, sharing, stack))
        stack.callback(trainer.remove_callback, follower)
        for name in ("_load_from_checkpoint", "_load_best_model"):
            stack.enter_context(Overrides().add(trainer, name, follower.load))
