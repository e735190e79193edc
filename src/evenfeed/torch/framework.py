"""Collation and worker set-up as PyTorch does them.

PyTorch's own `collate` walks the samples, so structure and dtypes are its by construction. Only
the stacking of arrays and tensors is replaced, to write into the engine's memory.
"""

import dataclasses
import math
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.random  # else the first batch would wait for it
import torch
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from evenfeed.fetch.collate import SMALL, Allocate, Array, collate_fields, stack_alike
from evenfeed.fetch.framework import Framework, Worker
from evenfeed.fetch.staging import LARGE, Staged, collate_staged
from evenfeed.plan.hashing import Ids

_RULES: dict[Any, Callable[..., Any]] = torch_collate.default_collate_fn_map
_BYTE = np.dtype(np.uint8)


class _Record(ABC):  # noqa: B024
    """Matches the dataclasses that PyTorch's collation would refuse."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return dataclasses.is_dataclass(other) and not issubclass(other, Mapping | Sequence)


class Torch(Framework):
    def __init__(self, worker_init_fn: Callable[[int], object] | None) -> None:
        self._worker_init_fn, self.sets_up_workers = worker_init_fn, worker_init_fn is not None

    def convert(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        narrow = tensor.is_floating_point() and torch.get_default_dtype() is not torch.float64
        return tensor.float() if narrow else tensor  # never less, or weights would not sum to 1

    def adopt(self, column: Any) -> Any:
        return torch.from_numpy(column) if isinstance(column, np.ndarray) else column

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        def again(column: list[Any]) -> Any:
            return self.collate(column, allocate)

        faster: dict[Any, Callable[..., Any]] = {
            torch_collate.collate_tensor_fn: lambda items, **_: _stack_tensors(items, allocate),
            _stack_privately: lambda items, **_: _stack_tensors(items, allocate),
            torch_collate.collate_numpy_array_fn: lambda items, **_: _stack_arrays(items, allocate),
            torch_collate.collate_int_fn: lambda items, **_: _stack_integers(items),
        }
        # Read each time, since callers may register rules of their own.
        rules = {kind: faster.get(rule, rule) for kind, rule in _RULES.items()}
        rules[Staged] = lambda items, **_: torch.as_tensor(collate_staged(items, again))
        rules[_Record] = lambda items, **_: collate_fields(items, again)
        return torch_collate.collate(samples, collate_fn_map=rules)

    def empty_batch(self, value: Any, rows: int, allocate: Allocate) -> Any:
        if not is_plain(value):
            stock = _RULES[np.ndarray] is torch_collate.collate_numpy_array_fn
            return super().empty_batch(value, rows, allocate) if stock else None
        stock = _RULES[torch.Tensor] in (torch_collate.collate_tensor_fn, _stack_privately)
        if not stock or value.nbytes < LARGE:
            return None
        return _empty((rows, *value.shape), value.dtype, allocate)

    def reads_many(self, dataset: Any) -> bool:
        while type(dataset) is Subset:  # it has __getitems__ whether or not that saves anything
            dataset = dataset.dataset
        return super().reads_many(dataset)

    def columns(self, dataset: Any) -> Any:
        if type(dataset) is TensorDataset:
            return tuple(dataset.tensors)
        return dataset if type(dataset) is torch.Tensor else super().columns(dataset)

    def gather(self, column: Any, ids: Ids, allocate: Allocate) -> Any:
        if is_plain(column):
            out = _empty((len(ids), *column.shape[1:]), column.dtype, allocate)
            return torch.index_select(column, 0, torch.from_numpy(ids.copy()), out=out)
        if isinstance(column, np.ndarray) and column.dtype.kind in "US":
            return column[ids].tolist()
        return self.adopt(super().gather(column, ids, allocate))

    def enter_process(self, worker: Worker, dataset: Any) -> None:
        torch.default_generator.manual_seed(worker.seed)  # for torch.initial_seed()
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker.id, num_workers=worker.num_workers, seed=worker.seed, dataset=dataset
        )
        # Seeing itself in a worker, default_collate would put every tensor in /dev/shm.
        if _RULES[torch.Tensor] is torch_collate.collate_tensor_fn:
            _RULES[torch.Tensor] = _stack_privately

    def init_worker(self, worker: Worker) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker.id)


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def _empty(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor | None:
    """A tensor in the engine's memory, or None where torch's own will do."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < SMALL:
        return None
    return torch.from_numpy(allocate((nbytes,), _BYTE)).view(dtype).view(shape).detach()


def _stack_tensors(tensors: Sequence[torch.Tensor], allocate: Allocate) -> torch.Tensor:
    first = tensors[0]
    if is_plain(first) and first.nbytes * len(tensors) >= SMALL:
        dtype = first.dtype
        if all(tensor.dtype is dtype and not tensor.requires_grad for tensor in tensors):
            out = _empty((len(tensors), *first.shape), dtype, allocate)
            return torch.stack(list(tensors), out=out)
    return _stack_privately(tensors)


def _stack_privately(tensors: Sequence[torch.Tensor], **_: Any) -> torch.Tensor:
    return torch.stack(list(tensors))


def _stack_integers(values: Sequence[Any]) -> torch.Tensor:
    if set(map(type, values)) == {int}:
        return torch.from_numpy(np.array(values, np.int64))  # a third of torch.tensor's time
    return torch.tensor(values)


def _stack_arrays(arrays: Sequence[Array], allocate: Allocate) -> torch.Tensor:
    first = arrays[0]
    if type(first) in (np.ndarray, np.memmap) and first.dtype.kind in "biufc":
        stacked = stack_alike(arrays, allocate)
        if stacked is not None:
            return torch.from_numpy(stacked)
    # NumPy and torch promote mixed dtypes differently.
    return torch.stack([torch.as_tensor(array) for array in arrays])
