"""The usual augmentation of small images, for a whole batch at once."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.fetch.collate import Array, like
from evenfeed.fetch.collating import collating
from evenfeed.fetch.framework import Framework
from evenfeed.plan.step import Step
from evenfeed.vision.crop_flip_kernel import compile_kernel

Layout = Literal["NHWC", "NCHW"]


class CropFlipNormalize:
    """A `batch_transform` that pads uint8 images with black, crops, flips and normalises them.

    Each image's crop and flip depend on the seed, the epoch and its id alone. For evaluation,
    pass `padding=0, flip=False`.

    Args:
        mean: For each channel, or for all, on a scale from 0 to 1.
        std: Likewise.
        padding: Pixels added on each side, before a random crop back to the image's size.
        flip: Mirror half of the images from left to right.
        layout: Of the float32 result.
        input_layout: Of the batch. `[rows, height, width]` is taken to have one channel.
        key: Where a dict or tuple has the images, if it has several uint8 arrays.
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
        self._scale, self._shift = _check_statistics(mean, std)
        self._padding, self._flip = (
            options.integer("padding", padding, 0),
            options.flag("flip", flip),
        )
        self._planar = options.one_of("layout", layout, ("NHWC", "NCHW")) == "NCHW"
        self._from_planar = options.one_of("input_layout", input_layout, ("NHWC", "NCHW")) == "NCHW"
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
        rows, height, width, channels = (
            np.moveaxis(images, 1, 3) if self._from_planar else images
        ).shape
        if len(self._scale) not in (1, channels) or channels > max(min(height, width), 4):
            raise ConfigError(
                f"Images of shape {given.shape[1:]} would have {channels} channels, and mean and "
                f"std are for {len(self._scale)}. Check those, and input_layout."
            )
        draws = step._random(3, "CropFlipNormalize")
        if len(draws) != rows:
            raise ConfigError(f"There are {rows} images for {len(draws)} rows. Give one for each.")

        _, framework, allocate = collating.get() or (None, Framework(), np.empty)
        shape = (channels, height, width) if self._planar else (height, width, channels)
        out = allocate((rows, *shape), np.dtype(np.float32))
        kernel = compile_kernel(
            height, width, channels, self._padding, self._from_planar, self._planar
        )
        kernel(images.reshape(-1), draws, self._flip, self._scale, self._shift, out.reshape(-1))
        return framework.adopt(out)


def _are_images(value: Any) -> bool:
    return getattr(value, "ndim", 0) in (3, 4) and np.asarray(value).dtype == np.uint8


def _check_statistics(mean: Any, std: Any) -> tuple[Array, Array]:
    """What to multiply a byte by, and what to add then."""
    try:
        means, stds = np.broadcast_arrays(*(np.asarray(x, float).reshape(-1) for x in (mean, std)))
        valid = bool(means.size and ((abs(means) <= 1) & (stds > 0) & (stds <= 1)).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ConfigError(
            "mean and std must each have one number, or one a channel, on a scale from 0 to 1, "
            f"not {mean!r} and {std!r}. Divide byte values by 255."
        )
    return (1 / (255 * stds)).astype(np.float32), (-means / stds).astype(np.float32)
