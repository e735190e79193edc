"""Checks the kinds of argument that only image loaders have."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from evenfeed import options
from evenfeed.errors import ConfigError


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and math.isfinite(value)
    if not (real and least <= float(value) <= most):
        bound = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
        raise ConfigError(
            f"{name} must be a finite number{bound if least > -math.inf else ''}, not {value!r}."
        )
    return float(value)


def several(name: str, values: Any, count: int, least: float = 0) -> list[float]:
    listed = _listed(values)
    if len(listed) != count:
        raise ConfigError(f"{name} must have {count} numbers, not {values!r:.100}.")
    return [number(f"Each of {name}", value, least) for value in listed]


def span(name: str, values: Any, most: float = math.inf) -> tuple[float, float]:
    low, high = several(name, values, 2)
    if not 0 < low <= high <= most:
        bound = f" <= {most}" if most < math.inf else ""
        raise ConfigError(f"{name} must be (low, high) with 0 < low <= high{bound}, not {values}.")
    return low, high


def sizes(name: str, values: Any) -> list[int]:
    listed = [options.integer(f"Each of {name}", value, 1) for value in _listed(values)]
    if not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"{name} must list one or more different integers, not {values!r:.100}.")
    return listed


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values]
