"""CUDA's rules for locked memory and late copies, on the CPU. tests/gpu has the real device.

A copy from locked memory holds no reference to its source, and reads it only when it is awaited.
"""

import contextlib
import ctypes
import threading

import torch

from evenfeed.torch import device

NOT_SUPPORTED = 801


class Event:
    def __init__(self, copies):
        self._copies = copies

    def query(self):
        return not self._copies

    def synchronize(self):
        for target, address in self._copies:
            ctypes.memmove(target.data_ptr(), address, target.nbytes)
        self._copies = []


class SimulatedCuda:
    """It is the runtime, every stream and the record of what they were asked."""

    def __init__(self, patch):
        self.streams = self.locks = self.most_locked = 0
        self.refuses_locks = False
        self.pending_error = 0
        self.pinning_threads = set()
        self._locked = {}
        self._queued = []
        self._cpu_to = torch.Tensor.to
        replacements = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "cudart": lambda: self,
            "Stream": self._new_stream,
            "current_stream": lambda _: self,
            "stream": lambda _: contextlib.nullcontext(),
            "device": lambda _: contextlib.nullcontext(),
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch.Tensor, "to", lambda *args, **kwargs: self._to(*args, **kwargs))
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        patch.setattr(torch, "ones", self._launch_kernel)
        device.side_stream.cache_clear()

    def cudaHostRegister(self, address, size, _):
        if self.refuses_locks:
            self.pending_error = NOT_SUPPORTED
            return NOT_SUPPORTED
        self._locked[address] = size
        self.locks += 1
        self.most_locked = max(self.most_locked, sum(self._locked.copy().values()))
        return 0

    def cudaHostUnregister(self, address):
        self._locked.pop(address, None)

    def record_event(self):
        event = Event(self._queued)
        self._queued = []
        return event

    def wait_event(self, _):
        """The device would wait, but not the host."""

    def _new_stream(self, _):
        self.streams += 1
        return self

    def _launch_kernel(self, *_, **__):
        error, self.pending_error = self.pending_error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")

    def _pin(self, tensor):
        self.pinning_threads.add(threading.current_thread())
        return tensor.clone()

    def _to(self, tensor, *args, **kwargs):
        if not args or getattr(args[0], "type", None) != "cuda":
            return self._cpu_to(tensor, *args, **kwargs)
        address = tensor.data_ptr()
        is_locked = any(0 <= address - start < n for start, n in self._locked.copy().items())
        if not (is_locked and kwargs.get("non_blocking")):
            return tensor.clone()
        target = torch.empty_like(tensor)
        self._queued.append((target, address))
        return target
