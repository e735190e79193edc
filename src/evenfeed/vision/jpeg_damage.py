"""Tells a damaged JPEG from an odd one. libjpeg complains of both, and decodes on."""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Iterator

import simplejpeg

START_OF_IMAGE = b"\xff\xd8"
START_OF_SCAN = b"\xff\xda"
SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc9")
PROGRESSIVE_FRAMES = (b"\xff\xc2", b"\xff\xca")
# The three codes that are left out of this range mark tables and extensions.
ALL_FRAMES = {bytes((0xFF, code)) for code in range(0xC0, 0xD0) if code not in (0xC4, 0xC8, 0xCC)}
END_OF_IMAGE = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
METADATA = re.compile(rb"\xff[\xe0-\xef\xfe]")
# These divide a scan's data into intervals, and count from 0 to 7 again and again.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_ALL_COEFFICIENTS = bytes((0, 63, 0))

_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_ALIGNMENT_BYTES = 32  # libjpeg adds up those of several intervals.
_MOST_PADDINGS = 16  # Each one that is removed costs another decode.
_MOST_READ_AHEAD = 32  # libjpeg leaves a few bytes out of its count, and coded data may look plain.

_DECODE_WITH_OPENCV = """import sys, cv2, numpy
cv2.imdecode(numpy.frombuffer(sys.stdin.buffer.read(), "uint8"), cv2.IMREAD_REDUCED_COLOR_8)"""


def segments(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The marker, start and stop of each part of the first image. Coded data lies between them."""
    place = len(START_OF_IMAGE)
    while found := _MARKER.search(data, place):
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        yield found[0], found.start(), place
        if found[0] == END_OF_IMAGE:
            return


def require_sound(data: bytes) -> None:
    """Raise ValueError with libjpeg's complaint of the coded data, unless that is of padding."""
    data = _essentials(data)
    for _ in range(_MOST_PADDINGS):
        complaint = _first_complaint(data)
        if complaint is None:
            return
        left_over = _LEFT_OVER.search(complaint)
        if left_over is None:
            break
        count = int(left_over[1])
        marker = bytes.fromhex(f"ff{left_over[2]}")
        stops = [stop for stop in _ends_of_data(data, marker) if _is_padding(data, stop, count)]
        if _RESTART.match(marker) and (stops or _aligns_other_intervals(data, marker, count)):
            return
        if not stops:
            break
        # A few coded bytes may look plain by chance, but padding is mostly zeros.
        _, stop = min((max(data[stop - count : stop]), stop) for stop in stops)
        data = data[: stop - count] + data[stop:]
    raise ValueError(complaint)


def _essentials(data: bytes) -> bytes:
    """libjpeg tells only of its first complaint, so one of the header would hide any damage."""
    found = list(segments(data))
    markers = {marker for marker, _, _ in found}
    if END_OF_IMAGE not in markers:
        raise ValueError("it has no end marker")
    parts = [START_OF_IMAGE]
    for (marker, start, stop), (_, following, _) in itertools.pairwise(found):
        if not METADATA.match(marker):
            parts.append(data[start:stop])
        if marker != START_OF_SCAN:
            continue
        if markers.intersection(SEQUENTIAL_FRAMES):  # Some phones leave zeros in this field.
            parts[-1] = parts[-1][:-3] + _ALL_COEFFICIENTS
        parts.append(data[stop:following])
        for number, restart in enumerate(_RESTART.findall(parts[-1])):
            if restart[1] % 8 != number % 8:
                raise ValueError(f"restart marker {number} is missing")
    return b"".join([*parts, END_OF_IMAGE])


def _first_complaint(data: bytes) -> str | None:
    try:
        # The smallest scale is the quickest, and reads the same data.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        if "determine subsampling" in str(error) or "color conversion" in str(error):
            return _complaint_in_opencv(data)
        return str(error)
    return None


def _complaint_in_opencv(data: bytes) -> str | None:
    """Pillow hides libjpeg's complaints. OpenCV only prints them, so it runs in its own process."""
    command = [sys.executable, "-P", "-c", _DECODE_WITH_OPENCV]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, input=data, env=environment, capture_output=True, check=True)
    found = re.search(r"(Corrupt JPEG|Inconsistent progr).*", done.stderr.decode(errors="replace"))
    return found[0] if found else None


def _ends_of_data(data: bytes, marker: bytes) -> Iterator[int]:
    """The places where `marker` follows coded data."""
    for (_, _, start), (_, stop, _) in itertools.pairwise(segments(data)):
        if start < stop:
            yield from (
                found.start() for found in re.compile(marker).finditer(data, start, stop + 2)
            )


def _aligns_other_intervals(data: bytes, marker: bytes, count: int) -> bool:
    """A webcam leaves a few bytes after many intervals of its one scan, and damage after one.

    Intervals decode alone, so others can stand in for those that end at `marker`.
    """
    scans = [stop for each, _, stop in segments(data) if each == START_OF_SCAN]
    if count > _MOST_ALIGNMENT_BYTES or len(scans) > 1:
        return False
    header, coded = data[: scans[0]], data[scans[0] :]
    *intervals, last = _RESTART.split(coded)
    restarts = _RESTART.findall(coded)
    others = [each for each, restart in zip(intervals, restarts, strict=True) if restart != marker]
    mended = b"".join(each + restart for each, restart in zip(itertools.cycle(others), restarts))
    return _LEFT_OVER.search(_first_complaint(header + mended + last) or "") is not None


def _is_padding(data: bytes, stop: int, count: int) -> bool:
    """Bytes are also left over where damage has made the decoder finish too soon.

    If those before them are plain too, it has decoded padding in place of missing data.
    """
    wider = data[max(stop - count - _MOST_READ_AHEAD, 0) : stop]
    # Too few bytes are counted at times to show that they repeat.
    ends_plainly = _is_plain(wider[-count:]) or _is_plain(wider[-count - 3 :])
    return ends_plainly and not _is_plain(wider)


def _is_plain(data: bytes) -> bool:
    """Zeros, text and one or two bytes that repeat. Coded data has bytes of all values."""
    return data.isascii() or len(set(data)) <= min(2, len(data) // 2)
