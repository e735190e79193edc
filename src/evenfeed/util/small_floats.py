"""Floats that NumPy lacks, such as bfloat16. PyTorch and ml_dtypes each have their own."""

import importlib
import sys
from typing import Any

import numpy as np

from evenfeed.util.arrays import Array


def is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def is_small_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return bool(value.is_floating_point() and value.itemsize < 4 and value.dtype != torch.float16)


def as_array(value: Any) -> Any:
    """As `np.asarray`, but a tensor of small floats stays one, since ml_dtypes may be missing."""
    if type(value) is np.ndarray or is_small_tensor(value):
        return value
    return np.asarray(value)


def holds_plain_numbers(array: Any) -> bool:
    """Whether a result of `as_array` has numbers, rather than text, dates or objects."""
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biufc" or is_small_array(array)
    return is_small_tensor(array)


def for_numpy(tensor: Any) -> Any:
    """Return an array that views a tensor of small floats, and anything else as it is."""
    if not is_small_tensor(tensor):
        return tensor
    importlib.import_module("ml_dtypes")  # This teaches NumPy the names that PyTorch uses.
    bits: Array = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}")).numpy()
    return bits.view(str(tensor.dtype).removeprefix("torch."))


def for_torch(array: Any) -> Any:
    """Return an array as a tensor, with no copy where that can be, and anything else as it is."""
    if not isinstance(array, np.ndarray):
        return array
    torch = sys.modules["torch"]
    # Only a type that has been added to NumPy needs the slower look at its module.
    if array.dtype.isbuiltin == 1 or not is_small_array(array):
        return torch.from_numpy(array)
    bits = np.require(array, requirements=["C", "W"]).view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
