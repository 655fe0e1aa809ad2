"""The most memory that a forward and backward pass allocates, beside the weights and the optimizer's state.

A deep model repeats its layers, so two shallow copies tell what each further layer adds.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from memopt_core import OptionError
from memopt_core.binding.dry_run import chunked_loss
from memopt_integrations.base.model import suppress_logs
from memopt_integrations.estimate.fake_tensors import FakeMemoryMode, like_cuda

# Prepares a fake model for a method, and gives its backward pass.
Method = Callable[[nn.Module], AbstractContextManager[Callable[[Tensor], Any]]]

_ONE_LABEL = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_LABEL_PER_TOKEN = ("LM", "LMHeadModel", "ForConditionalGeneration", "ForTokenClassification", "MTModel")
_FEWEST_LAYERS = 2  # the first layer and the last each differ from the rest in the backward pass
_SHORT, _LONGER = 5, 9  # tokens


@dataclass(frozen=True)
class Workload:
    """The settings of one forward and backward pass."""

    batch_size: int
    sequence_length: int
    checkpointing: bool = False
    autocast: torch.dtype | None = None
    device: str = "cpu"
    chunked_loss: bool = False
    accumulates: bool = False  # whether the pass begins with an earlier one's gradients


def positions_of(model: Any) -> int | None:
    config = model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)


def _inputs(model: Any, ids: Tensor) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return {name: ids}
    if name == "pixel_values":
        shape = config.num_channels, *[getattr(config, "image_size", 224)] * 2
    elif name == "input_features":
        shape = config.num_mel_bins, 2 * config.max_source_positions
    else:
        raise ValueError(f"it takes {name}, whose shape its configuration does not give")
    return {name: torch.zeros(len(ids), *shape, dtype=model.dtype)}


def _labels(model: Any, ids: Tensor) -> dict[str, Tensor]:
    kind, one_each = type(model).__name__, ids.new_zeros(len(ids))
    if kind.endswith(_ONE_LABEL):
        return {"labels": one_each}
    if kind.endswith("ForQuestionAnswering"):
        return {"start_positions": one_each, "end_positions": one_each}
    if kind.endswith(_LABEL_PER_TOKEN):
        return {"labels": ids}
    return {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}


def loss_of(model: Any, workload: Workload) -> Tensor:
    """Compute the loss on a batch without padding. As in `Trainer`, the other outputs are dropped."""
    padding = getattr(model.config, "pad_token_id", None)
    ids = torch.full((workload.batch_size, workload.sequence_length), int(padding != 1))
    with torch.autocast("cpu", workload.autocast, enabled=workload.autocast is not None):
        if workload.chunked_loss:
            hidden, head = model.base_model(input_ids=ids)[0][:, :-1].flatten(0, 1), model.get_output_embeddings()
            return chunked_loss(hidden, head.weight, has_triton=workload.device == "cuda")
        outputs = model(**_inputs(model, ids), **_labels(model, ids))
    loss: Tensor = outputs[0].mean()  # a model without a head has no loss of its own
    return loss


class Stack(NamedTuple):
    name: str
    depth: int
    shallow_depths: tuple[int, ...]  # two, or none if the whole stack must be traced


def layer_list(model: nn.Module) -> tuple[str, nn.ModuleList] | None:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda item: sum(param.numel() for param in item[1].parameters()), default=None)


def stack_of(model: Any, checkpointing: bool = False) -> Stack:
    """Return the model's repeated layers. With checkpointing, those of the same shapes keep the same tensors."""
    if (found := layer_list(model)) is None:
        return Stack("", 0, ())
    name, layers = found
    kinds = (not checkpointing and getattr(model.config.get_text_config(), "layer_types", None)) or [None]
    looks = [
        (kinds[index % len(kinds)], [param.shape for param in layer.parameters()]) for index, layer in enumerate(layers)
    ]
    depth = len(layers)
    for period in range(1, depth // 3 + 1):
        # A few leading layers may be special, such as the dense ones before a mixture of experts.
        for start in range(min(4, depth - 3 * period) + 1):
            if looks[start:-period] == looks[start + period :]:
                first = start + max(period, _FEWEST_LAYERS)
                first += (depth - first) % period
                return Stack(name, depth, (first, first + period) if first + period < depth else ())
    return Stack(name, depth, ())


@contextmanager
def shortened(model: nn.Module, path: str, depth: int) -> Iterator[None]:
    """Cut a list of layers to this depth for a while."""
    parent, _, name = path.rpartition(".")
    owner = model.get_submodule(parent)
    layers = getattr(owner, name)
    setattr(owner, name, layers[:depth])
    try:
        yield
    finally:
        setattr(owner, name, layers)


def _traced(model: nn.Module, workload: Workload, method: Method, shares: Mapping[str, float]) -> FakeMemoryMode:
    mode = FakeMemoryMode()
    fake = mode.copy_of(model).train()
    config = fake.config.get_text_config()
    config.use_cache = False
    config.pad_token_id = getattr(config, "pad_token_id", None) or 0  # a decoder that classifies insists on one
    if workload.checkpointing:
        fake.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    for name, param in fake.named_parameters():
        if name in shares and param.requires_grad:
            param.register_post_accumulate_grad_hook(lambda each, share=shares[name]: mode.count_only(share, each.grad))
    with method(fake) as backward, like_cuda() if workload.device == "cuda" else nullcontext(), mode:
        for _ in range(1 + workload.accumulates):
            backward(loss_of(fake, workload))
    return mode


class Probe(NamedTuple):
    """What two short texts show of a model."""

    is_recurrent: bool = False  # whether a longer text takes more operations, as in Mamba without its own kernels
    idle_lists: Sequence[str] = ()  # the lists of layers that never run, such as a vision tower's


def probe(model: nn.Module) -> Probe:
    stack, reached = stack_of(model, checkpointing=True), set[str]()

    def watch(fake: nn.Module) -> AbstractContextManager[Callable[[Tensor], Any]]:
        for name, module in fake.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: reached.add(name))
        return nullcontext(id)

    shallow = shortened(model, stack.name, stack.shallow_depths[0]) if stack.shallow_depths else nullcontext()
    with suppress(Exception), suppress_logs(), shallow:  # the real trace says what is wrong
        short, longer = (_traced(model, Workload(1, length), watch, {}).operations for length in (_SHORT, _LONGER))
        lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
        idle = [name for name in lists if not any(each.startswith(f"{name}.") for each in reached)]
        idle = [name for name in idle if name.rpartition(".")[0] not in reached]  # an owner may read the weights itself
        outermost = [name for name in idle if not any(name.startswith(f"{other}.") for other in lists)]
        return Probe(longer - short > _LONGER - _SHORT, outermost)
    return Probe()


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


def _extrapolated_peak(model: nn.Module, stack: Stack, trace: Callable[[], dict[Hashable, int]]) -> int:
    """Extrapolate from two shallow traces, for each kind of operation, since a deep model may peak elsewhere."""
    traces = []
    with suppress(IndexError):  # the model counts its layers by its configuration
        for depth in stack.shallow_depths:
            with shortened(model, stack.name, depth):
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

    stack = stack_of(model, workload.checkpointing)
    try:
        with suppress_logs():
            if is_recurrent and workload.sequence_length > _LONGER:
                return _extrapolated_peak(model, stack, lambda: _peaks_from_short_texts(workload, trace))
            return _extrapolated_peak(model, stack, lambda: trace(workload).peaks)
    except Exception as error:  # whatever the model's code makes of tensors without values
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        hint = "Its experts need --dtype bf16. " if "BF16" in cause else ""
        raise OptionError(
            f"Cannot trace {type(model).__name__} ({cause}). {hint}Without --batch-size, --sequence-length, "
            "--gradient-checkpointing, --chunked-loss, --autocast and --device, it is estimated without activations."
        ) from error
