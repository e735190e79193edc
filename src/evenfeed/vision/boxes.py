"""Chooses rectangles in an image, to crop or to erase."""

import math
from typing import NamedTuple

import numpy as np

Range = tuple[float, float]
Size = tuple[int, int]  # The height comes first.

_ATTEMPTS = 10


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Span(NamedTuple):
    """A stretch of one axis, which need not end at whole pixels."""

    start: float
    length: float
    is_reversed: bool = False

    def reversed(self) -> "Span":
        return self._replace(is_reversed=not self.is_reversed)


def spans_of(box: Box) -> tuple[Span, Span]:
    return Span(box.top, box.height), Span(box.left, box.width)


def random_box(
    rng: np.random.Generator, height: int, width: int, scale: Range, ratio: Range
) -> Box | None:
    """Draw a box with a share `scale` of the area, and `ratio` times the image's aspect ratio."""
    for area_draw, ratio_draw, top_draw, left_draw in rng.random((_ATTEMPTS, 4)).tolist():
        side = math.sqrt(scale[0] + area_draw * (scale[1] - scale[0]))
        stretch = math.sqrt(ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw)
        rows = round(height * side / stretch)
        columns = round(width * side * stretch)
        if 0 < rows <= height and 0 < columns <= width:
            top = int(top_draw * (height - rows + 1))
            left = int(left_draw * (width - columns + 1))
            return Box(top, left, rows, columns)
    return None


def relative_ratio(ratio: Range, height: int, width: int) -> Range:
    """A range of widths over heights, in the terms of `random_box`."""
    return ratio[0] * height / width, ratio[1] * height / width


def largest_box(height: int, width: int, ratio: Range) -> Box:
    """The largest central box whose width over its height is within `ratio`."""
    rows = max(min(height, round(width / ratio[0])), 1)
    columns = max(min(width, round(height * ratio[1])), 1)
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def central_spans(image: Size, resized: Size, size: Size) -> tuple[Span, Span]:
    """What is left of an image that is resized, and then cropped to `size` at its centre."""
    rows, columns = (
        Span(round((whole - kept) / 2) * length / whole, kept * length / whole)
        for length, whole, kept in zip(image, resized, size, strict=True)
    )
    return rows, columns
