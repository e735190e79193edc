"""The usual augmentation of small images, for a whole batch at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.context import batch_context
from evenfeed.plan.seeds import Label
from evenfeed.step import Step, record_of
from evenfeed.util import checks
from evenfeed.util.arrays import Array
from evenfeed.util.tree import like
from evenfeed.vision.compiling import compiled

Layout = Literal["NHWC", "NCHW"]


class CropFlipNormalize:
    """A `batch_transform` that pads uint8 images with black, crops, flips and normalises them.

    Each image's crop and flip depend on the seed, the epoch and its id alone. For evaluation,
    pass `padding=0, flip=False`.

    Args:
        mean: For each channel, or for all, on a scale from 0 to 1.
        std: The standard deviation, in the same form.
        padding: Pixels added on each side, before a random crop back to the image's size.
        flip: Mirror half of the images from left to right.
        layout: The order of axes in the float32 result.
        input_layout: The order of axes in the batch. `[rows, height, width]` has one channel.
        key: Where a dict or tuple has the images, if it has several uint8 arrays.

    Examples:
        >>> import evenfeed.vision, numpy
        >>> images = numpy.zeros((8, 32, 32, 3), "uint8")
        >>> augment = evenfeed.vision.CropFlipNormalize(0.5, 0.25, layout="NCHW")
        >>> (batch,) = evenfeed.Loader(images, batch_size=8, batch_transform=augment)
        >>> batch.shape, batch.dtype
        ((8, 3, 32, 32), dtype('float32'))
    """

    def __init__(
        self,
        mean: Sequence[float] | float,
        std: Sequence[float] | float,
        *,
        padding: int = 4,
        flip: bool = True,
        layout: Layout = "NHWC",
        input_layout: Layout = "NHWC",
        key: str | int | None = None,
    ) -> None:
        self._scale, self._shift = _scale_and_shift(mean, std)
        self._padding = checks.integer("padding", padding, 0)
        self._flip = checks.flag("flip", flip)
        self._planar = checks.one_of("layout", layout, ("NHWC", "NCHW")) == "NCHW"
        self._from_planar = checks.one_of("input_layout", input_layout, ("NHWC", "NCHW")) == "NCHW"
        self._key = key

    def __call__(self, batch: Any, step: Step) -> Any:
        if not isinstance(step, Step):
            raise ConfigError(
                "CropFlipNormalize works on whole batches. Pass it as batch_transform."
            )
        if not isinstance(batch, Mapping | tuple | list):
            return self._apply(batch, step)
        parts = dict(batch.items() if isinstance(batch, Mapping) else enumerate(batch))
        keys = [key for key in parts if _are_images(parts[key]) and self._key in (None, key)]
        if len(keys) != 1:
            raise ConfigError(
                f"CropFlipNormalize(key={self._key!r}) found {len(keys)} uint8 arrays of images "
                f"among {list(parts)}. Pass the images as they were decoded, and their key."
            )
        parts[keys[0]] = self._apply(parts[keys[0]], step)
        return parts if isinstance(batch, Mapping) else like(batch, list(parts.values()))

    def _apply(self, given: Any, step: Step) -> Any:
        if not _are_images(given):
            raise ConfigError(
                "CropFlipNormalize takes uint8 images of three or four axes, rows included. Pass "
                "them as they were decoded, with no ToTensor or scaling."
            )
        images = np.ascontiguousarray(given)
        if images.ndim == 3:
            images = np.expand_dims(images, 1 if self._from_planar else 3)
        channels_last = np.moveaxis(images, 1, 3) if self._from_planar else images
        rows, height, width, channels = channels_last.shape
        if len(self._scale) not in (1, channels) or channels > max(min(height, width), 4):
            raise ConfigError(
                f"Images of shape {given.shape[1:]} would have {channels} channels, and mean and "
                f"std are for {len(self._scale)}. Check those, and input_layout."
            )
        draws = record_of(step).random(3, Label.CROP_FLIP)
        if len(draws) != rows:
            raise ConfigError(f"There are {rows} images for {len(draws)} rows. Give one for each.")

        _, backend, allocate, _ = batch_context.get()
        shape = (channels, height, width) if self._planar else (height, width, channels)
        out = allocate((rows, *shape), np.dtype(np.float32))
        kernel = _compile_kernel(
            height, width, channels, self._padding, self._from_planar, self._planar
        )
        kernel(images.reshape(-1), draws, self._flip, self._scale, self._shift, out.reshape(-1))
        return backend.adopt(out)


def _are_images(value: Any) -> bool:
    return getattr(value, "ndim", 0) in (3, 4) and np.asarray(value).dtype == np.uint8


def _scale_and_shift(mean: Any, std: Any) -> tuple[Array, Array]:
    """Check the statistics. A normalised value is `byte * scale + shift`."""
    try:
        means = np.asarray(mean, float).reshape(-1)
        stds = np.asarray(std, float).reshape(-1)
        means, stds = np.broadcast_arrays(means, stds)
        valid = bool(means.size and ((abs(means) <= 1) & (stds > 0) & (stds <= 1)).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ConfigError(
            "mean and std must each have one number, or one a channel, on a scale from 0 to 1, "
            f"not {mean!r} and {std!r}. Divide byte values by 255."
        )
    return (1 / (255 * stds)).astype(np.float32), (-means / stds).astype(np.float32)


@cache
def _compile_kernel(
    height: int, width: int, channels: int, padding: int, from_planar: bool, planar: bool
) -> Callable[..., None]:
    """Compile for one shape. Constant strides and unsigned indices keep the inner loop fast."""
    area = height * width
    in_stride, in_plane = (1, area) if from_planar else (channels, 1)
    out_stride, out_plane = (1, area) if planar else (channels, 1)

    def kernel(
        images: Array, draws: Array, flip: bool, scale: Array, shift: Array, out: Array
    ) -> None:
        lookup = np.empty(channels * 256, np.float32)  # Each channel has one entry per byte value.
        for index in range(channels * 256):
            channel = index // 256 % len(scale)
            lookup[index] = index % 256 * scale[channel] + shift[channel]

        for row in range(len(draws)):
            top = int(draws[row, 0] * (2 * padding + 1)) - padding
            left = int(draws[row, 1] * (2 * padding + 1)) - padding
            # From `start` up to `stop`, column x shows the image's column `first + x * direction`.
            if flip and draws[row, 2] < 0.5:
                first = left + width - 1
                direction = -1
            else:
                first = left
                direction = 1
            margin = -direction * left
            for y in range(height):
                inside = 0 <= y + top < height
                start = min(max(margin, 0), width) if inside else width
                stop = max(min(width + margin, width), start)
                source = row * area * channels + ((y + top) * width + first) * in_stride
                target = row * area * channels + y * width * out_stride
                for x in range(start):
                    for channel in range(channels):
                        offset = target + x * out_stride + channel * out_plane
                        out[np.uint64(offset)] = lookup[channel * 256]
                for x in range(start, stop):
                    for channel in range(channels):
                        offset = source + x * direction * in_stride + channel * in_plane
                        byte = images[np.uint64(offset)]
                        offset = target + x * out_stride + channel * out_plane
                        out[np.uint64(offset)] = lookup[np.uint64(channel * 256 + byte)]
                for x in range(stop, width):
                    for channel in range(channels):
                        offset = target + x * out_stride + channel * out_plane
                        out[np.uint64(offset)] = lookup[channel * 256]

    return compiled(kernel)
