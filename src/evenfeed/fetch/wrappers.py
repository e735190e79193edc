"""Looks through datasets that only select or join others, such as PyTorch's `Subset`."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

_CALLS = "_evenfeed_set_epoch_calls"
_EPOCHS_SEEN = "_evenfeed_epochs_seen"
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")
_loader_is_calling = ContextVar("loader_is_calling", default=False)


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
    if not callable(method):
        return False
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


def set_epoch(followers: list[Any], epoch: int) -> None:
    """The loader's own call, which does not count as the script's."""
    outer = _loader_is_calling.set(True)
    try:
        for dataset in followers:
            if hasattr(dataset, "__dict__"):
                vars(dataset).setdefault(_CALLS, 0)
            dataset.set_epoch(epoch)
    finally:
        _loader_is_calling.reset(outer)
    ignore_assignments(followers)


def ignore_assignments(followers: list[Any]) -> None:
    """What their epochs are now is the loader's doing."""
    for dataset in followers:
        if _EPOCHS_SEEN in getattr(dataset, "__dict__", {}):
            vars(dataset)[_EPOCHS_SEEN] = _epoch_attributes(dataset)


def calls_by_script(dataset: Any) -> int:
    """How often the script has called `set_epoch` itself. After that, the loader does not."""
    return int(getattr(dataset, "__dict__", {}).get(_CALLS, 0))


def count_calls_by_script(dataset: Any) -> None:
    """Wrap the `set_epoch` of the dataset's class, so that `calls_by_script` can tell.

    A wrapper on the instance would follow a shallow copy, and set the original's epoch.
    """
    for follower in epoch_followers(dataset):
        method = inspect.getattr_static(type(follower), "set_epoch", None)
        if not (inspect.isfunction(method) and hasattr(follower, "__dict__")):
            continue
        if not hasattr(method, _CALLS):
            type(follower).set_epoch = _counting(method)
        # An assignment, or a call from before the class was wrapped, shows only in its effect.
        attributes = vars(follower)
        epochs = _epoch_attributes(follower)
        if _EPOCHS_SEEN in attributes:
            attributes[_CALLS] += epochs != attributes[_EPOCHS_SEEN]
        else:
            attributes.setdefault(_CALLS, int(any(epoch > 0 for epoch in epochs)))
        attributes[_EPOCHS_SEEN] = epochs


def _epoch_attributes(dataset: Any) -> list[int]:
    values = [vars(dataset).get(name) for name in _EPOCH_NAMES]
    return [value for value in values if isinstance(value, int)]


def _counting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def set_epoch(dataset: Any, *arguments: Any, **options: Any) -> Any:
        _note_call(dataset)
        return method(dataset, *arguments, **options)

    setattr(set_epoch, _CALLS, True)
    return set_epoch


def _note_call(dataset: Any) -> None:
    # A constructor that sets the first epoch is not the script taking over.
    caller = sys._getframe(2)  # noqa: SLF001
    if not _loader_is_calling.get() and caller.f_code.co_name != "__init__":
        vars(dataset)[_CALLS] = calls_by_script(dataset) + 1
