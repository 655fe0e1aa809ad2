"""Routing an `Accelerator`'s calls to a binding, in FSDP2 mode too. `Trainer` runs on an accelerator as well."""

import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from memopt_core import CheckpointError, OptionError, use_saved_layout
from memopt_core.binding import CHANGES_FILE, UNSHARDABLE, Binding, Capabilities, Original, Overrides, overlays_in

_SUPPORTED_MODES = ("NO", "MULTI_")


class AcceleratorView:
    """An accelerator with some attributes replaced, for one call into Accelerate."""

    def __init__(self, accelerator: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _accelerator=accelerator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def refuse_unless_bf16(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if param.requires_grad and param.dtype != torch.bfloat16:
            raise OptionError(
                f"keep_bf16=true needs the trainable weights in bf16, but {name} is {param.dtype}. Load the model "
                "with dtype=torch.bfloat16, or remove that option. Under FSDP2, Trainer.evaluate() upcasts the "
                "weights: use eval_on_start=True in place of evaluating before train()."
            )


def _can_keep_bf16(accelerator: Any, model: nn.Module) -> bool:
    dtypes = {param.dtype for param in model.parameters() if param.requires_grad}
    return _shards(accelerator) and accelerator.mixed_precision == "bf16" and dtypes == {torch.bfloat16}


def was_upcast(folder: Path) -> bool:
    """Whether a checkpoint of FSDP2's holds fp32 weights, as all did by default before bf16 was kept."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    from memopt_integrations.deltas import Delta

    for path in folder.glob("pytorch_model_fsdp*"):
        if path.is_dir():
            saved = FileSystemReader(path).read_metadata().state_dict_metadata.values()
            dtypes = {each.properties.dtype for each in saved if hasattr(each, "properties")}
        else:
            dtypes = {each.dtype for each in torch.load(path, "meta", weights_only=True).values()}
        return torch.bfloat16 not in dtypes
    return (folder / CHANGES_FILE).is_file() and all(
        each.dtype != torch.bfloat16 for each in Delta(folder / CHANGES_FILE).records.values()
    )


def _without_upcast(shard: Original, accelerator: Any, model: nn.Module) -> Any:
    """Shard the model without upcasting its weights. The plugin's policy still sets the passes' precision."""
    return shard(AcceleratorView(accelerator, mixed_precision="no"), model)


def follow_sharding(accelerator: Any, binding: Binding, keep_bf16: bool | None) -> None:
    def prepare(original: Original, *args: Any, **kwargs: Any) -> Any:
        models = [each for each in args if isinstance(each, nn.Module)]
        if not any(module is binding.model for model in models for module in model.modules()):
            return original(*args, **kwargs)
        with Overrides() as overrides:
            if keep_bf16 or (keep_bf16 is None and _can_keep_bf16(accelerator, binding.model)):
                overrides.add(sys.modules["accelerate.accelerator"], "fsdp2_prepare_model", _without_upcast)
            return binding.shard(lambda: original(*args, **kwargs))

    binding.overrides.add(accelerator, "prepare", prepare)


def _shards(accelerator: Any) -> bool:
    return bool(getattr(accelerator, "is_fsdp2", False))


def refuse_unsupported_mode(accelerator: Any, name: str, capabilities: Capabilities) -> None:
    mode = accelerator.distributed_type.name
    if not (mode.startswith(_SUPPORTED_MODES) or (capabilities.shards and _shards(accelerator))):
        others = "one process, device_map, DDP or FSDP2" if capabilities.shards else "one process, device_map or DDP"
        raise OptionError(f"{name} does not run under this {mode} set-up. Use {others}.")
    if _shards(accelerator) and Version(version("accelerate")).release < (1, 13):
        raise OptionError(
            "Under FSDP2, Accelerate before 1.13 silently drops an optimizer's state when it resumes. "
            "Run `pip install 'accelerate>=1.13'`."
        )


def before_loading(binding: Binding, folder: str | None) -> None:
    for saved in Path(folder).glob("optimizer_*/.metadata") if folder else ():
        use_saved_layout(binding.optimizer, saved.parent)


def bind(
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    wrapped: nn.Module | None,
    compact_grads: bool | None,
    obstacle: str | None = None,
    keep_bf16: bool | None = None,
) -> Binding:
    """Bind the optimizer, and override methods on this one accelerator until the binding is removed."""
    binding = Binding(optimizer, model)

    def prepare_model(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return binding.wrap(model, lambda: original(model, *args, **kwargs))

    def backward(original: Original, loss: Tensor, **options: Any) -> None:
        if options:
            original(loss, **options)
        else:
            loss, scaler = loss / accelerator.gradient_accumulation_steps, accelerator.scaler
            optimizer.backward(loss if scaler is None else scaler.scale(loss))

    def clip(original: Original, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Any:
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm = binding.clip_grad_norm_(given, max_norm, norm_type, accelerator.unscale_gradients)
        return original(given, max_norm, norm_type) if norm is None else norm

    def load_state(original: Original, input_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if keep_bf16 is None and input_dir and _can_keep_bf16(accelerator, model) and was_upcast(Path(input_dir)):
            raise CheckpointError(f"The run in {input_dir} had fp32 weights. To go on with it, set keep_bf16=False.")
        before_loading(binding, input_dir)
        return original(input_dir, *args, **kwargs)

    try:
        refuse_unsupported_mode(accelerator, optimizer.method, binding.capabilities)
        if _shards(accelerator) and overlays_in(model):
            raise OptionError(f"A quantised model cannot be trained here: {UNSHARDABLE}.")
        if keep_bf16:
            refuse_unless_bf16(model)
        if accelerator.scaler is not None:
            binding.refuse_scaling("fp16's loss scaling")
        binding.set_accumulation(accelerator.gradient_accumulation_steps, "gradient_accumulation_steps")
        binding.start(wrapped, compact_grads, obstacle, _shards(accelerator))
    except Exception:
        binding.remove()
        raise
    binding.overrides.add(accelerator, "prepare_model", prepare_model)
    binding.overrides.add(accelerator, "clip_grad_norm_", clip)
    if _shards(accelerator):
        binding.overrides.add(accelerator, "load_state", load_state)
        follow_sharding(accelerator, binding, keep_bf16)
    if binding.capabilities.second_order:
        binding.overrides.add(accelerator, "backward", backward)
    return binding
