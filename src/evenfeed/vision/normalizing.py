"""Turns a batch's bytes into normalised floats, on the device that has them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from evenfeed.engine.buffers import Buffers
from evenfeed.errors import ConfigError
from evenfeed.util.recent import Recent
from evenfeed.vision import arguments

_CACHE_FLOATS = 1 << 17  # This many floats per thread stay in the CPU cache between two operations.
_CONSTANTS_KEPT = 64


class Normalizer:
    """Computes `(byte / 255 - mean) / std` in float32, and rounds the result to `dtype`."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], channels: int, dtype: torch.dtype
    ) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"img_dtype must be a float type of PyTorch's, not {dtype!r}.")
        means = np.array(_per_channel("mean", mean, channels, -math.inf))
        stds = np.array(_per_channel("std", std, channels, 0))
        if means.max() > 1 or not stds.all():
            raise ConfigError(
                f"mean={mean} and std={std} must be for pixels from 0 to 1, with std above 0. "
                "Divide values that are for 0 to 255 by 255."
            )
        self.channels = channels
        self._dtype = dtype
        self._scale_shift = np.stack([1 / (255 * stds), -means / stds]).astype(np.float32)
        self._constants: Recent[torch.Tensor] = Recent(_CONSTANTS_KEPT)
        self._buffers = Buffers(None)

    def planar(self, pixels: torch.Tensor) -> torch.Tensor:
        """For the shape `[rows, channels, pixels]`."""
        return self._apply(pixels, (self.channels, 1))

    def interleaved(self, pixels: torch.Tensor) -> torch.Tensor:
        """For the shape `[rows, pixels * channels]`."""
        # The constants are as wide as a row, because broadcasting over 3 is not vectorised.
        return self._apply(pixels, pixels.shape[1:])

    def _apply(self, pixels: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        def tile() -> torch.Tensor:
            tiled = np.tile(self._scale_shift, math.prod(shape) // self.channels)
            return torch.from_numpy(tiled).view(2, *shape).to(pixels.device)

        scale, shift = self._constants.recall((pixels.device, shape), tile)
        if not pixels.is_cpu:
            return torch.addcmul(shift, pixels, scale).to(self._dtype)
        # Buffers are reused, because page faults would cost more than the arithmetic.
        out = torch.from_numpy(self._buffers.allocate(tuple(pixels.shape), np.dtype(np.float32)))
        rows = max(_CACHE_FLOATS * torch.get_num_threads() // math.prod(pixels.shape[1:]), 1)
        for source, part in zip(torch.split(pixels, rows), torch.split(out, rows), strict=True):
            part.copy_(source).mul_(scale).add_(shift)
        return out.to(self._dtype)


def _per_channel(name: str, values: Any, channels: int, minimum: float) -> list[float]:
    """Like timm, this averages three values for a grey image, and repeats a single one."""
    count = 1 if len(arguments.as_list(values)) == 1 else 3
    numbers = arguments.number_list(name, values, count, minimum)
    return numbers if count == channels else [sum(numbers) / count] * channels
