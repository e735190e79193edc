"""Mixup, CutMix and label smoothing, by timm's `NaFlexMixup`."""

from dataclasses import dataclass

import numpy as np
import torch
from timm.data.naflex_mixup import NaFlexMixup

from evenfeed.errors import ConfigError
from evenfeed.vision.naflex.decoding import Pixels


@dataclass(frozen=True)
class Mixing:
    num_classes: int
    mixup_alpha: float
    cutmix_alpha: float
    prob: float
    off_epoch: int
    label_smoothing: float

    def check(self, target: object) -> None:
        number = np.asarray(target)
        if number.ndim or number.dtype.kind not in "iu" or not 0 <= number < self.num_classes:
            raise ConfigError(
                f"The target {target!r} is not a class number below num_classes="
                f"{self.num_classes}, which mixing and label smoothing need. Correct one of them."
            )

    def apply(
        self, images: list[Pixels], targets: torch.Tensor, real: int, epoch: int
    ) -> tuple[list[Pixels], torch.Tensor]:
        """Mix only the first `real` rows. Filler mixed into a real row would affect the loss."""
        enabled = (self.mixup_alpha or self.cutmix_alpha) and not 0 < self.off_epoch <= epoch
        count = real if enabled else 0
        mixed, mixed_targets = self._run(images[:count], targets[:count], enabled=True)
        plain, plain_targets = self._run(images[count:], targets[count:], enabled=False)
        return mixed + plain, torch.stack(mixed_targets + plain_targets)

    def _run(
        self, images: list[Pixels], targets: torch.Tensor, *, enabled: bool
    ) -> tuple[list[Pixels], list[torch.Tensor]]:
        if not images:
            return [], []
        mix = NaFlexMixup(  # Each call needs its own, because threads may be in different epochs.
            num_classes=self.num_classes,
            mixup_alpha=self.mixup_alpha,
            cutmix_alpha=self.cutmix_alpha,
            prob=self.prob,
            label_smoothing=self.label_smoothing,
        )
        mix.mixup_enabled = enabled
        mixed, soft = mix([torch.from_numpy(image).permute(2, 0, 1) for image in images], targets)
        return [image.permute(1, 2, 0).contiguous().numpy() for image in mixed], list(soft)
