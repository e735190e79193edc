"""Lets PyTorch tensors travel as arrays, without this package importing torch."""

import sys
from typing import Any

from evenfeed.fetch.collate import Array

_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def reduce_tensor(tensor: Any) -> Any:
    """A recipe for pickle that holds a plain CPU tensor as an array; else NotImplemented."""
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.__dict__
    if not plain or tensor.requires_grad or tensor.is_quantized or tensor.is_nested:
        return NotImplemented

    dtype, axes = tensor.dtype, None
    if not tensor.is_contiguous():
        # Keep the memory format, such as channels_last.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor, axes = tensor.permute(order), [order.index(i) for i in range(len(order))]
    try:
        array = tensor.numpy(force=True)
    except TypeError:  # bfloat16 and others that NumPy lacks: send the bits
        array = tensor.view(getattr(torch, _INTEGERS[dtype.itemsize])).numpy()
    return _rebuild, (array, dtype, axes)


def _rebuild(array: Array, dtype: Any, axes: list[int] | None) -> Any:
    tensor = sys.modules["torch"].from_numpy(array)  # unpickling the dtype imported torch
    if tensor.dtype is not dtype:
        tensor = tensor.view(dtype)
    return tensor if axes is None else tensor.permute(axes)
