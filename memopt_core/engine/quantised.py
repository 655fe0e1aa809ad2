"""Finding a model's quantised tensors, whichever library packed them."""

from collections.abc import Iterator

from torch import Tensor, nn

UNSHARDABLE = "FSDP2 would shard quantised weights apart from their scales; use DDP or device_map, or load it in bf16"

_PACKED_BUFFERS = ("qweight", "weight_packed")


def _is_packed(tensor: Tensor) -> bool:
    is_subclass = type(tensor) not in (Tensor, nn.Parameter) and type(tensor).__name__ not in ("DTensor", "FakeTensor")
    return tensor.dim() > 1 and (not tensor.is_floating_point() or tensor.itemsize == 1 or is_subclass)


def own_quantised_tensors(module: nn.Module) -> Iterator[str]:
    """Yield the names of this module's own quantised tensors, without its children's."""
    buffers = [(name, buffer) for name, buffer in module.named_buffers(recurse=False) if name in _PACKED_BUFFERS]
    for name, tensor in [*module.named_parameters(recurse=False), *buffers]:
        if not nn.parameter.is_lazy(tensor) and not tensor.requires_grad and _is_packed(tensor):
            yield name


def quantised_tensors(model: nn.Module) -> dict[str, nn.Module]:
    """Return the full name of each quantised tensor, with the module that owns it."""
    modules = model.named_modules()
    return {f"{path}.{name}".lstrip("."): module for path, module in modules for name in own_quantised_tensors(module)}
