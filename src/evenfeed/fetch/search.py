"""Finds objects of some kinds among all that a dataset or a transform refers to."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# These keep the search short, however much data a dataset holds.
_MOST_OBJECTS = 4000
_MOST_ITEMS = 256
_SHORT_CONTAINER = 32
_CONTAINERS = (list, tuple, dict)
_NEVER_HOLDERS = (str, bytes, int, float, type(None), np.ndarray, np.generic, ModuleType, type)
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__")


def search(
    owners: dict[str, Any], match: Callable[[str, Any], T | None], ignored: Iterable[Any] = ()
) -> list[T]:
    """What `match` returns for the objects and their paths. The search stops at a match."""
    seen = {id(value) for value in ignored}
    waiting = deque(owners.items())
    found = []
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen or issubclass(type(value), _NEVER_HOLDERS):
            continue
        seen.add(id(value))
        result = match(path, value)
        if result is None:
            waiting.extend((f"{path}.{name}", member) for name, member in _members(value))
        else:
            found.append(result)
    return found


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    """What `value` refers to. No property or `__getattr__` of the caller's runs."""
    kind = type(value)
    if kind is FunctionType:
        yield from _used_by(value)
    elif kind is MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is partial:
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    else:
        yield from _items(value)
        yield from _attributes(value)


def _items(value: Any) -> Iterator[tuple[object, Any]]:
    container: Any = next((c for c in _CONTAINERS if issubclass(type(value), c)), None)
    if container is None:
        return
    items = dict.values(value) if container is dict else container.__iter__(value)
    # A long container of containers is a table of samples.
    is_short = container.__len__(value) <= _SHORT_CONTAINER
    for place, item in enumerate(list(itertools.islice(items, _MOST_ITEMS))):
        if is_short or not issubclass(type(item), _CONTAINERS):
            yield place, item


def _attributes(value: Any) -> Iterator[tuple[object, Any]]:
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for kind in type(value).__mro__:
        if kind.__module__ == "builtins":
            continue
        for name, member in list(vars(kind).items()):
            if name in _ENTRY_POINTS or not (name[:2] == "__" or hasattr(type(member), "__get__")):
                yield name, member


def _used_by(function: FunctionType) -> Iterator[tuple[object, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    for name in code.co_names:
        used = function.__globals__.get(name)
        # Functions of other modules would lead through whole libraries.
        if type(used) is not FunctionType or used.__globals__ is function.__globals__:
            yield name, used
