"""A list that workers read without copying it."""

import array
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from evenfeed.errors import ConfigError

T = TypeVar("T")

_TEXT, _BYTES, _PICKLE = b"s", b"b", b"p"


class SharedList(Sequence[T]):
    """A read-only sequence of strings or small objects, held in one buffer.

    Reading an item of a Python list writes to its reference count, so each worker comes to copy
    the whole list. This has no object for an item until it is read, and each read gives a new one.

    Examples:
        >>> import evenfeed
        >>> paths = evenfeed.SharedList(f"{number}.jpg" for number in range(1000))
        >>> paths[7]
        '7.jpg'
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data = bytearray()
        bounds = array.array("q", [0])
        for item in items:
            data += _encode(item, len(bounds) - 1)
            bounds.append(len(data))
        # Spawned workers share NumPy arrays too.
        self._data = np.frombuffer(data, np.uint8)
        self._bounds = np.frombuffer(bounds, np.int64)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        try:
            place = range(len(self))[index]
        except IndexError:
            raise IndexError(f"index {index} is outside a SharedList of {len(self)}") from None
        if isinstance(place, range):
            return [self[i] for i in place]
        start, stop = self._bounds[place : place + 2].tolist()
        record = self._data[start:stop].tobytes()
        kind = record[:1]
        body = record[1:]
        if kind == _TEXT:
            return body.decode(errors="surrogatepass")
        return body if kind == _BYTES else pickle.loads(body)

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} items in {self._data.nbytes:,} bytes>"


def _encode(item: object, index: int) -> bytes:
    if type(item) is str:
        # File names can hold lone surrogates.
        return _TEXT + item.encode(errors="surrogatepass")
    if type(item) is bytes:
        return _BYTES + item
    try:
        return _PICKLE + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"Item {index} of a SharedList cannot be pickled: {error}. Store plain data."
        ) from error
