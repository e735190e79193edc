"""Takes batches of tensors to a device, or to pinned memory."""

import contextlib
import operator
import os
import weakref
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError
from evenfeed.torch import locking
from evenfeed.torch.bundling import copy_all
from evenfeed.util import tree

_COPIES_IN_FLIGHT = 2
_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))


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


def _is_copied_whole(batch: Any) -> bool:
    """Whether the batch on the device is sure to share nothing that can change with this one."""
    parts = tree.children(batch)
    if parts is None:
        return is_plain(batch) or isinstance(batch, _IMMUTABLE)
    # The copy of any other mapping may share its contents, and so may an object's own `to`.
    is_foreign = isinstance(batch, Mapping) or hasattr(batch, "to")
    is_copied = isinstance(batch, dict | UserDict) or not is_foreign
    return is_copied and all(map(_is_copied_whole, parts.values()))


class BlockingTransfer(Transfer):
    """The copy is complete when `start` returns."""

    def __init__(self, device: torch.device) -> None:
        self._move = operator.methodcaller("to", device)

    def start(self, batch: Any) -> Any:
        return map_tensors(batch, self._move, "to")


class PinningTransfer(Transfer):
    """Pins batches in a thread of its own. PyTorch does not copy a tensor in a locked slot."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None

    def start(self, batch: Any) -> Future[Any]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "evenfeed-pin", torch.set_num_threads, (1,))
        # A new thread is on device 0, where pinning would give every rank a CUDA context.
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # type: ignore[no-untyped-call]
        return self._thread.submit(_pin, batch, device)

    def finish(self, started: Future[Any]) -> Any:
        locking.dropped_slots.free_finished()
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
        return _is_copied_whole(batch)

    def start(self, batch: Any) -> Any:
        with self._holding(batch) as sources:
            moved, owners = self._copy(batch, sources)
        return moved, owners, self._sources[-1][0]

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
            if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
                results.append(leaf)
            elif not isinstance(leaf, (*_IMMUTABLE, np.ndarray)):
                self._side.has_hidden_tensors = True
        return result, [each for each in results if each.is_cuda], self._sources[-1][0]

    def finish(self, started: Any) -> Any:
        locking.dropped_slots.free_finished()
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
        if not _is_copied_whole(batch):
            locking.dropped_slots.is_exposed = True
        if self._side.has_hidden_tensors:
            self._side.wait_for_caller()
        # The batch alone would not do: a mapping's copy may share its contents, and drop these.
        sources = [part for part in _movable_parts(batch) if is_plain(part)]
        try:
            yield sources
        finally:
            self._sources.append((self._side.stream.record_event(), (batch, sources)))

    def _copy(self, batch: Any, sources: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """Return the batch on the device, and the tensors that own the side stream's part of it."""
        with torch.cuda.stream(self._side.stream):
            copies, owners = copy_all(sources, self._device)
        # A tensor that a batch has twice, as inputs and as labels, gets two copies.
        copies_of = defaultdict(list)
        for source, copy in zip(sources, copies, strict=True):
            copies_of[id(source)].append(copy)

        def move(value: Any) -> Any:
            ready = copies_of[id(value)]
            # record_stream cannot reach inside any other value, so it goes on the caller's stream.
            return ready.pop() if ready else value.to(self._device)

        return map_tensors(batch, move, "to"), owners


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
