"""Takes batches of tensors to a device, or to pinned memory."""

import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from evenfeed import tree
from evenfeed.arrays import Array
from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError, WorkerError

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
    """Calls one method on each tensor. The copy is complete when `start` returns."""

    def __init__(self, method: str, *arguments: Any) -> None:
        self._method = method
        self._call = operator.methodcaller(method, *arguments)

    def start(self, batch: Any) -> Any:
        return map_tensors(batch, self._call, self._method)


class CudaTransfer(Transfer):
    """Copies from page-locked slots on a side stream, beside the model's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Each source batch is held until its event, so its slot is not refilled during the copy.
        self._sources: deque[tuple[Any, Any]] = deque()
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
            # record_stream cannot reach inside this value, so it goes on the caller's stream.
            return value.to(self._device)

        moved = map_tensors(batch, move, "to")
        done = self._stream.record_event()
        self._sources.append((done, batch))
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


def _await_copies(pid: int, sources: deque[tuple[Any, Any]]) -> None:
    # A forked worker must not touch CUDA.
    while sources and os.getpid() == pid:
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
    if os.getpid() == pid:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
