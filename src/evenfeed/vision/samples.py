"""Finds the image and the target in a sample, however the dataset stores them."""

import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.vision.folder import SUFFIXES

# The keys of a tar's samples are the endings of their files.
_IMAGE_KEYS = ("image", "img", *(suffix[1:] for suffix in SUFFIXES))
_TARGET_KEYS = ("label", "labels", "target", "cls")


def image_and_target(sample: Any, image_key: str | None, target_key: str | None) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        image = _find(sample, "image_key", image_key, _IMAGE_KEYS)
        target = _find(sample, "target_key", target_key, _TARGET_KEYS)
    elif isinstance(sample, tuple | list) and len(sample) == 2:
        image, target = sample
    else:
        raise ConfigError(
            f"A sample must be a pair (image, target) or a dict, not this {type(sample).__name__}. "
            "Pass transform=lambda sample, context: (image, target) to make it one."
        )
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:
        image = _from_record(image)
    # A tar stores a class number as text.
    if isinstance(target, bytes) and target.strip().removeprefix(b"-").isdigit():
        target = int(target)
    return image, target


def _from_record(record: Mapping[str, Any]) -> Any:
    """Hugging Face stores an image as a record, which has either its bytes or its path."""
    if record["bytes"] is not None:
        return record["bytes"]
    if "://" in record["path"] and "datasets" in sys.modules:
        return sys.modules["datasets"].Image().decode_example(record)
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
    return sample[found[0]]


def leave_encoded(dataset: Any) -> Any:
    """A copy of a dataset of a known kind that gives its images undecoded, which is much faster."""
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
