"""Hands the dataset to workers that are not forked, with its arrays shared by all of them."""

import importlib
import io
import mmap
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from evenfeed.engine.processes.serialize import Serializer, deserialize
from evenfeed.engine.processes.shared_memory import Region, Slot
from evenfeed.util.arrays import Array

_Placed = dict[tuple[Any, ...], tuple[Array, int]]


class SpawnPayload:
    """Wraps an object in the trainer, and arrives in the worker as a `ReceivedPayload`.

    The object is pickled anew as each process is spawned, because only then can the locks and
    shared values that a dataset may hold be pickled. Its arrays are written only once.
    """

    def __init__(self, content: Any, region: Region, *, runs_main: bool) -> None:
        self._content = content
        self._slot = Slot(region)
        # A notebook's __main__ cannot be imported again.
        self._has_main = runs_main and hasattr(sys.modules["__main__"], "__file__")
        self._placed: _Placed = {}

    def __reduce__(self) -> tuple[Any, ...]:
        serializer = _SharingSerializer(self._slot, self._placed, has_main=self._has_main)
        # The list is filled while the content is pickled, and is pickled after it.
        header = pickle.dumps(serializer.serialize((self._content, serializer.main_classes)))
        # A large write to the start-up pipe would block for ever if the child had died.
        start = self._slot.write(header)
        return ReceivedPayload, (self._slot.region, start, start + len(header))


class ReceivedPayload(NamedTuple):
    region: Region
    start: int
    end: int

    def open(self) -> Any:
        # The mapping is copy-on-write, as memory is after a fork.
        memory = self.region.map(self.end, mmap.MAP_PRIVATE)
        serialized = pickle.loads(memory[self.start : self.end].data)
        content, classes = deserialize(serialized, memory, copy=False)
        define_in_main(classes)
        return content


def define_in_main(classes: list[tuple[str, type]]) -> None:
    """Their instances then go back by name, and arrive as instances of the trainer's own."""
    vars(sys.modules["__main__"]).update(classes)


def is_shared(tensor: Any) -> bool:
    # Only a strided tensor has a storage to ask.
    return tensor.layout is sys.modules["torch"].strided and bool(tensor.is_shared())


class ByValueSerializer(Serializer, cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the code that a worker could not import, and has mapped files mapped again."""

    def __init__(self, slot: Slot, placed: _Placed, *, has_main: bool) -> None:
        super().__init__(slot)
        self._placed = placed
        self._has_main = has_main
        self.main_classes: list[tuple[str, type]] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.memmap, np.ndarray) and (mapped := _reduce_mapped(value)):
            return mapped
        if isinstance(value, getattr(sys.modules.get("h5py"), "HLObject", ())):
            return _reduce_hdf5(value)
        return super().reducer_override(value)

    def reduce_code(self, value: Any) -> Any:
        # Code stays within this pickle, so that what a closure holds is shared like the rest.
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
        # The worker has no such module, so what it defines travels by value.
        return False


class _SharingSerializer(ByValueSerializer):
    """What `multiprocessing` can share with a process as it starts stays shared."""

    def __init__(self, slot: Slot, placed: _Placed, *, has_main: bool) -> None:
        super().__init__(slot, placed, has_main=has_main)
        self._sharing = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_tensor = issubclass(kind, self._tensor)
        if is_tensor and not is_shared(value):
            return super().reducer_override(value)
        if kind in self._sharing:
            return self._sharing[kind](value)
        return NotImplemented if is_tensor else super().reducer_override(value)


def _reduce_mapped(array: Array) -> tuple[Any, ...] | None:
    """Has the worker map the same file again, if `array` is a view of one."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    mode = "r" if root.mode == "r" else "r+"
    return _map_again, (root.filename, mode, array.shape, array.dtype, offset, array.strides)


def _reduce_hdf5(handle: Any) -> tuple[Any, ...]:
    """h5py pickles no file, group or dataset, so the worker opens the same one again."""
    file = handle.file
    if file.mode != "r" or file.driver != "sec2" or handle.name is None:
        raise TypeError(
            f"{handle!r} can be opened in another process only if it is in a file that was opened "
            'by its path, as h5py.File(path, "r")'
        )
    is_file = isinstance(handle, type(file))
    # The script may have changed its folder, or replaced the file, since it opened that.
    path = os.path.abspath(file.filename)
    if not os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path)):
        raise TypeError(f"{path} is no longer the file that h5py has open. Open it again")
    _, slots, cache_bytes, _ = file.id.get_access_plist().get_cache()
    options = {"swmr": file.swmr_mode, "rdcc_nslots": slots, "rdcc_nbytes": cache_bytes}
    return _open_hdf5, (path, options, None if is_file else handle.name)


def _open_hdf5(path: str, options: dict[str, Any], name: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r", **options)
    return file if name is None else file[name]


def _map_again(
    path: str, mode: Any, shape: Any, dtype: np.dtype[Any], offset: int, strides: Any
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)
