import pytest
import torch

from commands import (
    MODEL,
    TWO_PROCESSES,
    load,
    logged,
    needs_fairseq,
    optimizer_flags,
    run_commands,
    train_command,
    write_corpus,
)
from processes import run_code, run_script
from support import ROOT, documented_commands, exhaustive

pytestmark = needs_fairseq

SCHEDULERS = {
    "fixed": ["--warmup-updates", 2],
    "cosine": ["--warmup-updates", 2],
    "inverse_sqrt": ["--warmup-updates", 2],
    "polynomial_decay": ["--total-num-update", 6],
    "reduce_lr_on_plateau": ["--warmup-updates", 2],
    "step": ["--lr-deacy-period", 2],
    "tri_stage": ["--warmup-steps", 1, "--hold-steps", 1, "--decay-steps", 2],
    "triangular": ["--max-lr", 0.02, "--lr-period-updates", 4],
    "manual": ["--update2lr", "{'0-1':0.01,'2-9':0.02}"],
}

NO_BUILT_IN_FLAG_CLASHES = """
import argparse, memopt_fairseq, memopt_core
from fairseq import options, models, registry, tasks
from fairseq.models.transformer.transformer_config import DecoderConfig
from fairseq.optim import OPTIMIZER_REGISTRY
parts = [*models.MODEL_REGISTRY.values(), *tasks.TASK_REGISTRY.values()]
parts += [part for kind, one in registry.REGISTRIES.items() if kind != "optimizer" for part in one["registry"].values()]
taken = set(options.get_training_parser()._option_string_actions)
for part in filter(lambda part: hasattr(part, "add_args"), parts):
    part.add_args(parser := argparse.ArgumentParser(conflict_handler="resolve"))
    taken |= set(parser._option_string_actions)
# The Transformer also reads its encoder's and decoder's settings from flags without their prefix.
taken |= {"--" + name.replace("_", "-") for name in DecoderConfig.__dataclass_fields__}
for name in memopt_core.REGISTRY:
    OPTIMIZER_REGISTRY[name].add_args(parser := argparse.ArgumentParser(add_help=False))
    assert "--warmup-updates" in taken and "--wd" in parser._option_string_actions
    assert not taken & set(parser._option_string_actions), (name, taken & set(parser._option_string_actions))
"""

CLASHING_SCHEDULER = """
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler

@register_lr_scheduler("clashing")
class Clashing(FairseqLRScheduler):
    @staticmethod
    def add_args(parser):
        if "--k-init" not in parser._option_string_actions:
            parser.add_argument("--k-init")
"""


def test_flags_reach_the_optimizer(data, tmp_path):
    flags = ["--optimizer", "nanoadam", "--lr", 0.01, "--adam-betas", "(0.8, 0.98)", "--adam-eps", 1e-6, "--wd", 0.1]
    flags += [
        "--largest",
        "--mask-interval",
        0,
        "--exclude-layers",
        "fc1,fc2",
        "--seed",
        7,
        "--state-dtype",
        "bfloat16",
    ]
    first, _ = run_commands(train_command(data, tmp_path, *flags, updates=2), train_command(data, tmp_path, *flags))
    (group,) = load(tmp_path)["last_optimizer_state"]["param_groups"]
    expected = {"betas": (0.8, 0.98), "eps": 1e-6, "weight_decay": 0.1, "largest": True, "seed": 7, "total_steps": 6}
    assert {name: group[name] for name in expected} == expected
    assert group["compact_grads"]
    sparse = dict(zip(group["names"], group["compressed"], strict=True))
    assert sparse["encoder.layers.0.self_attn.q_proj.weight"]
    assert not sparse["decoder.output_projection.weight"]
    assert not sparse["encoder.layers.0.fc1.weight"]
    assert "encoder.layers.0.fc1_weight" not in sparse
    assert first.count("dense weights; state") == 1


def test_compact_gradients_change_nothing(data, tmp_path):
    flags = ["--adam-eps", 1e-4, "--update-freq", 2, "--clip-norm", 0.1, "--checkpoint-activations"]
    compact, dense = run_commands(
        *(
            train_command(data, tmp_path / str(on), *optimizer_flags("nanoadam", compact_grads=on), *flags)
            for on in (True, False)
        )
    )
    assert logged(compact, "gnorm") == pytest.approx(logged(dense, "gnorm"), abs=2e-3)
    torch.testing.assert_close(
        load(tmp_path / "True")["model"], load(tmp_path / "False")["model"], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("schedulers", [["cosine"], exhaustive(list(SCHEDULERS))], ids=["one", "all"])
def test_every_scheduler_gives_the_rates_that_adam_gets(schedulers, data, tmp_path):
    commands = [
        train_command(data, tmp_path / scheduler / name, "--optimizer", name, "--lr", 0.01, "--no-save",
                      "--lr-scheduler", scheduler, *SCHEDULERS[scheduler], updates=4)
        for scheduler in schedulers
        for name in ("adam", "nanoadam")
    ]  # fmt: skip
    rates = [logged(output, "lr") for output in run_commands(*commands)]
    assert all(len(run) == 4 for run in rates)
    assert rates[1::2] == rates[::2]


def test_refusals_name_the_flag(data, tmp_path):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin" / "__init__.py").write_text(CLASHING_SCHEDULER)
    cases = {
        "cannot run with --zero-sharding os": ["--zero-sharding", "os"],
        "cannot run with --average-sync": ["--use-bmuf", "--average-sync"],
        "cannot run with --ddp-backend slowmo": ["--ddp-backend", "slowmo"],
        "cannot run with --lr-scheduler pass_through": ["--lr-scheduler", "pass_through"],
        "--column-layers linear freezes": ["--optimizer", "column_adafactor", "--column-layers", "linear"],
        "--memory-efficient forms": ["--fp16", "--compact-grads"],
        "stream_adafactor cannot run with --fp16": ["--optimizer", "stream_adafactor", "--bf16"],
        "adahessian cannot run with --fp16": ["--optimizer", "adahessian", "--memory-efficient-bf16"],
        "adahessian cannot run with --checkpoint-activations": [
            "--optimizer",
            "adahessian",
            "--checkpoint-activations",
        ],
        "--use-bmuf in mixed precision": ["--use-bmuf", "--fp16"],
        "keeps the error inside the gradient": ["--optimizer", "ldadamw", "--error-storage", "grad"],
        "local_sgd cannot run with --fp16": ["--optimizer", "local_sgd", "--amp"],
        "needs --max-update": ["--mask-interval", 0, "--max-update", 0, "--max-epoch", 1],
        "k_init must be a number, above 0": ["--k-init", 0],
        "--k-init is a flag of both": ["--user-dir", tmp_path / "plugin", "--lr-scheduler", "clashing"],
    }
    commands = [
        ["!train", *train_command(data, tmp_path, "--optimizer", "nanoadam", *flags)[1:]] for flags in cases.values()
    ]
    for message, output in zip(cases, run_commands(*commands), strict=True):
        assert message in output
    assert not list(tmp_path.glob("*.pt"))


def test_no_flag_clashes_with_any_part_of_fairseq():
    run_code(NO_BUILT_IN_FLAG_CLASHES + "print('checked')")


def test_fairseqs_own_optimizer_keeps_all_its_parameters(data, tmp_path):
    run_commands(train_command(data, tmp_path, "--optimizer", "adam", updates=1))
    saved = load(tmp_path)
    weights = [name for name in saved["model"] if not name.endswith("version")]
    assert len(saved["last_optimizer_state"]["param_groups"][0]["params"]) == len(weights) + 8  # the unused copies


@pytest.mark.parametrize(("updates", "least"), [(2, 0), exhaustive(120, 8)])
def test_the_example_prints_bleu(updates, least, tmp_path):
    write_corpus(tmp_path)
    for language in ("de", "en") if least else ():  # so few sentences can only be learnt by heart
        (tmp_path / f"test.{language}").write_text((tmp_path / f"train.{language}").read_text())
    flags = [
        "--output",
        tmp_path / "out",
        "--updates",
        updates,
        "--optimizer",
        "nanoadam",
        "--k-init",
        0.5,
        "--lr",
        5e-3,
    ]
    flags += ["--dropout", 0]
    output = run_script(
        ROOT / "examples" / "translate.py", tmp_path, *flags, "--save-interval", 100, "--disable-validation"
    )
    assert float(output.rpartition("BLEU: ")[2]) >= least


def test_the_documented_commands_train(data, tmp_path):
    documented = documented_commands("fairseq-train data-bin")
    commands = [
        ["train", data, *flags, *MODEL, "--save-dir", tmp_path / str(number), "--max-update", 2]
        for number, (_, _, *flags) in enumerate(documented)
    ]
    assert [logged(output, "num_updates") for output in run_commands(*commands)] == [[1, 2]] * len(documented)


@pytest.mark.parametrize("processes", [exhaustive(1), 2])
def test_freed_gradients_follow_dense_ones(data, tmp_path, processes):
    flags = [*optimizer_flags("apollo"), "--adam-eps", 1e-2, *(TWO_PROCESSES if processes > 1 else [])]
    flags += ["--ddp-backend", "legacy_ddp", "--update-freq", 2, "--clip-norm", 0.5]
    runs = {"dense": [], "int8": ["--grad-storage", "int8"], "still": ["--lr", 0]}
    commands = [train_command(data, tmp_path / run, *flags, *more) for run, more in runs.items()]
    released = train_command(data, tmp_path / "release", *flags, "--grad-storage", "release")
    output = run_commands(*commands, ["!train", *released[1:]], processes=processes)
    dense, int8, still = (torch.cat([*map(torch.flatten, load(tmp_path / run)["model"].values())]) for run in runs)
    assert 0 < (int8 - dense).norm() < 0.05 * (dense - still).norm()
    assert "grad_storage='int8'" in "".join(output).partition("refused: ")[2]
