"""How Trainer's arguments are read, and what is refused."""

import math
import pickle

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainerCallback

import models
from memopt_core import OptionError, create_optimizer
from memopt_core.state import unwrap
from memopt_integrations.hf_factory import make_optimizer
from processes import run_code
from support import assert_identical
from trainers import arguments, logged, new_trainer, trained


class SeesCompactGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.compact = type(model.transformer.wte.weight.grad) is not torch.Tensor


def test_trainers_settings_are_honoured_and_optim_args_wins(tmp_path):
    def first_group(**settings):
        return new_trainer(arguments(tmp_path, **settings)).create_optimizer().param_groups[0]

    group = first_group(learning_rate=0.5, adam_beta2=0.95, adam_epsilon=1e-5, weight_decay=0.2)
    assert [group[key] for key in ("lr", "betas", "eps", "weight_decay")] == [0.5, (0.9, 0.95), 1e-5, 0.2]
    group = first_group(adam_beta2=0.95, optim_args="betas=(0.8, 0.99), largest=True")
    assert (group["betas"], group["largest"]) == ((0.8, 0.99), True)


def test_decay_exemptions_are_trainers(tmp_path):
    def exempt(optim):
        trainer = new_trainer(arguments(tmp_path, optim, weight_decay=0.1))
        names = {param: name for name, param in trainer.model.named_parameters()}
        groups = trainer.create_optimizer().param_groups
        return {names[param] for group in groups if not group["weight_decay"] for param in group["params"]}

    assert "transformer.h.0.ln_1.weight" in exempt("nanoadam")
    assert exempt("nanoadam") == exempt("adamw_torch")


@pytest.mark.parametrize(("text", "total"), [("mask_interval=0", 16), ("mask_interval=0,total_steps=5", 5)])
def test_total_steps_is_supplied(tmp_path, text, total):
    trainer = trained(arguments(tmp_path, optim_args=text, max_steps=-1, num_train_epochs=2))
    assert {group["total_steps"] for group in trainer.optimizer.param_groups} == {total}


def test_model_init_and_one_summary_line(tmp_path, caplog):
    trainer = Trainer(args=arguments(tmp_path), model_init=lambda: models.gpt2(), train_dataset=models.dataset())
    trainer.train()
    (line,) = [record.message for record in caplog.records if record.name == "memopt"]
    assert line.startswith("nanoadam: 83 sparse, of 7,728, and 448 dense weights; state 4.5 KiB (AdamW: 63.9 KiB).")


def test_compact_gradients_are_the_default_and_change_nothing(tmp_path):
    results = []
    for options, expected in (({}, True), ({"compact_grads": False}, False)):
        watcher = SeesCompactGradients()
        trainer = trained(arguments(tmp_path, options=options | {"eps": 1e-4}, max_grad_norm=0.1), callbacks=[watcher])
        assert watcher.compact == expected
        assert not any(module._forward_pre_hooks for module in trainer.model.modules())
        results.append((trainer.model.state_dict(), logged(trainer, "grad_norm")))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_where_compact_gradients_are_wrong(tmp_path, caplog):
    watcher = SeesCompactGradients()
    trained(arguments(tmp_path, optim_args="mask_criterion=gradients"), callbacks=[watcher])
    assert not watcher.compact
    assert caplog.text.count("keeps dense gradients") == 1
    with pytest.raises(OptionError, match="ranks the whole gradient"):
        trained(arguments(tmp_path, optim_args="mask_criterion=gradients,compact_grads=true"))


def test_a_scaled_run_that_overflows_equals_the_dense_one(tmp_path):
    def run(compact):
        trainer = new_trainer(arguments(tmp_path, options={"compact_grads": compact, "eps": 1e-4}, max_grad_norm=0.1))
        # Accelerate builds a scaler only on a GPU, so give it the one that it would build.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(unwrap(trainer.optimizer))
        poison = iter([1, 1, math.inf, 1, 1, 1])
        trainer.model.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0] * next(poison),))
        trainer.train()
        assert (accelerator.scaler.get_scale(), unwrap(trainer.optimizer).steps_taken) == (512, 5)
        return trainer.model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)


def test_training_again_after_an_interruption_starts_clean(tmp_path):
    class Interrupts(TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    args = arguments(tmp_path, gradient_accumulation_steps=2)
    trainer = new_trainer(args, models.seeded(models.llama), callbacks=[Interrupts])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupts)
    trainer.train()
    assert_identical(trainer.model.state_dict(), trained(args, models.seeded(models.llama)).model.state_dict())


def test_it_never_trains_with_another_optimizer(tmp_path):
    model = models.gpt2()
    with pytest.raises(OptionError, match="would use SGD"):
        trained(arguments(tmp_path), model, optimizers=(torch.optim.SGD(model.parameters()), None))
    with pytest.raises(OptionError, match="optimizer_cls_and_kwargs"):
        trained(arguments(tmp_path), optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
    code = "import transformers; del transformers.Trainer.create_optimizer; import memopt_integrations.hf"
    assert "memopt needs Trainer.create_optimizer" in run_code(code, succeeds=False)


def test_other_optimizers_are_untouched(tmp_path):
    trainer = trained(arguments(tmp_path, "adamw_torch"))
    assert type(unwrap(trainer.optimizer)) is torch.optim.AdamW
    unpatched = new_trainer(arguments(tmp_path, "adamw_torch"))
    Trainer.create_optimizer.__wrapped__(unpatched)
    Trainer.train.__wrapped__(unpatched)
    assert_identical(trainer.model.state_dict(), unpatched.model.state_dict())


def test_saved_arguments_do_not_need_memopt(tmp_path):
    assert pickle.dumps(arguments(tmp_path).optim).count(b"OptimizerNames") == 0


def test_the_factory(tmp_path):
    model, args = (
        models.seeded(models.gpt2),
        arguments(tmp_path, "adamw_torch", max_grad_norm=0, weight_decay=0.1),
    )
    by_factory = trained(args, model, optimizers=(make_optimizer("nanoadam", model, args, k_init=0.2), None))
    by_name = trained(
        arguments(tmp_path, optim_args="k_init=0.2,compact_grads=false", max_grad_norm=0, weight_decay=0.1)
    )
    assert_identical(by_factory.model.state_dict(), by_name.model.state_dict())
    with pytest.raises(OptionError, match="would not clip"):
        make_optimizer("adahessian", model, args)
    code = "import memopt_integrations.hf_factory, transformers; transformers.training_args.OptimizerNames('nanoadam')"
    assert "not a valid OptimizerNames" in run_code(code, succeeds=False)


def test_a_compact_optimizer_of_the_users_own_is_clipped(tmp_path):
    model = models.seeded(models.gpt2)
    optimizer = create_optimizer("nanoadam", model, lr=0.01, compact_grads=True)
    own = trained(arguments(tmp_path, "adamw_torch", max_grad_norm=0.1), model, optimizers=(optimizer, None))
    by_name = trained(arguments(tmp_path, max_grad_norm=0.1))
    assert logged(own, "grad_norm") == pytest.approx(logged(by_name, "grad_norm"), rel=1e-4)


def test_trainers_seed_chooses_the_columns(tmp_path):
    def changed(**settings):
        model = trained(arguments(tmp_path, "column_adam", max_steps=1, **settings)).model
        return (model.lm_head.weight != models.seeded(models.gpt2).lm_head.weight).any(0).tolist()

    assert changed(seed=1) != changed() == changed(seed=1, optim_args="seed=0")


@pytest.mark.parametrize("loads", ["to resume", "the best model"])
def test_experts_that_are_saved_under_other_names_come_back(tmp_path, loads):
    def mixtral():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = MixtralConfig(vocab_size=models.VOCABULARY, num_hidden_layers=1, num_local_experts=2, **sizes)
        return models.seeded(MixtralForCausalLM, config)

    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    if loads == "to resume":
        args = arguments(tmp_path, "column_adam", **settings)
        expected, found = trained(args, mixtral()).model, trained(args, mixtral(), tmp_path / "checkpoint-1").model
    else:  # the first step's higher loss counts as the best
        best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
        found = trained(
            arguments(tmp_path, "column_adam", **settings, **best), mixtral(), eval_dataset=models.dataset()
        )
        expected, found = MixtralForCausalLM.from_pretrained(tmp_path / "checkpoint-1"), found.model
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_linear_layers_alone_train_and_resume_and_the_rest_is_unfrozen_afterwards(tmp_path):
    def run(resume=None):
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        return trained(
            arguments(tmp_path, "column_adafactor", {"layers": "linear"}, **settings), model(), resume=resume
        )

    def model():
        return models.seeded(models.llama)

    after, before = run().model, model().state_dict()
    assert_identical(run(str(tmp_path / "checkpoint-2")).model.state_dict(), after.state_dict())
    for name, param in after.named_parameters():
        assert (param.requires_grad, torch.equal(param, before[name])) == (True, "_proj" not in name)
