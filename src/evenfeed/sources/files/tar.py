"""Tar files in WebDataset's layout. Members are read where they lie, and never extracted."""

import array
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed import checks
from evenfeed.errors import FileError, printable
from evenfeed.sources.files.base import Block, FileIndex
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES
from evenfeed.sources.files.records import CHUNK_BYTES, RecordFiles
from evenfeed.sources.files.store import File
from evenfeed.sources.files.tar_headers import BLOCK, SPARSE, Scanner, read_member

_FILES = b"0\x007"
_LINKS = b"12"
_FIELDS = _FILES + _LINKS + bytes([SPARSE])
_MEMBERS_BETWEEN_TICKS = 256
# This many files without a suffix may be a README and the like. More are data.
_MOST_NOTES = 8


class Tar(RecordFiles):
    """A sample is neighbouring members whose names are equal up to the first dot of the last part.

    `a/b.jpg` and `a/b.cls` give `{"__key__": "a/b", "jpg": bytes, "cls": bytes}`. Folders, hidden
    files and a few names without a dot, such as README, are passed over.

    Args:
        paths: A file, folder, pattern or URL, or a list of them. Files may be compressed.
        max_member_bytes: A file with a larger member is refused.
        lanes: How many blocks a shuffle reads side by side. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decoded blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.
    """

    format = "tar"
    suffixes = ((*(".tar" + compressed for compressed in COMPRESSED_SUFFIXES), ".tgz"),)

    def __init__(
        self,
        paths: Any,
        *,
        max_member_bytes: int = 2 << 30,
        lanes: int | None = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self._largest = checks.integer("max_member_bytes", max_member_bytes, 1)
        super().__init__(paths, (self._largest,), lanes, cache_dir, cache_bytes, filesystem)

    def _trusts_released(self, index: FileIndex) -> bool:
        # Any stretch of zeros was passed over, and an index does not show where.
        return False

    def _parse(self, data: bytes, block: Block, row: int) -> Any:
        def read(start: int, size: int) -> bytes:
            return data[start : start + size]

        sample: dict[str, Any] = {}
        dotted_name = None
        offset = 0
        while offset < len(data):
            member = read_member(read, offset)
            if member is None:
                offset += BLOCK
                continue
            name, kind, start, size, offset = member
            key, suffix = _split_name(name)
            if not suffix:
                continue
            if kind in _FILES:
                sample["__key__"] = key
                sample[suffix] = data[start : start + size]
                if "." in suffix:
                    dotted_name = name
            elif kind in _LINKS:
                raise ValueError(
                    f"{printable(name)} in {block.file} is a link, so its content is not there. "
                    "Write the file with `tar --dereference --hard-dereference`."
                )
            elif kind == SPARSE:
                raise ValueError(
                    f"{printable(name)} in {block.file} is stored as a sparse file, so its content "
                    "is not in one piece. Write the file without `--sparse`, or with "
                    "`--no-read-sparse`."
                )
        if dotted_name and _has_dot_in_key(sample, block.file_index.facts["usual_fields"]):
            raise ValueError(
                f"{printable(dotted_name)} in {block.file} has a dot before its suffix. A key ends "
                f"at the first dot, so the sample would be {list(sample)[1:]} of "
                f"{sample['__key__']!r}. Rename its members so that their keys have no dot."
            )
        return sample

    def _find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        starts = array.array("q")
        # These are the suffixes of each key so far, by which a sample that is torn apart shows.
        suffixes: dict[str, set[str]] = {}
        without_suffix = []
        latest_key = None
        end = 0
        for count, (offset, member) in enumerate(Scanner(file, stream).members(), 1):
            if member.size > self._largest:
                raise FileError(
                    f"{member.name} in {file} has {member.size:,} bytes, more than "
                    f"max_member_bytes={self._largest:,}. Check the file, or raise that limit."
                )
            key, suffix = _split_name(member.name)
            if suffix and member.kind in _FIELDS:
                known = suffixes.setdefault(key, set())
                if key != latest_key and known and suffix not in known:
                    raise FileError(
                        f"{member.name} in {file} does not follow the other members of its sample. "
                        "Write the file with `tar --sort=name`."
                    )
                if key != latest_key or suffix in known:
                    starts.append(offset)
                    known.clear()
                known.add(suffix)
                latest_key = key
                end = member.stop
            elif member.kind in _FILES and member.size and not _is_hidden(member.name):
                without_suffix.append(member.name)
            if count % _MEMBERS_BETWEEN_TICKS == 0 or member.size > CHUNK_BYTES:
                tick()
        _require_only_notes(file, without_suffix, suffixes)
        counts = Counter(suffix for known in suffixes.values() for suffix in known)
        usual = sorted(suffix for suffix, count in counts.items() if 2 * count >= len(suffixes))
        return FileIndex({"usual_fields": usual}, np.append(np.array(starts, np.int64), end))


def _require_only_notes(file: File, without_suffix: list[str], keys: dict[str, set[str]]) -> None:
    """Members without a suffix are passed over, which must not lose data."""
    names = set(without_suffix)
    if names and (not keys or len(names) > _MOST_NOTES or names & keys.keys()):
        raise FileError(
            f"{len(names):,} member(s) of {file}, such as {without_suffix[-1]}, have no suffix, "
            "so they would be in no sample. Give each a suffix, which names its field."
        )


def _has_dot_in_key(sample: dict[str, Any], usual_fields: list[str]) -> bool:
    """`a.seg.png` is a field of `a`, but `Song 2.0.mp3` is not one of `Song 2`."""
    fields = list(sample)[1:]
    dotted = [field for field in fields if "." in field]
    if any(" " in field for field in dotted):
        return True
    if len(dotted) < len(fields) or any(field in usual_fields for field in fields):
        return False
    return any(field.rpartition(".")[2] in usual_fields for field in fields)


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".") or "__MACOSX/" in name


def _split_name(name: str) -> tuple[str, str]:
    """The key and the suffix, which is empty for a member that is no part of a sample."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or "__MACOSX/" in name:
        return name, ""
    return name[:dot], name[dot + 1 :].lower()
