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
    """Shapes are constants and indices unsigned, so that the inner loop is loads and stores."""
    area = height * width
    from_pixel, from_channel = (1, area) if from_planar else (channels, 1)
    to_pixel, to_channel = (1, area) if planar else (channels, 1)

    def kernel(
        images: Array, draws: Array, flip: bool, scale: Array, shift: Array, out: Array
    ) -> None:
        values = np.empty(channels * 256, np.float32)  # of each byte, in each channel
        for at in range(channels * 256):
            channel = at // 256 % len(scale)
            values[at] = at % 256 * scale[channel] + shift[channel]

        for row in range(len(draws)):
            top = int(draws[row, 0] * (2 * padding + 1)) - padding
            left = int(draws[row, 1] * (2 * padding + 1)) - padding
            # Column x shows the image's column `first + x * way`, from `start` up to `stop`.
            if flip and draws[row, 2] < 0.5:
                first, way, margin = left + width - 1, -1, left
            else:
                first, way, margin = left, 1, -left
            for y in range(height):
                inside = 0 <= y + top < height
                start = min(max(margin, 0), width) if inside else width
                stop = max(min(width + margin, width), start)
                source = row * area * channels + ((y + top) * width + first) * from_pixel
                target = row * area * channels + y * width * to_pixel
                for x in range(start):
                    for c in range(channels):
                        out[np.uint64(target + x * to_pixel + c * to_channel)] = values[c * 256]
                for x in range(start, stop):
                    for c in range(channels):
                        byte = images[np.uint64(source + x * way * from_pixel + c * from_channel)]
                        value = values[np.uint64(c * 256 + byte)]
                        out[np.uint64(target + x * to_pixel + c * to_channel)] = value
                for x in range(stop, width):
                    for c in range(channels):
                        out[np.uint64(target + x * to_pixel + c * to_channel)] = values[c * 256]

    compiled = numba.njit(nogil=True)(kernel)
    with contextlib.suppress(RuntimeError):  # there is no folder that can be written to
        compiled.enable_caching()  # else each new worker would compile it again
    return compiled  # type: ignore[no-any-return]
