"""Tells whether the script has changed one of its objects, without touching that object."""

import sys
from typing import Any

import numpy as np

_PLAIN = (int, float, str, bytes, type(None), np.generic)
_ITEMS_TO_COMPARE = 16
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch")

Snapshot = dict[str, Any]


def snapshot(owner: Any) -> Snapshot:
    """Return a little of each attribute, which is equal for as long as that seems unchanged."""
    return {name: _summary(value) for name, value in getattr(owner, "__dict__", {}).items()}


def orders(owner: Any) -> Snapshot:
    """Return how each of the object's lists and arrays begins."""
    return {name: value for name, value in snapshot(owner).items() if type(value) is list}


def epoch_attribute(owner: Any) -> int | None:
    """Return the epoch that a sampler or dataset shows, as PyTorch's own samplers do."""
    for name in _EPOCH_NAMES:
        value = getattr(owner, name, None)
        if isinstance(value, int | np.integer) and value >= 0:
            return int(value)
    return None


def _summary(value: Any, *, has_items: bool = True) -> Any:
    if isinstance(value, _PLAIN):
        # NaN would differ from itself.
        return value if value == value else None
    if has_items and isinstance(value, list):
        items = value[:_ITEMS_TO_COMPARE]
        return [len(value), *(_summary(item, has_items=False) for item in items)]
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    if has_items and isinstance(value, np.ndarray | tensor) and value.ndim <= 1:
        return _summary(value.reshape(-1)[:_ITEMS_TO_COMPARE].tolist())
    if type(value).__module__.startswith(("multiprocessing.", "ctypes")):
        return _summary(getattr(value, "value", None))
    return ("object", id(value))
