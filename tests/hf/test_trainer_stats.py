import models
from memopt_integrations.hf_factory import make_optimizer
from trainers import arguments, every_method, new_trainer, trained


def steps_with(trainer, *keys):
    return [entry["step"] for entry in trainer.state.log_history if all(key in entry for key in keys)]


@every_method
def test_stats_join_trainers_own_entry_or_get_one_to_themselves(name, tmp_path):
    trainer = trained(arguments(tmp_path, name, {"log_every": 2}, logging_steps=3, gradient_accumulation_steps=2))
    assert steps_with(trainer, "memopt/state_bytes", "memopt/step_seconds") == [2, 4, 6]
    assert steps_with(trainer, "loss") == [3, 6]
    assert steps_with(trainer, "loss", "memopt/step") == [6]
    assert "log" not in vars(trainer)


def test_an_optimizer_of_ours_that_was_passed_in_is_logged_too(tmp_path):
    args, model = arguments(tmp_path, "adamw_torch"), models.gpt2()
    trainer = new_trainer(args, model, optimizers=(make_optimizer("ldadamw", model, args, rank=2, log_every=3), None))
    trainer.train()
    assert steps_with(trainer, "memopt/captured_share") == [3, 6]
