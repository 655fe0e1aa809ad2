"""The `memopt` command."""

import argparse
import sys

from memopt_integrations import switch


def main() -> None:
    parser = argparse.ArgumentParser(prog="memopt", description="Memory-efficient optimizers for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    enable = commands.add_parser("enable", help="make fairseq and Transformers in this environment accept our names")
    enable.set_defaults(run=lambda _: switch.enable())
    commands.add_parser("disable", help="undo `enable`").set_defaults(run=lambda _: switch.disable())
    args = parser.parse_args()
    try:
        print(args.run(args))
    except PermissionError as error:
        sys.exit(f"memopt: cannot write {error.filename}. Install memopt in a virtual environment of your own.")
