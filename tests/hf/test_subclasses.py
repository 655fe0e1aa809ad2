"""Whatever AdamW would train under a Trainer subclass, at whatever rate, we train too."""

import pytest
import torch
import transformers
from transformers import HfArgumentParser, Trainer, TrainingArguments

import models
from memopt_core import REGISTRY
from memopt_core.state import unwrap
from support import assert_identical
from trainers import arguments, every_method, logged, new_trainer, sft_trainer, trained


def rates(trainer):
    groups = trainer.optimizer.param_groups
    return {param: (group["initial_lr"], group["weight_decay"]) for group in groups for param in group["params"]}


@pytest.mark.skipif(transformers.__version__ < "5", reason="the installed sentence-transformers needs Transformers 5")
@pytest.mark.parametrize("name", ["nanoadam", "ldadamw", "sparse_mfac"])
def test_sentence_transformers(name, model_folder, tmp_path):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    def run(optim):
        torch.manual_seed(0)
        model = library.SentenceTransformer(str(model_folder), device="cpu")
        model.tokenizer.pad_token = "end"
        loss = SoftmaxLoss(model, 16, num_labels=3)
        before = loss.classifier.weight.detach().clone()
        data = Dataset.from_dict({"a": models.WORDS[1:], "b": models.WORDS[:0:-1], "label": [0, 1, 2] * 2})
        settings = {"learning_rate_mapping": {r"h\.1\.mlp": 0.5}, "weight_decay": 0.1, "max_steps": 2}
        options = None if optim == "adamw_torch" else {}
        args = arguments(tmp_path, optim, options, library.SentenceTransformerTrainingArguments, **settings)
        trainer = library.SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss)
        trainer.train()
        assert (loss.classifier.weight != before).all()
        return {key: rates(trainer)[param] for key, param in loss.named_parameters()}

    assert run(name) == run("adamw_torch")


class LayerwiseTrainer(Trainer):
    def create_optimizer(self, model=None):
        kind, options = Trainer.get_optimizer_cls_and_kwargs(self.args)
        groups = [{"params": [param], "lr": 0.01 * 0.9**depth} for depth, param in enumerate(self.model.parameters())]
        self.optimizer = self.optimizer or kind(groups, **options)
        return self.optimizer


class GroupsInKeywords(Trainer):
    def get_optimizer_cls_and_kwargs(self, args, model=None):
        kind, options = super().get_optimizer_cls_and_kwargs(args, model)
        return kind, options | {"params": [{"params": [param]} for param in model.parameters()]}


@every_method
def test_a_subclass_that_sets_rates_by_layer(name, tmp_path):
    def run(resume=None):
        args = arguments(tmp_path, name, {}, max_steps=4, save_strategy="steps", save_steps=2)
        return trained(args, models.seeded(models.llama), resume, kind=LayerwiseTrainer)

    trainer, by_name = run(), new_trainer(arguments(tmp_path, name, {}), models.llama()).create_optimizer()
    assert [lr for lr, _ in rates(trainer).values()] == [0.01 * 0.9**depth for depth in range(21)]
    layouts = [{each.name: each.compressed for each in own.members()} for own in (unwrap(trainer.optimizer), by_name)]
    assert layouts[0] == layouts[1]
    assert_identical(run(str(tmp_path / "checkpoint-2")).model.state_dict(), trainer.model.state_dict())


def test_a_run_that_was_saved_without_the_subclasss_groups_keeps_its_own(tmp_path, caplog):
    args = arguments(tmp_path, options={}, max_steps=4, save_strategy="steps", save_steps=3, save_total_limit=2)
    unbroken = trained(args)
    resumed = trained(args, resume=str(tmp_path / "checkpoint-3"), kind=GroupsInKeywords)
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    assert "goes on without them" in caplog.text
    assert len(trained(args, kind=GroupsInKeywords).optimizer.param_groups) > 2


@pytest.mark.parametrize("text", ["{k_init: 0.2, eps: 1e-6}", "[k_init=0.2, eps=1e-6]"])
def test_optim_args_from_yaml(text, tmp_path):
    settings = f"output_dir: {tmp_path}\noptim: nanoadam\nmax_steps: 1\nreport_to: []\nuse_cpu: true"
    (tmp_path / "run.yaml").write_text(f"{settings}\noptim_args: {text}")
    (args,) = HfArgumentParser(TrainingArguments).parse_yaml_file(tmp_path / "run.yaml")
    group = trained(args).optimizer.param_groups[0]
    assert (group["k_init"], group["eps"]) == (0.2, 1e-6)


def test_stats_leave_trls_running_averages_alone(tmp_path):
    def accuracies(log_every):
        trainer = sft_trainer(tmp_path, "nanoadam", {"log_every": log_every}, max_steps=4, logging_steps=4)
        trainer.train()
        return logged(trainer, "entropy"), logged(trainer, "memopt/step")

    assert accuracies(3) == (accuracies(0)[0], [3])


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.capabilities.compact])
def test_trls_chunked_loss_forms_no_dense_gradient_of_the_head(name, tmp_path, monkeypatch):
    def run(compact):
        model = models.seeded(models.llama, tie_word_embeddings=True)
        sft_trainer(tmp_path, name, {"compact_grads": compact, "eps": 1e-4}, model, max_steps=4).train()
        return model.state_dict()

    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 25, raising=False)
    dense = run(False)
    monkeypatch.setattr("memopt_core.gradients.entries.Entries.dense", None)
    monkeypatch.setattr("memopt_core.gradients.selected.SelectedStore.note_dense", None)
    torch.testing.assert_close(run(True), dense, rtol=1e-4, atol=1e-5)
