"""Takes batches of tensors to a device, or to pinned memory."""

import contextlib
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError, warn
from evenfeed.util import tree
from evenfeed.util.arrays import Array

_COPIES_IN_FLIGHT = 2
_PORTABLE = 1  # This is cudaHostRegisterPortable, which locks pages for every device.


def check_device(name: Any) -> torch.device | None:
    if name is None:
        return None
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device={name!r} is not a device, such as "cuda:0": {error}') from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device={name!r} does not exist: this process sees {torch.cuda.device_count()} CUDA "
            'device(s). Check CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        )
    return device


def refuse_xla(device: torch.device | None) -> None:
    if device is not None and device.type == "xla":
        raise ConfigError(
            "evenfeed does not deliver batches to torch_xla's devices, which need a mark_step "
            "after each. Leave out device= (under Accelerate, do not prepare the loader), pass "
            "rank and world_size, and wrap the loader in torch_xla's MpDeviceLoader."
        )


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def map_tensors(batch: Any, function: Callable[[Any], Any], method: str) -> Any:
    """Apply `function` to each tensor, and to each other object that has `method` of its own."""
    # A tokenizer's batch is a mapping whose own `to` works in place and skips nested values.
    is_opened = method == "to" and isinstance(batch, MutableMapping)
    if callable(getattr(batch, method, None)) and not is_opened:
        return function(batch)
    parts = tree.children(batch)
    if parts is None:
        return batch
    return tree.rebuild(batch, {key: map_tensors(parts[key], function, method) for key in parts})


class BlockingTransfer(Transfer):
    """The copy is complete when `start` returns."""

    def __init__(self, device: torch.device) -> None:
        self._move = operator.methodcaller("to", device)

    def start(self, batch: Any) -> Any:
        return map_tensors(batch, self._move, "to")


class PinningTransfer(Transfer):
    """Copies batches into pinned memory in a thread of its own, beside the model's work."""

    stays_on_host = True

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None

    def start(self, batch: Any) -> Future[Any]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "evenfeed-pin", torch.set_num_threads, (1,))
        # A new thread is on device 0, where pinning would give every rank a CUDA context.
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # type: ignore[no-untyped-call]
        return self._thread.submit(_pin, batch, device)

    def finish(self, started: Future[Any]) -> Any:
        return started.result()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
            self._thread = None


def _pin(batch: Any, device: int) -> Any:
    with torch.cuda.device(device):
        return map_tensors(batch, operator.methodcaller("pin_memory"), "pin_memory")


class CudaTransfer(Transfer):
    """Copies from page-locked slots on a side stream, beside the model's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = side_stream(device)
        # Source tensors are held until their event, so no slot is refilled during a copy.
        self._sources: deque[tuple[Any, Any]] = deque()
        self._pid = os.getpid()
        weakref.finalize(self, _await_copies, self._pid, self._sources).atexit = False

    def start(self, batch: Any) -> Any:
        while self._sources and (
            len(self._sources) >= _COPIES_IN_FLIGHT or self._sources[0][0].query()
        ):
            _release_oldest(self._sources)
        # Holding the batch would not do: a mapping's copy may share its contents, and drop these.
        sources: list[torch.Tensor] = []
        copies: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if is_plain(value):
                sources.append(value)
                with torch.cuda.stream(self._stream):
                    copies.append(value.to(self._device, non_blocking=True))
                return copies[-1]
            # record_stream cannot reach inside this value, so it goes on the caller's stream.
            return value.to(self._device)

        try:
            moved = map_tensors(batch, move, "to")
        finally:
            done = self._stream.record_event()
            self._sources.append((done, sources))
        return moved, copies, done

    def finish(self, started: Any) -> Any:
        moved, copies, done = started
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        for tensor in copies:
            # Without this, its memory could be reused while the model still reads it.
            tensor.record_stream(stream)
        return moved

    def close(self) -> None:
        _await_copies(self._pid, self._sources)


@cache
def side_stream(device: torch.device) -> Any:
    """There is one for each device, because PyTorch's allocator caches memory by stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _await_copies(pid: int, sources: deque[tuple[Any, Any]]) -> None:
    # A forked worker must not touch CUDA.
    while sources and os.getpid() == pid:
        _release_oldest(sources)


def _release_oldest(sources: deque[tuple[Any, Any]]) -> None:
    sources[0][0].synchronize()
    sources.popleft()


class PageLocker:
    """Page-locks memory for as long as it lives, so that copies from it are asynchronous."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_failed = False

    def __call__(self, memory: Array) -> None:
        if self._has_failed:
            return
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        address = memory.ctypes.data
        with torch.cuda.device(self._device):
            error = int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE))
        if not error:
            finalizer = weakref.finalize(memory, _unlock_pages, os.getpid(), self._device, address)
            finalizer.atexit = False
            return
        self._has_failed = True
        _clear_pending_error(runtime, self._device)
        warn(
            f"CUDA could not page-lock the memory for batches (error {error}), so they are copied "
            "from pageable memory, which is slower. Lower prefetch_bytes, or move batches "
            "yourself: pin_memory=True in place of device=, and under Accelerate "
            "device_placement=False."
        )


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
