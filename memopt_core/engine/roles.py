"""Each parameter's role, as its name and the model show, whether it is quantised, and the groups that follow."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from memopt_core._compat import class_name
from memopt_core.options import Fragments, Group
from memopt_core.state.member import Role

LARGE_HEAD_OUTPUTS = 1024
HEAD_ROLES = ("task_head", "pooler")

_VOCABULARY_HEADS = {"output_projection", "embed_out"}
_TASK_HEADS = {"score", "qa_outputs", "classification_head", "classification_heads"}
_IMAGE_HEADS = {"head", "heads", "fc"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (*_CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear)
_NORM_CLASS = re.compile(r"Norm(?!al(?!i[sz]))")
_TRANSPOSED_EXPERTS = {"GptOssExperts", "Llama4TextExperts", "AriaGroupedExpertsGemm"}
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model|timm_model)\.)*")
_ADAPTER_NAME = re.compile(r"(^|[._])(lora|ia3)_|trainable_tokens|prompt_encoder")
_PROJECTOR_NAME = re.compile(r"projector|(^|\.)(connector|visual_projection|text_projection)\.")
_EMBEDDING_NAME = re.compile(r"embed|(^|[._])(wte|wpe|emb|shared)\.weight$|^(wte|wpe|emb)\b")
UNSHARDABLE = "FSDP2 would shard quantised weights apart from their scales; use DDP or device_map, or load it in bf16"

FROZEN_MARK = "_memopt_asked_to_freeze"  # on a quantised weight

_PACKED_BUFFERS = ("qweight", "weight_packed")


def role_by_name(name: str, is_product: bool = False) -> Role:
    """Guess a role. A linear layer or a convolution, for which `is_product` holds, is no norm and no embedding."""
    name = name.lower()
    if name.endswith(".column_delta.weight"):
        return "delta"
    if _ADAPTER_NAME.search(name):
        return "adapter"
    if "norm" in name and not is_product:
        return "norm"
    if "lm_head" in name:
        return "vocabulary_head"
    if "classifier" in name:
        return "task_head"
    if "pooler" in name:
        return "pooler"
    if _PROJECTOR_NAME.search(name):
        return "task_head"
    return "embedding" if _EMBEDDING_NAME.search(name) and not is_product else "other"


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or class_name(module) == "Conv1D"


def _role_in_model(name: str, owners: list[nn.Module], is_output_embedding: bool) -> Role:
    if role_by_name(name) == "delta":
        return "delta"
    if any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return "embedding"  # a tied head too
    is_product = any(_is_linear(owner) or isinstance(owner, _PRODUCTS) for owner in owners)
    if not is_product and any(_NORM_CLASS.search(type(owner).__name__) for owner in owners):
        return "norm"
    path = _WRAPPERS.sub("", name).split(".")
    # An attention layer may have an `output_projection` too, but it sits in a numbered list of layers.
    first_number = next((place for place, part in enumerate(path) if part.isdigit()), len(path))
    outside_layers = set(path[:first_number])
    if is_output_embedding or outside_layers & _VOCABULARY_HEADS:
        return "vocabulary_head"
    if outside_layers & _TASK_HEADS or (path[0] in _IMAGE_HEADS and not any(map(str.isdigit, path[:2]))):
        return "task_head"
    return role_by_name(name, is_product)


def _adapters_in(model: nn.Module) -> set[Tensor]:
    """Return peft's adapter weights. Each of its layers lists the attributes that hold them."""
    holders = [
        getattr(module, name, None) if name != "modules_to_save" else None
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
    ]
    held: set[Tensor] = {param for holder in holders if isinstance(holder, nn.Module) for param in holder.parameters()}
    originals = (module.base_layer for module in model.modules() if "base_layer" in dict(module.named_children()))
    bases: set[Tensor] = {param for layer in originals for param in layer.parameters(recurse=False)}  # type: ignore[union-attr]
    return held - bases


def _outside_the_backbone(model: nn.Module, roles: dict[Tensor, Role]) -> list[Tensor]:
    """Return what a task has put on top of a Transformers model. If that is most of the weights, it is no head."""
    bodies = [module.base_model for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    inside = {param for body in bodies for param in body.parameters()}  # type: ignore[union-attr]
    outside = [param for param, role in roles.items() if role == "other" and param not in inside]
    return outside if sum(map(Tensor.numel, outside)) < sum(map(Tensor.numel, inside)) else []


def roles_in(model: nn.Module) -> dict[str, Role]:
    owners: dict[Tensor, list[nn.Module]] = {}
    output_embeddings = set()
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners.setdefault(param, []).append(module)
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            output_embeddings |= set(head.parameters()) if isinstance(head, nn.Module) else set()
    named, adapters = dict(model.named_parameters()), _adapters_in(model)
    roles: dict[Tensor, Role] = {
        param: "adapter"
        if param in adapters or role_by_name(name) == "adapter"
        else _role_in_model(name, owners[param], param in output_embeddings)
        for name, param in named.items()
    }
    roles |= dict.fromkeys(_outside_the_backbone(model, roles), "task_head")
    return {name: roles[param] for name, param in named.items()}


def _kind(module: nn.Module, param: Tensor) -> str:
    if param.dim() == 3 and not hasattr(module, "kernel_size"):
        return "experts"
    return "linear" if _is_linear(module) and param.dim() == 2 else "other"


def layer_kinds(model: nn.Module) -> dict[Tensor, str]:
    """Return whether each parameter is a `linear` layer's weight, a stack of `experts`, or some `other` thing."""
    return {param: _kind(module, param) for module in model.modules() for param in module.parameters(recurse=False)}


def _input_axis(module: nn.Module, param: Tensor) -> int:
    kind = class_name(module)
    if kind == "Conv1D" or getattr(module, "transposed", False) is True:
        return 0
    if _kind(module, param) != "experts":
        return 1
    # Stacked experts are outputs by inputs, as a linear layer is, unless they say otherwise or are of these kinds.
    return 1 if getattr(module, "is_transposed", kind in _TRANSPOSED_EXPERTS) else 2


def input_axes(model: nn.Module) -> dict[Tensor, int]:
    """Return the dimension of each parameter along which its layer's input features run."""
    pairs = ((module, param) for module in model.modules() for param in module.parameters(recurse=False))
    return {param: _input_axis(module, param) for module, param in pairs}


def is_new_or_small(role: Role) -> bool:
    """Whether every method gives this role AdamW by default: it starts from nothing, or decides much for its size."""
    return role in ("adapter", "delta", "pooler", "task_head")


def is_token_table(role: Role) -> bool:
    """Whether it has a row for each token. An embedding may be a tied head too."""
    return role in ("embedding", "vocabulary_head")


def token_tables(model: nn.Module) -> set[Tensor]:
    """Return the weights of the input embeddings and the vocabulary head."""
    roles, named = roles_in(model), dict(model.named_parameters())
    heads = [named[name] for name, role in roles.items() if role == "vocabulary_head" and named[name].dim() == 2]
    embeddings = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    owner: Any = next((each for each in model.modules() if hasattr(type(each), "get_input_embeddings")), None)
    first = max(embeddings, key=len, default=None)
    with suppress(NotImplementedError):  # as from CLIP, which has two kinds of input
        first = getattr(owner.get_input_embeddings(), "weight", None) if owner else first
    return {table for table in (first, *heads) if table is not None and table.is_floating_point()}


def is_large_head(role: Role, param: Tensor) -> bool:
    """Whether `compress_heads` covers this parameter."""
    return role == "vocabulary_head" or (role == "task_head" and len(param) >= LARGE_HEAD_OUTPUTS)


def with_tied_names(fragments: Fragments, model: nn.Module) -> Fragments:
    """Return name fragments that match a tied parameter by its first name, if these match it by any."""
    first = {param: name.lower() for name, param in model.named_parameters()}
    names = [(name.lower(), first[param]) for name, param in model.named_parameters(remove_duplicate=False)]
    found: list[str] = []
    for fragment in fragments:
        hidden = [known for name, known in names if fragment in name and fragment not in known]
        found += [fragment] if not hidden or any(fragment in name for name in first.values()) else []
        found += hidden
    return tuple(dict.fromkeys(found))


def model_groups(model: nn.Module, no_decay: Collection[str] = ()) -> list[Group]:
    """Return a group for the parameters that decay and one for those named in `no_decay`.

    Frozen parameters are included, at no cost, so that they train if they are unfrozen later.
    """
    roles = roles_in(model)
    if unknown := set(no_decay) - roles.keys():
        raise ValueError(f"no_decay takes full parameter names, and the model has no {sorted(unknown)[0]!r}.")
    groups: list[Group] = [{"params": [], "roles": []}, {"params": [], "roles": [], "weight_decay": 0.0}]
    for name, param in model.named_parameters():
        if param.requires_grad or param.is_floating_point():
            group = groups[name in no_decay]
            group["params"].append((name, param))
            group["roles"].append(roles[name])
    return [group for group in groups if group["params"]]


def described_groups(params: Iterable[Any], *models: nn.Module) -> list[Group]:
    """Return these parameters or groups, with the name and role of each from the first model that has it.

    A later model is a loss or the like around the first, so its own matrices are heads.
    """
    known: dict[Tensor, tuple[str, Role]] = {}
    for model in models:
        roles, is_extra = roles_in(model), bool(known)
        for name, param in model.named_parameters():
            known.setdefault(param, (name, "task_head" if is_extra and roles[name] == "other" else roles[name]))
    given = list(params)
    groups = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        entries = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        tensors = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        pairs = [known.get(param, ("", "task_head")) for param in tensors]
        groups.append(group | {"params": tensors, "names": [name for name, _ in pairs], "roles": [r for _, r in pairs]})
    return groups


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


def was_frozen(layer: nn.Module) -> bool:
    """Whether this quantised layer is known to have been frozen on purpose."""
    return getattr(getattr(layer, "weight", None), FROZEN_MARK, False)


def in_frozen_blocks(model: nn.Module, quantised: Collection[nn.Module], trains: Mapping[Any, bool]) -> set[nn.Module]:
    """Return the quantised layers whose nearest unquantised neighbours, such as a block's norms, are all frozen.

    Freezing leaves no mark on a quantised weight itself, so `trains` has the others. Transformers 4 loads all these
    layers' biases frozen. If no watched layer was frozen, and the embeddings train, only the norms were meant.
    """
    inside = {param for layer in quantised for param in layer.parameters(recurse=False)}
    telling, found = trains.keys() - (() if any(trains.get(param) for param in inside) else inside), set()

    def visit(module: nn.Module, is_frozen: bool) -> None:
        flags = [trains[param] for param in module.parameters() if param in telling]
        is_frozen = not any(flags) if flags else is_frozen
        if module in quantised and is_frozen:
            found.add(module)
        for child in module.children():
            visit(child, is_frozen)

    visit(model, is_frozen=False)
    marks = {getattr(getattr(layer, "weight", None), FROZEN_MARK, None) for layer in quantised}
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
    is_only_norms = marks == {False} and len(found) == len(quantised) and any(map(trains.get, tables))
    return set() if is_only_norms else found
