"""`memopt diff`, `memopt apply` and `memopt merge`."""

import argparse

from memopt_core import OptionError
from memopt_integrations import deltas


def diff(args: argparse.Namespace) -> str:
    if args.format == "peft":
        options = {"merges": not args.no_merge, "trust_remote_code": args.trust_remote_code}
        return str(deltas.export_peft(args.base, args.tuned, args.output, **options))
    if args.no_merge or args.trust_remote_code:
        raise OptionError("--no-merge and --trust-remote-code have no effect without --format peft.")
    return str(deltas.diff(args.base, args.tuned, args.output))


def merge(args: argparse.Namespace) -> str:
    return f"Wrote {deltas.merge(args.base, args.adapter, args.output, trust_remote_code=args.trust_remote_code)}."


def apply(args: argparse.Namespace) -> str:
    return f"Wrote {deltas.apply(args.base, args.delta, args.output)}. Each tensor has the tuned model's checksum."
