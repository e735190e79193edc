"""Takes batches of tensors to a device, or to pinned memory."""

import contextlib
import operator
import os
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError, warn
from evenfeed.util import tree
from evenfeed.util.arrays import Array

_COPIES_IN_FLIGHT = 2
_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))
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
    if _has_own(batch, method):
        return function(batch)
    parts = tree.children(batch)
    if parts is None:
        return batch
    return tree.rebuild(batch, {key: map_tensors(parts[key], function, method) for key in parts})


def _has_own(value: Any, method: str) -> bool:
    # A tokenizer's batch is a mapping whose own `to` works in place and skips nested values.
    is_opened = method == "to" and isinstance(value, MutableMapping)
    return callable(getattr(value, method, None)) and not is_opened


def _movable_parts(batch: Any) -> list[Any]:
    """Return what `map_tensors` would call `to` on."""
    if _has_own(batch, "to"):
        return [batch]
    parts = tree.children(batch) or {}
    return [found for part in parts.values() for found in _movable_parts(part)]


class BlockingTransfer(Transfer):
    """The copy is complete when `start` returns."""

    def __init__(self, device: torch.device) -> None:
        self._move = operator.methodcaller("to", device)

    def start(self, batch: Any) -> Any:
        return map_tensors(batch, self._move, "to")


class PinningTransfer(Transfer):
    """Copies batches into pinned memory in a thread of its own, beside the model's work."""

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

    def can_repeat(self, batch: Any) -> bool:
        return True

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
            self._thread = None


def _pin(batch: Any, device: int) -> Any:
    with torch.cuda.device(device):
        return map_tensors(batch, operator.methodcaller("pin_memory"), "pin_memory")


class CudaTransfer(Transfer):
    """Copies from page-locked slots and transforms on a side stream, beside the model's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = side_stream(device)
        self._has_transformed = False
        # Sources are held until their event, so no slot is refilled during a copy.
        self._sources: deque[tuple[Any, Any]] = deque()
        self._pid = os.getpid()
        weakref.finalize(self, _await_copies, self._pid, self._sources).atexit = False

    def can_transform(self, batch: Any) -> bool:
        """An object with a `to` of its own is moved on the caller's stream, and must stay there."""
        return all(map(is_plain, _movable_parts(batch)))

    def can_repeat(self, batch: Any) -> bool:
        parts = tree.children(batch)
        if parts is None:
            return is_plain(batch) or isinstance(batch, _IMMUTABLE)
        # The copy of any other mapping may share its contents, and so may an object's own `to`.
        is_foreign = isinstance(batch, Mapping) or hasattr(batch, "to")
        is_copied = isinstance(batch, dict | UserDict) or not is_foreign
        return is_copied and all(map(self.can_repeat, parts.values()))

    def start(self, batch: Any) -> Any:
        with self._holding(batch) as sources:
            moved, copies = self._copy(batch, sources)
        return moved, copies, self._sources[-1][0]

    def start_transformed(self, batch: Any, transform: Callable[[Any], Any]) -> Any:
        if not self._has_transformed:
            # The transform may read tensors that the caller has only just made.
            self._side.wait_for_caller()
            self._has_transformed = True
        with self._holding(batch) as sources:
            moved, _ = self._copy(batch, sources)
            with torch.cuda.stream(self._side.stream):
                result = transform(moved)
        results = []
        for leaf in tree.leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
                results.append(leaf)
            elif not isinstance(leaf, (*_IMMUTABLE, np.ndarray)):
                self._side.has_hidden_tensors = True
        return result, [each for each in results if each.is_cuda], self._sources[-1][0]

    def finish(self, started: Any) -> Any:
        batch, tensors, done = started
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        for tensor in tensors:
            # Without this, its memory could be reused while the model still reads it.
            tensor.record_stream(stream)
        return batch

    def close(self) -> None:
        _await_copies(self._pid, self._sources)

    @contextlib.contextmanager
    def _holding(self, batch: Any) -> Iterator[list[Any]]:
        """Give the batch's tensors, and hold them until the work that is queued here is done."""
        while self._sources and (
            len(self._sources) >= _COPIES_IN_FLIGHT or self._sources[0][0].query()
        ):
            _release_oldest(self._sources)
        if self._side.has_hidden_tensors:
            self._side.wait_for_caller()
        # The batch alone would not do: a mapping's copy may share its contents, and drop these.
        sources = [part for part in _movable_parts(batch) if is_plain(part)]
        try:
            yield sources
        finally:
            self._sources.append((self._side.stream.record_event(), (batch, sources)))

    def _copy(self, batch: Any, sources: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        with torch.cuda.stream(self._side.stream):
            copies = [source.to(self._device, non_blocking=True) for source in sources]
        copy_of = dict(zip(map(id, sources), copies, strict=True))

        def move(value: Any) -> Any:
            # record_stream cannot reach inside any other value, so it goes on the caller's stream.
            return copy_of[id(value)] if id(value) in copy_of else value.to(self._device)

        return map_tensors(batch, move, "to"), copies


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # A transform has returned an object that `record_stream` cannot reach into. From then on,
        # memory that the caller has dropped may be reused only after the caller's queued work.
        self.has_hidden_tensors = False

    def wait_for_caller(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self._device))


@cache
def side_stream(device: torch.device) -> SideStream:
    """There is one for each device, because PyTorch's allocator caches memory by stream."""
    return SideStream(device)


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
