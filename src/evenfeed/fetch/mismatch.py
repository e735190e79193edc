"""Finds out why samples could not be stacked. It runs only after collation has failed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evenfeed.errors import SampleError


def find_mismatch(samples: Sequence[Any], ids: Sequence[int]) -> SampleError | None:
    """An error that names the first place where a sample differs from the first one."""
    for sample, id in zip(samples[1:], ids[1:], strict=False):
        if difference := _compare(samples[0], sample, "sample"):
            path, first, other = difference
            return SampleError(
                f"Samples {ids[0]} and {id} cannot be stacked: {path} has {first} in one and "
                f"{other} in the other. Make them alike in the dataset or a transform, or pass "
                "a collate_fn that pads them, such as evenfeed.Pad().",
                (ids[0], id),
            )
    return None


def _compare(first: Any, other: Any, path: str) -> tuple[str, str, str] | None:
    (form, parts), (other_form, other_parts) = _describe(first), _describe(other)
    if form != other_form:
        return path, form, other_form
    for name in parts:
        if difference := _compare(parts[name], other_parts[name], path + name):
            return difference
    return None


def _describe(value: Any) -> tuple[str, dict[str, Any]]:
    """What must be equal for values to stack, and the parts inside by how they are reached."""
    if isinstance(value, Mapping):
        keys = ", ".join(sorted(map(repr, value)))
        return f"keys [{keys}]", {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple | list):
        return f"length {len(value)}", {f"[{i}]": item for i, item in enumerate(value)}
    if isinstance(value, str | bytes):
        return "text", {}
    if isinstance(value, int | float | complex) or hasattr(value, "__array_interface__"):
        return f"shape {np.shape(value)}", {}
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}", {}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    parts = {f".{field.name}": getattr(value, field.name) for field in fields}
    return f"type {type(value).__name__}", parts
