"""Checks the arguments that the loaders of images share."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.util import checks
from evenfeed.vision.boxes import Range, Size

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

# These names, of PyTorch's and timm's loaders, have no meaning here.
_REMEDIES = {
    "collate_fn": "It makes the batches itself, and batch_transform can change them",
    "is_training": "Pass training",
    **dict.fromkeys(("auto_augment", "color_jitter"), "Pass the transform itself as augment"),
}


def refuse_foreign(function: str, options: Mapping[str, Any], **remedies: str) -> None:
    remedies |= _REMEDIES
    if refused := remedies.keys() & options.keys():
        name = min(refused)
        raise ConfigError(f"{function} takes no {name}. {remedies[name]}.")


def has_order(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in ("shuffle", "sampler", "batch_sampler"))


def number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and math.isfinite(value)
    if not (real and minimum <= float(value) <= maximum):
        if minimum == -math.inf:
            bound = ""
        elif maximum == math.inf:
            bound = f" of at least {minimum}"
        else:
            bound = f" from {minimum} to {maximum}"
        raise ConfigError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def number_list(name: str, values: Any, count: int, minimum: float = 0) -> list[float]:
    listed = as_list(values)
    if len(listed) != count:
        raise ConfigError(f"{name} must have {count} numbers, not {values!r:.100}.")
    return [number(f"Each of {name}", value, minimum) for value in listed]


def number_range(name: str, values: Any, maximum: float = math.inf) -> Range:
    low, high = number_list(name, values, 2)
    if not 0 < low <= high <= maximum:
        bound = f" <= {maximum}" if maximum < math.inf else ""
        raise ConfigError(f"{name} must be (low, high) with 0 < low <= high{bound}, not {values}.")
    return low, high


def size(name: str, value: Any) -> Size:
    """A square's side, or a height and a width."""
    sides = [checks.integer(name, side, 1) for side in as_list(value)]
    if len(sides) not in (1, 2):
        raise ConfigError(f"{name} must be an integer or (height, width), not {value!r:.100}.")
    return sides[0], sides[-1]


def as_list(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values]
