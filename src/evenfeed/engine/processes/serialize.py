"""Turns an object into a pickle and arrays in a slot, and back."""

import io
import pickle
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.processes.shared_memory import Slot
from evenfeed.util.arrays import SMALL, Array

# This takes the place of an array's bytes in the pickle. Loading puts the real ones there.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_INTEGERS_BY_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class Serialized(NamedTuple):
    """Where in the slot a pickle starts and ends, and where each of its arrays does."""

    start: int
    end: int
    spans: list[tuple[int, int]]


class Serializer(pickle.Pickler):
    """Serialises one object. Arrays that already lie in the slot are not copied."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._file = io.BytesIO()
        self._spans: list[tuple[int, int]] = []
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        super().__init__(self._file, 5, buffer_callback=_is_in_band)

    def serialize(self, value: Any) -> Serialized:
        self.dump(value)
        # The pickle goes in the slot too. In the report, text would be copied twice more.
        start = self._slot.write(self._file.getvalue())
        return Serialized(start, self._slot.used, self._spans)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            offset = self.place(value)
            self._spans.append((offset, offset + value.nbytes))
            dtype = value.dtype.str if value.dtype.kind in "biufc" else value.dtype
            return np.ndarray, (value.shape, dtype, _PLACEHOLDER)
        if issubclass(kind, self._tensor):
            return reduce_tensor(value)
        if isinstance(value, type | types.FunctionType) and not self.found_by_name(value):
            return self.reduce_code(value)
        return NotImplemented

    def reduce_code(self, value: Any) -> Any:
        """For lambdas, closures and local classes."""
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(value),)

    def place(self, array: Array) -> int:
        """Have the array's bytes in the slot, and return their offset."""
        may_be_in_slot = array.nbytes >= SMALL and array.flags.c_contiguous
        offset = self._slot.offset_of(array) if may_be_in_slot else None
        if offset is None:
            offset = self._slot.reserve(array.nbytes)
            np.ndarray(array.shape, array.dtype, self._slot.memory, offset)[...] = array
        return offset

    def found_by_name(self, value: Any) -> bool:
        # cloudpickle alone would copy the classes of __main__, and isinstance would then fail.
        module = str(value.__module__)
        names = value.__qualname__.split(".")
        if module not in sys.modules:
            # A package may import a module, such as numpy.rec, only when it is asked for it.
            module, *names = module.split(".") + names
        found = sys.modules.get(module)
        for name in names:
            found = getattr(found, name, None)
        return found is value and value.__module__ in sys.modules


def deserialize(serialized: Serialized, memory: Array, *, copy: bool) -> Any:
    """Rebuild the object over `memory`, or from copies.

    Small arrays are always copied, so that labels kept for a metric do not hold a slot.
    """
    buffers = [
        memory[start:end].copy() if copy or end - start < SMALL else memory[start:end]
        for start, end in serialized.spans
    ]
    return pickle.loads(memory[serialized.start : serialized.end].data, buffers=buffers)


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


def reduce_tensor(tensor: Any) -> Any:
    """Has a dense CPU tensor travel as an array. PyTorch would send all of the storage it views."""
    torch = sys.modules["torch"]
    kind = type(tensor)
    # A subclass with a dispatch of its own may have no memory at all.
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return NotImplemented
    is_dense = tensor.is_cpu and tensor.layout is torch.strided
    if not is_dense or tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    if kind is torch.Tensor and not (tensor.requires_grad or tensor.__dict__):
        return _reduce_plain(tensor)

    rebuild, arguments, *rest = reduced = tensor.__reduce_ex__(5)
    has_attributes = rebuild.__name__ == "_rebuild_from_type_v2"
    if not has_attributes and kind is not torch.Tensor:
        return reduced
    plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
    values = (plain, tensor.requires_grad)
    if not has_attributes:
        return _with_gradient, values
    # PyTorch's own function then restores the class and the attributes.
    return rebuild, (_with_gradient, arguments[1], values, arguments[3]), *rest


def _with_gradient(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_(requires_grad)


def _reduce_plain(tensor: Any) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    dtype = tensor.dtype
    axes = None
    if not tensor.is_contiguous():
        # Permuting keeps the memory format, such as channels_last.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order)
        axes = [order.index(axis) for axis in range(len(order))]
    try:
        # Forcing costs four more calls, and only these two kinds of view need it.
        array = tensor.numpy(force=tensor.is_conj() or tensor.is_neg())
    except TypeError:
        # NumPy lacks some dtypes, such as bfloat16, so their bits travel as integers.
        array = tensor.view(getattr(torch, _INTEGERS_BY_SIZE[dtype.itemsize])).numpy()
    return _rebuild_tensor, (array, dtype, axes)


def _rebuild_tensor(array: Array, dtype: Any, axes: list[int] | None) -> Any:
    # Unpickling the dtype has imported torch.
    tensor = sys.modules["torch"].from_numpy(array)
    if tensor.dtype is not dtype:
        tensor = tensor.view(dtype)
    return tensor if axes is None else tensor.permute(axes)
