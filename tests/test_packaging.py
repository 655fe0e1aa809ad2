import configparser
import re
import shlex
import shutil
import zipfile

from support import ROOT, python

SOURCES = {"memopt_core": ROOT, "memopt_integrations": ROOT / "integrations", "memopt_fairseq": ROOT / "plugins"}


def test_the_wheel_holds_every_module(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = [(base, path) for package, base in SOURCES.items() for path in (base / package).rglob("*")]
    assert packed == {str(path.relative_to(base)) for base, path in files if path.suffix in (".py", ".typed")}


def test_a_missing_extra_names_the_packages_that_setup_cfg_does():
    extras = configparser.ConfigParser()
    extras.read(ROOT / "setup.cfg")
    blocked = ["transformers", "accelerate", "wandb", "fairseq", "triton"]
    script = f"""if True:
        import importlib, sys
        sys.modules.update(dict.fromkeys({blocked}))
        from memopt_integrations import accelerate, cli, wandb
        from memopt_core import NanoAdam
        import torch
        cli.main(["list"])
        wandb.log_to_wandb(NanoAdam([torch.ones(2, requires_grad=True)]))
        for action in (
            lambda: importlib.import_module("memopt_integrations.hf"),
            lambda: importlib.import_module("memopt_fairseq"),
            lambda: cli.main(["estimate", "gpt2"]),
        ):
            try:
                action()
            except (ImportError, SystemExit) as error:
                print(error)
    """
    commands = [shlex.split(command) for command in re.findall(r"Run `pip install (.*?)`", python("-c", script))]
    wanted = [extras["options.extras_require"][name].split() for name in ("wandb", "hf", "fairseq", "hf")]
    assert sorted(commands) == sorted(wanted)
