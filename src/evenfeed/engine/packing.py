"""Turns an object into a small pickle and arrays in a slot, and back."""

import io
import pickle
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.slots import Slot
from evenfeed.engine.tensors import reduce_tensor
from evenfeed.fetch.collate import SMALL, Array

# Stands for an array's bytes in the pickle. Loading puts the real ones in its place.
_STAND_IN = pickle.PickleBuffer(bytearray())


class Packed(NamedTuple):
    payload: bytes
    spans: list[tuple[int, int]]  # the start and end of each array in the slot


class Packer(pickle.Pickler):
    """Packs one object. Arrays that already lie in the slot are not copied."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._file = slot, io.BytesIO()
        self._spans: list[tuple[int, int]] = []
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        super().__init__(self._file, 5, buffer_callback=_in_band)

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return Packed(self._file.getvalue(), self._spans)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            offset = self.place(value)
            self._spans.append((offset, offset + value.nbytes))
            dtype = value.dtype.str if value.dtype.kind in "biufc" else value.dtype
            return np.ndarray, (value.shape, dtype, _STAND_IN)
        if kind is self._tensor:
            return reduce_tensor(value)
        if isinstance(value, type | types.FunctionType) and not self.found_by_name(value):
            return self.reduce_code(value)
        return NotImplemented

    def reduce_code(self, value: Any) -> Any:
        """For lambdas, closures and local classes."""
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(value),)

    def place(self, array: Array) -> int:
        """Have the array's bytes in the slot, and return their offset."""
        offset = self._slot.offset_of(array) if array.flags.c_contiguous else None
        if offset is None:
            offset = self._slot.reserve(array.nbytes)
            np.ndarray(array.shape, array.dtype, self._slot.memory, offset)[...] = array
        return offset

    def found_by_name(self, value: Any) -> bool:
        # cloudpickle alone would copy the classes of __main__, and isinstance would then fail.
        found = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is value


def _in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _STAND_IN


def unpack(packed: Packed, memory: Array, *, copy: bool) -> Any:
    """Rebuild the object over `memory`, or from copies.

    Small arrays are always copied, so that labels kept for a metric do not hold a slot.
    """
    buffers = [
        memory[start:end].copy() if copy or end - start < SMALL else memory[start:end]
        for start, end in packed.spans
    ]
    return pickle.loads(packed.payload, buffers=buffers)
