"""timm mixes pixels, which workers do not have here. So they make its draws into `Blend`s."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from timm.data.mixup import cutmix_bbox_and_lam, mixup_target

from evenfeed.errors import ConfigError
from evenfeed.vision.boxes import Box
from evenfeed.vision.gpu.crops import Crop, Crops, collate_crops
from evenfeed.vision.mixing import Blend


@dataclass(frozen=True)
class StandIn:
    """Takes an image's place in `NaFlexMixup`, and notes what that does to it.

    It has only the operations that timm uses, so that any other is an error.
    """

    row: int
    box: Box
    blends: list[Blend]
    kept: float = 0.0

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.box.height, self.box.width

    def clone(self) -> "StandIn":
        return self

    def __getitem__(self, key: tuple[slice, slice, slice]) -> "StandIn":
        _, rows, columns = key
        box = Box(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)
        return replace(self, box=box)

    def mul(self, kept: float) -> "StandIn":
        return replace(self, kept=kept)

    def add_(self, other: "StandIn", alpha: float) -> "StandIn":
        assert alpha == 1 - self.kept
        return replace(other, kept=self.kept)

    def __setitem__(self, key: tuple[slice, slice, slice], other: "StandIn") -> None:
        self.blends.append(Blend(self.row, self[key].box, other.row, other.box, other.kept))


def stand_ins(batch: Crops) -> list[StandIn]:
    boxes = (Box(0, 0, *crop.size) for crop in batch.crops)
    return [StandIn(row, box, batch.blends) for row, box in enumerate(boxes)]


def collate_and_mix(mixup: Any, samples: list[tuple[Crop, Any]]) -> tuple[Crops, torch.Tensor]:
    """Do what calling a `FastCollateMixup` does, with the same draws in the same order."""
    count = len(samples)
    if count % 2:
        raise ConfigError(f"timm's FastCollateMixup needs an even number of rows, not {count}.")
    batch, targets = collate_crops(samples)
    size = batch.crops[0].size
    rows = list(range(count // 2 if mixup.mode == "half" else count))
    # The rows of one group share their draws.
    if mixup.mode == "pair":
        groups = [[row, count - 1 - row] for row in range(count // 2)]
        draws = list(zip(*mixup._params_per_elem(len(groups)), strict=True))  # noqa: SLF001
    elif mixup.mode in ("elem", "half"):
        groups = [[row] for row in rows]
        draws = list(zip(*mixup._params_per_elem(len(groups)), strict=True))  # noqa: SLF001
    else:
        groups = [rows]
        draws = [mixup._params_per_batch()]  # noqa: SLF001

    shares = np.ones((count, 1), np.float32)
    for group, (share, cuts) in zip(groups, draws, strict=True):
        if share == 1:
            continue
        box = Box(0, 0, *size)
        kept = float(share)
        if cuts:
            edges, share = cutmix_bbox_and_lam(size, share, mixup.cutmix_minmax, mixup.correct_lam)
            top, bottom, left, right = map(int, edges)
            box = Box(top, left, bottom - top, right - left)
            kept = 0.0
        shares[group] = share
        batch.blends += [Blend(row, box, count - 1 - row, box, kept) for row in group]
    options = (mixup.label_smoothing, mixup.multi_label)
    soft = mixup_target(targets, mixup.num_classes, torch.from_numpy(shares), *options)
    return batch[rows], soft[rows]
