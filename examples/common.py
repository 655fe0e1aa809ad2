"""What the text examples share: their flags and data, resuming, and the closing report."""

import argparse
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NoReturn

import torch
from transformers import Trainer, TrainingArguments

import memopt_integrations.hf  # noqa: F401  (this is what makes optim="stream_adafactor" work)
from memopt_core import OptionError, load_adapter, state_bytes
from memopt_core.stats.recording import format_bytes, peak_memory

HELD_OUT_SHARE = 0.1

# These may change between a run and its resumption. The data is compared by content.
_FREE_FLAGS = {"output", "save_every", "steps", "epochs", "text", "train", "test"}


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def new_parser(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--output", type=Path, help="where to save; a run found here is resumed")
    parser.add_argument("--optim", help="any of memopt's names, or one of Trainer's")
    parser.add_argument("--optim-args", help="such as 'density=0.2'")
    parser.add_argument("--lr", type=float, help="peak learning rate")
    parser.add_argument("--warmup-steps", type=int, help="steps of warm-up before the linear decay")
    parser.add_argument("--max-grad-norm", type=float, help="clipping threshold; 0 for none")
    parser.add_argument("--batch-size", type=positive, help="sequences in a step")
    parser.add_argument("--max-length", type=positive, help="tokens in a sequence")
    parser.add_argument("--save-every", type=positive, help="steps between checkpoints")
    parser.add_argument("--seed", type=int, default=0, help="for the data order, dropout and new layers")
    parser.set_defaults(**{"optim": "stream_adafactor"} | defaults)
    return parser


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        fail(f"{path} is not UTF-8 text. Save it as UTF-8.")


def corpus(args: argparse.Namespace) -> str:
    if args.text:
        return read_text(args.text)
    # Python's language reference repeats some topics inside others, which would leak into the held-out part.
    return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))


def split_sequences(text: str, tokenizer: Any, args: argparse.Namespace) -> tuple[list[list[int]], list[list[int]]]:
    """Sequences of `--max-length` tokens to train on, and the last few to evaluate on."""
    ids, length = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], args.max_length
    sequences = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    if len(sequences) < 2:
        fail(f"{args.text} has {len(ids)} tokens, but needs {2 * length}. Lower --max-length.")
    held_out = min(args.held_out, math.ceil(len(sequences) * HELD_OUT_SHARE))
    return sequences[:-held_out], sequences[-held_out:]


def load_pretrained(auto_class: Any, args: argparse.Namespace, **keywords: Any) -> Any:
    try:
        return auto_class.from_pretrained(args.model, **keywords)
    except (OSError, ValueError, ImportError) as error:
        fail(f"cannot load the model {args.model!r}: {str(error).splitlines()[0]}")


def check_length(model: Any, args: argparse.Namespace) -> None:
    limit = getattr(model.config, "max_position_embeddings", args.max_length)
    if 0 < limit < args.max_length:
        fail(f"{args.model} reads at most {limit} tokens. Lower --max-length.")


def training_arguments(args: argparse.Namespace, **more: Any) -> TrainingArguments:
    try:
        return TrainingArguments(
            output_dir=str(args.output),
            optim=args.optim,
            optim_args=args.optim_args,
            learning_rate=args.lr,
            warmup_steps=args.warmup_steps,
            max_grad_norm=args.max_grad_norm,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            save_steps=args.save_every,
            save_total_limit=1,
            seed=args.seed,
            dataloader_pin_memory=torch.cuda.is_available(),
            report_to=[],
            **more,
        )
    except ValueError as error:
        fail(str(error))


def checkpoint_to_resume(
    args: argparse.Namespace, data: object, last_written: str = "trainer_state.json"
) -> Path | None:
    """The latest whole checkpoint in the output folder, provided that it belongs to this run."""
    settings = {name: value for name, value in vars(args).items() if name not in _FREE_FLAGS}
    settings["data"] = hashlib.sha256(repr(data).encode()).hexdigest()
    record = args.output / "settings.json"
    checkpoints = [state.parent for state in args.output.glob(f"checkpoint-*/{last_written}")]
    if not checkpoints:
        args.output.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(settings))
        return None
    before = json.loads(record.read_text()) if record.exists() else {}
    if changed := [name for name in settings if before.get(name) != settings[name]]:
        fail(f"{args.output} holds a run with another {', '.join(changed)}. Choose a new --output.")
    return max(checkpoints, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def train_and_report(trainer: Trainer, checkpoint: Path | None, metric: str, measure: Callable[[], str]) -> None:
    before, started = measure(), time.perf_counter()
    finished = checkpoint is not None and step_of(checkpoint) >= trainer.args.max_steps
    if checkpoint is not None:
        print(f"{checkpoint} is a finished run; evaluating it." if finished else f"Resuming from {checkpoint}.")
    if finished and getattr(trainer.model, "is_quantized", False):
        load_adapter(trainer.model, checkpoint)
    elif finished:
        trainer.model.load_state_dict(type(trainer.model).from_pretrained(checkpoint).state_dict())
    else:
        try:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except OptionError as error:
            fail(str(error))
    seconds, after = time.perf_counter() - started, measure()
    trainer.save_model()

    print(f"\n{metric}: {before} before, {after} after")
    if not finished:
        adamw = sum(2 * param.nbytes for param in trainer.model.parameters() if param.requires_grad)
        print(f"Training time: {seconds:.0f} s")
        print(f"Peak memory: {format_bytes(peak_memory(trainer.args.device) or 0)}")
        print(f"Optimizer state: {format_bytes(state_bytes(trainer.optimizer))} (AdamW: {format_bytes(adamw)})")
    print(f"Saved in {trainer.args.output_dir}")
