"""Routing an `Accelerator`'s own calls to a binding. `Trainer` runs on one too."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from memopt_core import OptionError, use_saved_layout
from memopt_core.binding import UNSHARDABLE, Binding, Capabilities, Original, overlays_in
from memopt_integrations._hf.sharding import follow_sharding, refuse_unless_bf16

_SUPPORTED_MODES = ("NO", "MULTI_")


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
    keep_bf16: bool = False,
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
        binding.refuse_accumulation(accelerator.gradient_accumulation_steps, "gradient_accumulation_steps")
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
