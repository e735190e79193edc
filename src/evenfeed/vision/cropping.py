"""Makes a sample's pixels: decodes, crops, resizes, flips, and runs the caller's augmentation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.util import checks
from evenfeed.vision import arguments, boxes
from evenfeed.vision.boxes import Box, Range, Size, Span
from evenfeed.vision.decoding import Picture
from evenfeed.vision.resizing import Filter, Pixels, stop_opencv_threads
from evenfeed.vision.samples import has_target, image_and_target, map_image

Interpolation = Literal["bicubic", "bilinear", "random"]
CropMode = Literal["center", "squash"]
Augment = Callable[[Image.Image], Image.Image]

_FILTERS: tuple[Filter, Filter] = ("bilinear", "bicubic")
# A JPEG decoded directly at the target size is a little more blurred than one resized to it.
# Augmentation hides the difference, but a validation score should not depend on it. With this
# margin, even fine textures stay within half a level of Pillow's pixels on average.
_VALIDATION_MARGIN = 3


class Cut(NamedTuple):
    """What to make of a picture. These are the arguments of `Picture.resized`."""

    rows: Span
    columns: Span
    size: Size
    filter: Filter
    margin: float


@dataclass(kw_only=True)
class Cropper:
    """What all loaders of images do with a sample. Each chooses the box and the size itself."""

    interpolation: Interpolation
    channels: int
    scale: Range
    ratio: Range
    hflip: float
    vflip: float
    augment: Augment | None
    image_key: str | None
    target_key: str | None
    partial_decode: bool

    def __post_init__(self) -> None:
        checks.one_of("interpolation", self.interpolation, ("bicubic", "bilinear", "random"))
        checks.one_of("channels", checks.integer("channels", self.channels), (1, 3))
        checks.flag("partial_decode", self.partial_decode)
        checks.function("augment", self.augment)
        self.scale = arguments.number_range("scale", self.scale, 1)
        self.ratio = arguments.number_range("ratio", self.ratio)
        self.hflip = arguments.number("hflip", self.hflip, 0, 1)
        self.vflip = arguments.number("vflip", self.vflip, 0, 1)
        stop_opencv_threads()  # This must happen before any worker is forked.

    def open(self, sample: Any) -> tuple[Picture, Any]:
        """The sample's picture and its target."""
        image, target = image_and_target(sample, self.image_key, self.target_key)
        return self.picture(image), target

    def picture(self, image: Any) -> Picture:
        stop_opencv_threads()  # A spawned worker starts with the threads enabled.
        return Picture(image, self.channels, partial_decode=self.partial_decode)

    def plain(self, rows: Span, columns: Span, size: Size) -> Cut:
        filter = "bilinear" if self.interpolation == "random" else self.interpolation
        return Cut(rows, columns, size, filter, _VALIDATION_MARGIN)

    def augmented(self, box: Box, size: Size, rng: np.random.Generator) -> Cut:
        rows, columns = boxes.spans_of(box)
        if rng.random() < self.hflip:
            columns = columns.reversed()
        # Saved runs go on with the same draws only if options that are off take none.
        if self.vflip and rng.random() < self.vflip:
            rows = rows.reversed()
        filter = self.interpolation
        if filter == "random":
            filter = _FILTERS[int(rng.integers(2))]
        return Cut(rows, columns, size, filter, 1)

    def pixels(self, picture: Picture, cut: Cut, *, training: bool) -> Pixels:
        pixels = picture.resized(*cut)
        if self.augment is None or not training:
            return pixels
        return _apply_augment(self.augment, pixels)


def _apply_augment(augment: Augment, pixels: Pixels) -> Pixels:
    given = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    image = augment(given)
    if not isinstance(image, Image.Image) or image.size != given.size:
        raise ConfigError(
            f"augment got a PIL image of size {given.size} and must return one of that size, not "
            f"{image!r:.80}. Leave cropping, resizing and normalising to the loader."
        )
    return np.atleast_3d(np.array(image if image.mode == given.mode else image.convert(given.mode)))


class ResizedCrop:
    """A `transform` that decodes a sample's image, with ImageNet's usual crops.

    A pair, or a dict with a target, gives `(pixels, target)`. Any other dict gives a dict with the
    pixels in place of the image, and a bare image gives the pixels.

    The pixels are uint8, of shape `[height, width, channels]`. It needs neither PyTorch nor timm.

    Args:
        size: A square's side, or `(height, width)`.
        training: True gives a random resized crop and flips. False resizes the image until `size`
            is `crop_pct` of its shorter side, and crops the centre.
        crop_pct: The default resizes to 256 pixels for a crop of 224.
        crop_mode: `"squash"` resizes both sides so, whatever the image's aspect ratio is.
        interpolation: `"bilinear"` or `"bicubic"`, both with antialiasing. `"random"` takes either
            for each image in training, and is bilinear otherwise.
        channels: 3 for RGB, or 1 for grey.
        scale: The range of the random crop's share of the area.
        ratio: The range of its width over its height.
        hflip: The probability of mirroring from left to right, as `vflip` is from top to bottom.
        augment: Takes a PIL image after resizing, and returns one of that size, as
            `timm.data.rand_augment_transform("rand-m9", {})` does.
        image_key: Where a sample that is a dict has its image, if not under a usual name.
        target_key: The same for its target, whose usual names are label, labels, target and cls.
        partial_decode: Stop decoding below the crop in a JPEG that has been decoded whole before.
            The pixels and the errors are the same. False is slower, and keeps no record of files.

    Examples:
        >>> import evenfeed.vision, PIL.Image
        >>> samples = [(PIL.Image.new("RGB", (640, 480)), 7)]
        >>> loader = evenfeed.Loader(samples, 1, transform=evenfeed.vision.ResizedCrop(224))
        >>> [(pixels.shape, targets) for pixels, targets in loader]
        [((1, 224, 224, 3), array([7]))]
    """

    def __init__(
        self,
        size: int | tuple[int, int] = 224,
        *,
        training: bool = True,
        interpolation: Interpolation = "bilinear",
        channels: int = 3,
        crop_pct: float = 0.875,
        crop_mode: CropMode = "center",
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        hflip: float = 0.5,
        vflip: float = 0.0,
        augment: Augment | None = None,
        image_key: str | None = None,
        target_key: str | None = None,
        partial_decode: bool = True,
    ) -> None:
        self._size = arguments.size("size", size)
        self._training = checks.flag("training", training)
        self._crop_mode = checks.one_of("crop_mode", crop_mode, ("center", "squash"))
        share = arguments.number("crop_pct", crop_pct, 0.01, 1)
        # The small addend keeps a share such as 224 / 232 from giving 231.
        self._covered = [math.floor(side / share + 1e-6) for side in self._size]
        self._cropper = Cropper(
            interpolation=interpolation,
            channels=channels,
            scale=scale,
            ratio=ratio,
            hflip=hflip,
            vflip=vflip,
            augment=augment,
            image_key=image_key,
            target_key=target_key,
            partial_decode=partial_decode,
        )

    def __call__(self, sample: Any, context: Context) -> Any:
        cropper = self._cropper
        if has_target(sample, cropper.target_key):
            return self._with_target(sample, context)
        return map_image(
            lambda image: self._crop(cropper.picture(image), context), sample, cropper.image_key
        )

    def _with_target(self, sample: Any, context: Context) -> tuple[Any, Any]:
        picture, target = self._cropper.open(sample)
        return self._crop(picture, context), target

    def _crop(self, picture: Picture, context: Context) -> Any:
        cut = self._choose(picture, context)
        return self._cropper.pixels(picture, cut, training=self._training)

    def _choose(self, picture: Picture, context: Context) -> Cut:
        cropper = self._cropper
        image = picture.height, picture.width
        if not self._training:
            rows, columns = boxes.central_spans(image, self._resized(*image), self._size)
            return cropper.plain(rows, columns, self._size)

        ratio = boxes.relative_ratio(cropper.ratio, *image)
        box = boxes.random_box(context.rng, *image, cropper.scale, ratio)
        box = box or boxes.largest_box(*image, cropper.ratio)
        return cropper.augmented(box, self._size, context.rng)

    def _resized(self, height: int, width: int) -> Size:
        """The size from which the centre is cropped."""
        rows, columns = self._covered
        if self._crop_mode == "squash":
            return rows, columns
        # torchvision rounds down. It has only square sizes, and timm rounds others to the nearest.
        whole = math.floor if rows == columns else round
        resized_height = max(rows, whole(columns * height / width))
        resized_width = max(columns, whole(rows * width / height))
        return resized_height, resized_width
