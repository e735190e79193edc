"""Takes a loader's producers to other machines, with one copy of their arrays on each."""

import ctypes
import fcntl
import mmap
import os
import pickle
import sys
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from multiprocessing import managers, sharedctypes
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from evenfeed.engine.base import MachineBound, Producer
from evenfeed.engine.processes.serialize import deserialize
from evenfeed.engine.processes.shared_memory import private_slot
from evenfeed.engine.processes.spawn_payload import ByValueSerializer, define_in_main, is_shared
from evenfeed.engine.ray import module_settings
from evenfeed.engine.ray.cluster import Cluster, fetch, is_reference
from evenfeed.engine.ray.environment import Environment
from evenfeed.errors import WorkerError
from evenfeed.util.arrays import SMALL, Array

_CTYPES = (ctypes._SimpleCData, ctypes.Array)  # noqa: SLF001

_payloads: weakref.WeakValueDictionary[int, "Payload"] = weakref.WeakValueDictionary()


# In the trainer


class Payload:
    """Lasts for as long as a pool uses it, so later pools get the dataset as it is then."""

    def __init__(self, producers: Sequence[Producer], cluster: Cluster) -> None:
        # Holding the producers keeps their ids from being given to others.
        self._producers = producers
        self._cluster = cluster
        settings = module_settings.collect()
        with private_slot() as slot:
            serializer = _Serializer(slot)
            try:
                # The lists are filled while the producers are pickled, and are pickled after them.
                content = (producers, serializer.main_classes, serializer.shared, settings)
                header = pickle.dumps(serializer.serialize(content))
            except Exception as error:
                raise WorkerError(
                    f"The dataset cannot be sent to Ray workers: {error}. It is pickled, with its "
                    "transforms and the globals that they use, so open files, locks and "
                    "connections when they are first needed."
                ) from error
            start = slot.write(header)
            data = cluster.put(slot.memory[: slot.used])
        self._shared = serializer.shared
        self.address = PayloadAddress(
            uuid.uuid4().hex, data, start, Environment.of_trainer(), serializer.references
        )

    @classmethod
    def of(cls, producers: Sequence[Producer], cluster: Cluster) -> "Payload":
        payload = _payloads.get(id(producers[0]))
        if payload is None or not payload.is_in_cluster:
            payload = _payloads[id(producers[0])] = cls(producers, cluster)
        return payload

    @property
    def is_in_cluster(self) -> bool:
        return self._cluster.is_connected

    def shared_values(self) -> list[bytes]:
        """A local worker would see the script's changes to these, so they go with every task."""
        return [_bytes_of(each).tobytes() for each in self._shared]


class _Serializer(ByValueSerializer):
    def __init__(self, slot: Any) -> None:
        super().__init__(slot, {}, has_main=False)
        self.shared: list[Any] = []
        self.references: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, MachineBound) and (portable := value.for_other_machine()) is not value:
            return _itself, (portable,)
        if issubclass(kind, managers.BaseProxy):
            raise TypeError("a Manager's objects can be reached only on its own machine")
        if issubclass(kind, sharedctypes.SynchronizedBase):
            return sharedctypes.synchronized, (value.get_obj(),)
        if is_reference(value):
            self.references.append(value)
        elif kind is self._tensor and _is_shared_setting(value):
            self.shared.append(value)
        elif issubclass(kind, _CTYPES):
            return self._reduce_ctypes(value)
        return super().reducer_override(value)

    def _reduce_ctypes(self, value: Any) -> Any:
        """A `Value` or an `Array` of multiprocessing holds one of these."""
        if ctypes.sizeof(value) < SMALL:
            self.shared.append(value)
        # The type of an array cannot be pickled.
        if isinstance(value, ctypes.Array):
            return _new_array, (value._type_, len(value), bytes(value))
        return type(value), (value.value,)


def _is_shared_setting(tensor: Any) -> bool:
    """Such as an epoch or an image size. A large tensor is shared to save memory."""
    return tensor.is_cpu and is_shared(tensor) and tensor.nbytes < SMALL and tensor.is_contiguous()


def _itself(value: Any) -> Any:
    return value


def _new_array(kind: Any, length: int, data: bytes) -> Any:
    return (kind * length).from_buffer_copy(data)


def _bytes_of(shared: Any) -> Array:
    if isinstance(shared, _CTYPES):
        return np.frombuffer(memoryview(shared), np.uint8)
    return np.asarray(shared.detach().reshape(-1).view(sys.modules["torch"].uint8))


# In an actor


class PayloadAddress(NamedTuple):
    name: str
    data: Any  # This is a reference to the bytes in Ray's object store.
    header_start: int
    environment: Environment
    references: list[Any]  # These are Ray's references in the dataset.


class OpenPayload:
    """A dataset may write to its arrays, so they are mapped from a file, copy-on-write."""

    def __init__(self, address: PayloadAddress, folder: Path) -> None:
        self._file = _file_on_node(address, folder / address.name)
        memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        header = pickle.loads(memory[address.header_start :].data)
        address.environment.set_up_process()
        self.producers, classes, self._shared, settings = deserialize(header, memory, copy=False)
        define_in_main(classes)
        module_settings.restore(settings)
        self._values: list[bytes | None] = [None] * len(self._shared)

    def set_shared_values(self, values: list[bytes]) -> None:
        """What the dataset has written itself stays, until the trainer writes something new."""
        for shared, old, new in zip(self._shared, self._values, values, strict=True):
            if new != old:
                _bytes_of(shared)[:] = np.frombuffer(new, np.uint8)
        self._values = list(values)


def _file_on_node(address: PayloadAddress, note: Path) -> BinaryIO:
    """The file has no name, so that it goes with its last actor however that one ends.

    The note says which actor last had it, and through which descriptor.
    """
    with note.open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        file = _open_again(note.read_text(), address.name)
        if file is None:
            file = tempfile.TemporaryFile(prefix=address.name, dir=note.parent)  # noqa: SIM115
            file.write(fetch(address.data))
            file.write(address.name.encode())
            file.flush()
        note.write_text(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    return file


def _open_again(path: str, name: str) -> BinaryIO | None:
    # The actor may have ended, and another process may have its id.
    try:
        if not os.path.isfile(path):
            return None
        file = open(path, "rb")  # noqa: SIM115
        file.seek(-len(name), os.SEEK_END)
    except OSError:
        return None
    return file if file.read() == name.encode() else None
