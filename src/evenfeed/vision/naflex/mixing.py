"""Mixup, CutMix and label smoothing for images of several sizes, by timm's `NaFlexMixup`."""

import copy
from typing import Any

import torch
from timm.data.mixup import mixup_target
from timm.data.naflex_mixup import NaFlexMixup

from evenfeed.errors import ConfigError
from evenfeed.vision.gpu.crops import Crops
from evenfeed.vision.gpu.timm_mixing import stand_ins
from evenfeed.vision.mixing import Mixing


def choose_mixup(mixing: Mixing | None, given: object, *, on_gpu: bool) -> NaFlexMixup | None:
    """The caller's own, or one with the settings of `mixing`."""
    if given is not None and (mixing is not None or not isinstance(given, NaFlexMixup)):
        raise ConfigError(
            f"mixup_fn={given!r:.100} must be a NaFlexMixup of timm's, and comes in place of "
            "mixup_alpha, cutmix_alpha and label_smoothing. Pass either it or those."
        )
    if on_gpu and given is not None and type(given) is not NaFlexMixup:
        raise ConfigError(
            'decode="gpu" takes no subclass of NaFlexMixup as mixup_fn, since workers have no '
            'pixels to give it. Pass timm\'s own class, or decode="cpu".'
        )
    if mixing is None:
        return given
    return NaFlexMixup(
        num_classes=mixing.num_classes,
        mixup_alpha=mixing.mixup_alpha,
        cutmix_alpha=mixing.cutmix_alpha,
        switch_prob=mixing.switch_prob,
        prob=mixing.prob,
        label_smoothing=mixing.label_smoothing,
        mixup_off_epoch=mixing.off_epoch,
    )


def mix(
    mixup: NaFlexMixup, images: Any, targets: torch.Tensor, count: int, epoch: int
) -> tuple[Any, torch.Tensor]:
    """Mix the first `count` of a list of `Pixels`, or of `Crops`, and make all the targets soft."""
    mixup = copy.copy(mixup)  # Threads may be in different epochs.
    mixup.set_epoch(epoch)
    soft = mixup_target(
        targets, mixup.num_classes, smoothing=mixup.smoothing, multi_label=mixup.multi_label
    )
    if count < 2 or not (mixup.mixup_enabled and (mixup.mixup_alpha or mixup.cutmix_alpha)):
        return images, soft
    if isinstance(images, Crops):
        _, mixed_targets = mixup(stand_ins(images)[:count], targets[:count])
        soft[:count] = torch.stack(list(mixed_targets))
        return images, soft
    tensors = [torch.from_numpy(image).permute(2, 0, 1) for image in images[:count]]
    mixed, mixed_targets = mixup(tensors, targets[:count])
    soft[:count] = torch.stack(list(mixed_targets))
    arrays = [image.permute(1, 2, 0).contiguous().numpy() for image in mixed]
    return arrays + images[count:], soft
