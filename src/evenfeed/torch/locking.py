"""Page-locks the memory of batches, and keeps a locked slot from being refilled during a copy."""

import contextlib
import os
import threading
import weakref
from collections import deque
from typing import Any

import torch

from evenfeed.engine.buffers import lend
from evenfeed.errors import warn
from evenfeed.fetch.threads import is_background
from evenfeed.torch import driver
from evenfeed.util.arrays import Array

_PORTABLE = 1  # This is cudaHostRegisterPortable, which locks pages for every device.


class PageLocker:
    """Page-locks memory for as long as it lives, so that copies from it are asynchronous."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_failed = False

    def __call__(self, memory: Array) -> None:
        if self._has_failed:
            return
        error = _lock_pages(memory, self._device)
        if not error:
            return
        self._has_failed = True
        warn(
            f"CUDA could not page-lock the memory for batches (error {error}), so they are copied "
            "from pageable memory, which is slower. Lower prefetch_bytes, or move batches "
            "yourself: pin_memory=True in place of device=, and under Accelerate "
            "device_placement=False."
        )

    lock = __call__

    def guard(self, loan: Array) -> Array:
        return lend(loan, dropped_slots.add_if_exposed, loan)


class SlotLender:
    """Lets `pin_memory=True` hand out locked slots. One that it does not lock is copied from."""

    def __init__(self) -> None:
        self._locked: set[int] = set()
        self._has_failed = False

    def lock(self, memory: Array) -> None:
        if self._has_failed or dropped_slots.has_failed or not _may_call_cuda():
            return
        if _lock_pages(memory, torch.device("cuda", torch.cuda.current_device())):
            self._has_failed = True
        else:
            self._locked.add(memory.ctypes.data)

    def guard(self, loan: Array) -> Array:
        """This guards the whole slot, since a batch may hide arrays from the loader."""
        if loan.ctypes.data not in self._locked:
            return loan
        return lend(loan, dropped_slots.add, loan)


class DroppedSlots:
    """Holds each slot that the caller has dropped until no copy can be reading it.

    The caller may have queued a copy on any stream, so an event on the current one would not do.
    One object serves the process, because a batch may outlive its loader.
    """

    def __init__(self) -> None:
        self.has_failed = False
        # Under `device`, some batch has left a part on the host, where the caller can copy it.
        self.is_exposed = False
        self._dropped: deque[Array] = deque()
        self._waiting: deque[tuple[list[Any], list[Array]]] = deque()
        self._lock = threading.Lock()

    def add(self, loan: Array) -> None:
        """This is a finaliser, which may run during a graph capture, so it must not call CUDA."""
        self._dropped.append(loan)

    def add_if_exposed(self, loan: Array) -> None:
        """A slot that only the loader's own copies read need not wait for the model's work."""
        if self.is_exposed:
            self.add(loan)

    def free_finished(self) -> None:
        """The trainer calls this as it takes a batch. It never waits for the device."""
        if not (self._dropped or self._waiting) or not _may_call_cuda():
            return
        with self._lock:
            # A slot that is dropped from here on may have a copy that the events do not cover.
            if count := len(self._dropped):
                events = driver.record_all_streams()
                if events is None:
                    self.has_failed = True
                else:
                    self._waiting.append((events, [self._dropped.popleft() for _ in range(count)]))
            while self._waiting and all(event.query() for event in self._waiting[0][0]):
                self._waiting.popleft()


dropped_slots = DroppedSlots()


def _may_call_cuda() -> bool:
    """A background thread cannot tell whether the trainer is capturing a graph."""
    return not (is_background() or torch.cuda.is_current_stream_capturing())


def _lock_pages(memory: Array, device: torch.device) -> int:
    """Return CUDA's error, or 0 if the memory is now locked for as long as it lives."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address = memory.ctypes.data
    with torch.cuda.device(device):
        error = int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE))
    if error:
        _clear_pending_error(runtime, device)
    else:
        weakref.finalize(memory, _unlock_pages, os.getpid(), device, address).atexit = False
    return error


def _clear_pending_error(runtime: Any, device: torch.device) -> None:
    """CUDA keeps an error until it is asked for, and the model's next kernel would report it."""
    if hasattr(runtime, "cudaGetLastError"):
        runtime.cudaGetLastError()
        return
    # PyTorch does not export that function, but calls it after it launches a kernel.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


def _unlock_pages(pid: int, device: torch.device, address: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
