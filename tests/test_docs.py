"""The docs' option tables, links and snippets. `python tests/test_docs.py` rewrites the tables from the schemas."""

import argparse
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoTokenizer, TrainingArguments

import models
import reference
from memopt_core import REGISTRY
from memopt_core.options import KernelOptions
from memopt_integrations.cli import main
from support import PAGES, ROOT, documented_commands

RECIPES = ROOT / "docs" / "recipes.md"
TABLE = re.compile(r"<!-- options: (\w+)(?: beside (\w+))? -->\n(?:\|.*\n)*")


def defaults(spec):
    return f"`{spec.default_by_name!r}`" + f"; in the class, `{spec.default!r}`" * (spec.by_name is not None)


def row(spec):
    choices = f"; {spec.accepts}" if spec.accepts.startswith("one of") else ""
    return f"| `{spec.name}` | {defaults(spec)} | {spec.help}{choices} |\n"


def table(name, beside=None):
    """The options that are the same as those of the method `beside` share one row."""
    common = KernelOptions.specs()
    specs = common if name == "common" else REGISTRY[name].schema.specs()
    own = [spec for spec in specs.values() if name == "common" or spec != common.get(spec.name)]
    shared = [spec for spec in own if beside and spec == REGISTRY[beside].schema.specs().get(spec.name)]
    rows = [row(spec) for spec in own if spec not in shared]
    rows += [f"| {', '.join(f'`{spec.name}`' for spec in shared)} | | As for `{beside}` |\n"] if shared else []
    mark = f"{name} beside {beside}" if beside else name
    return f"<!-- options: {mark} -->\n| Option | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


@pytest.mark.parametrize("name", ["common", *REGISTRY])
def test_the_option_table_matches_the_schema(name):
    (found,) = [match for page in PAGES for match in TABLE.finditer(page.read_text()) if match[1] == name]
    assert found[0] == table(*found.groups())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\(([\w/.-]+\.(?:md|png|jsonl?))", text)]
    paths += [ROOT / script for script in re.findall(r"(?:benchmarks|examples|scripts|tests)/[\w/]+\.(?:py|sh)", text)]
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_exist(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]*)#([\w-]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_matches_the_docstrings():
    assert (ROOT / "docs" / "reference.md").read_text() == reference.page()


def snippets():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
            if "import timm" not in code:  # test_timm.py runs that
                yield pytest.param(code, id=f"{page.stem}-{number}")


def readers_own_names(model_folder):
    """What a snippet may assume. Anything of memopt's, it must import or make itself."""
    model = models.gpt2()
    return {
        "model": model,
        "dataset": models.dataset(),
        "loader": [models.batch(index) for index in range(2)],
        "batch": models.batch(0),
        "evaluate": lambda model: model(**models.batch(1)),
        "args": TrainingArguments(max_steps=2, report_to=[], use_cpu=True),
        "accelerator": Accelerator(cpu=True),
        "parser": argparse.ArgumentParser(),
        "rank": 0,
        "model_folder": str(model_folder),
        "tokenizer": AutoTokenizer.from_pretrained(model_folder, pad_token="end"),
        "texts": Dataset.from_dict({"text": ["red cat", "blue dog bird"] * 8}),
        "preferences": Dataset.from_list([{"prompt": "red", "chosen": " cat", "rejected": " dog"}] * 16),
        "pairs": Dataset.from_dict({"anchor": models.WORDS * 3, "positive": models.WORDS[::-1] * 3}),
    }


def saved_unet(folder):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    UNet2DModel(8, layers_per_block=1, **blocks).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("code", snippets())
def test_a_snippet_runs(code, tmp_path, monkeypatch, request, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script.py"])
    if torch.cuda.is_available():
        pytest.skip("the stand-in model and batches are for a CPU")
    own_copy = shutil.copytree(model_folder, tmp_path / "with-padding")
    names = readers_own_names(own_copy)
    names["tokenizer"].save_pretrained(own_copy)
    Path("config.yaml").write_text(re.search(r"```yaml\n(.*?)```", RECIPES.read_text(), re.DOTALL)[1])
    if "wrap_ddp" in code or "fully_shard" in code:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    if "unet_folder" in code:
        names |= {"unet_folder": saved_unet(tmp_path / "unet"), "image_loader": torch.randn(2, 2, 3, 8, 8)}
    Path("script.py").write_text(code)
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        runpy.run_path("script.py", names)
    assert code not in RECIPES.read_text() or any(hasattr(optimizer, "method") for optimizer in stepped)


@pytest.mark.parametrize("command", documented_commands("memopt (?:list|estimate)"), ids=shlex.join)
def test_a_memopt_command_runs(command, capsys):
    main(command[1:])
    assert (command[command.index("--optim") + 1] if "--optim" in command else "nanoadam") in capsys.readouterr().out


if __name__ == "__main__":
    (ROOT / "docs" / "reference.md").write_text(reference.page())
    for page in PAGES:
        page.write_text(TABLE.sub(lambda match: table(*match.groups()), page.read_text()))
