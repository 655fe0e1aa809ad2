"""`layers="linear"`, which trains only what a LoRA adapter can hold."""

import gc

import pytest
import torch
import transformers

import models
from memopt_core import ColumnAdafactor, OptionError, create_optimizer
from memopt_core.binding.summary import summarize
from support import through_disk


def linear_only(model, **options):
    return create_optimizer("column_adafactor", model, 1e-4, layers="linear", rank=2, compact_grads=True, **options)


def changed_by_a_step(model, optimizer, batch=None):
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    model(**batch or models.batch(0)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    changes = {name: param != before[name] for name, param in model.named_parameters()}
    return {name: change for name, change in changes.items() if change.any()}


def matrices_of(model, *fragments):
    return {name for name, _ in model.named_parameters() if name.endswith(tuple(f"{end}.weight" for end in fragments))}


@pytest.mark.parametrize(("make", "layers"), [(models.llama, ["_proj"]), (models.gpt2, ["c_attn", "c_proj", "c_fc"])])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_only_linear_layers_change_and_each_by_its_rank(make, layers, reentrant):
    model = models.seeded(make).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.disable_input_require_grads() if hasattr(model, "_require_grads_hook") else None
    changed = changed_by_a_step(model, optimizer := linear_only(model))
    assert changed.keys() == matrices_of(model, *layers)
    assert {min(change.any(0).sum().item(), change.any(1).sum().item()) for change in changed.values()} == {2}
    assert "layers=linear freezes the other" in summarize(optimizer)


def test_a_new_head_trains_whole_and_what_is_excluded_trains_densely():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    batch = {"input_ids": torch.tensor([[1, 2, 3]]), "labels": torch.tensor([1])}
    changed = changed_by_a_step(model, linear_only(model, exclude_layers="embeddings.LayerNorm"), batch)
    dense = {
        "classifier.weight",
        "classifier.bias",
        "bert.embeddings.LayerNorm.weight",
        "bert.embeddings.LayerNorm.bias",
    }
    assert {name for name, change in changed.items() if change.all()} == dense
    assert changed.keys() - dense == matrices_of(model, "query", "key", "value", "dense")


@pytest.mark.parametrize("ending", ["remove_hooks", "dropped", "replaced"])
def test_the_model_is_left_as_it_was(ending):
    model = models.llama()
    model.model.norm.weight.requires_grad_(False)
    optimizer = linear_only(model)
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert not model.lm_head.weight.requires_grad
    if ending == "remove_hooks":
        optimizer.remove_hooks()
    elif ending == "dropped":
        del optimizer
        gc.collect()
    else:
        create_optimizer("column_adafactor", model)
    assert [name for name, param in model.named_parameters() if not param.requires_grad] == ["model.norm.weight"]


def test_dropping_an_earlier_optimizer_unfreezes_nothing():
    model = models.llama()
    optimizer = linear_only(model)
    optimizer = linear_only(model)
    gc.collect()
    assert changed_by_a_step(model, optimizer).keys() == matrices_of(model, "_proj")


def test_what_cannot_be_right_is_refused():
    model = models.llama()
    with pytest.raises(OptionError, match="named_parameters"):
        ColumnAdafactor(model.parameters(), layers="linear")
    with pytest.raises(OptionError, match="nothing to train"):
        linear_only(torch.nn.Conv2d(4, 4, 3))
    optimizer = linear_only(model)
    model.requires_grad_()
    with pytest.raises(OptionError, match=r"embed_tokens.* does not train it"):
        changed_by_a_step(model, optimizer)
