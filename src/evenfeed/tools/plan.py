"""`evenfeed plan` shows what a loader would do, without reading any sample."""

import argparse
from pathlib import Path
from typing import Any

from evenfeed.batchings.base import VariableBatching
from evenfeed.batchings.buckets import Buckets
from evenfeed.batchings.schedule import Schedule
from evenfeed.batchings.token_budget import TokenBudget
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.tools import plan_files
from evenfeed.tools.lengths import read_lengths
from evenfeed.tools.plan_report import describe_epoch, describe_update, draw
from evenfeed.util.arrays import Ids

_BUDGET_OPTIONS = ("num_buckets", "rows_multiple_of", "length_multiple_of")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="show an epoch's steps, shapes, filler and padding",
        description="Shows what a loader with these arguments would do. It reads no samples.",
    )
    add = parser.add_argument
    add(
        "samples",
        metavar="SIZE|FILE",
        help="a dataset's size, its lengths as .npy or text, or a data file, folder or URL",
    )
    add("more_files", nargs="*", default=[], metavar="FILE", help="further data files")
    add("--column", help="the one with the lengths, by name or number, if the text has several")

    group = parser.add_argument_group("batching").add_mutually_exclusive_group(required=True)
    add = group.add_argument
    add("--batch-size", type=int, metavar="ROWS")
    add("--global-batch-size", type=int, metavar="ROWS")
    add("--schedule", type=_parse_table, metavar="SPEC:ROWS,...", help="a Schedule")
    add("--global-max-tokens", type=int, metavar="TOKENS", help="a TokenBudget")
    add("--buckets", type=_parse_table, metavar="KEY:ROWS,...", help="keys are FILE's numbers")

    add = parser.add_argument_group("as in Python, with the same defaults").add_argument
    add("--probs", type=_parse_numbers, metavar="P,...")
    for name in _BUDGET_OPTIONS:
        add(_flag(name), type=int, metavar="N")
    add("--ranks", type=int, default=1, metavar="N", help="the world size")
    add("--micro-batches", type=int, default=1, metavar="N")
    add("--last-batch", choices=("short", "pad", "drop"), default="short")
    add("--uneven", action="store_true")
    add("--shuffle", action="store_true")
    add("--seed", type=int, default=0)

    plan_files.add_options(parser)

    add = parser.add_argument_group("output").add_argument
    add("--update", type=int, metavar="N", help="list the ids of this step, counted over epochs")
    add("--plot", nargs="?", const="plan.png", metavar="FILE", help="default: %(const)s")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    digits = args.samples.replace("_", "")
    files = lengths = None
    dataset: Any
    if digits.isdecimal() and not args.more_files:
        if int(digits) >= 2**63:
            raise ConfigError(f"A dataset has fewer than 2^63 samples, not {int(digits)}.")
        dataset = range(int(digits))
    elif (files := plan_files.open_files(args)) is not None:
        dataset = files
    else:
        lengths = read_lengths(Path(args.samples), args.column)
        dataset = range(len(lengths))
    loader = Loader(
        dataset,
        args.batch_size,
        global_batch_size=args.global_batch_size,
        batching=_make_batching(args, lengths),
        micro_batches=args.micro_batches,
        shuffle=args.shuffle,
        seed=args.seed,
        last_batch=args.last_batch,
        uneven=args.uneven,
        rank=0,
        world_size=args.ranks,
    )
    plan = Handle(loader).plan()
    if args.schedule or args.buckets:  # Their specs do not say how long the padded rows are.
        lengths = None
    if args.update is not None and args.update < 0:
        raise ConfigError(f"--update must be at least 0, not {args.update}.")
    print(describe_epoch(plan, lengths))
    if files is not None:
        print(f"\n{plan_files.describe_reads(plan, files)}")
    if args.update is not None:
        name = None if files is None else files.describe_sample
        print(f"\n{describe_update(plan, args.update, name)}")
    if args.plot:
        draw(plan, lengths, args.plot)
        print(f"\nDrew {args.plot}")
    return 0


def _make_batching(args: argparse.Namespace, lengths: Ids | None) -> VariableBatching | None:
    values = vars(args)
    given = {name: values[name] for name in _BUDGET_OPTIONS if values[name] is not None}
    if given and args.global_max_tokens is None:
        raise ConfigError(f"{_flag(next(iter(given)))} needs --global-max-tokens. Add it.")
    if args.probs and not args.schedule:
        raise ConfigError("--probs needs --schedule. Add it.")
    if args.schedule:
        return Schedule(args.schedule, args.probs)
    if args.global_max_tokens is None and not args.buckets:
        return None
    if lengths is None:
        raise ConfigError(
            "This batching needs each sample's length. Name a file of lengths instead."
        )
    if args.buckets:
        return Buckets(lengths, args.buckets)
    return TokenBudget(lengths, args.global_max_tokens, **given)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_table(text: str) -> dict[int | str, int]:
    pairs = [[part.strip() for part in pair.split(":")] for pair in text.split(",")]
    if all(len(pair) == 2 and pair[1].isdecimal() for pair in pairs):
        table = {int(spec) if spec.isdecimal() else spec: int(rows) for spec, rows in pairs}
        if len(table) == len(pairs):
            return table
    raise argparse.ArgumentTypeError(f"write distinct pairs, as in 128:256,512:64, not {text!r}")


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write numbers, as in 0.7,0.3, not {text!r}") from None
