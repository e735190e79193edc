"""Default collation into tensors, written straight into memory that the engine supplies.

Batches have the structure and dtypes of PyTorch's `default_collate`, and follow the rules that are
registered with it. They differ only where its batch would lose or change a value.
"""

import copy
import math
import threading
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as torch_collate

from evenfeed.fetch import fields
from evenfeed.fetch.backend import PLAIN_ARRAYS
from evenfeed.fetch.collate import (
    LARGE,
    Staged,
    collate_staged,
    stack_alike,
    stack_integers,
    stack_mixed,
)
from evenfeed.fetch.copying import stack_past_cache
from evenfeed.fetch.fields import Unstacked, is_array, is_record, map_fields
from evenfeed.fetch.joining import Joined, join, with_plain_keys
from evenfeed.torch.device import is_plain
from evenfeed.util import small_floats, tree
from evenfeed.util.arrays import SMALL, Allocate, Array

RULES: dict[Any, Callable[..., Any]] = torch_collate.default_collate_fn_map
_BYTE = np.dtype(np.uint8)
# For an array below this many bytes, waking PyTorch's threads takes longer than they save.
_SMALLEST_FOR_THREADS = 256 << 10


def collate(samples: Sequence[Any], allocate: Allocate) -> Any:
    first = samples[0]
    if type(first) is Staged:
        return torch.as_tensor(collate_staged(samples, lambda column: collate(column, allocate)))
    # The rules are read each time, since callers may register their own.
    rule = _rule_for(first)
    if rule is not None and rule not in _STACKING:
        # A rule may walk on through PyTorch's `collate`, and then meets staged arrays.
        rules = {Staged: lambda column, **_: collate(column, allocate), **RULES}
        return rule(samples, collate_fn_map=rules)
    if not fields.has_one_type(samples):
        fields.require_alike(samples)
        if any(map(is_array, samples)):
            return _stack_mixed(samples, rule)
    if rule is not None:
        return _STACKING[rule](samples, allocate)

    if first is None or isinstance(first, Unstacked):
        # PyTorch lists None after text, and a field must not fail for the order of its rows.
        return list(samples)
    if isinstance(first, (fields.CONTAINERS, Sequence)) or is_record(first):
        return _rebuild(first, map_fields(samples, partial(_collate_field, allocate)))
    raise TypeError(torch_collate.default_collate_err_msg_format.format(type(first)))


def _collate_field(allocate: Allocate, key: Any, column: Sequence[Any]) -> Any:
    if type(key) is Joined:
        return small_floats.for_torch(join(column, allocate))
    return collate(column, allocate)


def _rule_for(value: Any) -> Callable[..., Any] | None:
    rule = RULES.get(type(value))
    if rule is not None or not isinstance(value, tuple(RULES)):
        return rule
    return next(rule for kind, rule in RULES.items() if isinstance(value, kind))


def _rebuild(model: Any, parts: dict[Any, Any]) -> Any:
    """A container for `parts`, of the type that PyTorch gives for samples like `model`."""
    if type(model) is dict:
        return with_plain_keys(parts)
    if tree.is_named_tuple(model) or not isinstance(model, Mapping | Sequence):
        return tree.rebuild(model, parts)
    plain = parts if isinstance(model, Mapping) else list(parts.values())
    if isinstance(model, tuple):
        return plain
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(plain)  # type: ignore[call-arg]
        container = copy.copy(model)
        for key, part in parts.items():
            container[key] = part
    except TypeError:
        return plain
    return container


def _stack_mixed(values: Sequence[Any], rule: Callable[..., Any] | None) -> torch.Tensor:
    """Values of several types or dtypes, in PyTorch's dtype unless they are too large for it."""
    exact = stack_mixed(list(map(_as_numpy, values)))
    if type(exact) is not np.ndarray and np.ma.is_masked(exact):
        raise TypeError("a tensor cannot hold the mask of a masked array. Call its filled()")
    if rule in _OF_NUMBERS:
        stacked: torch.Tensor = rule(values)
    else:
        stacked = torch.stack([torch.as_tensor(value) for value in values])
    # To round 0.1 is no fault, but to round an id or a timestamp is.
    is_changed = _as_numpy(stacked) != exact
    if not (abs(exact[is_changed]) >= _first_rounded(stacked.dtype)).any():
        return stacked
    return torch.from_numpy(np.asarray(exact))


def _first_rounded(dtype: torch.dtype) -> float:
    return 1 / torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0


def _as_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # NumPy lacks some of the small floats.
    wide = value.double() if value.is_floating_point() else value
    return wide.numpy(force=True)


def empty(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor | None:
    """A tensor in the engine's memory, or None where torch's own will do."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < SMALL:
        return None
    return torch.from_numpy(allocate((nbytes,), _BYTE)).view(dtype).view(shape).detach()


def _stack_tensors(tensors: Sequence[torch.Tensor], allocate: Allocate) -> torch.Tensor:
    first = tensors[0]
    dtype = first.dtype
    if len({tensor.dtype for tensor in tensors}) > 1:
        return _stack_mixed(tensors, None)
    is_large = is_plain(first) and first.nbytes * len(tensors) >= SMALL
    if not is_large or any(tensor.requires_grad for tensor in tensors):
        return stack_privately(tensors)
    out = empty((len(tensors), *first.shape), dtype, allocate)
    assert out is not None
    if first.nbytes >= LARGE and _stack_past_cache(tensors, out):
        return out
    return torch.stack(list(tensors), out=out)


def _stack_past_cache(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> bool:
    try:
        return stack_past_cache([tensor.numpy() for tensor in tensors], out.numpy())
    except (TypeError, RuntimeError):
        # NumPy lacks some dtypes, and cannot view every tensor.
        return False


def stack_privately(tensors: Sequence[torch.Tensor], **_: Any) -> torch.Tensor:
    return torch.stack(list(tensors))


def _stack_integers(values: Sequence[Any], _: Allocate) -> torch.Tensor:
    if type(values[0]) is not int:
        return torch.tensor(values)
    # This takes a fifth of torch.tensor's time.
    return torch.from_numpy(stack_integers(values))


def _stack_floats(values: Sequence[Any], _: Allocate) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float64))


def _stack_arrays(arrays: Sequence[Array], allocate: Allocate) -> torch.Tensor:
    first = arrays[0]
    if type(first) in PLAIN_ARRAYS and first.dtype.kind in "biufc":
        if _copies_faster_in_threads(first) and (tensors := _view_as_tensors(arrays)):
            return _stack_tensors(tensors, allocate)
        stacked = stack_alike(arrays, allocate)
        if stacked is not None:
            return torch.from_numpy(stacked)
    return _stack_mixed(arrays, None)


def _copies_faster_in_threads(array: Array) -> bool:
    """PyTorch copies in several threads, and NumPy in one."""
    if array.nbytes < _SMALLEST_FOR_THREADS or torch.get_num_threads() == 1:
        return False
    # Workers use the cores already, and a forked one would wait for threads that it has lost.
    return get_worker_info() is None and threading.current_thread() is threading.main_thread()


def _view_as_tensors(arrays: Sequence[Array]) -> list[torch.Tensor] | None:
    # PyTorch warns of a read-only array. Asking `flags.writeable` would warn of a broadcast one.
    if not all(type(each) in PLAIN_ARRAYS and not each.data.readonly for each in arrays):
        return None
    try:
        return [torch.from_numpy(each) for each in arrays]
    except ValueError:
        # A tensor cannot have every stride that an array can, such as that of a flipped image.
        return None


_OF_NUMBERS = (
    torch_collate.collate_int_fn,
    torch_collate.collate_float_fn,
    torch_collate.collate_numpy_scalar_fn,
)
# These take the place of PyTorch's rules, for values that are all of one type.
_STACKING: dict[Any, Callable[[Sequence[Any], Allocate], torch.Tensor]] = {
    torch_collate.collate_tensor_fn: _stack_tensors,
    stack_privately: _stack_tensors,
    torch_collate.collate_numpy_array_fn: _stack_arrays,
    torch_collate.collate_int_fn: _stack_integers,
    torch_collate.collate_float_fn: _stack_floats,
    torch_collate.collate_numpy_scalar_fn: lambda values, _: torch.as_tensor(values),
}
