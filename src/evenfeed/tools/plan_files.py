"""What `evenfeed plan` does with data files: opens them, and shows what each rank will read."""

import argparse
import os
import re
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.blocks import BlockOrder
from evenfeed.plan.plan import Plan
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.json_lines import JsonLines
from evenfeed.sources.files.listing import list_files
from evenfeed.sources.files.parquet import Parquet
from evenfeed.sources.files.tar import Tar
from evenfeed.sources.files.tokens import Tokens
from evenfeed.tools.plan_report import format_table

_FORMATS: dict[str, Any] = {"parquet": Parquet, "jsonl": JsonLines, "tar": Tar, "tokens": Tokens}
_PATTERN_OR_URL = re.compile(r"[*?[{]|://")
# Within this many steps, a rank has met all the lanes that it ever will.
_STEPS_TO_LOOK_AT = 256


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data files").add_argument
    add("--format", choices=tuple(_FORMATS), help="default: by the files' names")
    add("--length", type=int, metavar="TOKENS", help="of a window of token files")
    add("--stride", type=int, metavar="TOKENS")
    add("--dtype", help="of token files that have no header")
    add(
        "--lanes",
        type=_parse_lanes,
        default="auto",
        metavar="N|auto|none",
        help="default: %(default)s",
    )
    add("--cache-dir", metavar="FOLDER")


def open_files(args: argparse.Namespace) -> Files | None:
    """None if the arguments name a size or a file of lengths instead."""
    paths = [args.samples, *args.more_files]
    if not (args.format or args.length or len(paths) > 1 or _is_data(paths[0])):
        return None
    kind = _FORMATS[args.format or ("tokens" if args.length else _format_of(paths))]
    options = {"lanes": args.lanes, "cache_dir": args.cache_dir}
    if kind is Tokens:
        if args.length is None:
            raise ConfigError("Token files are read in windows. Pass their --length.")
        options |= {"length": args.length, "stride": args.stride, "dtype": args.dtype}
    elif args.length or args.stride or args.dtype:
        raise ConfigError("--length, --stride and --dtype are for token files. Remove them.")
    files: Files = kind(paths, **options)
    return files


def _is_data(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isdir(path) or bool(_PATTERN_OR_URL.search(path))
    name = path.lower()
    if name.endswith((".json", ".jsonl", ".ndjson")):
        # A list of lengths may have such a name too.
        with open(path, "rb") as file:
            return b"{" in file.read(4096)
    return not name.endswith(".npy") and _format_by_name(name) is not None


def _format_by_name(name: str) -> str | None:
    matching = (key for key, kind in _FORMATS.items() if name.endswith(sum(kind.suffixes, ())))
    return next(matching, None)


def _format_of(paths: list[str]) -> str:
    # JSON files beside other data usually describe it.
    first_choices = tuple(suffix for kind in _FORMATS.values() for suffix in kind.suffixes[0])
    files = list_files(paths, None, (first_choices, JsonLines.suffixes[1]), warns=False)
    formats = {_format_by_name(file.path.lower()) for file in files}
    if len(formats) > 1 or None in formats:
        raise ConfigError("The names of these files do not give one format. Pass --format.")
    return str(formats.pop())


def _parse_lanes(text: str) -> Lanes:
    if text.lower() == "auto":
        return "auto"
    return None if text.lower() == "none" else int(text)


def describe_reads(plan: Plan, files: Files) -> str:
    """The files, and each rank's part of them in the first epoch."""
    order = plan.order
    assert isinstance(order, BlockOrder)
    block_bytes = files.block_bytes()
    lanes = order.lanes or f"none, since {'lanes is None' if order.shuffle else 'it is in order'}"
    lines = [
        f"Files    {len(files.files):,} {files.describe_format()}, {_size(block_bytes.sum())}",
        f"Blocks   {len(block_bytes):,}, of up to {order.blocks.sizes.max():,} samples",
        f"Lanes    {lanes}",
    ]
    table = [["rank", "lanes", "blocks", "stored"]]
    total = 0
    for rank, own in enumerate(_lanes_of_ranks(plan, order)):
        blocks = order.blocks_in(0, own) if own else np.arange(len(block_bytes))
        total += block_bytes[blocks].sum()
        named = _as_ranges(own) or "-"
        table.append([str(rank), named, f"{len(blocks):,}", _size(block_bytes[blocks].sum())])
    lines.append(
        f"Reads    {total / block_bytes.sum():.2f} times the data, if no rank shares a cache"
    )
    return "\n".join([*lines, "", *format_table(table)])


def _lanes_of_ranks(plan: Plan, order: BlockOrder) -> list[list[int]]:
    split = plan.split
    if order.lanes is None:
        return [[]] * split.world_size
    is_read = np.zeros((split.world_size, order.lanes), bool)
    for step in range(min(plan.steps, _STEPS_TO_LOOK_AT)):
        span = plan.span(0, step)
        # The few rows of a partial last step may go to any rank.
        if span.size == span.full_size or plan.steps == 1:
            share = plan.sharding.rows(span, split).per_batch * split.micro_batches
            positions = plan.sharding.step_positions(span)
            is_read[np.arange(span.size) // share, positions % order.lanes] = True
    return [np.flatnonzero(row).tolist() for row in is_read]


def _as_ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    pairs = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
