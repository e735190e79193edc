"""Identifies samples in a way that is the same in every process, which a pickle is not."""

import contextlib
import marshal
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from evenfeed.plan.seeds import derive_key, digest
from evenfeed.util import tree

_NUMBERS = {int, float, bool}
# Of a longer text or list, only about this many items are looked at, so that it stays quick.
_MOST_CHARACTERS = 256
_MOST_ITEMS = 16
_MOST_KEYS = 1024
# Later versions of marshal's format depend on which objects are shared.
_MARSHAL_VERSION = 2


def fingerprint(value: Any) -> int:
    """A checksum that also looks into images, and into objects and those that they hold."""
    return add_to_checksum(0, value, describe=_look_into)


def _look_into(value: Any, levels: int = 2) -> list[Any]:
    if levels and value is not None:
        # Whatever an object raises here, its type will do.
        with contextlib.suppress(Exception):
            inner = partial(_look_into, levels=levels - 1)
            return [add_to_checksum(0, _contents(value), describe=inner)]
    return _type_name(value)


def _type_name(value: Any) -> list[Any]:
    return [type(value).__name__]


def add_to_checksum(
    checksum: int, value: Any, depth: int = 8, describe: Callable[[Any], list[Any]] = _type_name
) -> int:
    """A running CRC-32 of some of each part. It is quick enough for every sample of a stream.

    States hold it, so it cannot change. `describe` gives what stands for any other kind of object.
    """
    plain = _plain(value)
    if plain is not None:
        return zlib.crc32(marshal.dumps(plain, _MARSHAL_VERSION), checksum)
    if depth and isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value, key=str)]
    elif depth and isinstance(value, list | tuple):
        parts = list(_some_of(value, _MOST_ITEMS))
    elif depth and (children := tree.children(value)) is not None:
        parts = list(children.values())
    else:
        parts = describe(value)
    for part in parts:
        checksum = add_to_checksum(checksum, part, max(depth - 1, 0), describe)
    return checksum


def _contents(value: Any) -> list[Any]:
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return [_some_of_image(value)]
    if isinstance(value, set | frozenset):
        # The order of a set differs from one process to the next.
        return [sorted(value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    # A pickle would rebuild the object from these.
    recipe = [*value.__reduce_ex__(2), None]
    arguments, attributes = recipe[1:3]
    if isinstance(attributes, dict):
        attributes = {name: each for name, each in attributes.items() if not _is_table(each)}
    return [arguments, attributes]


def _is_table(value: Any) -> bool:
    """Whether it is a mapping that samples refer to, such as a vocabulary, and no part of one."""
    return isinstance(value, Mapping) and len(value) > _MOST_KEYS


def _some_of_image(image: Any) -> Any:
    if getattr(image, "filename", None):
        return os.path.basename(image.filename)
    if not getattr(image, "tile", None):
        return image.size, image.resize((7, 7), resample=0).tobytes()
    # The image has not been decoded, which is left to a transform that may skip it if that fails.
    file = image.fp
    place = file.tell()
    file.seek(max(file.seek(0, os.SEEK_END) - _MOST_CHARACTERS + 1, 0))
    end = file.read()
    file.seek(place)
    return end


def _plain(value: Any) -> Any:
    """A few of Python's own values that stand for this one, or None if it has other parts."""
    kind = type(value)
    if kind in _NUMBERS:
        return value
    if kind in (str, bytes):
        return len(value), _some_of(value, _MOST_CHARACTERS)
    if kind is list:
        some = _some_of(value, _MOST_ITEMS)
        return (len(value), some) if set(map(type, some)) <= _NUMBERS else None
    is_array = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    if not (is_array or _is_dense_tensor(value)):
        return None
    most = _MOST_ITEMS if value.ndim == 1 else 3
    some = value[tuple(slice(None, None, size // most + 1) for size in value.shape)]
    return tuple(value.shape), some.tobytes() if is_array else some.tolist()


def describe_value(value: Any, depth: int = 8) -> str:
    """A text that is equal for equal values. States hold digests of it, so it cannot change."""
    parts = tree.children(value) if depth else None
    if parts is not None:
        pairs = [(str(key), describe_value(part, depth - 1)) for key, part in parts.items()]
        return str(derive_key(ascii(sorted(pairs))))
    if _is_dense_tensor(value):
        return ascii(value.flatten()[:256].tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return digest(value.ravel())
    return ascii(value) if isinstance(value, str | bytes | int | float) else type(value).__name__


def _some_of(values: Any, most: int) -> Any:
    return values[:: len(values) // most + 1]


def _is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.layout is torch.strided)
