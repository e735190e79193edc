"""Mixup, CutMix and label smoothing, for images of one size."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from evenfeed.errors import ConfigError
from evenfeed.util import checks
from evenfeed.util.arrays import Array
from evenfeed.vision import arguments
from evenfeed.vision.boxes import Box, Size


class Blend(NamedTuple):
    """A box of one row keeps the share `kept`, and takes the rest from a box of another."""

    row: int
    box: Box
    other: int
    other_box: Box
    kept: float


@dataclass(frozen=True)
class Mixing:
    """Row i is paired with the i-th row from the end, and all pairs are mixed alike."""

    num_classes: Any  # Once it is checked, this is an integer.
    mixup_alpha: float
    cutmix_alpha: float
    prob: float
    switch_prob: float
    off_epoch: int
    label_smoothing: float

    def checked(self) -> "Mixing | None":
        """A copy with plain Python values, or None if it leaves the targets as they are."""
        classes = self.num_classes
        mixing = Mixing(
            None if classes is None else checks.integer("num_classes", classes, 1),
            arguments.number("mixup_alpha", self.mixup_alpha),
            arguments.number("cutmix_alpha", self.cutmix_alpha),
            arguments.number("mixup_prob", self.prob, 0, 1),
            arguments.number("switch_prob", self.switch_prob, 0, 1),
            checks.integer("mixup_off_epoch", self.off_epoch, 0),
            arguments.number("label_smoothing", self.label_smoothing, 0, 1),
        )
        if not (mixing.mixup_alpha or mixing.cutmix_alpha or mixing.label_smoothing):
            return None
        if classes is None:
            raise ConfigError("Mixing and label smoothing make soft targets. Pass num_classes.")
        return mixing

    def is_on(self, epoch: int) -> bool:
        return bool(self.mixup_alpha or self.cutmix_alpha) and not 0 < self.off_epoch <= epoch

    def draw(
        self, size: Size, targets: Array, real: int, rng: np.random.Generator | None
    ) -> tuple[list[Blend], Array]:
        """Return how to mix the images, which is not at all if `rng` is None, and soft targets.

        Only the first `real` rows are mixed. Filler mixed into a real row would affect the loss.
        """
        smoothing = self.label_smoothing
        soft = np.full((len(targets), self.num_classes), smoothing / self.num_classes, np.float32)
        soft[np.arange(len(targets)), targets] += 1 - smoothing
        if rng is None or real < 2 or rng.random() >= self.prob:
            return [], soft
        has_both = self.mixup_alpha and self.cutmix_alpha
        cuts = rng.random() < self.switch_prob if has_both else self.cutmix_alpha
        if cuts:
            box = _cutmix_box(size, rng.beta(self.cutmix_alpha, self.cutmix_alpha), rng)
            kept_in_box = 0.0
            kept = 1 - box.height * box.width / math.prod(size)
        else:
            box = Box(0, 0, *size)
            kept = kept_in_box = rng.beta(self.mixup_alpha, self.mixup_alpha)
        soft[:real] = kept * soft[:real] + (1 - kept) * soft[:real][::-1]
        return [Blend(row, box, real - 1 - row, box, kept_in_box) for row in range(real)], soft


def mix_in_place(images: NDArray[np.uint8], blends: list[Blend]) -> None:
    """Carry out what `Mixing.draw` gave, which is alike for all pairs."""
    if not blends:
        return
    images = images[: len(blends)]
    if blends[0].kept:
        _mixup(images, blends[0].kept)
        return
    top, left, height, width = blends[0].box
    boxes = images[:, :, top : top + height, left : left + width]
    boxes[:] = boxes[::-1].copy()


def _mixup(images: NDArray[np.uint8], kept: float) -> None:
    rows = images.reshape(len(images), 1, -1)
    for first, second in zip(rows[: len(rows) // 2], rows[::-1], strict=False):
        mixed = cv2.addWeighted(first, kept, second, 1 - kept, 0)
        cv2.addWeighted(second, kept, first, 1 - kept, 0, second)
        first[:] = mixed


def _cutmix_box(size: Size, kept: float, rng: np.random.Generator) -> Box:
    """The box may be cut off by the edges."""
    edges = []
    for side in size:
        length = int(side * math.sqrt(1 - kept))
        start = int(rng.integers(side)) - length // 2
        edges += [max(start, 0), min(start + length, side)]
    top, bottom, left, right = edges
    return Box(top, left, bottom - top, right - left)


def check_target(target: object, num_classes: int) -> None:
    number = np.asarray(target)
    if number.ndim or number.dtype.kind not in "iu" or not 0 <= number < num_classes:
        raise ConfigError(
            f"The target {target!r} is not a class number below num_classes={num_classes}, which "
            "mixing and label smoothing need. Correct one of them."
        )
