import re

import peft
import pytest
import torch
import transformers
from torch import nn

import models
from memopt_core import REGISTRY, NanoAdam, create_optimizer
from memopt_core.binding.summary import summarize


def dense_matrices(optimizer):
    return {member.name for member in optimizer.members() if not member.compressed and member.param.dim() > 1}


@pytest.mark.parametrize(
    ("model", "options", "dense"),
    [
        (models.gpt2, {}, set()),
        (models.llama, {}, {"lm_head.weight"}),
        (models.llama, {"compress_heads": True}, set()),
        (models.llama, {"compress_heads": True, "exclude_layers": "LM_head"}, {"lm_head.weight"}),
        (lambda: models.llama(tie_word_embeddings=True), {}, set()),
        (
            lambda: models.llama(transformers.LlamaForSequenceClassification),
            {"compress_heads": True},
            {"score.weight"},
        ),
        (lambda: models.bert(transformers.BertForQuestionAnswering), {}, {"qa_outputs.weight"}),
        (
            lambda: models.bert(transformers.BertForSequenceClassification, num_labels=2000),
            {"compress_heads": True},
            {"bert.pooler.dense.weight"},
        ),
        (
            lambda: models.bert(tie_word_embeddings=False),
            {},
            {"cls.predictions.decoder.weight", "cls.predictions.transform.dense.weight"},
        ),
        (models.gpt2, {"exclude_layers": ["wpe"]}, {"transformer.wpe.weight"}),
        (lambda: nn.Sequential(nn.LayerNorm((3, 3), bias=False), nn.Linear(3, 3)), {}, {"0.weight"}),
    ],
)
def test_the_model_shows_what_stays_dense(model, options, dense):
    assert dense_matrices(create_optimizer("nanoadam", model(), **options)) == dense


def test_only_the_outermost_output_projection_is_a_head():
    def block():
        return nn.ModuleDict({"output_projection": nn.Linear(3, 3)})

    model = nn.ModuleDict({"layers": nn.ModuleList([block()]), "decoder": block()})
    assert dense_matrices(create_optimizer("nanoadam", model)) == {"decoder.output_projection.weight"}


@pytest.mark.parametrize("name", ["nanoadam", "column_adam", "column_adafactor", "apollo", "ldadamw", "dct_adamw"])
def test_a_layers_type_counts_for_more_than_its_name(name):
    def holder():
        return nn.ModuleDict(
            {"linear": nn.Linear(40, 40), "conv": nn.Conv2d(40, 40, 1), "inner": nn.LayerNorm((2, 40))}
        )

    model = nn.ModuleDict({each: holder() for each in ("norm1", "input_layernorm", "time_embedding")})
    assert {each.split(".")[1] for each in dense_matrices(create_optimizer(name, model))} == {"inner"}


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.takes("exclude_layers")])
def test_a_tied_parameter_is_excluded_by_any_of_its_names(name, caplog):
    optimizer = create_optimizer(name, models.llama(tie_word_embeddings=True), exclude_layers="LM_head")
    assert dense_matrices(optimizer) == {"model.embed_tokens.weight"}
    assert "matches no parameter" not in caplog.text


def test_names_lists_and_the_group_switch():
    matrices, vector = (
        [torch.ones(3, 3, requires_grad=True) for _ in range(3)],
        torch.ones(3, requires_grad=True),
    )
    optimizer = NanoAdam(
        [
            {"params": matrices[:2], "names": ["Final_Norm.weight", "layer.weight"]},
            {"params": matrices[2], "sparse": False},
            {"params": [("classifier.bias", vector)], "sparse": True},
        ]
    )
    assert [member.compressed for member in optimizer.members()] == [False, True, False, True]


def test_the_summary_hints_at_a_dense_head():
    assert summarize(create_optimizer("nanoadam", models.llama(vocab_size=1000))) == (
        "nanoadam: 209 sparse, of 20,352, and 16,080 dense weights; state 128.1 KiB (AdamW: 284.6 KiB). "
        "Kept dense: lm_head.weight, vectors. "
        "Dense layers hold most of the state, above all lm_head.weight: compress_heads=true would shrink that."
    )
    assert "Dense" not in summarize(create_optimizer("nanoadam", models.llama(vocab_size=1000), compress_heads=True))


def test_low_rank_methods_count_the_pooler_as_part_of_the_head():
    model = models.bert(transformers.BertForSequenceClassification, num_labels=9)
    dense = {name for name in dense_matrices(create_optimizer("ldadamw", model, rank=2)) if "embeddings" not in name}
    assert dense == {"bert.pooler.dense.weight", "classifier.weight"}


def test_the_hint_is_given_only_where_it_is_true():
    excluded = summarize(create_optimizer("nanoadam", models.gpt2(), exclude_layers=["wte", "c_fc"]))
    assert "Kept dense: transformer.wte.weight, transformer.h.*.mlp.c_fc.weight, vectors." in excluded
    assert "compress_heads" not in excluded
    assert "compress_heads=true" in summarize(create_optimizer("ldadamw", models.llama(vocab_size=1000), rank=2))


def xlnet():
    config = transformers.XLNetConfig(vocab_size=9, d_model=32, n_layer=2, n_head=2, d_inner=64, num_labels=9)
    return transformers.XLNetForSequenceClassification(config)


def wav2vec2():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "classifier_proj_size": 16}
    sizes |= {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [9], "num_conv_pos_embedding_groups": 2}
    return transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**sizes))


def own_head():
    return nn.ModuleDict({"body": models.llama().model, "out": nn.Linear(16, 9)})


def adapted(config):
    return lambda: peft.get_peft_model(models.llama(), config).requires_grad_()


DENSE_EVERYWHERE = {
    "logits_proj": xlnet,
    "sequence_summary": xlnet,
    "projector": wav2vec2,
    "out.weight": own_head,
    "pooler": lambda: models.bert(transformers.BertModel),
    "lora_": adapted(peft.LoraConfig(r=8, target_modules=["q_proj", "embed_tokens"])),
    "hada_": adapted(peft.LoHaConfig(r=8, target_modules=["q_proj"])),
    "trainable_tokens": adapted(peft.LoraConfig(r=8, target_modules=["q_proj"], trainable_token_indices=[*range(9)])),
}


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.optimizer.group_switch])
@pytest.mark.parametrize("fragment", DENSE_EVERYWHERE)
def test_adapters_poolers_and_new_heads_are_dense_in_every_method(name, fragment):
    options = {key: 2 for key in ("rank", "m") if REGISTRY[name].takes(key)}
    matrices = [
        member
        for member in create_optimizer(name, DENSE_EVERYWHERE[fragment](), **options).members()
        if member.param.dim() > 1
    ]
    assert {member.compressed for member in matrices if fragment in member.name} == {False}
    attention = [each for each in matrices if re.search(r"(q_proj|query|layer_1)(.base_layer)?.weight", each.name)]
    assert {member.compressed for member in attention} == {True}


def test_a_head_that_is_added_later_is_dense():
    optimizer = create_optimizer("nanoadam", models.llama())
    optimizer.add_param_group({"params": nn.Linear(16, 16).parameters()})
    optimizer.add_param_group({"params": nn.Linear(999, 99).parameters()})
    assert [group["compressed"] for group in optimizer.param_groups[1:]] == [[False, False], [True, False]]
