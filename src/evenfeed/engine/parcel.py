"""Hands the dataset to workers that start clean, with its arrays shared by all of them."""

import io
import mmap
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from evenfeed.engine.packing import Packer, unpack
from evenfeed.engine.slots import Descriptor, Slot, map_file
from evenfeed.fetch.collate import Array

_Placed = dict[tuple[Any, ...], tuple[Array, int]]


class Parcel:
    """Pickles as a `Delivery`. That must happen as each process is spawned, since only then can
    the locks and shared values that a dataset may hold be pickled."""

    def __init__(self, content: Any, file: Descriptor, *, runs_main: bool) -> None:
        self._content, self._slot = content, Slot(file)
        # A notebook's __main__ cannot be imported again.
        self._has_main = runs_main and hasattr(sys.modules["__main__"], "__file__")
        self._placed: _Placed = {}

    def __reduce__(self) -> tuple[Any, ...]:
        packer = _ParcelPacker(self._slot, self._placed, has_main=self._has_main)
        # The list is filled while the content is pickled, and pickled after it.
        header = pickle.dumps(packer.pack((self._content, packer.main_classes)))
        # Not through the start-up pipe, where writing blocks for ever if the child has died.
        return Delivery, (self._slot.file, self._slot.write(header), len(header))


class Delivery:
    def __init__(self, file: Descriptor, offset: int, nbytes: int) -> None:
        self._file, self._span = file, slice(offset, offset + nbytes)

    def open(self) -> Any:
        memory = map_file(self._file, mmap.ACCESS_COPY)  # copy on write, as after a fork
        content, classes = unpack(pickle.loads(memory[self._span].data), memory, copy=False)
        # Their instances then go back by name, and arrive as instances of the trainer's own.
        vars(sys.modules["__main__"]).update(classes)
        return content


class _ParcelPacker(Packer, cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, slot: Slot, placed: _Placed, *, has_main: bool) -> None:
        super().__init__(slot)
        self._placed, self._has_main = placed, has_main
        self.main_classes: list[tuple[str, type]] = []
        self._sharing = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.memmap, np.ndarray) and (reopen := _reduce_mapped(value)):
            return reopen
        private_tensor = kind is self._tensor and not value.is_shared()
        if kind in self._sharing and not private_tensor:
            return self._sharing[kind](value)
        return super().reducer_override(value)

    def reduce_code(self, value: Any) -> Any:
        # Within this pickle, so that what a closure holds is shared like the rest.
        return cloudpickle.Pickler.reducer_override(self, value)

    def place(self, array: Array) -> int:
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._placed:
            # Holding the array keeps its address from being given to another.
            self._placed[key] = array, super().place(array)
        return self._placed[key][1]

    def found_by_name(self, value: Any) -> bool:
        found = super().found_by_name(value)
        if self._has_main or value.__module__ != "__main__":
            return found
        if found and isinstance(value, type) and "." not in value.__qualname__:
            self.main_classes.append((value.__name__, value))
        return False  # the worker has no such module, so what that defines goes by value


def _reduce_mapped(array: Array) -> tuple[Any, ...] | None:
    """A recipe that maps the same file again, if `array` is a view of one."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    mode = "r" if root.mode == "r" else "r+"
    return _map_again, (root.filename, mode, array.shape, array.dtype, offset, array.strides)


def _map_again(
    path: str, mode: Any, shape: Any, dtype: np.dtype[Any], offset: int, strides: Any
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)
