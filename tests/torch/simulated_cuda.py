"""CUDA's rules for locked memory, streams and late copies, on the CPU. tests/gpu has the device.

A copy from locked memory holds no reference to its source. It reads that twice: at once, so that
later work has values, and when its stream gets to it. If the two differ, the source was reused too
early, and the target gets the wrong values, as it would on a device.
"""

import contextlib
import ctypes
import threading
import weakref

import torch

from evenfeed.torch import device, driver, locking

NOT_SUPPORTED = 801


class Copy:
    def __init__(self, source, target):
        self.is_done = False
        self.address = source.data_ptr()
        self._target = target
        self._first = ctypes.string_at(self.address, target.nbytes)

    def run(self):
        if not self.is_done:
            self.is_done = True
            if ctypes.string_at(self.address, len(self._first)) != self._first:
                ctypes.memmove(self._target.data_ptr(), self.address, len(self._first))

    def spoil(self):
        self.is_done = True
        ctypes.memset(self._target.data_ptr(), 0xFF, len(self._first))


class Event:
    def __init__(self, copies=()):
        self.copies = list(copies)
        self.cuda_event = id(self)

    def query(self):
        return all(copy.is_done for copy in self.copies)

    def synchronize(self):
        for copy in self.copies:
            copy.run()


class Stream:
    """It is always busy: its copies run only once somebody waits for them."""

    def __init__(self, cuda):
        self._cuda = cuda
        self.queued = []

    def record_event(self):
        self.queued = [copy for copy in self.queued if not copy.is_done]
        event = Event(self.queued)
        self._cuda.events[event.cuda_event] = event
        return event

    def synchronize(self):
        self.record_event().synchronize()

    def wait_event(self, _):
        """The device would wait, but not the host."""

    def wait_stream(self, _):
        self._cuda.waits_for_streams += 1


class SimulatedCuda:
    """It is the runtime, the driver and the record of what they were asked."""

    def __init__(self, patch):
        self.locks = self.most_locked = self.transfers = self.waits_for_streams = 0
        self.refuses_locks = self.refuses_events = self.is_capturing = False
        self.events = weakref.WeakValueDictionary()
        self.recording_threads = []
        self.bytes_copied_to_pin = 0
        self.pending_error = 0
        self.pinning_threads = set()
        self.default_stream = self._current = Stream(self)
        self.side_streams = []
        self._locked = {}
        self._cpu_to = torch.Tensor.to
        empty = torch.empty
        replacements = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "synchronize": self.synchronize,
            "cudart": lambda: self,
            "Stream": self._new_stream,
            "current_stream": self.current_stream,
            "stream": self._use_stream,
            "device": lambda _: contextlib.nullcontext(),
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch.Tensor, "to", lambda *args, **kwargs: self._to(*args, **kwargs))
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        patch.setattr(torch, "ones", self._launch_kernel)
        patch.setattr(torch.Tensor, "is_pinned", lambda tensor: self._is_pinned(tensor))
        patch.setattr(torch, "empty", lambda *args, pin_memory=0, **rest: empty(*args, **rest))
        patch.setattr(driver, "load_driver", lambda: self)
        patch.setattr(locking, "dropped_slots", locking.DroppedSlots())
        self.forget_devices()

    @property
    def streams(self):
        return len(self.side_streams)

    def forget_devices(self):
        device.side_stream.cache_clear()
        # The slots that this still holds must be unlocked here.
        locking.dropped_slots.__init__()

    def current_stream(self, _=None):
        return self._current

    def cudaHostRegister(self, address, size, _):
        assert not self.is_capturing
        if self.refuses_locks:
            self.pending_error = NOT_SUPPORTED
            return NOT_SUPPORTED
        self._locked[address] = size
        self.locks += 1
        self.most_locked = max(self.most_locked, sum(self._locked.copy().values()))
        return 0

    def cudaHostUnregister(self, address):
        """A copy that is still queued would read memory that may be gone."""
        size = self._locked.pop(address, 0)
        for copy in self._queued():
            if 0 <= copy.address - address < size:
                copy.spoil()

    def cuDevicePrimaryCtxGetState(self, _device, _flags, is_active):
        ctypes.cast(is_active, ctypes.POINTER(ctypes.c_int))[0] = 1
        return 0

    def cuCtxGetCurrent(self, _context):
        return 0

    def cuCtxRecordEvent(self, _context, event):
        assert not self.is_capturing
        self.recording_threads.append(threading.current_thread())
        if self.refuses_events:
            return NOT_SUPPORTED
        self.events[event.value].copies = self._queued()
        return 0

    def synchronize(self, but_last=0):
        """The device catches up, except for the last few copies."""
        queued = self._queued()
        Event(queued[: max(len(queued) - but_last, 0)]).synchronize()

    def _queued(self):
        streams = [self.default_stream, *self.side_streams]
        return [copy for stream in streams for copy in stream.queued if not copy.is_done]

    def is_locked(self, tensor):
        address = tensor.data_ptr()
        return any(0 <= address - start < size for start, size in self._locked.copy().items())

    def _new_stream(self, _=None):
        self.side_streams.append(Stream(self))
        return self.side_streams[-1]

    @contextlib.contextmanager
    def _use_stream(self, stream):
        outer = self._current
        self._current = stream
        try:
            yield
        finally:
            self._current = outer

    def _launch_kernel(self, *_, **__):
        error, self.pending_error = self.pending_error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")

    def _pin(self, tensor):
        self.pinning_threads.add(threading.current_thread())
        if self.is_locked(tensor):
            return tensor
        self.bytes_copied_to_pin += tensor.nbytes
        pinned = tensor.clone()
        pinned.untyped_storage().is_from_pin_memory = True
        return pinned

    def _is_pinned(self, tensor):
        return self.is_locked(tensor) or hasattr(tensor.untyped_storage(), "is_from_pin_memory")

    def _to(self, tensor, *args, **kwargs):
        if not args or not str(args[0]).startswith("cuda"):
            return self._cpu_to(tensor, *args, **kwargs)
        self.transfers += 1
        target = tensor.clone()
        if self.is_locked(tensor) and kwargs.get("non_blocking"):
            self._current.queued.append(Copy(tensor, target))
        return target
