"""The work on one sample: from (image, target) to pixels that fill a grid of patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from timm.data.naflex_transforms import get_image_size_for_seq

from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.vision.naflex import resizing
from evenfeed.vision.naflex.decoding import Picture, Pixels
from evenfeed.vision.naflex.erasing import Erasing, Hole
from evenfeed.vision.naflex.mixing import Mixing
from evenfeed.vision.naflex.resizing import Box, Interpolation, Range

# A JPEG decoded at just the size wanted is a little softer than one shrunk to it. That is lost
# among augmentations, but a score should not depend on it.
_VALIDATION_MARGIN = 2


class Fitted(NamedTuple):
    pixels: Pixels
    target: Any
    holes: list[Hole]


@dataclass(frozen=True)
class Augmentation:
    scale: Range
    ratio: Range
    hflip: float
    augment: Callable[[Image.Image], Image.Image] | None
    mixing: Mixing | None
    erasing: Erasing | None


@dataclass(frozen=True)
class Fit:
    """The loader's `transform`."""

    first: Callable[[Any, Context], Any] | None  # the caller's own
    interpolation: Interpolation
    augmentation: Augmentation | None

    def __call__(self, sample: Any, context: Context) -> Fitted:
        resizing.stop_opencv_threads()  # a spawned worker starts with them
        image, target = _pair(sample if self.first is None else self.first(sample, context))
        picture, how = Picture(image), self.augmentation
        whole = Box(0, 0, picture.height, picture.width)
        if how is None:
            return Fitted(self._resized(picture, whole, context, _VALIDATION_MARGIN), target, [])

        rng = context.rng
        box = resizing.random_box(rng, picture.height, picture.width, how.scale, how.ratio)
        pixels = self._resized(picture, box or whole, context, 1)
        if rng.random() < how.hflip:
            pixels = resizing.mirror(pixels)
        if how.augment is not None:
            pixels = _augmented(how.augment, pixels)
        if how.mixing is not None:
            how.mixing.check(target)
        rows, columns = (side // context.spec.patch_size for side in pixels.shape[:2])
        holes = [] if how.erasing is None else how.erasing.choose(rng, rows, columns)
        return Fitted(pixels, target, holes)

    def _resized(self, picture: Picture, box: Box, context: Context, margin: float) -> Pixels:
        seq_len, patch_size = context.spec
        _, size = get_image_size_for_seq((box.height, box.width), patch_size, seq_len)
        pixels = resizing.cut_out(picture, box, size, margin)
        return resizing.resize(pixels, size, self.interpolation)


def _pair(sample: Any) -> tuple[Any, Any]:
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise ConfigError(
            f"A sample must be a pair (image, target), not this {type(sample).__name__}. Pass "
            "transform=lambda sample, context: (image, target) to make it one."
        )
    return sample[0], sample[1]


def _augmented(augment: Callable[[Image.Image], Image.Image], pixels: Pixels) -> Pixels:
    given = Image.fromarray(pixels)
    image = augment(given)
    if not isinstance(image, Image.Image) or image.size != given.size:
        raise ConfigError(
            f"augment got a PIL image of size {given.size} and must return one of that size, not "
            f"{image!r:.80}. Leave cropping, resizing and normalising to the loader."
        )
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
