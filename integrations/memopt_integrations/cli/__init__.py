"""The `memopt` command and its arguments."""

import argparse
import re
import sys
from collections.abc import Sequence

from memopt_integrations.cli.commands import COMMANDS

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(ib|b|)")
_FORMATS = "memopt, the default: an exact delta, for `memopt apply`; peft: an adapter, which loads without memopt"
_LOADED = "For a model in memory, use apply_delta(model, DELTA) and remove_delta(model) of memopt_integrations.deltas."
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise argparse.ArgumentTypeError(f"write a number and a unit, such as 24GiB or 80GB; got {text!r}")
    number, prefix, unit = match.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** ("kmgt".index(prefix) + 1))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1; got {text!r}")
    return int(text)


def _dtype(text: str) -> str:
    return _SHORT_DTYPES.get(text.lower(), text.lower().removeprefix("torch."))


class _Version(argparse.Action):
    """Prints the version. argparse's own action would need the number, and so torch, for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        import memopt_core

        sys.stdout.write(f"memopt {memopt_core.__version__}\n")
        parser.exit()


def _add_delta_commands(
    diff: argparse.ArgumentParser, apply: argparse.ArgumentParser, merge: argparse.ArgumentParser
) -> None:
    for parser in (diff, apply, merge):
        parser.add_argument("base", metavar="BASE", help="the model before training: a folder, or a name on the hub")
        parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code, if it has any")
    add = diff.add_argument
    add("tuned", metavar="TUNED", help="the model after training, or a checkpoint that save=changes wrote")
    add("--output", "-o", required=True, metavar="DELTA", help="a new file, or for peft a new folder")
    add("--format", choices=["memopt", "peft"], default="memopt", help=_FORMATS)
    add("--no-merge", action="store_true", help="peft: smaller if embeddings are tied, but must never be merged")
    add("--rank", type=_count, help="peft: truncate a wider change to this rank, by SVD")
    apply.add_argument("delta", metavar="DELTA", help="the file that `memopt diff` wrote, or a save=changes checkpoint")
    merge.add_argument("adapter", metavar="ADAPTER", help="the folder that training over a quantised base wrote")
    for parser in (apply, merge):
        parser.add_argument("--output", "-o", required=True, metavar="FOLDER", help="a new folder for the tuned model")


def _add_estimate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a Transformers or diffusers folder")
    add("--memory", type=_size, help="one device's memory, such as 24GiB; adds the settings that we recommend")
    add("--dtype", type=_dtype, choices=list(_SHORT_DTYPES.values()), help="by default config.json's, or else float32")
    add("--shards", type=_count, default=1, help="devices that FSDP2 spreads the model over")
    add(
        "--optim",
        action="append",
        metavar="NAME",
        help="beside AdamW, only this row, such as stream_adafactor, stream_adafactor_4bit or qlora; may be repeated",
    )
    add("--optim-args", "--optim_args", action="append", default=[], help="such as 'rank=8,k_init=0.02'")
    add("--batch-size", type=_count, help="for each device and pass; this flag or the next six add activations")
    add("--sequence-length", type=_count, help="in tokens; by default 512, or the model's limit")
    add("--accumulation", type=_count, help="backward passes in a step; by default 1")
    add("--gradient-checkpointing", action="store_true", help="recompute each layer's activations")
    add("--chunked-loss", action="store_true", help="never hold all logits, as in TRL's SFTTrainer")
    add("--reference", action="store_true", help="count the reference model of DPO, KTO, or GRPO with a beta")
    halves = ["bfloat16", "float16"]
    add("--autocast", nargs="?", const=halves[0], type=_dtype, choices=halves, help="mixed precision, by default bf16")
    add("--device", choices=["cpu", "cuda"], help="whose kernels to assume; by default cuda, if this machine has it")
    add("--json", action="store_true", help="print an object with the bytes of each optimizer")
    add("--trust-remote-code", action="store_true", help="run the model's own code, if it has any")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="memopt", description="Memory-efficient optimizers for PyTorch.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    listing = commands.add_parser("list", help="show each method, what it is for, and its options")
    listing.add_argument("names", nargs="*", metavar="NAME", help="show only these")
    estimate = commands.add_parser("estimate", help="show the memory that each method would take on a model")
    _add_estimate_arguments(estimate)
    _add_delta_commands(
        commands.add_parser("diff", help="write only what a fine-tune changed"),
        commands.add_parser("apply", help="rebuild a fine-tune from its base and its delta", epilog=_LOADED),
        commands.add_parser("merge", help="add what was trained over a quantised base to the unquantised one"),
    )
    commands.add_parser("enable", help="make fairseq and Transformers in this environment accept our names")
    commands.add_parser("disable", help="undo `enable`")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    try:
        text = COMMANDS[args.command](args)
        sys.stdout.write(f"{text}\n")  # in one piece, so that `| head` cannot close the pipe midway
    except PermissionError as error:
        sys.exit(f"memopt: cannot write {error.filename}. Install memopt in a virtual environment of your own.")
    except (ValueError, ModuleNotFoundError) as error:
        sys.exit(f"memopt: {error}")
