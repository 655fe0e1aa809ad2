"""`memopt diff --format peft`, judged by peft itself."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

import models
from memopt_integrations.cli import main
from memopt_integrations.deltas import DeltaError, export_peft
from tuning import WIDE, llava, mixtral, needs_transformers_5, pythia, saved, trained


@torch.no_grad()
def with_new_columns(base):
    """As ColumnAdam leaves a model, and with another number of columns in each layer."""
    model = copy.deepcopy(base)
    transposed = {module.weight for module in model.modules() if isinstance(module, Conv1D)}
    for index, param in enumerate(model.parameters()):
        part = param if param.dim() < 2 else (param.T if param in transposed else param)[:, : 1 + index % 3]
        part += 0.1 * torch.randn_like(part)
    return model


def logits(model):
    ids = models.batch(5)["input_ids"]
    return model.eval()(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def check(folder, tuned, merges=True, prepare=None, **loading):
    base = type(tuned).from_pretrained(folder / "base", **loading)
    if prepare:
        prepare(base)
    expected = logits(tuned)
    assert not torch.allclose(logits(base), expected, atol=1e-3)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter")
    torch.testing.assert_close(logits(model), expected)
    if merges:
        torch.testing.assert_close(logits(model.merge_and_unload()), expected)
    return json.loads((folder / "adapter" / "adapter_config.json").read_text())


def deberta():  # its encoder reads the relative embeddings' weight without calling them
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "pos_att_type": ["c2p"], "relative_attention": True}
    config |= {"vocab_size": models.VOCABULARY, "max_position_embeddings": 32, "initializer_range": 0.2}
    return transformers.DebertaV2ForTokenClassification(transformers.DebertaV2Config(**WIDE, **config))


@pytest.mark.parametrize(
    "make",
    [
        models.llama,
        models.gpt2,
        models.bert,
        models.t5,
        deberta,
        pythia,
        pytest.param(llava, marks=needs_transformers_5),
    ],
)
def test_changed_columns_are_a_lora_adapter(make, tmp_path):
    base = models.seeded(make)
    tuned = with_new_columns(base)
    export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    config = check(tmp_path, tuned)
    assert config["peft_type"] == "LORA"
    assert 2 <= config["r"] == config["lora_alpha"] <= 3
    assert not config.keys() & {"rank_pattern", "alpha_pattern"}
    tensors = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert {len(each) for name, each in tensors.items() if name.endswith(("_A.weight", "_A"))} == {config["r"]}


@pytest.mark.parametrize(("name", "options"), [("column_adafactor", {"rank": 6}), ("nanoadam", {"k_init": 0.2})])
@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_a_wider_change_is_truncated_by_its_svd(make, name, options, tmp_path):
    base = models.seeded(make)
    for key, param in base.named_parameters():
        param.requires_grad_(param.dim() == 2 and ("proj" in key or "c_" in key))
    tuned = trained(base, name, **options)
    text = str(export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter", rank=2))
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter").merge_and_unload()
    kept = total = 0
    for old, new, actual in zip(*(each.state_dict().values() for each in (base, tuned, merged)), strict=True):
        if not torch.equal(old, new):
            squares = torch.linalg.svdvals((new - old).double()).square()
            kept, total = kept + squares[:2].sum(), total + squares.sum()
            assert float((actual - new).square().sum()) == pytest.approx(float(squares[2:].sum()), rel=1e-3)
    assert f"to rank 2 keeps {kept / total:.1%} of the change" in text
    assert "no LoRA matrices" not in text


@pytest.mark.parametrize(("columns", "note"), [(17, "--max-lora-rank 32."), (513, "no rank above 512")])
def test_it_says_what_a_server_will_not_take(columns, note, tmp_path):
    base = models.llama(hidden_size=1100, num_hidden_layers=1)
    (tuned := copy.deepcopy(base)).model.layers[0].self_attn.q_proj.weight.data[:, :columns] += 1
    tuned.model.norm.weight.data += 1
    text = str(export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter"))
    assert note in text
    assert "1 tensors are no LoRA matrices, such as model.norm.weight" in text


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_a_column_adam_fine_tune_has_the_rank_of_its_rounds(make, tmp_path):
    base = models.seeded(make)
    tuned = trained(base, "column_adam", density=0.04, interval=1, lr_scale=2.0, weight_decay=0.1)
    export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    config = check(tmp_path, tuned)
    assert config["peft_type"] == "LORA"
    assert config["r"] == (6 if make is models.gpt2 else 2)  # of the widest layer


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_linear_layers_at_one_rank_give_a_plain_adapter(make, tmp_path):
    base = models.seeded(make)
    export_peft(
        *saved(tmp_path, base, tuned := trained(base, "column_adafactor", rank=2, layers="linear")),
        tmp_path / "adapter",
    )
    config = check(tmp_path, tuned)
    assert (config["peft_type"], config["r"]) == ("LORA", 2)
    assert not config.get("rank_pattern")
    assert not config.get("modules_to_save")


def test_a_matrix_that_is_smaller_than_its_factors_is_not_held_whole(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 1}
    base = models.seeded(models.llama, **sizes)
    tuned = trained(base, "column_adafactor", rank=8, layers="linear")
    export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    config = check(tmp_path, tuned)
    assert (config["peft_type"], config["r"], config["modules_to_save"]) == ("LORA", 8, None)


def test_tied_embeddings_need_no_copy_if_never_merged(tmp_path, capsys):
    base = models.llama(tie_word_embeddings=True)
    tuned = with_new_columns(base)
    folders = saved(tmp_path, base, tuned)
    assert "--no-merge" in str(export_peft(*folders, tmp_path / "mergeable"))
    main(["diff", *map(str, folders), "--format", "peft", "--no-merge", "-o", str(tmp_path / "adapter")])
    assert "Do not merge" in capsys.readouterr().out
    assert all("norm" in name for name in check(tmp_path, tuned, merges=False)["modules_to_save"])
    torch.testing.assert_close(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(tuned)
    )


@pytest.mark.parametrize(
    ("make", "options", "kind"),
    [
        (lambda: models.llama(**WIDE), {"k_init": 0.03}, "SHIRA"),
        (models.gpt2, {"k_init": 0.1}, "LORA"),
        (models.llama, {"weight_decay": 0.1}, "LORA"),
    ],
)
def test_scattered_and_dense_changes_are_carried_too(make, options, kind, tmp_path):
    base = models.seeded(make)
    tuned = trained(base, **options)
    export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    assert check(tmp_path, tuned)["peft_type"] == kind


def test_a_new_head_whose_name_ends_another(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=models.VOCABULARY, dim=16, hidden_dim=24, n_layers=1, n_heads=2)
    base = transformers.DistilBertForSequenceClassification(config)
    base.save_pretrained(tmp_path / "base")
    loading = {"num_labels": 3, "ignore_mismatched_sizes": True}
    tuned = with_new_columns(type(base).from_pretrained(tmp_path / "base", **loading))
    assert "id2label" in str(export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter"))
    assert {"classifier", "pre_classifier"} < set(check(tmp_path, tuned, **loading)["modules_to_save"])


def test_resized_embeddings(tmp_path):
    def resize(model):
        model.resize_token_embeddings(70, mean_resizing=False)

    base = models.gpt2()
    resize(tuned := with_new_columns(base))
    report = export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    assert "resize_token_embeddings(70)" in str(report)
    assert report.changed_weights < 0.2 * report.weights
    check(tmp_path, tuned, prepare=resize)


def test_what_an_adapter_cannot_hold_is_named(tmp_path):
    base = models.llama()
    tuned = with_new_columns(base)
    tuned.config.rms_norm_eps = 0.1
    with pytest.raises(DeltaError, match="rms_norm_eps"):
        export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    tuned = with_new_columns(base)
    tuned.value_head = torch.nn.Linear(16, 1)
    with pytest.raises(DeltaError, match="value_head"):
        export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


@needs_transformers_5
def test_fused_experts_are_named(tmp_path):
    base = mixtral()
    with pytest.raises(DeltaError, match=r"experts\.0\.w1"):
        export_peft(*saved(tmp_path, base, with_new_columns(base)), tmp_path / "adapter")


def test_training_only_linear_layers_gives_nothing_but_lora_matrices(tmp_path):
    base = models.llama(**WIDE)
    for name, param in base.named_parameters():
        param.requires_grad_(name.endswith("proj.weight"))
    tuned = trained(base, "column_adam", density=0.2, lr_scale=2.0)
    text = str(export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter"))
    assert "one-hot factors" in text
    assert check(tmp_path, tuned)["modules_to_save"] is None
    assert all(".lora_" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))


@pytest.mark.parametrize(("stored", "trained_in"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_it_says_in_which_dtype_to_load_the_base(stored, trained_in, tmp_path):
    base = models.llama().to(stored)
    tuned = with_new_columns(copy.deepcopy(base).to(trained_in)).float()
    assert f"with dtype={trained_in}." in str(export_peft(*saved(tmp_path, base, tuned), tmp_path / "adapter"))
