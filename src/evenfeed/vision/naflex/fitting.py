"""Decodes, crops and resizes one sample's image, so that it fills a grid of patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from timm.data.naflex_transforms import get_image_size_for_seq

from evenfeed.fetch.context import Context
from evenfeed.vision.boxes import Box, Size, random_box, spans_of
from evenfeed.vision.cropping import Cropper, Cut
from evenfeed.vision.decoding import Picture
from evenfeed.vision.erasing import Erasing, Hole
from evenfeed.vision.gpu.crops import defer
from evenfeed.vision.mixing import check_target
from evenfeed.vision.naflex.budget import Shape
from evenfeed.vision.samples import transformed


class Fitted(NamedTuple):
    image: Any  # It is `Pixels`, or a `Crop` if the device decodes.
    grid: Size
    target: Any
    holes: list[Hole]


@dataclass(frozen=True)
class Fit:
    """The loader's `transform`. It runs `first`, the caller's own transform, before its work."""

    first: Callable[[Any, Context], Any] | None
    cropper: Cropper
    training: bool
    erasing: Erasing
    num_classes: int | None  # If this is given, each target must be a class number.
    defers: bool

    def __call__(self, sample: Any, context: Context) -> Fitted:
        if self.first is not None:
            sample = transformed(self.first, sample, context)
        cropper = self.cropper
        picture, target = cropper.open(sample)
        whole = Box(0, 0, picture.height, picture.width)
        if not self.training:
            cut = cropper.plain(*spans_of(whole), _size_for(whole, context.spec))
            return Fitted(self._image(picture, cut), _grid_of(cut, context.spec), target, [])

        rng = context.rng
        box = random_box(rng, whole.height, whole.width, cropper.scale, cropper.ratio) or whole
        cut = cropper.augmented(box, _size_for(box, context.spec), rng)
        image = self._image(picture, cut)
        grid = _grid_of(cut, context.spec)
        if self.num_classes is not None:
            check_target(target, self.num_classes)
        if rng.random() >= self.erasing.prob:
            return Fitted(image, grid, target, [])
        return Fitted(image, grid, target, self.erasing.choose(rng, grid))

    def _image(self, picture: Picture, cut: Cut) -> Any:
        if self.defers:
            return defer(picture, cut)
        return self.cropper.pixels(picture, cut, training=self.training)


def _size_for(box: Box, shape: Shape) -> Size:
    _, (height, width) = get_image_size_for_seq((box.height, box.width), shape.sides, shape.seq_len)
    return height, width


def _grid_of(cut: Cut, shape: Shape) -> Size:
    return cut.size[0] // shape.sides[0], cut.size[1] // shape.sides[1]
