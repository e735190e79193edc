"""What workers send to the device: a file and its box, or pixels that they have cropped."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenfeed.fetch.context import Context, batch_context
from evenfeed.vision.boxes import Size, Span
from evenfeed.vision.cropping import Cut, ResizedCrop
from evenfeed.vision.decoding import Picture
from evenfeed.vision.mixing import Blend
from evenfeed.vision.resizing import Filter


class Crop(NamedTuple):
    """An image that is still to be made. `data` is a JPEG's bytes, or else `Pixels`."""

    data: NDArray[np.uint8]
    rows: Span
    columns: Span
    size: Size
    filter: Filter = "bilinear"
    is_transposed: bool = False

    @property
    def is_file(self) -> bool:
        return self.data.ndim == 1


def defer(picture: Picture, cut: Cut) -> Crop:
    """Leave the work to the device, if it can decode the picture."""
    data = picture.plain_jpeg()
    if data is None:
        pixels = np.require(picture.resized(*cut), requirements=["C", "W"])
        return Crop(pixels, Span(0, cut.size[0]), Span(0, cut.size[1]), cut.size)
    rows, columns = picture.unmirrored(cut.rows, cut.columns)
    return Crop(data, rows, columns, cut.size, cut.filter, picture.is_transposed)


class DeferredCrop(ResizedCrop):
    """Chooses the same boxes and flips, and gives a `Crop` in place of the pixels."""

    def _crop(self, picture: Picture, context: Context) -> Crop:
        return defer(picture, self._choose(picture, context))


class Crops:
    """A batch's images. It is no list or dataclass, so that transfers leave it on the host."""

    def __init__(self, crops: list[Crop]) -> None:
        self.crops = crops
        self.blends: list[Blend] = []
        self.rows = list(range(len(crops)))  # The batch holds these, once all are mixed.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, places: list[int]) -> "Crops":
        chosen = Crops(self.crops)
        chosen.blends = self.blends
        chosen.rows = [self.rows[place] for place in places]
        return chosen


def collate_crops(samples: list[tuple[Crop, Any]]) -> list[Any]:
    context = batch_context.get()
    targets = context.backend.collate([target for _, target in samples], context.allocate)
    return [Crops([crop for crop, _ in samples]), targets]
