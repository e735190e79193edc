"""`naflex_loader` checks its arguments and puts the stages together."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from timm.data.naflex_mixup import NaFlexMixup

from evenfeed.config import Config
from evenfeed.distributed.ranks import RankResolver
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.step import Step
from evenfeed.torch.mesh import data_parallel_ranks
from evenfeed.torch.transforming import chain
from evenfeed.util import checks
from evenfeed.vision import arguments
from evenfeed.vision.cropping import Augment, Cropper, Interpolation
from evenfeed.vision.erasing import Erasing, Mode
from evenfeed.vision.gpu.choosing import Decode, DecodingLoader, choose_decoding
from evenfeed.vision.mixing import Mixing
from evenfeed.vision.naflex.budget import Budget, PatchSize
from evenfeed.vision.naflex.fitting import Fit
from evenfeed.vision.naflex.mixing import choose_mixup
from evenfeed.vision.naflex.patches import FinishPatches, Patchify, transform_batch
from evenfeed.vision.normalizing import Normalizer
from evenfeed.vision.samples import leave_encoded

_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}
_SIZE_REMEDIES = dict.fromkeys(
    ("global_batch_size", "batching", "batch_sampler"),
    "Batch sizes follow from seq_lens, and global_max_tokens or batch_size",
)


class NaFlexLoader(DecodingLoader):
    """The `DataLoader` that `naflex_loader` returns. It normalises each batch on its device."""

    def __init__(self, dataset: Any, budget: Budget, finish: FinishPatches, **rest: Any) -> None:
        self._fewest = min(budget.rows.values())
        super().__init__(dataset, batching=budget, **rest)
        handle = Handle(self)
        own = handle.config.batch_transform
        wrapped = None if own is None else partial(transform_batch, own)
        # `finish` adds the mask to the inputs, so the workers must not.
        on_device = chain(finish, handle.config.device_transform)
        handle.configure(device_transform=on_device, mask_key=None, batch_transform=wrapped)

    def loss_factor(self, step: Step, mode: Literal["linear", "sqrt", "none"] = "linear") -> float:
        """What to multiply the step's mean loss by, so that larger steps count for more.

        "linear" gives `step.global_size` divided by the size of a full step of the longest
        length. "sqrt" gives the square root of that, and "none" gives 1.
        """
        power = _POWERS[checks.one_of("mode", mode, tuple(_POWERS))]
        return math.pow(step.global_size / self._fewest, power)

    @property
    def mixup_enabled(self) -> bool:
        """As on timm's loaders, setting this to False stops mixing and keeps the targets soft."""
        return self._patchify().mixup is not None and self._patchify().is_mixing

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self.collate_fn = replace(self._patchify(), is_mixing=bool(enabled))

    def _patchify(self) -> Patchify:
        assert isinstance(self.collate_fn, Patchify)
        return self.collate_fn


def naflex_loader(
    dataset: Any,
    *,
    seq_lens: Sequence[int],
    global_max_tokens: int | None = None,
    batch_size: int | None = None,
    patch_size: PatchSize = 16,
    training: bool = True,
    patch_size_choices: Sequence[PatchSize] | None = None,
    patch_size_choice_probs: Sequence[float] | None = None,
    patchify_channels_last: bool = True,
    batch_divisor: int = 8,
    interpolation: Interpolation = "bicubic",
    channels: int = 3,
    mean: Sequence[float] = arguments.MEAN,
    std: Sequence[float] = arguments.STD,
    img_dtype: torch.dtype = torch.float32,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    hflip: float = 0.5,
    vflip: float = 0.0,
    augment: Augment | None = None,
    mixup_alpha: float = 0.0,
    cutmix_alpha: float = 0.0,
    mixup_prob: float = 1.0,
    switch_prob: float = 0.5,
    mixup_off_epoch: int = 0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    mixup_fn: NaFlexMixup | None = None,
    re_prob: float = 0.0,
    re_mode: Mode = "const",
    re_count: int = 1,
    image_key: str | None = None,
    target_key: str | None = None,
    partial_decode: bool | None = None,
    decode: Decode = "cpu",
    **loader_options: Any,
) -> NaFlexLoader:
    """Normalised `(inputs, targets)` for timm's `NaFlexVit`. `image_loader` explains the rest.

    Args:
        seq_lens: Each step takes one, and its images are resized to at most that many patches.
        global_max_tokens: The most that rows times length may be in an update, over all ranks.
        batch_size: In its place, as in timm: one rank's batch has up to this many rows times the
            longest length of tokens.
        patch_size: A square's side, or `(height, width)`.
        training: False gives whole images, in order, at the longest length and `patch_size`.
        patch_size_choices: In training, each step takes one of these in place of `patch_size`. The
            model needs `enable_patch_interpolator=True`.
        patch_size_choice_probs: Their shares of the steps. Equal by default.
        patchify_channels_last: False puts the channels first within each patch.
        batch_divisor: Divides the rows of every full step, over all ranks. With `batch_size`, it
            divides those of each rank's batch, unless `batch_size` is smaller.
            `last_batch="pad"` keeps it in the partial step too.
        ratio: The range of the crop's aspect ratio, relative to the image's.
        mixup_fn: One of timm's, in place of the other arguments for mixing and smoothing. It can
            mix several labels for each image.
        re_prob: The probability of erasing from 1 to `re_count` rectangles of an image's patches.
    """
    arguments.refuse_foreign("naflex_loader", loader_options, **_SIZE_REMEDIES)
    last = loader_options.get("batch_transform")
    decoding = choose_decoding(decode, channels, augment=augment, batch_transform=last)
    on_gpu = decoding.on_gpu
    lengths = _check_lengths(seq_lens)
    one_size = {_check_patch_size("patch_size", patch_size): 1.0}
    choices = _patch_size_probs(patch_size_choices, patch_size_choice_probs)
    channels_last = checks.flag("patchify_channels_last", patchify_channels_last)
    cropper = Cropper(
        interpolation=interpolation,
        channels=channels,
        scale=scale,
        ratio=ratio,
        hflip=hflip,
        vflip=vflip,
        augment=augment,
        image_key=image_key,
        target_key=target_key,
        partial_decode=True if partial_decode is None else partial_decode,
    )
    mixing = Mixing(
        num_classes=num_classes,
        mixup_alpha=mixup_alpha,
        cutmix_alpha=cutmix_alpha,
        prob=mixup_prob,
        switch_prob=switch_prob,
        off_epoch=mixup_off_epoch,
        label_smoothing=label_smoothing,
    ).checked()
    mixup = choose_mixup(mixing, mixup_fn, on_gpu=on_gpu)
    erasing = Erasing(re_prob, re_mode, re_count, shares_area=False)
    if not checks.flag("training", training):
        lengths = [max(lengths)]
        choices = {}
        mixup = None

    divisor = checks.integer("batch_divisor", batch_divisor, 1)
    if (global_max_tokens is None) == (batch_size is None):
        raise ConfigError(
            "Pass exactly one of global_max_tokens (over all ranks) and batch_size (rows per rank "
            "and batch, at the longest length)."
        )
    if batch_size is None:
        tokens = checks.integer("global_max_tokens", global_max_tokens, 1)
        budget = Budget(lengths, tokens, divisor, choices or one_size)
    else:
        rows = checks.integer("batch_size", batch_size, 1)
        batches = _count_batches_of_step(loader_options)
        divisor = divisor if training and rows >= divisor else 1
        tokens = rows * max(lengths) * batches
        budget = Budget(lengths, tokens, divisor * batches, choices or one_size, batches)

    first = checks.function("transform", loader_options.get("transform"))
    classes = None if mixup is None or mixup.multi_label else mixup.num_classes
    loader_options["transform"] = Fit(first, cropper, training, erasing, classes, on_gpu)
    loader_options["collate_fn"] = Patchify(not choices, channels_last, mixup)
    if not arguments.has_order(loader_options):
        loader_options["shuffle"] = training
    normalizer = Normalizer(mean, std, channels, img_dtype)
    mask_key = _check_mask_key(loader_options.get("mask_key"))
    finish = FinishPatches(normalizer, channels_last, erasing, mask_key, not choices, on_gpu)
    dataset = leave_encoded(dataset) if first is None else dataset
    return NaFlexLoader(dataset, budget, finish, decoding=decoding, **loader_options)


def _count_batches_of_step(options: dict[str, Any]) -> int:
    """The ranks, as the loader is going to find them, times the micro-batches."""
    names = ("micro_batches", "distributed", "rank", "world_size")
    config = Config(batch_size=1, **{n: options[n] for n in names if n in options}).checked()
    ranks = config.ranks
    if options.get("mesh") is not None:
        ranks = data_parallel_ranks(options["mesh"])
    found = RankResolver().resolve(ranks, may_split=True).world_size
    world_size: int = getattr(options.get("sampler"), "num_replicas", found)
    return world_size * config.micro_batches


def _patch_size_probs(choices: Any, probs: Any) -> dict[PatchSize, float]:
    if choices is None:
        if probs is not None:
            raise ConfigError("patch_size_choice_probs needs patch_size_choices. Pass both.")
        return {}
    listed = arguments.as_list(choices)
    sizes = [_check_patch_size("Each of patch_size_choices", size) for size in listed]
    _require_different("patch_size_choices", sizes)
    given = [1] * len(sizes) if probs is None else probs
    shares = arguments.number_list("patch_size_choice_probs", given, len(sizes))
    if not any(shares):
        raise ConfigError("patch_size_choice_probs are all 0. Make one of them positive.")
    return dict(zip(sizes, shares, strict=True))


def _check_patch_size(name: str, value: Any) -> PatchSize:
    """A square is its side, so that a state resumes whichever way the size is given."""
    height, width = arguments.size(name, value)
    return height if height == width else (height, width)


def _check_lengths(values: Any) -> list[int]:
    lengths = [checks.integer("Each of seq_lens", value, 1) for value in arguments.as_list(values)]
    _require_different("seq_lens", lengths)
    return lengths


def _require_different(name: str, values: list[Any]) -> None:
    if not values or len(set(values)) < len(values):
        raise ConfigError(f"{name} must list one or more different integers, not {values!r:.100}.")


def _check_mask_key(key: Any) -> Any:
    if key in ("patches", "patch_coord", "patch_valid", "seq_len"):
        raise ConfigError(f"Batches already have a {key!r}. Choose another mask_key.")
    return key
