"""Destinations for batches of tensors: a device, or pinned memory."""

import copy
import dataclasses
import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from evenfeed.engine.base import MemoryHook
from evenfeed.engine.delivering import Destination, Transfer
from evenfeed.errors import WorkerError
from evenfeed.fetch.collate import Array, like
from evenfeed.torch.framework import is_plain

_COPIES_IN_FLIGHT = 2
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device


def map_tensors(batch: Any, function: Callable[[Any], Any], method: str) -> Any:
    """Apply `function` to each tensor, and to each other object that has `method` of its own."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping) and not (
        method == "pin_memory" and hasattr(batch, method)
    ):
        mapped = copy.copy(batch)
        for key, item in batch.items():
            mapped[key] = map_tensors(item, function, method)
        return mapped
    if callable(getattr(batch, method, None)):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(item, function, method) for key, item in batch.items()}
    if isinstance(batch, tuple | list):
        return like(batch, [map_tensors(item, function, method) for item in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            item = map_tensors(getattr(batch, field.name), function, method)
            object.__setattr__(record, field.name, item)
        return record
    return batch


class Device(Destination):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def memory_hook(self) -> MemoryHook | None:
        return partial(lock_pages, self._resolved()) if self._device.type == "cuda" else None

    def open(self) -> Transfer:
        if self._device.type == "cuda":
            return _CudaTransfer(self._resolved())
        return _Copy(lambda value: value.to(self._device), "to")

    def place(self, array: torch.Tensor) -> torch.Tensor:
        # A blocking copy would wait for the model's queued work. From pageable memory, CUDA has
        # read the source by the time it returns.
        return array.to(self._resolved(), non_blocking=self._device.type == "cuda")

    def _resolved(self) -> torch.device:
        """Plain "cuda" is the caller's current device at first use, for batches and steps alike."""
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        return self._device


class Pinned(Destination):
    """PyTorch's own pinned memory, not a locked slot: the caller's asynchronous copy may outlive
    its last view of the batch, and only PyTorch's allocator waits for that."""

    def open(self) -> Transfer | None:
        if not torch.cuda.is_available():
            return None
        return _Copy(lambda value: value.pin_memory(), "pin_memory")


class _Copy(Transfer):
    """Complete when `start` returns."""

    def __init__(self, function: Callable[[Any], Any], method: str) -> None:
        self._function, self._method = function, method

    def start(self, batch: Any) -> Any:
        return map_tensors(batch, self._function, self._method)


class _CudaTransfer(Transfer):
    """Copies from page-locked slots on a side stream, beside the model's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Holding a source batch keeps its slot from being refilled while the copy reads it.
        self._sources: deque[tuple[Any, Any]] = deque()  # event, batch
        self._pid = os.getpid()
        weakref.finalize(self, _await_copies, self._pid, self._sources).atexit = False

    def start(self, batch: Any) -> Any:
        while self._sources and (
            len(self._sources) >= _COPIES_IN_FLIGHT or self._sources[0][0].query()
        ):
            _release_oldest(self._sources)
        copies: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if is_plain(value):
                with torch.cuda.stream(self._stream):
                    copies.append(value.to(self._device, non_blocking=True))
                return copies[-1]
            return value.to(self._device)  # record_stream cannot reach it: the caller's stream

        moved = map_tensors(batch, move, "to")
        done = self._stream.record_event()
        self._sources.append((done, batch))
        return moved, copies, done

    def finish(self, started: Any) -> Any:
        moved, copies, done = started
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        for tensor in copies:
            tensor.record_stream(stream)  # else its memory could be reused while the model reads
        return moved

    def close(self) -> None:
        _await_copies(self._pid, self._sources)


def _await_copies(pid: int, sources: deque[tuple[Any, Any]]) -> None:
    while sources and os.getpid() == pid:  # a forked worker must not touch CUDA
        _release_oldest(sources)


def _release_oldest(sources: deque[tuple[Any, Any]]) -> None:
    sources[0][0].synchronize()
    sources.popleft()


def lock_pages(device: torch.device, memory: Array) -> None:
    """Page-lock `memory` for as long as it lives, so that copies from it are asynchronous."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address = memory.ctypes.data
    with torch.cuda.device(device):
        failed = int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE))
    if failed:
        raise WorkerError(
            f"CUDA could not page-lock {memory.nbytes:,} bytes for batches (error {failed}). Lower "
            "prefetch_bytes, or move batches yourself: pin_memory=True in place of device=, and "
            "under Accelerate device_placement=False."
        )
    weakref.finalize(memory, _unlock_pages, os.getpid(), device, address).atexit = False


def _unlock_pages(pid: int, device: torch.device, address: int) -> None:
    if os.getpid() == pid:  # a forked worker must not touch CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
