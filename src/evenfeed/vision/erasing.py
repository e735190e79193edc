"""Random erasing. Rectangles are chosen for each row alone, and filled after normalising.

timm's classes draw from the global generators a batch at a time, so a row's noise would depend on
the rows before it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from evenfeed.util import checks
from evenfeed.vision import arguments
from evenfeed.vision.boxes import Box, Size, random_box, relative_ratio

Mode = Literal["const", "rand", "pixel"]

_AREA = (0.02, 1 / 3)
_ASPECT = (0.3, 1 / 0.3)


class Hole(NamedTuple):
    """A box to erase in an image's grid of pixels or patches, and the seed of its noise."""

    grid: Size
    box: Box
    seed: int


@dataclass
class Erasing:
    """With `shares_area`, several holes are together as large as a single one would be."""

    prob: float
    mode: Mode
    count: int
    shares_area: bool

    def __post_init__(self) -> None:
        self.prob = arguments.number("re_prob", self.prob, 0, 1)
        self.mode = checks.one_of("re_mode", self.mode, ("const", "rand", "pixel"))
        self.count = checks.integer("re_count", self.count, 1)

    def choose(self, rng: np.random.Generator, grid: Size) -> list[Hole]:
        """The holes of an image that has been picked for erasing."""
        count = int(rng.integers(1, self.count, endpoint=True))
        area = (_AREA[0] / count, _AREA[1] / count) if self.shares_area else _AREA
        boxes = [random_box(rng, *grid, area, relative_ratio(_ASPECT, *grid)) for _ in range(count)]
        return [Hole(grid, box, int(rng.integers(2**63))) for box in boxes if box]

    def fill(self, image: torch.Tensor, hole: Hole) -> None:
        """The image's first two axes are those of the grid, and its last has the channels."""
        top, left, height, width = hole.box
        region = image[top : top + height, left : left + width]
        if self.mode == "const":
            region.zero_()
            return
        shape = region.shape if self.mode == "pixel" else region.shape[-1:]
        generator = torch.Generator(image.device).manual_seed(hole.seed)
        region.copy_(torch.randn(shape, generator=generator, device=image.device))
