"""Reads and writes what the release recorded. See `write_fixtures`."""

import gzip
import json
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "fixtures" / "released"


@cache
def recorded(name):
    data = (FOLDER / name).read_bytes()
    return json.loads(gzip.decompress(data) if name.endswith(".gz") else data)


def record(name, value):
    data = (_lines(plain(value)) + "\n").encode()
    (FOLDER / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)


def plain(value):
    """As JSON gives it back, so that it can be compared with a fixture."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def spelled(value):
    """As text, since equal dicts may differ in the order of their keys, and 1 equals True."""
    return json.dumps(value, indent=1)


def _lines(value, indent=""):
    """JSON with one batch, state or signature a line, which keeps a fixture short and legible."""
    if not _holds_records(value):
        return json.dumps(value, separators=(",", ":"))
    inner = indent + " "
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {_lines(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    return "[\n" + ",\n".join(inner + _lines(item, inner) for item in value) + f"\n{indent}]"


def _holds_records(value):
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(isinstance(v, dict) or _holds_records(v) for v in value)
