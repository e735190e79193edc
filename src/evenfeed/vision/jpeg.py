"""Decodes no more of a JPEG than is needed: at a reduced scale, and not below a given row."""

import numpy as np
import simplejpeg

from evenfeed.vision.boxes import Size
from evenfeed.vision.resizing import Pixels

_SCALE_FACTORS = (8, 4, 2)  # libjpeg-turbo has fast paths for these.
# Colour may be stored at half resolution, so a row also depends on this many below it.
_ROWS_OF_CONTEXT = 2

_BASELINE_FRAMES = (0xC0, 0xC1)
_RESTART_INTERVAL = 0xDD
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = b"\xff\xd9"
_UNUSED_DATA = "extraneous bytes before marker 0xd9"


def scale_factor(shrink: float) -> int:
    """The largest factor, up to `shrink`, by which decoding can shrink an image."""
    return next((factor for factor in _SCALE_FACTORS if factor <= shrink), 1)


def decode(data: bytes, size: Size, channels: int, factor: int, rows: int | None) -> Pixels:
    """At least the first `rows` rows of the image, once it is shrunk by `factor`. None means all.

    Data that is damaged, or that libjpeg-turbo cannot convert, raises ValueError. But a missing
    stretch of data shows only when the last row finds none left, so stopping early misses it.
    """
    height, width = (-(-side // factor) for side in size)
    colours = "RGB" if channels == 3 else "GRAY"
    rows = height if rows is None else rows + _ROWS_OF_CONTEXT
    place = _place_of_height(data) if rows < height else None
    if place is None:
        pixels: Pixels = simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)
        return pixels

    # No decoder has an option to stop early, but each stops at the height that the header gives.
    shortened = bytearray(data)
    shortened[place : place + 2] = (rows * factor).to_bytes(2)
    pixels = np.empty((rows, width, channels), np.uint8)
    try:
        simplejpeg.decode_jpeg(shortened, colours, min_height=rows, min_width=width, buffer=pixels)
    except ValueError as error:
        # The decoder complains of the rest of the data only after it has written every row.
        if _UNUSED_DATA not in str(error):
            raise
    return pixels


def _place_of_height(data: bytes) -> int | None:
    """Where the header has the height, if the pixels follow in one scan from top to bottom.

    Progressive files have several scans. In a file with restart markers, the decoder's complaint
    might come before its last row. A truncated file is decoded whole, so that it always fails.
    """
    if not data.endswith(_END_OF_IMAGE):
        return None
    frame = None
    place = 2
    while place + 9 < len(data) and data[place] == 0xFF:
        marker = data[place + 1]
        if marker == _RESTART_INTERVAL:
            break
        if marker in _BASELINE_FRAMES:
            frame = place
        if marker == _START_OF_SCAN and frame is not None:
            has_all_components = data[place + 4] == data[frame + 9]
            return frame + 5 if has_all_components else None
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return None
