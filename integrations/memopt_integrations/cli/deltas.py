"""`memopt diff`, `memopt apply` and `memopt merge`."""

import argparse

from memopt_core import OptionError
from memopt_integrations import deltas


def diff(args: argparse.Namespace) -> str:
    if args.format == "peft":
        options = {"merges": not args.no_merge, "rank": args.rank, "trust_remote_code": args.trust_remote_code}
        return str(deltas.export_peft(args.base, args.tuned, args.output, **options))
    if args.no_merge or args.rank:
        raise OptionError("--no-merge and --rank have no effect without --format peft.")
    return str(deltas.diff(args.base, args.tuned, args.output, trust_remote_code=args.trust_remote_code))


def merge(args: argparse.Namespace) -> str:
    return f"Wrote {deltas.merge(args.base, args.adapter, args.output, trust_remote_code=args.trust_remote_code)}."


def apply(args: argparse.Namespace) -> str:
    folder = deltas.apply(args.base, args.delta, args.output, trust_remote_code=args.trust_remote_code)
    return f"Wrote {folder}. Each tensor has the tuned model's checksum."
