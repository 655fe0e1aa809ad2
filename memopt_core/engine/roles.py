"""What each parameter is for, as far as its name or the model shows, and the groups that follow."""

import re
from collections.abc import Collection

from torch import Tensor, nn

from memopt_core.options import Group
from memopt_core.state.member import Role

LARGE_HEAD_OUTPUTS = 1024

_VOCABULARY_HEADS = {"output_projection", "embed_out"}
_TASK_HEADS = {"score", "qa_outputs", "classification_head", "classification_heads"}
_IMAGE_HEADS = {"head", "heads", "fc"}
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model|timm_model)\.)*")
_EMBEDDING_NAME = re.compile(r"embed|(^|[._])(wte|wpe|emb|shared)\.weight$|^(wte|wpe|emb)\b")


def role_by_name(name: str) -> Role:
    name = name.lower()
    if "norm" in name:
        return "norm"
    if "lm_head" in name:
        return "vocabulary_head"
    if "classifier" in name:
        return "task_head"
    if "pooler" in name:
        return "pooler"
    return "embedding" if _EMBEDDING_NAME.search(name) else "other"


def _role_in_model(name: str, owners: list[nn.Module], is_output_embedding: bool) -> Role:
    if any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return "embedding"  # a tied head too
    if any("Norm" in type(owner).__name__ for owner in owners):
        return "norm"
    path = _WRAPPERS.sub("", name).split(".")
    # An attention layer may have an `output_projection` too, but it sits in a numbered list of layers.
    first_number = next((place for place, part in enumerate(path) if part.isdigit()), len(path))
    outside_layers = set(path[:first_number])
    if is_output_embedding or outside_layers & _VOCABULARY_HEADS:
        return "vocabulary_head"
    if outside_layers & _TASK_HEADS or (path[0] in _IMAGE_HEADS and not any(map(str.isdigit, path[:2]))):
        return "task_head"
    return role_by_name(name)


def roles_in(model: nn.Module) -> dict[str, Role]:
    owners: dict[Tensor, list[nn.Module]] = {}
    output_embeddings = set()
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners.setdefault(param, []).append(module)
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            output_embeddings |= set(head.parameters()) if isinstance(head, nn.Module) else set()
    return {
        name: _role_in_model(name, owners[param], param in output_embeddings)
        for name, param in model.named_parameters()
    }


def is_large_head(role: Role, param: Tensor) -> bool:
    """Whether `compress_heads` covers this parameter."""
    return role == "vocabulary_head" or (role == "task_head" and len(param) >= LARGE_HEAD_OUTPUTS)


def model_groups(model: nn.Module, no_decay: Collection[str] = ()) -> list[Group]:
    """A group for the parameters that decay and one for those named in `no_decay`.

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
