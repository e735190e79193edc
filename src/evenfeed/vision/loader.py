"""`image_loader`: workers crop and mix bytes, and the batch's device makes floats of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from evenfeed.config import Config
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.handle import Handle
from evenfeed.plan.seeds import Label
from evenfeed.step import Step, record_of
from evenfeed.torch.arguments import is_iterable
from evenfeed.torch.transforming import chain
from evenfeed.util import checks
from evenfeed.vision import arguments
from evenfeed.vision.boxes import Size
from evenfeed.vision.cropping import Augment, CropMode, Interpolation, ResizedCrop
from evenfeed.vision.erasing import Erasing, Mode
from evenfeed.vision.gpu.choosing import Decode, DecodingLoader, choose_decoding
from evenfeed.vision.gpu.crops import Crop, Crops, DeferredCrop, collate_crops
from evenfeed.vision.mixing import Mixing, check_target, mix_in_place
from evenfeed.vision.normalizing import Normalizer
from evenfeed.vision.resizing import to_planes
from evenfeed.vision.samples import leave_encoded, transformed


def image_loader(
    dataset: Any,
    *,
    size: int | tuple[int, int] = 224,
    training: bool = True,
    interpolation: Interpolation = "bilinear",
    crop_pct: float = 0.875,
    crop_mode: CropMode = "center",
    channels: int = 3,
    mean: Sequence[float] = arguments.MEAN,
    std: Sequence[float] = arguments.STD,
    img_dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    hflip: float = 0.5,
    vflip: float = 0.0,
    augment: Augment | None = None,
    repeats: int = 1,
    mixup_alpha: float = 0.0,
    cutmix_alpha: float = 0.0,
    mixup_prob: float = 1.0,
    switch_prob: float = 0.5,
    mixup_off_epoch: int = 0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    re_prob: float = 0.0,
    re_mode: Mode = "const",
    re_count: int = 1,
    image_key: str | None = None,
    target_key: str | None = None,
    partial_decode: bool | None = None,
    decode: Decode = "cpu",
    **loader_options: Any,
) -> "ImageLoader":
    """Normalised `(images, targets)` of one size. `ResizedCrop` explains the crop's arguments.

    Args:
        dataset: Its samples are pairs `(image, target)` or dicts. An image is encoded bytes, a
            path, a PIL image or an array.
        training: False gives central crops in order, and ignores all augmentation.
        mean: For each channel, on a scale from 0 to 1. With one channel, they are averaged.
        std: The standard deviation, in the same form.
        img_dtype: The dtype of the images.
        channels_last: Use PyTorch's memory format of that name. The shape stays `[N, C, H, W]`.
        repeats: Each step holds this many differently augmented copies of each of its images. The
            epoch keeps its length, so it reads that many times fewer images.
        mixup_alpha: Above 0, it turns Mixup on. A batch's first row is paired with its last.
        cutmix_alpha: Above 0, it turns CutMix on.
        mixup_prob: The probability that a batch is mixed, if either alpha is above 0.
        switch_prob: With both alphas, the probability that a mixed batch takes CutMix.
        mixup_off_epoch: The first epoch without mixing. With 0, it never stops.
        label_smoothing: The share of each target that is spread over all classes.
        num_classes: Needed to mix or smooth, which makes targets float32 `[rows, num_classes]`.
        re_prob: The probability of erasing from 1 to `re_count` rectangles, which cover 2% to 33%
            of an image.
        re_mode: Fill them with zeros (`"const"`), a random colour (`"rand"`) or noise (`"pixel"`).
        partial_decode: None means True.
        decode: With `"gpu"`, workers send a JPEG and its box, and `device` decodes and crops it.
            It needs the `gpu-decode` extra, and takes no `augment` or `batch_transform`.
        loader_options: Those of `evenfeed.torch.DataLoader`. `shuffle` defaults to `training`.
    """
    arguments.refuse_foreign("image_loader", loader_options, dtype="Pass img_dtype")
    last = checks.function("batch_transform", loader_options.get("batch_transform"))
    decoding = choose_decoding(decode, channels, augment=augment, batch_transform=last)
    on_gpu = decoding.on_gpu
    crop_type = DeferredCrop if on_gpu else ResizedCrop
    crop = crop_type(
        size,
        training=training,
        interpolation=interpolation,
        channels=channels,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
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
    erasing = Erasing(re_prob, re_mode, re_count, shares_area=True)
    repeats = checks.integer("repeats", repeats, 1)
    if not training:
        mixing = None
        repeats = 1

    first = checks.function("transform", loader_options.get("transform"))
    loader_options["transform"] = MakeImage(first, crop, mixing)
    if on_gpu:
        loader_options["collate_fn"] = collate_crops
    if mixing is not None:
        loader_options["batch_transform"] = MixBatch(mixing, last)
    if not arguments.has_order(loader_options) and not is_iterable(dataset):
        loader_options["shuffle"] = training
    finish = FinishImages(
        Normalizer(mean, std, channels, img_dtype),
        erasing if training and erasing.prob else None,
        checks.flag("channels_last", channels_last),
        arguments.size("size", size) if on_gpu else None,
    )
    dataset = leave_encoded(dataset) if first is None else dataset
    return ImageLoader(dataset, finish, repeats, decoding=decoding, **loader_options)


class ImageLoader(DecodingLoader):
    """The `DataLoader` that `image_loader` returns. It normalises each batch on its device."""

    def __init__(self, dataset: Any, finish: "FinishImages", repeats: int, **rest: Any) -> None:
        self._finish = finish
        self._repeats = repeats
        super().__init__(dataset, **rest)

    def _set_up(self, dataset: Any, config: Config, data: Any) -> None:
        finish = chain(self._finish, config.device_transform)
        config = replace(config, device_transform=finish, repeats=self._repeats)
        super()._set_up(dataset, config, data)

    @property
    def mixup_enabled(self) -> bool:
        """As on timm's loaders, setting this switches a `collate_fn` that mixes."""
        own = Handle(self).config.batch_transform
        if isinstance(own, MixBatch):
            return own.mixing.is_on(Handle(self).current.cursor.epoch)
        return bool(getattr(self.collate_fn, "mixup_enabled", False))

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if not hasattr(self.collate_fn, "mixup_enabled"):
            raise ConfigError("This loader has no mixing collate_fn. Pass mixup_off_epoch instead.")
        self.collate_fn.mixup_enabled = enabled
        self.close()  # Workers that persist may have a copy of it.


@dataclass(frozen=True)
class MakeImage:
    """The loader's `transform`. It runs `first`, the caller's own transform, before its work."""

    first: Callable[[Any, Context], Any] | None
    crop: ResizedCrop
    mixing: Mixing | None

    def __call__(self, sample: Any, context: Context) -> tuple[Any, Any]:
        if self.first is not None:
            sample = transformed(self.first, sample, context)
        pixels, target = self.crop._with_target(sample, context)  # noqa: SLF001
        if self.mixing is not None:
            check_target(target, self.mixing.num_classes)
        return pixels if isinstance(pixels, Crop) else to_planes(pixels), target


@dataclass(frozen=True)
class MixBatch:
    """The loader's `batch_transform`. It runs `last`, the caller's own, after its work."""

    mixing: Mixing
    last: Callable[[Any, Step], Any] | None

    def __call__(self, batch: Any, step: Step) -> Any:
        images, targets = batch
        record = record_of(step)
        rng = None
        if self.mixing.is_on(step.epoch):
            rng = _generator(record.random(1, Label.MIXING)[0, 0])
        if isinstance(images, Crops):
            size = images.crops[0].size
            images.blends, soft = self.mixing.draw(size, targets.numpy(), record.real, rng)
        else:
            blends, soft = self.mixing.draw(images.shape[2:], targets.numpy(), record.real, rng)
            mix_in_place(images.numpy(), blends)
        batch = [images, torch.from_numpy(soft)]
        return batch if self.last is None else self.last(batch, step)


@dataclass(frozen=True)
class FinishImages:
    """Normalises and erases. It is the loader's `device_transform`, before the caller's own."""

    normalizer: Normalizer
    erasing: Erasing | None
    channels_last: bool
    decoded_size: Size | None  # If the device decodes, each image comes as a row of bytes.

    def __call__(self, batch: Any, step: Step) -> tuple[Any, ...]:
        pixels = batch[0] if isinstance(batch, tuple | list) and batch else None
        if self.decoded_size is not None:
            pixels = batch[0].unflatten(1, (*self.decoded_size, -1))
            pixels = pixels.permute(0, 3, 1, 2).contiguous()
        is_images = isinstance(pixels, torch.Tensor) and pixels.ndim == 4
        if pixels is None or not is_images or pixels.shape[1] != self.normalizer.channels:
            raise ConfigError(
                "batch_transform must return a tuple that begins with the images, of shape "
                "[rows, channels, height, width] and still to be normalised. Do more in your loop."
            )
        images = self.normalizer.planar(pixels.flatten(2)).view(pixels.shape)
        if self.erasing is not None:
            _erase(self.erasing, images, step)
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        return images, *batch[1:]


def _erase(erasing: Erasing, images: torch.Tensor, step: Step) -> None:
    # One of timm's ways to mix keeps only the first half of the rows.
    draws = record_of(step).random(2, Label.ERASING)[: len(images)]
    if len(draws) < len(images):
        raise ConfigError(
            f"With re_prob, a batch cannot grow from {len(draws)} rows to {len(images)}. Add rows "
            "in your loop, or pass repeats."
        )
    grids = images.permute(0, 2, 3, 1)
    for row in np.flatnonzero(draws[:, 0] < erasing.prob).tolist():
        for hole in erasing.choose(_generator(draws[row, 1]), (images.shape[2], images.shape[3])):
            erasing.fill(grids[row], hole)


def _generator(draw: float) -> np.random.Generator:
    """A generator that is seeded with all the bits of a uniform draw."""
    return np.random.default_rng(int(draw * 2**53))
