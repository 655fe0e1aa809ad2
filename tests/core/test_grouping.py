import pytest
import torch
import transformers
from torch import nn

import models
from memopt_core import NanoAdam, create_optimizer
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
            set(),
        ),
        (lambda: models.bert(tie_word_embeddings=False), {}, {"cls.predictions.decoder.weight"}),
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
        "nanoadam: 20,352 sparse and 16,080 dense weights; state 128.1 KiB (AdamW: 284.6 KiB). "
        "Dense layers hold most of it, above all lm_head.weight: compress_heads=true would shrink that."
    )
    assert "Dense" not in summarize(create_optimizer("nanoadam", models.llama(vocab_size=1000), compress_heads=True))


def test_low_rank_methods_count_the_pooler_as_part_of_the_head():
    model = models.bert(transformers.BertForSequenceClassification, num_labels=9)
    dense = {name for name in dense_matrices(create_optimizer("ldadamw", model, rank=2)) if "embeddings" not in name}
    assert dense == {"bert.pooler.dense.weight", "classifier.weight"}
