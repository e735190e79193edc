"""Random erasing of whole patches. The worker chooses them, and they are filled after normalising.

timm's class draws from the global generators a batch at a time, so a row's noise would depend on
the rows before it, and it reads each row's grid back from the device.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from evenfeed.vision.naflex.resizing import Box, random_box

Mode = Literal["const", "rand", "pixel"]

_AREA = (0.02, 1 / 3)
_ASPECT = (0.3, 1 / 0.3)


class Hole(NamedTuple):
    """A box to erase in an image's grid, both measured in patches, and the seed of its noise."""

    grid: tuple[int, int]
    box: Box
    seed: int


@dataclass(frozen=True)
class Erasing:
    prob: float
    mode: Mode
    count: int

    def choose(self, rng: np.random.Generator, rows: int, columns: int) -> list[Hole]:
        if rng.random() >= self.prob:
            return []
        ratio = (_ASPECT[0] * rows / columns, _ASPECT[1] * rows / columns)
        count = rng.integers(1, self.count, endpoint=True)
        boxes = [random_box(rng, rows, columns, _AREA, ratio) for _ in range(count)]
        return [Hole((rows, columns), box, int(rng.integers(2**63))) for box in boxes if box]

    def fill(self, patches: torch.Tensor, holes: list[list[Hole]]) -> None:
        device = patches.device
        generator = torch.Generator(device)
        for row, row_holes in enumerate(holes):
            for (rows, columns), (top, left, height, width), seed in row_holes:
                grid = patches[row, : rows * columns].view(rows, columns, -1, 3)
                region = grid[top : top + height, left : left + width]
                if self.mode == "const":
                    region.zero_()
                else:
                    shape = region.shape if self.mode == "pixel" else (3,)
                    generator.manual_seed(seed)
                    region.copy_(torch.randn(shape, generator=generator, device=device))
