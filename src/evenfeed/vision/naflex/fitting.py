"""Decodes, crops and resizes one sample's image, so that it fills a grid of patches."""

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

# A JPEG decoded directly at the target size is a little more blurred than one resized to it.
# Augmentation hides the difference, but a validation score should not depend on it.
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
    """The loader's `transform`. It runs `first`, the caller's own transform, before its work."""

    first: Callable[[Any, Context], Any] | None
    interpolation: Interpolation
    augmentation: Augmentation | None

    def __call__(self, sample: Any, context: Context) -> Fitted:
        resizing.stop_opencv_threads()  # A spawned worker starts with the threads enabled.
        if self.first is not None:
            sample = self.first(sample, context)
        image, target = _as_pair(sample)
        picture = Picture(image)
        augmentation = self.augmentation
        whole = Box(0, 0, picture.height, picture.width)
        if augmentation is None:
            pixels = self._crop_and_resize(picture, whole, context, _VALIDATION_MARGIN)
            return Fitted(pixels, target, [])

        rng = context.rng
        box = resizing.random_box(
            rng, whole.height, whole.width, augmentation.scale, augmentation.ratio
        )
        pixels = self._crop_and_resize(picture, box or whole, context, 1)
        if rng.random() < augmentation.hflip:
            pixels = resizing.mirror(pixels)
        if augmentation.augment is not None:
            pixels = _apply_augment(augmentation.augment, pixels)
        if augmentation.mixing is not None:
            augmentation.mixing.check(target)
        if augmentation.erasing is None:
            return Fitted(pixels, target, [])
        rows, columns = (side // context.spec.patch_size for side in pixels.shape[:2])
        return Fitted(pixels, target, augmentation.erasing.choose(rng, rows, columns))

    def _crop_and_resize(
        self, picture: Picture, box: Box, context: Context, margin: float
    ) -> Pixels:
        seq_len, patch_size = context.spec
        _, size = get_image_size_for_seq((box.height, box.width), patch_size, seq_len)
        pixels = resizing.decode_crop(picture, box, size, margin)
        return resizing.resize(pixels, size, self.interpolation)


def _as_pair(sample: Any) -> tuple[Any, Any]:
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise ConfigError(
            f"A sample must be a pair (image, target), not this {type(sample).__name__}. Pass "
            "transform=lambda sample, context: (image, target) to make it one."
        )
    return sample[0], sample[1]


def _apply_augment(augment: Callable[[Image.Image], Image.Image], pixels: Pixels) -> Pixels:
    given = Image.fromarray(pixels)
    image = augment(given)
    if not isinstance(image, Image.Image) or image.size != given.size:
        raise ConfigError(
            f"augment got a PIL image of size {given.size} and must return one of that size, not "
            f"{image!r:.80}. Leave cropping, resizing and normalising to the loader."
        )
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
