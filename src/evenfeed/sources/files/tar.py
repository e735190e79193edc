"""Tar files in WebDataset's layout. Members are read where they lie, and never extracted."""

import array
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.errors import UnreadableError, printable
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.format import Block, FileIndex, Identity
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES
from evenfeed.sources.files.records import CHUNK_BYTES, RecordFormat
from evenfeed.sources.files.store import File
from evenfeed.sources.files.tar_headers import BLOCK, SPARSE, Scanner, read_member
from evenfeed.util import checks

_SUFFIXES = (*(".tar" + compressed for compressed in COMPRESSED_SUFFIXES), ".tgz")
_FILES = b"0\x007"
_LINKS = b"12"
_FIELDS = _FILES + _LINKS + bytes([SPARSE])
_MEMBERS_BETWEEN_TICKS = 256
# Hidden files and these are no data. Nor are a few files of any other name without a suffix.
_NOTE = re.compile(r"(?i)(^|/)(\.[^/]*|readme|licen[cs]e|copying|notice)$|__MACOSX/")
_MOST_OTHER_NOTES = 8
_DOTS = "A key ends at the first dot, so rename members whose keys have one."


class Tar(Files):
    """A sample is neighbouring members whose names are equal up to the first dot of the last part.

    `a/b.jpg` and `a/b.cls` give `{"__key__": "a/b", "jpg": bytes, "cls": bytes}`. Folders, hidden
    files and a few names without a dot, such as README, are passed over. `column("json.duration")`
    gives a number from within each sample's `.json` member.

    Args:
        paths: A file, folder, pattern or URL, or a list of them. Files may be compressed.
        max_member_bytes: A file with a larger member is refused.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decoded blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, tarfile
        >>> with tarfile.open("shard-0.tar", "w") as shard:
        ...     shard.addfile(tarfile.TarInfo("cat.txt"))
        >>> evenfeed.Tar("shard-*.tar")[0]
        {'__key__': 'cat', 'txt': b''}
    """

    suffixes = (_SUFFIXES,)

    def __init__(
        self,
        paths: Any,
        *,
        max_member_bytes: int = 2 << 30,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        format = TarFormat(checks.integer("max_member_bytes", max_member_bytes, 1))
        super().__init__(
            paths,
            format,
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )


class TarFormat(RecordFormat):
    suffixes = _SUFFIXES

    def __init__(self, largest: int) -> None:
        self._largest = largest

    def identify(self) -> Identity:
        return Identity("tar file(s)", ("tar", self._largest), are_options_in_state=False)

    def trusts_released(self, index: FileIndex) -> bool:
        # Any stretch of zeros was passed over, and an index does not show where.
        return False

    def parse(self, data: bytes, block: Block, row: int) -> Any:
        def read(start: int, size: int) -> bytes:
            return data[start : start + size]

        sample: dict[str, Any] = {}
        has_only_dotted_fields = True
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
            if " " in suffix and "." in suffix:
                raise ValueError(
                    f"{printable(name)} in {block.file} has a dot before its suffix. {_DOTS}"
                )
            if kind in _FILES:
                sample["__key__"] = key
                sample[suffix] = data[start : start + size]
                has_only_dotted_fields &= "." in suffix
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
        # A dot in a key puts one into every field.
        return _Dotted(sample) if has_only_dotted_fields else sample

    def find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        starts = array.array("q")
        # These are the suffixes of each key so far, by which a sample that is torn apart shows.
        # They are joined, since a set or a tuple for each would start the garbage collector.
        suffixes: dict[str | None, str] = {}
        known: set[str] = set()
        without_suffix = []
        latest_key = None
        end = 0
        for count, (offset, member) in enumerate(Scanner(file, stream).members(), 1):
            name, kind, _, size, stop = member
            if size > self._largest:
                raise UnreadableError(
                    f"{name} in {file} has {size:,} bytes, more than "
                    f"max_member_bytes={self._largest:,}. Check the file, or raise that limit."
                )
            key, suffix = _split_name(name)
            if suffix and kind in _FIELDS:
                if key != latest_key or suffix in known:
                    suffixes[latest_key] = "/".join(known)
                    if key in suffixes and suffix not in suffixes[key].split("/"):
                        raise UnreadableError(
                            f"{name} in {file} does not follow the other members of its sample. "
                            "Write the file with `tar --sort=name`."
                        )
                    starts.append(offset)
                    known.clear()
                known.add(suffix)
                latest_key = key
                end = stop
            elif kind in _FILES and size and not _NOTE.search(name):
                without_suffix.append(name)
            if count % _MEMBERS_BETWEEN_TICKS == 0 or size > CHUNK_BYTES:
                tick()
        suffixes[latest_key] = "/".join(known)
        has_data = len(without_suffix) > _MOST_OTHER_NOTES or suffixes.keys() & without_suffix
        if has_data or (without_suffix and not starts):
            raise UnreadableError(
                f"{len(without_suffix):,} member(s) of {file}, such as {without_suffix[-1]}, have "
                "no suffix, so they would be in no sample. Give each one, which names its field."
            )
        return FileIndex({}, np.append(np.array(starts, np.int64), end))


class _Dotted(dict[str, Any]):
    """`a.left.png` is a field of `a`, and only its reader knows that `v1.2.png` is none of `v1`."""

    def __missing__(self, field: str) -> Any:
        raise KeyError(f"{field}: the fields of {self.get('__key__')} are {list(self)}. {_DOTS}")


def _split_name(name: str) -> tuple[str, str]:
    """The key and the suffix, which is empty for a member that is no part of a sample."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or "__MACOSX/" in name:
        return name, ""
    return name[:dot], name[dot + 1 :].lower()
