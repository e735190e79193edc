"""Finds the image and the target in a sample, however the dataset stores them."""

import copy
import operator
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.vision.folder import SUFFIXES

# The keys of a tar's samples are the endings of their files.
_IMAGE_KEYS = ("image", "img", *(suffix[1:] for suffix in SUFFIXES))
_TARGET_KEYS = ("label", "labels", "target", "cls")
# A tar stores a number as text, and WebDataset has these endings for one.
_NUMBER_KEYS = ("cls", "cls2", "class", "count", "id", "index", "inx")


def image_and_target(sample: Any, image_key: str | None, target_key: str | None) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        image = sample[_find(sample, "image_key", image_key, _IMAGE_KEYS)]
        key = _find(sample, "target_key", target_key, _TARGET_KEYS)
        target = _parsed(sample[key], str(key))
    elif isinstance(sample, tuple | list) and len(sample) == 2:
        image, target = sample
    else:
        raise ConfigError(
            f"A sample must be a pair (image, target) or a dict, not this {type(sample).__name__}. "
            "Pass transform=lambda sample, context: (image, target) to make it one."
        )
    return _unwrapped(image), target


def has_target(sample: Any, target_key: str | None) -> bool:
    """Whether the sample is meant as an image and a target, though it may be a wrong one."""
    if not isinstance(sample, Mapping):
        return isinstance(sample, tuple | list)
    return target_key is not None or any(str(key).lower() in _TARGET_KEYS for key in sample)


def map_image(function: Callable[[Any], Any], sample: Any, image_key: str | None) -> Any:
    """Apply `function` to a bare image, or to that of a dict, whose other fields stay."""
    if _is_record(sample) or not isinstance(sample, Mapping):
        return function(_unwrapped(sample))
    key = _find(sample, "image_key", image_key, _IMAGE_KEYS)
    return {**sample, key: function(_unwrapped(sample[key]))}


def transformed(transform: Callable[[Any, Context], Any], sample: Any, context: Context) -> Any:
    """If the transform makes a pair with one of the sample's values, that keeps its key's sense."""
    result = transform(sample, context)
    match sample, result:
        case Mapping(), (image, bytes() as target):
            key = next((key for key, value in sample.items() if value is target), "")
            return image, _parsed(target, str(key))
    return result


def _parsed(target: Any, key: str) -> Any:
    """Bytes are a number only under a key that says so. A caption may be "2019"."""
    if not isinstance(target, bytes):
        return target
    endings = key.lower().split(".")
    is_number = target.strip().removeprefix(b"-").isdigit()
    if is_number and not set(endings).isdisjoint(_TARGET_KEYS + _NUMBER_KEYS):
        return int(target)
    if endings[-1] == "cls":
        raise ValueError(
            f"The sample's {key} is {target!r:.60}, not a class number. Correct it, or pass a "
            "transform that parses it."
        )
    return target


def _is_record(image: Any) -> bool:
    """Hugging Face stores an image as a record, which has either its bytes or its path."""
    return isinstance(image, Mapping) and image.keys() == {"bytes", "path"}


def _unwrapped(image: Any) -> Any:
    return _from_record(image) if _is_record(image) else image


def _from_record(record: Mapping[str, Any]) -> Any:
    if record["bytes"] is not None:
        return record["bytes"]
    if "://" in record["path"] and "datasets" in sys.modules:
        with sys.modules["datasets"].utils.file_utils.xopen(record["path"], "rb") as file:
            return file.read()
    return record["path"]


def _find(sample: Mapping[Any, Any], argument: str, key: str | None, usual: tuple[str, ...]) -> Any:
    found = [key] if key in sample else []
    if key is None:
        found = [each for each in sample if str(each).lower() in usual]
    if len(found) != 1:
        raise ConfigError(
            f"With {argument}={key!r}, {len(found)} of the sample's keys fit: it has "
            f"{list(sample)}. Pass one of them as {argument}, or a transform that returns "
            "(image, target)."
        )
    return found[0]


def leave_encoded(dataset: Any) -> Any:
    """A copy of a dataset of a known kind that gives its images undecoded.

    That is much faster, and the dataset's Pillow would hide the damage in a JPEG.
    """
    wrappers = sys.modules["torch.utils.data"]
    if type(dataset) is wrappers.Subset:
        inner = leave_encoded(dataset.dataset)
        return dataset if inner is dataset.dataset else wrappers.Subset(inner, dataset.indices)
    if type(dataset) is wrappers.ConcatDataset:
        parts = [leave_encoded(part) for part in dataset.datasets]
        is_unchanged = all(map(operator.is_, parts, dataset.datasets))
        return dataset if is_unchanged else wrappers.ConcatDataset(parts)

    timm = sys.modules.get("timm.data")
    if timm is not None and isinstance(dataset, timm.ImageDataset):
        dataset = copy.copy(dataset)
        # It would give the next image in place of one that it cannot read, as if that were real.
        dataset._max_retries = 1  # noqa: SLF001
        if type(dataset) is timm.ImageDataset and dataset.transform is None:
            dataset.load_bytes |= dataset.input_img_mode == "RGB"
        return dataset

    folders = sys.modules.get("torchvision.datasets.folder")
    if folders is not None and type(dataset) is folders.ImageFolder:
        if dataset.transform is None and dataset.loader is folders.default_loader:
            dataset = copy.copy(dataset)
            dataset.loader = os.fspath
        return dataset

    datasets = sys.modules.get("datasets")
    if datasets is None or type(dataset) is not datasets.Dataset or dataset.format["type"]:
        return dataset
    for name, feature in dataset.features.items():
        if feature == datasets.Image():
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
    return dataset
