"""Identifies samples in a way that is the same in every process, which a pickle is not."""

import contextlib
import marshal
import os
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenfeed.plan.seeds import derive_key, digest
from evenfeed.util import tree

_NUMBERS = {int, float, bool}
# Of a longer text or list, only about this many items are looked at, so that it stays quick.
_MOST_CHARACTERS = 256
_MOST_ITEMS = 16
# A larger mapping is a table that samples refer to, and no part of one.
_MOST_KEYS = 1024
# Later versions of marshal's format depend on which objects are shared.
_MARSHAL_VERSION = 2


def fingerprint(value: Any) -> int:
    """A checksum that also looks into images, and into objects and those that they hold."""
    return add_to_checksum(0, value, object_depth=2)


def add_to_checksum(checksum: int, value: Any, depth: int = 8, object_depth: int = 0) -> int:
    """A running CRC-32 of some of each part. It is quick enough for every sample of a stream.

    States hold it, so it cannot change. Beyond `object_depth`, an object counts only by its type.
    """
    plain = _plain(value)
    if plain is not None:
        return zlib.crc32(marshal.dumps(plain, _MARSHAL_VERSION), checksum)
    parts = _parts(value) if depth else None
    if parts is None:
        parts = [type(value).__name__]
        if depth and object_depth:
            # Whatever an object raises here, its type will do.
            with contextlib.suppress(Exception):
                parts += _contents(value)
            object_depth -= 1
    for part in parts:
        checksum = add_to_checksum(checksum, part, max(depth - 1, 0), object_depth)
    return checksum


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str) if len(value) <= _MOST_KEYS else []
        return [value[key] for key in keys]
    if isinstance(value, list | tuple):
        return list(_some_of(value, _MOST_ITEMS))
    children = tree.children(value)
    return None if children is None else list(children.values())


def _contents(value: Any) -> list[Any]:
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return [_some_of_image(value)]
    if isinstance(value, set | frozenset):
        # The order of a set differs from one process to the next.
        return [sorted(value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    # These are the arguments and the attributes from which a pickle would rebuild the object.
    return list(value.__reduce_ex__(2)[1:3])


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
