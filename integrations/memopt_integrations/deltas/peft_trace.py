"""Running a model of zeros, to see which layers peft may wrap and whether it then still runs.

Its weights all lie in memory that was never written, which costs nothing however large the model is.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from memopt_core._compat import DispatchMode, tree_leaves
from memopt_core.binding import ADAPTER_FILE, DeltaError, Overrides
from memopt_integrations.base.model import all_tensors, copy_with_tensors, suppress_logs

OTHER_WAY = "Write memopt's own format, without --format peft."
# A subclass may scale or shift what it computes, which peft's wrapper would miss.
_ADAPTABLE = (nn.Linear, nn.Embedding, Conv1D)
_NOT_ON_WRAPPERS = {"num_embeddings", "embedding_dim", "padding_idx", "nf", "nx"}


def _setting(config: Any, names: tuple[str, ...], default: Any) -> Any:
    holders = [*(getattr(config, inner, None) for inner in ("vision_config", "audio_config", "encoder")), config]
    return next((value for each in holders for name in names if (value := getattr(each, name, None))), default)


def _shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    size, channels = _setting(config, ("image_size",), 64), _setting(config, ("num_channels",), 3)
    image = (channels, *(size[-2:] if isinstance(size, list | tuple) else (size, size)))
    yield "pixel_values", (1, *image)
    yield "pixel_values", (1, _setting(config, ("num_frames",), 2), *image)
    bins = _setting(config, ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"), 80)
    yield "input_features", (1, bins, 2 * _setting(config, ("max_source_positions",), 32))
    yield "input_features", (1, 64, bins)
    yield "input_values", (1, 4000)
    yield "input_values", (1, _setting(config, ("max_length",), 64), bins)


def likely_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Yield small inputs of ones that a model may take: text, then an image or a sound, then both."""
    takes, ids = inspect.signature(model.forward).parameters, torch.ones(1, 8, dtype=torch.long)
    common = {name: value for name, value in (("decoder_input_ids", ids), ("use_cache", False)) if name in takes}
    text = common | {"input_ids": ids} if "input_ids" in takes else None
    yield from [text, text | {"attention_mask": ids}] if text else []
    for beside in (common, text) if text else (common,):
        yield from (beside | {name: torch.ones(shape)} for name, shape in _shapes(model.config) if name in takes)


def _of_zeros(model: nn.Module) -> Any:
    zeros = torch.from_numpy(np.zeros(max(each.nbytes for each in all_tensors(model)) + 16, dtype=np.uint8))

    def make(tensor: Tensor) -> Tensor:
        return zeros[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) if tensor.is_meta else tensor.clone()

    return copy_with_tensors(model, make).eval()


class _DirectReads(DispatchMode):
    """Notes each parameter that is used while none of its own layers is running, and each layer that is inspected."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._running, self._names = Counter[int](), {id(param): name for name, param in model.named_parameters()}
        self.names: set[str] = set()

    def count(self, module: nn.Module, change: int) -> None:
        self._running.update({id(param): change for param in module.parameters(recurse=False)})

    def watch(self, layer: Any, overrides: Overrides) -> None:
        """Count it as a direct read if anything asks the layer for an attribute that peft's wrapper lacks."""
        kind: Any = type(layer)
        key = id(layer.weight)

        def attribute(layer: nn.Module, name: str) -> Any:
            if name in _NOT_ON_WRAPPERS and not self._running[key]:
                self.names.add(self._names[key])
            return kind.__getattribute__(layer, name)

        layer.__class__ = type(kind.__name__, (kind,), {"__getattribute__": attribute})
        overrides.on_removal(lambda: setattr(layer, "__class__", kind))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = (key for key in map(id, tree_leaves((args, kwargs))) if key in self._names)
        self.names.update(self._names[key] for key in used if not self._running[key])
        return operation(*args, **kwargs or {})


class Trace:
    """Finds the `wrappable` layers: those that are called, and whose weights nothing else reads past a wrapper."""

    def __init__(self, model: nn.Module) -> None:
        self._model = _of_zeros(model)
        self._passes: list[tuple[str, dict[str, Tensor]]] = []  # those that ran, each with its module
        self._called: set[nn.Module] = set()
        reads, modules = _DirectReads(self._model), dict(self._model.named_modules())
        with ExitStack() as hooks, Overrides() as classes:
            for module in modules.values():
                if type(module) in _ADAPTABLE:
                    reads.watch(module, classes)
                hooks.enter_context(module.register_forward_pre_hook(lambda each, _: reads.count(each, 1)))
                hooks.enter_context(
                    module.register_forward_hook(lambda each, *_: reads.count(each, -1), always_call=True)
                )
            for name, module in modules.items():  # the whole model, and then any tower that it has not called
                if isinstance(module, PreTrainedModel) and self._called.isdisjoint(module.modules()):
                    with reads:
                        error = self._try_inputs(name, module)
                    if error and not name:
                        raise DeltaError(
                            f"{type(model).__name__} does not run on text, an image or a sound alone ({error}), so "
                            f"nothing shows which of its layers peft may wrap. {OTHER_WAY}"
                        )
        direct = set(map(self._model.get_parameter, reads.names))
        self.wrappable = {
            name
            for name, module in modules.items()
            if type(module) in _ADAPTABLE
            and module in self._called
            and direct.isdisjoint(module.parameters(recurse=False))
        }

    def _try_inputs(self, name: str, module: nn.Module) -> str | None:
        """Run the first inputs that the module takes, or return why none ran."""
        failure = "it takes none of them"
        for inputs in likely_inputs(module):
            called: set[nn.Module] = set()
            with ExitStack() as hooks:
                for each in module.modules():
                    hooks.enter_context(each.register_forward_pre_hook(lambda each, _, seen=called: seen.add(each)))
                if (failure := _failure(module, inputs)) == "":
                    self._passes.append((name, inputs))
                    self._called |= called
                    return None
        return failure

    def try_adapter(self, folder: Path) -> None:
        """If peft is installed, refuse an adapter that it cannot set up or wholly load, or that stops it running."""
        if not find_spec("peft"):
            return
        peft: Any = import_module("peft")
        with suppress_logs(), torch.random.fork_rng(devices=[]):
            try:
                adapted = peft.get_peft_model(self._model, peft.PeftConfig.from_pretrained(folder)).eval()
                skipped = peft.set_peft_model_state_dict(adapted, _zeros_like(folder / ADAPTER_FILE)).unexpected_keys
                failures = [_failure(self._model.get_submodule(name), inputs) for name, inputs in self._passes]
                failures += [f"it would pass over {name}" for name in skipped]
            except Exception as error:  # peft has no one type for what it refuses
                failures = [_described(error)]
        if any(failures):
            raise DeltaError(f"peft cannot run this adapter ({max(failures)}). {OTHER_WAY}")


def _zeros_like(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {name: torch.zeros(()).expand(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _failure(module: nn.Module, inputs: dict[str, Tensor]) -> str:
    try:
        with suppress_logs(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            module(**inputs)
    except Exception as error:  # whatever a model makes of inputs that it does not take
        return _described(error)
    return ""
