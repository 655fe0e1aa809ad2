"""`memopt enable`, in a throw-away environment that borrows this one's packages."""

import shutil
import sysconfig
import venv

import pytest

from commands import MODEL, installed, load, needs_fairseq
from support import ROOT, run

PARSE_OPTIM = """
from transformers import HfArgumentParser, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(["--optim", "nanoadam"])
import torch, transformers
print(transformers.Trainer(torch.nn.Linear(2, 2), args).create_optimizer().method)
"""


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "sources.pth").write_text(f"{ROOT}\n{ROOT / 'plugins'}\n{ROOT / 'integrations'}")

    def python(*arguments, **keywords):
        return run(tmp_path / "venv" / "bin" / "python", *arguments, cwd=tmp_path, **keywords)

    python("-m", "memopt_integrations", "enable")
    python.packages = packages
    return python


def test_transformers_takes_our_names(environment):
    assert environment("-c", PARSE_OPTIM).endswith("nanoadam\n")


@pytest.mark.exhaustive
def test_the_hook_bears_an_import_and_can_be_switched_off(environment):
    assert environment("-c", "import memopt_integrations.hf\n" + PARSE_OPTIM).endswith("nanoadam\n")
    assert "invalid choice" in environment("-c", PARSE_OPTIM, env={"MEMOPT_DISABLE": "1"}, succeeds=False)


def test_the_hook_is_lazy_silent_without_memopt_and_removable(environment):
    (environment.packages / "sources.pth").rename(environment.packages / "sources.off")
    (environment.packages.parent / "fairseq.py").write_text("print('a stand-in')")
    assert environment("-c", "import fairseq", env={"PYTHONPATH": str(environment.packages.parent)}) == "a stand-in\n"
    (environment.packages / "sources.off").rename(environment.packages / "sources.pth")

    modules = "import sys; print(*sys.modules)"
    enabled = set(environment("-c", modules).split())
    assert "removed" in environment("-m", "memopt_integrations", "disable")
    assert enabled - set(environment("-c", modules).split()) == {"_memopt_hook"}
    assert not list(environment.packages.glob("*memopt*"))


@needs_fairseq
def test_fairseqs_installed_commands_take_our_names(environment, data, tmp_path):
    flags = ["--optimizer", "nanoadam", "--lr", 0.01, "--max-update", 2, "--save-dir", tmp_path / "flags"]
    checkout = shutil.copytree(ROOT / "plugins" / "memopt_fairseq", tmp_path / "checkout" / "memopt_fairseq")
    environment(installed("fairseq-train"), data, *MODEL, *flags, "--user-dir", checkout)
    assert load(tmp_path / "flags")["last_optimizer_state"]["param_groups"][0]["method"] == "nanoadam"


@needs_fairseq
@pytest.mark.exhaustive
def test_fairseqs_hydra_command_takes_our_names(environment, data, tmp_path):
    (tmp_path / "run.yaml").write_text(f"""
common: {{cpu: true}}
distributed_training: {{distributed_world_size: 1}}
task: {{_name: translation, data: {data}}}
criterion: {{_name: cross_entropy}}
lr_scheduler: {{_name: fixed}}
dataset: {{batch_size: 8, num_workers: 0, disable_validation: true}}
checkpoint: {{save_dir: {tmp_path / "hydra"}}}
optimization: {{max_update: 2, lr: [0.01]}}
optimizer: {{_name: nanoadam, k_init: 0.2, adam_betas: [0.8, 0.9]}}
model:
  _name: transformer
  encoder: {{layers: 1, embed_dim: 16, ffn_embed_dim: 16}}
  decoder: {{layers: 1, embed_dim: 16, input_dim: 16, output_dim: 16, ffn_embed_dim: 16}}
""")
    environment(
        installed("fairseq-hydra-train"), "--config-dir", tmp_path, "--config-name", "run", "+optimizer.largest=true"
    )
    (group,) = load(tmp_path / "hydra")["last_optimizer_state"]["param_groups"]
    assert (group["k_init"], group["betas"], group["largest"]) == (0.2, (0.8, 0.9), True)
