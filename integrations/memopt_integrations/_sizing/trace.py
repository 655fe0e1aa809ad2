"""The most memory that a forward and backward pass allocates, beside the weights and the optimizer's state."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torch import Tensor, nn

from memopt_core import OptionError
from memopt_integrations._meta.tensors import FakeMemoryMode, suppress_logs
from memopt_integrations._sizing.cuda import like_cuda
from memopt_integrations._sizing.depth import shortened, stack_of
from memopt_integrations._sizing.workload import Workload, loss_of

# Prepares a fake model for a method, and gives its backward pass.
Method = Callable[[nn.Module], AbstractContextManager[Callable[[Tensor], Any]]]


def _peaks(model: nn.Module, workload: Workload, method: Method, shares: Mapping[str, float]) -> dict[Hashable, int]:
    mode = FakeMemoryMode()
    fake: Any = mode.copy_of(model).train()
    config = fake.config.get_text_config()
    config.use_cache = False
    config.pad_token_id = getattr(config, "pad_token_id", None) or 0  # a decoder that classifies insists on one
    if workload.checkpointing:
        fake.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    for name, param in fake.named_parameters():
        if name in shares and param.requires_grad:
            param.register_post_accumulate_grad_hook(lambda each, share=shares[name]: mode.count_only(share, each.grad))
    with method(fake) as backward, like_cuda() if workload.device == "cuda" else nullcontext(), mode:
        backward(loss_of(fake, workload))
    return mode.peaks


def _extrapolated_peak(model: nn.Module, trace: Callable[[], dict[Hashable, int]]) -> int:
    """Extrapolate from two shallow traces, for each kind of operation, since a deep model may peak elsewhere."""
    stack, traces = stack_of(model), []
    with suppress(IndexError):  # the model counts its layers by its configuration
        for depth in stack.shallow_depths:
            with shortened(model, stack, depth):
                traces.append(trace())
    if len(traces) < 2:
        return max(trace().values())
    (fewer, more), (before, after) = stack.shallow_depths, traces
    repeats = (stack.depth - more) // (more - fewer)
    return max(peak + repeats * (peak - before.get(kind, peak)) for kind, peak in after.items())


def pass_bytes(model: nn.Module, workload: Workload, method: Method, shares: Mapping[str, float] | None = None) -> int:
    """Return a pass's peak, gradients included. Of a gradient in `shares`, only that share stays once complete."""
    try:
        with suppress_logs():
            return _extrapolated_peak(model, lambda: _peaks(model, workload, method, shares or {}))
    except Exception as error:  # whatever the model's code makes of tensors without values
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        hint = "Its experts need --dtype bf16. " if "BF16" in cause else ""
        raise OptionError(
            f"Cannot trace {type(model).__name__} ({cause}). {hint}Without --batch-size, --sequence-length, "
            "--gradient-checkpointing, --autocast and --device, it is estimated without activations."
        ) from error
