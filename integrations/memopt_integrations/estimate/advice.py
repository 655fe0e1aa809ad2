"""Recommending the method of the best quality that fits, with the least change of settings."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import tee
from typing import Any, NamedTuple

import torch

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import format_bytes
from memopt_integrations.base.model import is_diffusion_model
from memopt_integrations.estimate.peers import QUANTISED, Packing, bits_of, method_of
from memopt_integrations.estimate.recipe import Choice, code, options_text, training_arguments
from memopt_integrations.estimate.rows import Options, Sizer
from memopt_integrations.estimate.trace import Workload, positions_of

Candidate = tuple[str, Options]
SizerIn = Callable[[torch.dtype], Sizer]

# In the order of what they cost in quality and convenience. Each keeps those before it.
_LEANER = (("compress_heads", True), ("grad_storage", "int8"), ("grad_storage", "release"))
_DENSITIES = (0.5, 0.25, 0.1)  # between every weight and the default
_USABLE = 0.9  # the rest is for the estimate's error, the allocator's gaps and the device's own needs
_LONGEST = 1 << 17  # tokens
_RELEASE_COSTS = (
    "grad_storage=release allows no gradient accumulation and no clipping. "
    "To keep them, estimate again with --optim-args grad_storage=int8."
)
_ADAMW_FITS = "AdamW fits, so this run does not need memopt."


class Setting(NamedTuple):
    sizer: Sizer
    workload: Workload | None
    accumulation: int = 1


class Advice(NamedTuple):
    name: str | None
    arguments: dict[str, Any]  # for `TrainingArguments`
    text: str
    dtype: torch.dtype | None = None
    needed_bytes: int | None = None
    longest_sequence: int | None = None


def given_options(methods: dict[str, Options], row: str) -> Options:
    """Return the user's options for a row. One over a quantised base falls back on those of its method."""
    return methods.get(row, methods.get(method_of(row), {}))


def _variants(sizer: Sizer, name: str, given: Options, is_traced: bool) -> list[Candidate]:
    """Return the options as given, and then ever leaner ones. What the user has set stays."""
    variants = [given]
    for option, value in _LEANER:
        if REGISTRY[name].takes(option) and option not in given:
            leaner = variants[-1] | {option: value}
            with suppress(OptionError):  # it clashes with a given option
                if sizer.footprint(name, leaner).total_bytes < sizer.footprint(name, variants[-1]).total_bytes:
                    variants.append(leaner)
    if not is_traced and len(variants) > 1 and "compress_heads" in variants[1].keys() - given.keys():
        del variants[0]  # unknown activations want the room
    return [(name, options) for options in variants]


def _by_weights_trained(methods: dict[str, Options]) -> list[Candidate]:
    usable = [name for name, entry in REGISTRY.items() if name in methods and not (entry.local or entry.second_order)]
    low_rank = [name for name in usable if REGISTRY[name].takes("grad_storage") and name != "column_adafactor"]
    given = methods.get("column_adafactor")
    denser: list[Candidate] = []
    if given is not None and not given.keys() & {"density", "rank"}:
        denser = [("column_adafactor", {"density": density} | given) for density in (1, *_DENSITIES)]
    streamed = [name for name in usable if REGISTRY[name].capabilities.streams]
    first, second, last = (
        [(name, methods[name]) for name in names]
        for names in (streamed, low_rank, (name for name in usable if name not in streamed + low_rank))
    )
    return [*first, *denser[:1], *second, *denser[1:], *last]


def _unquantised(sizer: Sizer, methods: dict[str, Options], is_traced: bool) -> Iterator[Candidate]:
    """Yield the methods that take less memory than AdamW: first all that train every weight.

    AdamW itself comes before them, unless the user has named some.
    """
    # AdamW rounds to nearest, and in half precision loses most updates.
    plain: list[Candidate] = [("adamw", {})] if sizer.dtype.itemsize > 2 else []
    before, after = (plain, []) if methods.keys() >= REGISTRY.keys() else ([], plain)
    yield from before
    adamw = sizer.footprint("adamw", {}).total_bytes
    for name, given in _by_weights_trained(methods):
        yield from (
            each for each in _variants(sizer, name, given, is_traced) if sizer.footprint(*each).total_bytes < adamw
        )
    yield from after


def _settings(asked: Setting) -> Iterator[Setting]:
    """Yield settings from those asked for to the leanest. Each keeps the changes before it."""
    sizer, workload, passes = asked
    model: Any = sizer.model
    yield asked
    if workload and not workload.checkpointing and model.supports_gradient_checkpointing:
        yield Setting(sizer, workload := replace(workload, checkpointing=True), passes)
    if workload:
        size = workload.batch_size
        while size > 1:
            size = next(smaller for smaller in range(size // 2, 0, -1) if workload.batch_size % smaller == 0)
            split = replace(workload, batch_size=size, accumulates=True)
            yield Setting(sizer, split, passes * workload.batch_size // size)


def _precisions(row: str, asked: Setting) -> list[tuple[torch.dtype, Workload | None]]:
    """Return the dtypes to try the weights in, each with its workload."""
    sizer, workload, _ = asked
    if workload and workload.autocast == torch.float16:  # as on a card without bf16; what trains must then be fp32
        return [(torch.float16 if bits_of(row) else torch.float32, workload)]
    # In fp16 gradients underflow, and a loss scaler refuses to work.
    found = [] if sizer.dtype == torch.float16 else [(sizer.dtype, workload)]
    if sizer.dtype != torch.bfloat16 and row != "adamw":
        autocast = torch.bfloat16 if workload and workload.device == "cuda" else None
        found.append((torch.bfloat16, workload and replace(workload, autocast=autocast)))
    return found


def needed_bytes(choice: Choice) -> int:
    """Return the figure that is printed beside this choice's recipe."""
    workload = choice.workload and replace(choice.workload, accumulates=choice.accumulation > 1)
    return choice.sizer.row(choice.name, choice.options, workload).needed_bytes


def _is_possible(choice: Choice, room: float) -> bool:
    """Return whether set-up would accept a choice, and it fits without activations. This needs no trace."""
    plan, workload = choice.sizer.plan(choice.name, choice.options), choice.workload
    is_scaled = workload is not None and workload.autocast == torch.float16
    is_refused = (choice.accumulation > 1 and not plan.accumulates) or (is_scaled and not plan.scales)
    return plan.footprint.total_bytes <= room and not plan.footprint.unsharded_because and not is_refused


def _least_change(candidate: Candidate, settings: Sequence[Setting], room: float) -> Choice | None:
    name, options = candidate
    choices = [choice for setting in settings if _is_possible(choice := Choice(name, options, *setting), room)]
    if not choices or min(map(needed_bytes, choices[-2:])) > room:  # accumulating may cost more than it saves
        return None
    return next((each for each in choices if needed_bytes(each) <= room), None)


def _best(candidates: Iterable[Candidate], asked: Setting, sizer_in: SizerIn, room: float) -> Choice | None:
    for candidate in candidates:
        for dtype, workload in _precisions(candidate[0], asked):
            settings = list(_settings(Setting(sizer_in(dtype), workload, asked.accumulation)))
            if choice := _least_change(candidate, settings, room):
                return choice
    return None


def _may_fit_unquantised(asked: Setting, sizer_in: SizerIn, memory: int) -> bool:
    """Whether the leanest forward pass fits. If not, that saves sizing every method and its variants."""
    dtype, workload = _precisions("stream_adafactor", asked)[-1]
    *_, (sizer, workload, _) = _settings(Setting(sizer_in(dtype), workload))
    return sizer.forward_bytes(workload and replace(workload, accumulates=False)) <= memory


def _length_step(length: float) -> int:
    return 16 if length < 1024 else 128


def _rounded_down(length: float) -> int:
    return int(length - length % _length_step(length))


def _step_after(length: int) -> int:
    return _rounded_down(length) + _length_step(length)


def _longest_sequence(choice: Choice, room: float) -> int | None:
    """Return the most tokens, rounded down, with which this choice fits. The model's own limit holds too."""
    model: Any = choice.sizer.model
    if (workload := choice.workload) is None or model.main_input_name != "input_ids":
        return None

    def needed(length: int) -> int:
        return needed_bytes(choice._replace(workload=replace(workload, sequence_length=length)))

    fits, too_long = workload.sequence_length, min(positions_of(model) or _LONGEST, _LONGEST)
    # The peak is convex in the length, so nothing fits past its tangent, and the chord's guess fits.
    if (first := _step_after(fits)) < too_long and (growth := needed(first) - needed(fits)) > 0:
        most = fits + (first - fits) * (room - needed(fits)) / growth
        too_long = too_long if too_long <= most else _rounded_down(most)
    if too_long <= fits or needed(too_long) <= room:
        return max(fits, too_long)
    while (first := _step_after(fits)) < too_long:
        guess = fits + (too_long - fits) * (room - needed(fits)) / (needed(too_long) - needed(fits))
        length = max(first, _rounded_down(guess))
        if length == first and needed(length) <= room:  # or the search would creep
            fits, length = first, max(first, _rounded_down((first + too_long) / 2))
        fits, too_long = (length, too_long) if needed(length) <= room else (fits, length)
    return fits


def _changes(choice: Choice, asked: Setting, given: Options) -> list[str]:
    """List how a choice differs from the settings of the table."""
    added = {option: value for option, value in choice.options.items() if option not in given}
    changes = [options_text(added)] if added else []
    if choice.sizer.dtype != asked.sizer.dtype:
        changes.append(f"weights in {str(choice.sizer.dtype).removeprefix('torch.')}")
    if choice.workload and asked.workload and choice.workload.checkpointing != asked.workload.checkpointing:
        changes.append("gradient checkpointing")
    if choice.accumulation > asked.accumulation:
        changes.append(f"the batch split into {choice.accumulation // asked.accumulation} passes")
    return changes


def _advice(opening: str, choice: Choice, changes: list[str], room: float) -> Advice:
    needed, longest = needed_bytes(choice), _longest_sequence(choice, room)
    size = (
        f"at a peak of {format_bytes(needed)}" if choice.workload else f"in {format_bytes(needed)} before activations"
    )
    unlike = f" Unlike the table, that is with {'; '.join(changes)}." if changes else ""
    length = [f"With these settings, sequences of up to {longest:,} tokens fit."] if longest else []
    notes = [_RELEASE_COSTS] * (choice.options.get("grad_storage") == "release")
    notes += [_ADAMW_FITS] * (choice.name == "adamw")
    text = "\n".join([f"{opening}, {size}.{unlike}", *length, *notes, "", *code(choice)])
    return Advice(choice.name, training_arguments(choice), text, choice.sizer.dtype, needed, longest)


def recommend(asked: Setting, methods: dict[str, Options], memory: int) -> Advice:
    sizer, workload, _ = asked
    saved = Packing.of_checkpoint(sizer.model)
    if saved and saved.bits not in (4, 8):
        return Advice(None, {}, f"Cannot size this {saved.library} checkpoint. Give the one that it was made from.")

    @cache
    def sizer_in(dtype: torch.dtype) -> Sizer:
        if dtype == sizer.dtype:
            return sizer
        return Sizer(torch.nn.Module.to(copy.deepcopy(sizer.model), dtype), sizer.shards, sizer.has_reference)

    # 4 bits come first. 8 are slower, so they are for a checkpoint that has them, or if nothing else was asked for.
    over_base = [(row, given_options(methods, row)) for row in QUANTISED if methods.keys() & {row, method_of(row)}]
    may_fit = not saved and _may_fit_unquantised(asked, sizer_in, memory)
    tiers: list[tuple[Iterable[Candidate], str]] = [
        (_unquantised(sizer, methods, workload is not None) if may_fit else [], "Recommended: {}"),
        (over_base, "Recommended: {}"),
        ([("lora", {})], "None of memopt's methods shown fits. LoRA does"),
        ([("qlora", {})], "Only QLoRA fits"),
    ]
    # A close fit of a better tier is still worth knowing about, but it is called close.
    for candidates, opening in tiers[:1] if is_diffusion_model(sizer.model) else tiers:
        usable = tee(each for each in candidates if saved is None or saved.is_trained_by(each[0]))
        rooms = (_USABLE * memory, ""), (memory, ", with under a tenth to spare")
        for tried, (room, warning) in zip(usable, rooms, strict=True):
            if choice := _best(tried, asked, sizer_in, room):
                changes = _changes(choice, asked, given_options(methods, choice.name))
                return _advice(opening.format(choice.name) + warning, choice, changes, room)
    if saved and not any(saved.is_trained_by(row) for row in ("qlora", *dict(over_base))):
        return Advice(None, {}, "No method shown trains this quantised checkpoint. Leave out --optim.")
    remedy = "Use more devices with --shards" + (", or a shorter --sequence-length." if workload else ".")
    even = "" if is_diffusion_model(sizer.model) else ", not even QLoRA"
    return Advice(None, {}, f"Nothing fits in {format_bytes(memory)}{even}. {remedy}")
