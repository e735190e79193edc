"""Finds the parts of a JPEG file, and mends the harmless faults in those that hold no pixels."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc9")
PROGRESSIVE_FRAMES = (b"\xff\xc2", b"\xff\xca")
# These divide a scan's data into intervals, and count from 0 to 7 again and again.
RESTART = re.compile(rb"\xff[\xd0-\xd7]")

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_JFIF = b"\xff\xe0"
_COLOUR_PROFILE = b"\xff\xe2"
_ADOBE = b"\xff\xee"
_ALL_COEFFICIENTS = bytes((0, 63, 0))


class Segment(NamedTuple):
    """A marker, a length and that many bytes. A scan's coded data lies after its segment."""

    marker: bytes
    start: int
    stop: int


def segments(data: bytes) -> Iterator[Segment]:
    """Those of the file's first image, to its end marker if it has one."""
    place = len(START_OF_IMAGE)
    while found := _MARKER.search(data, place):
        if found[0] == END_OF_IMAGE:
            yield Segment(END_OF_IMAGE, *found.span())
            return
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        yield Segment(found[0], found.start(), place)


def tidied(data: bytes, edit: Callable[[bytes], bytes] = bytes) -> bytes:
    """The same image with nothing for libjpeg to complain of, except in its coded data.

    libjpeg tells only of its first complaint, so a harmless one would hide damage after it.
    Each scan's coded data goes through `edit`.
    """
    found = list(segments(data))
    if not found or found[-1].marker != END_OF_IMAGE:
        raise ValueError("it has no end marker")
    is_sequential = any(segment.marker in SEQUENTIAL_FRAMES for segment in found)
    parts = [START_OF_IMAGE]
    for segment, following in itertools.pairwise(found):
        parts.append(_mended(data[segment.start : segment.stop], is_sequential))
        if segment.marker == START_OF_SCAN:
            parts.append(edit(data[segment.stop : following.start]))
    return b"".join([*parts, END_OF_IMAGE])


def _mended(segment: bytes, is_sequential: bool) -> bytes:
    """Write what libjpeg assumes, with a complaint, in place of a value that it does not know."""
    marker = segment[:2]
    content = segment[4:]
    if marker == _COLOUR_PROFILE:
        return b""
    if marker == _JFIF and content.startswith(b"JFIF\0") and len(content) > 5:
        return segment[:9] + b"\1" + segment[10:]  # This is the major version.
    if marker == _ADOBE and content.startswith(b"Adobe") and content[11:12] > b"\2":
        return segment[:15] + b"\1" + segment[16:]  # This says that the colours are YCbCr.
    if marker == START_OF_SCAN and is_sequential:
        return segment[:-3] + _ALL_COEFFICIENTS
    return segment
