"""Crops, resizes and flips in one operation, with Pillow's antialiasing filters.

A filter runs several times faster down the rows than along them, because a whole row is then one
vector. So the image is transposed, and both axes are resampled down the rows.
"""

import math
from typing import Literal

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from evenfeed.vision.boxes import Size, Span
from evenfeed.vision.compiling import compiled

Pixels = NDArray[np.uint8]  # The axes are height, width and channel.
Filter = Literal["bicubic", "bilinear"]

RADIUS = {"bilinear": 1, "bicubic": 2}
_ROWS_OF_BYTES = numba.types.Array(numba.uint8, 2, "C", readonly=True)


def stop_opencv_threads() -> None:
    """OpenCV's threads compete with other workers, and their locks can deadlock after a fork."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)


def pixels_read(span: Span, count: int, filter: Filter) -> range:
    """The pixels that may take part when `span` is resized to `count`. Some may not exist."""
    reach = RADIUS[filter] * max(span.length / count, 1)
    return range(max(int(span.start - reach), 0), math.ceil(span.start + span.length + reach))


def resize(pixels: Pixels, rows: Span, columns: Span, size: Size, filter: Filter) -> Pixels:
    used = pixels_read(columns, size[1], filter)
    narrow = _resize_rows(pixels, rows, size[0], filter, used)
    columns = columns._replace(start=columns.start - used.start)
    return transpose(_resize_rows(transpose(narrow), columns, size[1], filter, range(size[0])))


def transpose(pixels: Pixels) -> Pixels:
    height, width, channels = pixels.shape
    return np.asarray(cv2.transpose(pixels), np.uint8).reshape(width, height, channels)


def to_planes(pixels: Pixels) -> NDArray[np.uint8]:
    """The same image with its channels first."""
    height, width, channels = pixels.shape
    planes = np.empty((channels, height, width), np.uint8)
    cv2.split(pixels, list(planes))
    return planes


def _resize_rows(pixels: Pixels, span: Span, count: int, filter: Filter, columns: range) -> Pixels:
    height, width, channels = pixels.shape
    stop = min(columns.stop, width)
    out = np.empty((count, (stop - columns.start) * channels), np.uint8)
    source = np.ascontiguousarray(pixels).reshape(height, -1)
    _resample(source, columns.start * channels, *span, RADIUS[filter], out)
    return out.reshape(count, -1, channels)


def _resample_rows(
    source: NDArray[np.uint8],
    left: int,
    start: float,
    length: float,
    is_reversed: bool,
    radius: int,
    out: NDArray[np.uint8],
) -> None:
    """Make each row of `out` a weighted sum of the source's rows, from the byte `left` on."""
    count, width = out.shape
    step = length / count
    # In shrinking, the filter widens, so that it takes in every row of the source.
    stretch = max(step, 1.0)
    weights = np.empty(int(2 * radius * stretch) + 2)
    sums = np.empty(width, np.float32)
    for index in range(count):
        centre = start + (index + 0.5) * step
        first = max(int(centre - radius * stretch + 0.5), 0)
        taps = min(int(centre + radius * stretch + 0.5), len(source)) - first
        total = 0.0
        for tap in range(taps):
            distance = abs(first + tap + 0.5 - centre) / stretch
            if radius == 1:
                weights[tap] = 1 - distance
            elif distance < 1:  # This and the next branch are the Catmull-Rom spline.
                weights[tap] = 1 - distance**2 * (2.5 - 1.5 * distance)
            else:
                weights[tap] = -0.5 * (distance - 1) * (distance - 2) ** 2
            total += weights[tap]

        sums[:] = 0.5  # Truncating the sums then rounds them.
        for tap in range(taps):
            weight = np.float32(weights[tap] / total)
            row = source[first + tap, left : left + width]
            for column in range(width):
                sums[column] += weight * np.float32(row[column])
        row_out = out[count - 1 - index if is_reversed else index]
        for column in range(width):
            row_out[column] = min(max(np.int32(sums[column]), np.int32(0)), np.int32(255))


_resample = compiled(
    _resample_rows,
    *(_ROWS_OF_BYTES, numba.int64, numba.float64, numba.float64, numba.boolean, numba.int64),
    numba.uint8[:, ::1],
)
