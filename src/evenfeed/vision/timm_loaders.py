"""timm's `create_loader` and `create_naflex_loader`, so that a port changes only an import."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import timm.data
import torch
from timm.data.transforms_factory import transforms_imagenet_train
from torch.utils.data import DistributedSampler
from torchvision.datasets import ImageFolder

from evenfeed.distributed.ranks import process_ranks
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import batch_context
from evenfeed.handle import Handle
from evenfeed.step import record_of
from evenfeed.torch.arguments import is_iterable
from evenfeed.vision import arguments
from evenfeed.vision.gpu.crops import Crop
from evenfeed.vision.gpu.timm_mixing import collate_and_mix
from evenfeed.vision.loader import ImageLoader, image_loader
from evenfeed.vision.naflex.loader import NaFlexLoader, naflex_loader

# These mean the same in timm and here. None stands for the default.
_ALIKE = (
    "batch_size",
    "interpolation",
    "mean",
    "std",
    "scale",
    "ratio",
    "hflip",
    "vflip",
    "re_prob",
    "re_mode",
    "re_count",
    "num_workers",
    "persistent_workers",
)
_TURN_ON_COLOUR = ("color_jitter", "grayscale_prob", "gaussian_blur_prob", "auto_augment")
_COLOUR = (*_TURN_ON_COLOUR, "color_jitter_prob", "interpolation", "mean")
_NO_AUGMENTATION = {"hflip": 0, "vflip": 0, "re_prob": 0, "augment": None}
_COLLATE_ON_GPU = (type(None), timm.data.FastCollateMixup)
# For each of these, only the listed values have an equivalent here.
_LIMITED: dict[str, tuple[Any, ...]] = {
    "re_split": (False,),
    "num_aug_splits": (0,),
    "train_crop_mode": (None, "rrc"),
    "crop_mode": (None, "center", "squash"),
    "crop_border_pixels": (None, 0),
    "tf_preprocessing": (False,),
    "input_size_choices": (None,),
}


def create_loader(*positional: Any, **named: Any) -> ImageLoader:
    """`image_loader` with timm's arguments. Any others are passed on to it."""
    given, passed_on = _bind(timm.data.create_loader, positional, named)
    _refuse_others(given, _LIMITED)
    if not given.use_prefetcher:
        # The function would expect normalised images, and workers have only bytes.
        _refuse_others(given, {"collate_fn": (None,)})
    if passed_on.get("decode") == "gpu" and type(given.collate_fn) not in _COLLATE_ON_GPU:
        raise ConfigError(
            'decode="gpu" takes no collate_fn but timm\'s own FastCollateMixup, since workers have '
            'no pixels to give it. Do that work in a device_transform, or pass decode="cpu".'
        )
    *channels, height, width = _as_shape(given.input_size)
    options = _shared_options(given, (height, width))
    options["size"] = (height, width)
    options["channels"] = channels[0] if channels else len(given.mean)
    options["drop_last"] = given.is_training
    options["repeats"] = _as_count(given.num_aug_repeats)
    options["crop_pct"] = given.crop_pct or timm.data.DEFAULT_CROP_PCT
    options["crop_mode"] = given.crop_mode or "center"
    if given.fp16:
        options["img_dtype"] = torch.float16
    if given.is_training and given.no_aug:
        _refuse_others(given, {"num_aug_repeats": (0,)})
        # timm keeps the aspect ratio only if the size is a single number.
        mode = "center" if isinstance(given.input_size, int) else "squash"
        options |= {"training": False, "crop_pct": 1.0, "crop_mode": mode}

    dataset = _untransformed(given.dataset, options["channels"])
    if isinstance(dataset, timm.data.IterableImageDataset):
        dataset.set_loader_cfg(num_workers=given.num_workers)
    # Older versions of timm lack this argument.
    seed = getattr(given, "sampler_seed", None)
    # As in timm, an iterable dataset shuffles and splits itself.
    if not is_iterable(dataset) and given.distributed:
        options["sampler"] = DistributedSampler(dataset, shuffle=given.is_training, seed=seed or 0)
    elif not is_iterable(dataset):
        options["shuffle"] = given.is_training
    loader = image_loader(dataset, **options | passed_on)
    if seed is not None and not is_iterable(dataset) and not {"seed", "sampler"} & set(passed_on):
        Handle(loader).configure(seed=seed)
        # This is the run's own seed, so a loaded state keeps the order that it began with.
        Handle(loader).configure(seed_from="run")
    # timm's scripts for validation and inference match rows with file names by position.
    Handle(loader).configure(keeps_rows=not given.is_training)
    if isinstance(given.collate_fn, timm.data.FastCollateMixup):
        loader.collate_fn = MixRealRows(given.collate_fn)
    elif given.collate_fn is not None:
        loader.collate_fn = given.collate_fn
    return loader


def create_naflex_loader(*positional: Any, **named: Any) -> NaFlexLoader:
    """`naflex_loader` with timm's arguments. Any others are passed on to it."""
    given, passed_on = _bind(timm.data.create_naflex_loader, positional, named)
    _refuse_others(given, {"num_aug_repeats": (0,)})
    if is_iterable(given.dataset):
        raise ConfigError("NaFlex needs a dataset that is read by id, such as a folder or a Tar.")
    # timm scales RandAugment's shifts for this size, whatever the sequence length is.
    options = _shared_options(given, (224, 224))
    for name in ("channels", "patchify_channels_last", "mixup_fn"):
        options[name] = getattr(given, name)
    options["patch_size"] = given.patch_size or 16
    options["patch_size_choices"] = given.patch_size_choices
    options["patch_size_choice_probs"] = given.patch_size_choice_probs
    options["seq_lens"] = given.train_seq_lens if given.is_training else [given.max_seq_len]
    if given.no_aug:
        options |= {"scale": (1, 1), "ratio": (1, 1)}

    is_alone = "world_size" in named and given.world_size == 1
    if given.is_training and not (given.distributed or is_alone) and process_ranks().world_size > 1:
        raise ConfigError(
            "With distributed=False, every rank would train on all images, also after "
            "accelerator.prepare. To split them, pass distributed=True, rank and world_size. If "
            "each process is a run of its own, pass world_size=1."
        )
    dataset = _untransformed(given.dataset, given.channels)
    if given.is_training:
        # Through a sampler, the seed decides only the order, and the run's own seeds augmentation.
        count, rank = (given.world_size, given.rank) if given.distributed else (1, 0)
        options["sampler"] = DistributedSampler(dataset, count, rank, seed=given.seed)
        # The loader would otherwise warn that a run of its own does not split among the ranks.
        options |= {"rank": rank, "world_size": count}
    else:
        options["distributed"] = bool(given.distributed)
    loader = naflex_loader(dataset, **options | passed_on)
    Handle(loader).configure(keeps_rows=not given.is_training)
    if given.epoch:
        loader.set_epoch(given.epoch)
    return loader


@dataclass(eq=False)
class MixRealRows:
    """Keeps timm's `FastCollateMixup` from mixing filler into real rows."""

    mixup: Any

    @property
    def mixup_enabled(self) -> bool:
        return bool(self.mixup.mixup_enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self.mixup.mixup_enabled = enabled

    def __call__(self, samples: list[Any]) -> Any:
        step = batch_context.get().step
        if step is None or record_of(step).real == len(samples):
            return self._mix(samples)
        mask = record_of(step).mask()
        real = np.flatnonzero(mask).tolist()
        filler = np.flatnonzero(~mask).tolist()
        # timm pairs the first row with the last, so filler goes in the middle. A real row that is
        # left over is paired with itself, and stands in for one row of filler.
        half, odd = divmod(len(real), 2)
        order = real[: half + odd] + filler[odd:] + real[half:]
        images, targets = self._mix([samples[row] for row in order])
        if len(images) < len(samples):  # One of its modes keeps only the first half of the rows.
            return images, targets
        places = [order.index(row) if row in order else half for row in range(len(samples))]
        return images[places], targets[places]

    def _mix(self, samples: list[Any]) -> Any:
        if isinstance(samples[0][0], Crop):
            return collate_and_mix(self.mixup, samples)
        return self.mixup(samples)


def _bind(
    function: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[SimpleNamespace, dict[str, Any]]:
    """timm's arguments with its defaults, and those that it does not know."""
    signature = inspect.signature(function)
    others = {name: value for name, value in named.items() if name not in signature.parameters}
    bound = signature.bind(*positional, **{n: v for n, v in named.items() if n not in others})
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments), others


def _refuse_others(given: SimpleNamespace, allowed: dict[str, tuple[Any, ...]]) -> None:
    for name, values in allowed.items():
        if getattr(given, name) not in values:
            raise ConfigError(
                f"evenfeed has nothing like timm's {name}={getattr(given, name)!r}. Pass "
                f"{values[0]!r}, or keep timm's loader for this run."
            )


def _shared_options(given: SimpleNamespace, size: tuple[int, int]) -> dict[str, Any]:
    options = {name: getattr(given, name) for name in _ALIKE if getattr(given, name) is not None}
    options["training"] = given.is_training
    # timm's datasets pass over an image that they cannot read, too.
    options["on_error"] = "skip"
    if given.use_prefetcher:
        options |= {"device": given.device, "img_dtype": given.img_dtype or torch.float32}
    if not given.is_training or given.no_aug:
        return options | _NO_AUGMENTATION
    # timm makes a transform even of color_jitter=0, which is how its script turns that off.
    if not any(getattr(given, name) for name in _TURN_ON_COLOUR):
        return options
    colour_options = {name: getattr(given, name) for name in _COLOUR}
    _, colour, _ = transforms_imagenet_train(size, separate=True, **colour_options)
    return options | {"augment": colour}


def _untransformed(dataset: Any, channels: int) -> Any:
    """A copy of the dataset without its transform, which timm would replace with its own."""
    if not hasattr(dataset, "transform"):
        return dataset
    dataset = copy.copy(dataset)
    is_timms = type(dataset) is timm.data.ImageDataset
    # A dataset that was written for timm may call its transform without looking for None.
    dataset.transform = None if is_timms or isinstance(dataset, ImageFolder) else _unchanged
    if is_timms and dataset.input_img_mode == "L" and channels == 1:
        dataset.load_bytes = True  # The loader makes them grey itself.
    return dataset


def _unchanged(image: Any) -> Any:
    return image


def _as_shape(size: Any) -> list[int]:
    sides = arguments.as_list(size)
    return sides * 2 if len(sides) == 1 else sides


def _as_count(repeats: float) -> Any:
    """timm's script parses the number as a float, and 0 turns the repeats off."""
    return max(int(repeats), 1) if float(repeats).is_integer() else repeats
