"""Looks through datasets that only select or join others, such as PyTorch's `Subset`."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any


class Selection:
    """A dataset of evenfeed's own whose samples are some of those of its `dataset`."""

    dataset: Any


class Combination:
    """A source of evenfeed's own whose samples come from several `datasets`."""

    datasets: list[Any]


def selects(dataset: Any) -> bool:
    """Whether its samples are some of those of its `dataset`."""
    data = sys.modules.get("torch.utils.data")
    return isinstance(dataset, Selection) or bool(data and isinstance(dataset, data.Subset))


def parts_of(dataset: Any) -> list[Any]:
    """The datasets directly inside a known wrapper. Any other dataset has none."""
    if selects(dataset):
        return [dataset.dataset]
    data = sys.modules.get("torch.utils.data")
    if isinstance(dataset, Combination):
        return dataset.datasets
    if data and isinstance(dataset, data.ConcatDataset | data.StackDataset):
        parts = dataset.datasets
        return list(parts.values() if isinstance(parts, Mapping) else parts)
    return []


def builds_batches(dataset: Any) -> bool:
    """Whether a `__getitems__` of the caller's gets the batch, rather than only a wrapper's."""
    method = getattr(dataset, "__getitems__", None)
    if not callable(method):
        return False
    parts = parts_of(dataset)
    if parts and method.__module__.startswith(("torch.", "evenfeed.")):
        return any(map(builds_batches, parts))
    return True


# Epochs


def takes_an_epoch(method: Any) -> bool:
    """Whether the loader can call this `set_epoch`. Some need more arguments than it knows."""
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:
        # A function that is written in C may have no signature.
        return True
    return True


def epoch_followers(dataset: Any) -> list[Any]:
    """The outermost datasets that have a `set_epoch`, each once."""
    if not isinstance(dataset, Selection) and takes_an_epoch(getattr(dataset, "set_epoch", None)):
        return [dataset]
    found = [follower for part in parts_of(dataset) for follower in epoch_followers(part)]
    return list({id(follower): follower for follower in found}.values())
