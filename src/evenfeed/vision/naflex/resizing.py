"""Crops and resizes a picture, and decodes it at no higher resolution than that needs."""

import math
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import torch

from evenfeed.vision.naflex.decoding import Picture, Pixels

Interpolation = Literal["bicubic", "bilinear"]
Range = tuple[float, float]

_OPENCV = {"bicubic": cv2.INTER_CUBIC, "bilinear": cv2.INTER_LINEAR}
_ATTEMPTS = 10


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def stop_opencv_threads() -> None:
    """OpenCV's threads compete with other workers, and their locks can deadlock after a fork."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)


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


def decode_crop(picture: Picture, box: Box, size: tuple[int, int], margin: float) -> Pixels:
    """Decode the box, at a scale that leaves it at least `margin` times as large as `size`."""
    pixels, factor = picture.decode(min(box.height / size[0], box.width / size[1]) / margin)
    top = box.top // factor
    left = box.left // factor
    return pixels[top : top + round(box.height / factor), left : left + round(box.width / factor)]


def resize(pixels: Pixels, size: tuple[int, int], interpolation: Interpolation) -> Pixels:
    resized: Any
    if size[0] >= pixels.shape[0] and size[1] >= pixels.shape[1]:
        resized = cv2.resize(pixels, size[::-1], interpolation=_OPENCV[interpolation])
    else:
        # OpenCV's filters alias when shrinking. PyTorch has Pillow's filters, over twice as fast.
        source = torch.from_numpy(np.require(pixels, None, ("C", "W")))[None].permute(0, 3, 1, 2)
        shrunk = torch.nn.functional.interpolate(source, size, mode=interpolation, antialias=True)
        resized = shrunk[0].permute(1, 2, 0).numpy()
    return np.ascontiguousarray(resized)


def mirror(pixels: Pixels) -> Pixels:
    return np.asarray(cv2.flip(pixels, 1))  # NumPy would copy only three bytes at a time.
