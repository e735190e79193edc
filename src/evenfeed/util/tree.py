"""Walks samples and batches, which are trees of mappings, tuples, lists and dataclasses.

Collation has walks of its own, because it runs for every sample and must be fast.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, index or field name. A leaf gives None."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(model: Any, parts: dict[Any, Any]) -> Any:
    """A container like `model` that holds `parts`. A read-only mapping becomes a dict."""
    if isinstance(model, tuple | list):
        return like(model, list(parts.values()))
    if isinstance(model, Mapping) and not isinstance(model, MutableMapping):
        return parts
    # A copy avoids the constructor, which may check its values or take other arguments.
    container = copy.copy(model)
    for key, part in parts.items():
        if isinstance(container, MutableMapping):
            container[key] = part
        else:
            object.__setattr__(container, key, part)
    return container


def like(model: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """`items` in a list, tuple or named tuple, whichever `model` is."""
    if isinstance(model, list):
        return items
    return type(model)(*items) if is_named_tuple(model) else tuple(items)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def leaves(value: Any, depth: int = 16) -> Iterator[Any]:
    """The values that are not containers. `depth` ends the walk of a value that holds itself."""
    parts = children(value) if depth else None
    if parts is None:
        yield value
        return
    for part in parts.values():
        yield from leaves(part, depth - 1)
