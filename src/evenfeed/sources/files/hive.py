"""Columns that are in the names of folders, such as `lang=en/`, as Hive and Spark write them."""

import re
from collections.abc import Collection
from urllib.parse import unquote

from evenfeed.sources.files.listing import relative_names
from evenfeed.sources.files.store import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
# This must come back as it was written, so 007 and +1 are text. It fits 64 bits.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Partition = dict[str, int | str | None]


def partitions_of(files: list[File], named: Collection[str]) -> list[Partition]:
    """Each file's value of every key, or None. A key has one type in all files.

    Folders above those that the user passed say nothing of the data, unless they tell its files
    apart or their key is `named`.
    """
    if not any("=" in file.path for file in files):
        return [{}] * len(files)
    paths = [_pairs_in(file.path) for file in files]
    below = {key for file in files for key in _pairs_in(file.below)}
    apart = set.intersection(*(set(_pairs_in(name)) for name in relative_names(files)))
    wanted = below.union(apart, named)
    keys = dict.fromkeys(key for pairs in paths for key in pairs if key in wanted)

    partitions: list[Partition] = [{} for _ in files]
    for key in keys:
        texts = [pairs.get(key, _NULL) for pairs in paths]
        are_integers = all(text == _NULL or _INTEGER.fullmatch(text) for text in texts)
        convert = int if are_integers else str
        for partition, text in zip(partitions, texts, strict=True):
            partition[key] = None if text == _NULL else convert(text)
    return partitions


def _pairs_in(path: str) -> dict[str, str]:
    folders = [folder.partition("=") for folder in path.split("/")[:-1]]
    return {_unescape(key): _unescape(value) for key, equals, value in folders if key and equals}


def _unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape")
