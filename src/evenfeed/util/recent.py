"""A small cache in memory."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values that were used last, by key. A copy or a pickle starts empty.

    Threads may share it. It has no lock, which a fork could leave held, so two threads may make
    the same value.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._most,)

    def recall(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the key's value, and make it first if it is not kept."""
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            pass
        # Old values go before the new one is made, since they may be large.
        with contextlib.suppress(KeyError):
            while len(self._values) >= self._most:
                self._values.popitem(last=False)
        value = self._values[key] = make()
        return value
