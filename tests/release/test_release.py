"""Programs that were written against an earlier release run on this package."""

import ast
import importlib
import json
import os
import re
import sysconfig
import venv

import torch

import memopt_core
import models
from processes import run_script
from support import ROOT, python, run
from writes_pickles import train

PACKAGES = {"memopt_core": "", "memopt_integrations": "integrations"}


def test_every_module_still_imports(release):
    files = [
        path.relative_to(release / folder).with_suffix("")
        for package, folder in PACKAGES.items()
        for path in (release / folder / package).rglob("*.py")
    ]
    assert len(files) > 100
    for file in files:
        if file.name != "__main__" and ("triton" not in file.parts or importlib.util.find_spec("triton")):
            importlib.import_module(".".join(file.parts).removesuffix(".__init__"))
    assert memopt_core.checkpoint.CheckpointError is memopt_core.CheckpointError
    assert "switch" in python("-c", "import memopt_integrations.switch as old; print(old.enable.__module__)")


def test_every_name_that_its_docs_examples_benchmarks_and_tests_import(release):
    pages = [release / "README.md", *(release / "docs").glob("*.md")]
    sources = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    sources += [
        path.read_text() for top in ("examples", "benchmarks", "tests") for path in (release / top).rglob("*.py")
    ]
    imports = {
        (node.module, alias.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES
        for alias in node.names
    }
    assert len(imports) > 50
    assert [pair for pair in imports if not hasattr(__import__(pair[0], fromlist=[pair[1]]), pair[1])] == []


def test_its_pickles_continue(release):
    sources = os.pathsep.join(str(release / folder) for folder in PACKAGES.values())
    python(ROOT / "tests" / "release" / "writes_pickles.py", release, env={"PYTHONPATH": sources})
    pickles = list(release.glob("*.pickled"))
    assert len(pickles) >= 9
    for path in pickles:
        model, optimizer = torch.load(path, weights_only=False)
        torch.testing.assert_close(train(model, optimizer), torch.load(path.with_suffix(".later")), msg=path.name)


def test_its_examples(release, model_folder, text_file, tmp_path):
    examples, text = release / "examples", ["--model", model_folder, "--text", text_file, "--max-length", 8]
    rows = [{"text": word, "label": index < 3} for index, word in enumerate(models.WORDS[1:])] * 9
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "after" in run_script(examples / "finetune_lm.py", *text, "--steps", 2, cwd=tmp_path)
    assert "after" in run_script(examples / "classify.py", "rows.jsonl", "--model", model_folder, cwd=tmp_path)
    assert "loss" in run_script(examples / "accelerate_lm.py", *text, "--steps", 10, "--output", "a", cwd=tmp_path)
    assert "top-1" in run_script(examples / "classify_images.py", "--steps", 4, processes=2, cwd=tmp_path)


def test_its_installed_hook(release, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "a.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n{ROOT / 'integrations'}")
    (hook,) = (release / "integrations").rglob("import_hook.py")
    (packages / "_memopt_hook.py").write_text(hook.read_text())
    (packages / "memopt_hook.pth").write_text("import _memopt_hook; _memopt_hook.install()\n")
    code = """if True:
        import torch, transformers
        args = transformers.TrainingArguments(optim="nanoadam")
        print(transformers.Trainer(torch.nn.Linear(2, 2), args).create_optimizer().method)
    """
    assert run(tmp_path / "bin" / "python", "-c", code, cwd=tmp_path).endswith("nanoadam\n")


def test_a_method_that_followed_its_page_on_contributing():
    from memopt_core.base import MemoptOptimizer

    from memopt_core.options import KernelOptions
    from memopt_core.state import Buffer, flat, write_back

    class NormalisedSGD(MemoptOptimizer):
        method, schema = "normalised", KernelOptions

        def _declare(self, member):
            return {"unused": Buffer((1,), torch.float32)}

        def _update(self, members):
            norm = sum(member.grad.square().sum() for member in members).sqrt()
            for member in members:
                weights = flat(member.weights)
                self._kernels(member).add_rounded(weights, flat(member.grad) / -norm, member.noise_key)
                write_back(member.weights, weights)

        def _measure(self, members, record):
            record.set("members", len(members))

    params = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    optimizer = NormalisedSGD([{"params": param} for param in params], log_every=1)
    sum(params).sum().backward()
    optimizer.step()
    assert (torch.cat(params).tolist(), optimizer.stats()["members"]) == ([-0.5] * 4, 2)
    assert len(list(optimizer.gradients())) == 2
