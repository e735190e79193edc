"""Identifies samples in a way that is the same in every process, which a pickle is not."""

import marshal
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenfeed import tree
from evenfeed.plan.seeds import derive_key, digest

_SCALARS = {str, bytes, int, float, bool}
# Of a larger array, only about this many values are looked at.
_MOST_VALUES = 256
# Later versions of marshal's format depend on which objects are shared.
_MARSHAL_VERSION = 2


def add_to_checksum(checksum: int, value: Any, depth: int = 8) -> int:
    """A running CRC-32. It is quick enough for every sample of a stream."""
    kind = type(value)
    if kind in _SCALARS or (kind is list and set(map(type, value)) <= _SCALARS):
        return zlib.crc32(marshal.dumps(value, _MARSHAL_VERSION), checksum)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(_some_of(value.reshape(-1), _MOST_VALUES).tobytes(), checksum)
    if depth and isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value, key=str)]
    elif depth and (children := tree.children(value)) is not None:
        parts = list(children.values())
    elif _is_dense_tensor(value):
        parts = [_some_of(value.reshape(-1), _MOST_VALUES).tolist()]
    else:
        parts = [kind.__name__]
    for part in parts:
        checksum = add_to_checksum(checksum, part, max(depth - 1, 0))
    return checksum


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
