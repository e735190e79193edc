"""The compiled loop behind `CropFlipNormalize`."""

import contextlib
from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from evenfeed.fetch.collate import Array


@cache
def compile_kernel(
    height: int, width: int, channels: int, padding: int, from_planar: bool, planar: bool
) -> Callable[..., None]:
    """Shapes are constants and indices unsigned, which is what lets the loops be vectorised.

    Each image goes, mirrored or not, onto a black canvas that stays in the cache, and from there
    to its place. Both layouts are planes of lines: one plane of whole pixels, or one a channel.
    """
    planes, pixel = (channels, 1) if planar else (1, channels)
    x_stride, channel_stride = (1, height * width) if from_planar else (channels, 1)
    line, canvas_line, canvas_height = (
        width * pixel,
        (width + 2 * padding) * pixel,
        height + 2 * padding,
    )

    def kernel(
        images: Array, draws: Array, flip: bool, scale: Array, shift: Array, out: Array
    ) -> None:
        scales, shifts = np.empty(planes * line, np.float32), np.empty(planes * line, np.float32)
        for at in range(planes * line):
            channel = (at // line + at % pixel) % len(scale)
            scales[at], shifts[at] = scale[channel], shift[channel]
        canvas = np.zeros(planes * canvas_height * canvas_line, np.uint8)

        for row in range(len(draws)):
            top, left = (
                int(draws[row, 0] * (2 * padding + 1)),
                int(draws[row, 1] * (2 * padding + 1)),
            )
            mirror = flip and draws[row, 2] < 0.5
            if mirror:
                left = 2 * padding - left
            for plane in range(planes):
                for y in range(height):
                    source = (
                        row * channels * height * width
                        + plane * channel_stride
                        + y * width * x_stride
                    )
                    target = (plane * canvas_height + y + padding) * canvas_line + padding * pixel
                    if mirror:
                        for x in range(width):
                            for c in range(pixel):
                                at = source + (width - 1 - x) * x_stride + c * channel_stride
                                canvas[np.uint64(target + x * pixel + c)] = images[np.uint64(at)]
                    else:
                        for x in range(width):
                            for c in range(pixel):
                                at = source + x * x_stride + c * channel_stride
                                canvas[np.uint64(target + x * pixel + c)] = images[np.uint64(at)]
                for y in range(height):
                    source = (plane * canvas_height + y + top) * canvas_line + left * pixel
                    target = ((row * planes + plane) * height + y) * line
                    for x in range(line):
                        factor = np.uint64(plane * line + x)
                        value = canvas[np.uint64(source + x)] * scales[factor] + shifts[factor]
                        out[np.uint64(target + x)] = value

    compiled = numba.njit(nogil=True)(kernel)
    with contextlib.suppress(RuntimeError):  # there is no folder that can be written to
        compiled.enable_caching()  # else each new worker would compile it again
    return compiled  # type: ignore[no-any-return]
