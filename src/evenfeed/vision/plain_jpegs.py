"""Decides from a JPEG alone whether a GPU should decode it, and finds the damage that it would not.

The hardware takes baseline files of one scan, in grey or in YCbCr with the usual subsampling.
"""

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from evenfeed.vision import sound_jpegs
from evenfeed.vision.jpeg_damage import (
    END_OF_IMAGE,
    METADATA,
    START_OF_IMAGE,
    START_OF_SCAN,
    segments,
)

# A whole batch is decoded at once and at full scale, so this bounds the GPU's memory.
_MOST_PIXELS = 2048 * 2048
_SIDES = range(16, 8193)
# These are the samples of each component, across and down: grey, 4:4:4, 4:2:2 and 4:2:0.
_SAMPLINGS = [[(1, 1)], *([luma, (1, 1), (1, 1)] for luma in [(1, 1), (2, 1), (2, 2)])]
# They mark a baseline frame, the two kinds of table, and the scan.
_MARKERS = {b"\xff\xc0", b"\xff\xc4", b"\xff\xdb", START_OF_SCAN}
_RESTART_INTERVAL = b"\xff\xdd"
_ADOBES_YCBCR = 1


def for_gpu(data: bytes, header: JpegImageFile, *, remembers: bool) -> NDArray[np.uint8] | None:
    """Return the file without its metadata, or None if it is odd or damaged in any way.

    The decoder would turn the image by its own reading of the EXIF data, and not by Pillow's.
    """
    if not _has_plain_header(header):
        return None
    plain = bytearray(START_OF_IMAGE)
    markers = set()
    for marker, start, stop in segments(data):
        if METADATA.match(marker):
            continue
        markers.add(marker)
        if marker == START_OF_SCAN:
            plain += memoryview(data)[start:]
            break
        plain += data[start:stop]
    if markers - {_RESTART_INTERVAL} != _MARKERS:
        return None

    entry = sound_jpegs.Entry(plain, is_flawless=True) if remembers else None
    if entry is None or not entry.exists():
        if not _is_flawless(bytes(plain)):
            return None
        if entry is not None:
            entry.add()
    return np.frombuffer(plain, np.uint8)


def _has_plain_header(header: JpegImageFile) -> bool:
    width, height = header.size
    fits = width in _SIDES and height in _SIDES and width * height <= _MOST_PIXELS
    sampling = [(across, down) for _, across, down, _ in header.layer]
    is_named_rgb = bytes(name for name, *_ in header.layer) == b"RGB"
    is_marked_rgb = header.info.get("adobe_transform", _ADOBES_YCBCR) != _ADOBES_YCBCR
    is_rgb = header.mode == "RGB" and (is_named_rgb or is_marked_rgb)
    return fits and sampling in _SAMPLINGS and not is_rgb


def _is_flawless(data: bytes) -> bool:
    """The file ends right after its first scan, and libjpeg has no complaint of it."""
    *_, (last, _, _), (end, place, _) = found = list(segments(data))
    scans = sum(marker == START_OF_SCAN for marker, _, _ in found)
    if (scans, last, end, place) != (1, START_OF_SCAN, END_OF_IMAGE, len(data) - len(end)):
        return False
    try:
        # The smallest scale is the quickest, and reads the same data.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError:
        return False
    return True
