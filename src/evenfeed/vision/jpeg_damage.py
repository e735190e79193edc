"""Tells damage to a JPEG's coded data from padding. libjpeg complains of both, and decodes on."""

import itertools
import re
from collections.abc import Callable

import numpy as np
import simplejpeg

from evenfeed.vision.jpeg_segments import END_OF_IMAGE, RESTART, START_OF_SCAN, segments, tidied
from evenfeed.vision.resizing import Pixels

_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
# Cameras align their data with a few bytes of any value.
_MOST_ALIGNMENT_BYTES = 16
# Each one that is removed costs another decode.
_MOST_PADDINGS = 16
_PADDING = b"\x5a\xa5" * 32


def require_sound(data: bytes) -> None:
    """Raise ValueError with libjpeg's complaint, unless that is only of padding.

    `data` must be tidied. Bytes are left over where the writer has padded its data, but also where
    damage has made the decoder finish too soon. In that case they are coded data.
    """
    for _ in range(_MOST_PADDINGS):
        complaint = _first_complaint(data)
        if complaint is None:
            return
        left_over = _LEFT_OVER.search(complaint)
        if left_over is None:
            break
        count = int(left_over[1])
        marker = bytes.fromhex(f"ff{left_over[2]}")
        if RESTART.match(marker) and count <= _MOST_ALIGNMENT_BYTES:
            # Webcams align each of hundreds of intervals, which are too many to remove.
            _require_restarts_in_order(data)
            return
        stop = _end_of_padding(data, marker, count)
        if stop is None:
            break
        if marker == END_OF_IMAGE:
            return
        data = data[: stop - count] + data[stop:]
    raise ValueError(complaint)


def decode_unheard(data: bytes, decode: Callable[[bytes], Pixels]) -> Pixels:
    """Use a decoder that hides libjpeg's complaints, and raise ValueError if data is missing.

    Only a decoder that runs out of data reads the padding after it, and then gives other pixels.
    """
    _require_restarts_in_order(data)
    pixels = decode(data)
    if not np.array_equal(pixels, decode(tidied(data, _padded))):
        raise ValueError("its data ends before its last row")
    return pixels


def _padded(coded: bytes) -> bytes:
    """Padding follows each interval, and fills one more."""
    padded, count = RESTART.subn(lambda restart: _PADDING + restart[0], coded)
    return padded + _PADDING + bytes((0xFF, 0xD0 + count % 8)) + _PADDING


def _require_restarts_in_order(data: bytes) -> None:
    scans = [each for each in itertools.pairwise(segments(data)) if each[0].marker == START_OF_SCAN]
    for scan, following in scans:
        for number, marker in enumerate(RESTART.findall(data, scan.stop, following.start)):
            if marker[1] % 8 != number % 8:
                raise ValueError(f"restart marker {number} is missing")


def _first_complaint(data: bytes) -> str | None:
    try:
        # The smallest scale is the quickest, and reads the same data.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return None


def _end_of_padding(data: bytes, marker: bytes, count: int) -> int | None:
    """The place of the marker whose `count` bytes before it look least like coded data."""
    first_scan = next(each for each in segments(data) if each.marker == START_OF_SCAN)
    places = [found.start() for found in re.compile(marker).finditer(data, first_scan.stop + count)]
    padded = [place for place in places if _is_padding(data[place - count : place])]
    return min(padded, key=lambda place: len(set(data[place - count : place])), default=None)


def _is_padding(left_over: bytes) -> bool:
    """Coded data has bytes of all values, so more than a few are neither text nor all alike."""
    is_short = len(left_over) <= _MOST_ALIGNMENT_BYTES
    return is_short or left_over.isascii() or len(set(left_over)) <= 2
