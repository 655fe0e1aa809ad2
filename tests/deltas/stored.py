"""Writes tests/checkpoints/fine_tunes: each kind of file in which a release has saved a fine-tune.

`python tests/deltas/stored.py NAME...` writes those kinds with whichever memopt is on the path, and never rewrites one.
`delta_v1` comes from commit e1392ad, `adapter_stream_adafactor` from 0.4.0, and all others from 687124f.
NAME.pt has what that memopt made of the files.
"""

import hashlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import lightning
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import memopt_core
import memopt_integrations.hf  # noqa: F401
import models
from memopt_integrations import deltas
from quantised import load, logits, trainable

FOLDER = Path(__file__).parent.parent / "checkpoints" / "fine_tunes"
SAVED_AT, STEPS = 2, 5


def checksum(tensors):
    return hashlib.sha256(b"".join(tensors[name].detach().numpy().tobytes() for name in sorted(tensors))).hexdigest()


def file_checksums(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


class InOrderTrainer(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def train(model, output, optim, optim_args=None, resume=None):
    settings = {"max_steps": STEPS, "save_steps": SAVED_AT, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = TrainingArguments(str(output), optim=optim, optim_args=optim_args, **settings | quiet)
    InOrderTrainer(model, args, train_dataset=models.dataset()).train(resume_from_checkpoint=resume and str(resume))
    return model


class OverQuantised(lightning.LightningModule):
    def __init__(self, base):
        super().__init__()
        self.model = load(base, "fp4").train()

    def configure_optimizers(self):
        return memopt_core.create_optimizer("column_adafactor", self, 1e-3)

    def training_step(self, batch, index):
        return self.model(**batch).loss


def fit(module, steps, resume=None):
    from memopt_integrations.lightning import MemoptCallback

    off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps.stop, callbacks=[MemoptCallback()], **off)
    trainer.fit(module, map(models.batch, steps), ckpt_path=resume)
    return trainer


def keep_checkpoint(scratch, name):
    """Keep a Trainer's checkpoint, without the pickles that resuming does not need."""
    (scratch / f"checkpoint-{SAVED_AT}").rename(name)
    for file in ("training_args.bin", "rng_state.pth"):
        Path(name, file).unlink()


def write_delta_v1(name, scratch):
    model = AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(models.VOCABULARY + 2, mean_resizing=False)
    mlp = model.model.layers[0].mlp
    for part in (mlp.up_proj.weight.data[:, 3], mlp.down_proj.weight.data[::5, ::7], model.model.norm.weight.data):
        part += 0.1
    model.save_pretrained(scratch)
    deltas.diff("base", scratch, name)
    return {"files": file_checksums(scratch), "weights": checksum(model.state_dict())}


def write_delta_v2(name, scratch):
    """The base has a subfolder, as a sentence-transformer does, and is rounded to bf16 before it changes."""
    base = {file: {"weight": torch.randn(12, 16)} for file in ("model.safetensors", "1_Dense/model.safetensors")}
    tuned = {file: {"weight": each["weight"].bfloat16().float()} for file, each in base.items()}
    tuned["model.safetensors"]["weight"][:, 2] += 1
    tuned["1_Dense/model.safetensors"]["weight"][::5, ::7] += 1
    tuned["1_Dense/model.safetensors"]["bias"] = torch.randn(12)
    for folder, files in ((Path("base_with_parts"), base), (scratch, tuned)):
        (folder / "1_Dense").mkdir(parents=True)
        (folder / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Dense"}]))
        for file, tensors in files.items():
            save_file(tensors, folder / file)
    deltas.diff("base_with_parts", scratch, name)
    return {"files": file_checksums(scratch)}


def write_changes(optim, name, scratch):
    later = trainable(train(AutoModelForCausalLM.from_pretrained("base"), scratch, optim, "save=changes"))
    keep_checkpoint(scratch, name)
    deltas.load_changes(model := AutoModelForCausalLM.from_pretrained("base"), name)
    return {"weights": checksum(model.state_dict()), "later": later}


def write_adapter(optim, name, scratch):
    later = trainable(train(load("base"), scratch, optim))
    keep_checkpoint(scratch, name)
    memopt_core.load_adapter(model := load("base"), name)
    merged = load_file(deltas.merge("base", name, scratch / "merged") / "model.safetensors")
    return {"weights": checksum(trainable(model)), "logits": logits(model), "merged": checksum(merged), "later": later}


def write_lightning(name, scratch):
    fit(module := OverQuantised("base"), range(SAVED_AT)).save_checkpoint(name)
    fit(straight := OverQuantised("base"), range(STEPS))
    return {"saved": trainable(module), "later": trainable(straight)}


WRITERS = {
    "delta_v1": write_delta_v1,
    "delta_v2": write_delta_v2,
    "changes_column_adafactor": partial(write_changes, "column_adafactor"),
    "changes_nanoadam": partial(write_changes, "nanoadam"),
    "adapter_4bit": partial(write_adapter, "column_adafactor"),
    "adapter_stream_adafactor": partial(write_adapter, "stream_adafactor"),
    "lightning_4bit": write_lightning,
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    os.chdir(FOLDER)  # so that the files hold relative paths
    if not Path("base").exists():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
        models.seeded(models.llama, **sizes).save_pretrained("base")
    for name in (name for name in sys.argv[1:] if not Path(name).exists()):
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            torch.save(WRITERS[name](name, Path(os.path.relpath(scratch))), f"{name}.pt")
