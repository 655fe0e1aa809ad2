"""The most memory that a forward and backward pass allocates, beside the weights and the optimizer's state."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from memopt_core import OptionError
from memopt_integrations._meta.tensors import FakeMemoryMode, suppress_logs
from memopt_integrations._sizing.cuda import like_cuda
from memopt_integrations._sizing.depth import shortened, stack_of
from memopt_integrations._sizing.workload import Workload, loss_of

# Prepares a fake model for a method, and gives its backward pass.
Method = Callable[[nn.Module], AbstractContextManager[Callable[[Tensor], Any]]]

_SHORT, _LONGER = 5, 9  # tokens


def _traced(model: nn.Module, workload: Workload, method: Method, shares: Mapping[str, float]) -> FakeMemoryMode:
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
    return mode


def loops_over_tokens(model: nn.Module) -> bool:
    """Whether its forward pass runs more operations on a longer text, as Mamba's does without its own kernels."""
    stack = stack_of(model)
    shallow = shortened(model, stack, stack.shallow_depths[0]) if stack.shallow_depths else nullcontext()
    with suppress(Exception), suppress_logs(), shallow:  # the real trace says what is wrong
        runs = (_traced(model, Workload(1, length), lambda _: nullcontext(id), {}) for length in (_SHORT, _LONGER))
        short, longer = (run.operations for run in runs)
        return longer - short > _LONGER - _SHORT
    return False


def _peaks_from_short_texts(workload: Workload, trace: Callable[[Workload], FakeMemoryMode]) -> dict[Hashable, int]:
    """Extrapolate each operation's peak from two short texts, since every token takes as much memory as the last."""
    found: list[dict[Hashable, int]] = [{}, {}]
    for peaks, length in zip(found, (_SHORT, _LONGER), strict=True):
        for kind, peak in trace(replace(workload, sequence_length=length)).peaks.items():
            operation, *shapes = cast(tuple[Any, ...], kind)
            key = operation, *map(len, shapes)
            peaks[key] = max(peaks.get(key, 0), peak)
    more = (workload.sequence_length - _LONGER) / (_LONGER - _SHORT)
    return {kind: round(peak + more * (peak - found[0].get(kind, peak))) for kind, peak in found[1].items()}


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


def pass_bytes(
    model: nn.Module,
    workload: Workload,
    method: Method,
    shares: Mapping[str, float] | None = None,
    is_recurrent: bool = False,
) -> int:
    """Return a pass's peak, gradients included. Of a gradient in `shares`, only that share stays once complete."""

    def trace(each: Workload) -> FakeMemoryMode:
        return _traced(model, each, method, shares or {})

    try:
        with suppress_logs():
            if is_recurrent and workload.sequence_length > _LONGER:
                return _extrapolated_peak(model, lambda: _peaks_from_short_texts(workload, trace))
            return _extrapolated_peak(model, lambda: trace(workload).peaks)
    except Exception as error:  # whatever the model's code makes of tensors without values
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        hint = "Its experts need --dtype bf16. " if "BF16" in cause else ""
        raise OptionError(
            f"Cannot trace {type(model).__name__} ({cause}). {hint}Without --batch-size, --sequence-length, "
            "--gradient-checkpointing, --chunked-loss, --autocast and --device, it is estimated without activations."
        ) from error
