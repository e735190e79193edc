"""Collation, worker set-up and devices for PyTorch.

PyTorch's own `collate` walks all but the plainest samples, so structure and dtypes are its. The
stacking of arrays and tensors is replaced, to write into the engine's memory.
"""

import array
import dataclasses
import math
import threading
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.random  # Importing this now keeps the first batch from waiting for it.
import torch
from torch.utils.data import Subset, TensorDataset, get_worker_info
from torch.utils.data._utils import collate as torch_collate

from evenfeed.arrays import SMALL, Allocate, Array, Ids
from evenfeed.distributed.group import Group
from evenfeed.engine.base import MemoryHook
from evenfeed.engine.transfer import Transfer
from evenfeed.fetch.backend import PLAIN_ARRAYS, Backend, Worker, set_torch_worker_info
from evenfeed.fetch.collate import (
    LARGE,
    Staged,
    Unstacked,
    collate_fields,
    collate_staged,
    stack_alike,
)
from evenfeed.fetch.copying import stack_past_cache
from evenfeed.torch.device import (
    BlockingTransfer,
    CudaTransfer,
    PageLocker,
    PinningTransfer,
    is_plain,
    refuse_xla,
)

_RULES: dict[Any, Callable[..., Any]] = torch_collate.default_collate_fn_map
_BYTE = np.dtype(np.uint8)
# For an array below this many bytes, waking PyTorch's threads takes longer than they save.
_SMALLEST_FOR_THREADS = 256 << 10


class _Record(ABC):  # noqa: B024
    """Matches the dataclasses that PyTorch's collation would refuse."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return dataclasses.is_dataclass(other) and not issubclass(other, Mapping | Sequence)


@dataclasses.dataclass(eq=False)
class Torch(Backend):
    worker_init_fn: Callable[[int], object] | None = None
    device: torch.device | None = None
    pin_memory: bool = False
    group: Group = Backend.group
    # A worker that does not run the script would lack the rules that the script has registered.
    rules: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        refuse_xla(self.device)
        self.sets_worker_info = True
        self.sets_up_workers = self.worker_init_fn is not None

    # Collation

    def adopt(self, column: Any) -> Any:
        return torch.from_numpy(column) if isinstance(column, np.ndarray) else column

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        # The rules are read each time, since callers may register their own.
        first = samples[0]
        kind = type(first)
        if faster := _FASTER.get(_RULES.get(kind)):
            return faster(samples, allocate)
        # PyTorch's walk costs more than a small batch, so the commonest containers go without it.
        has_rule = isinstance(first, tuple(_RULES))
        if kind is dict and not has_rule:
            return {key: self.collate([each[key] for each in samples], allocate) for key in first}
        if kind is tuple and not has_rule and set(map(len, samples)) == {len(first)}:
            return [self.collate(column, allocate) for column in zip(*samples, strict=True)]
        return self._collate_by_rules(samples, allocate)

    def _collate_by_rules(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        def again(column: list[Any]) -> Any:
            return self.collate(column, allocate)

        def as_rule(faster: Callable[..., Any]) -> Callable[..., Any]:
            return lambda items, **_: faster(items, allocate)

        rules = dict(_RULES)
        rules |= {kind: as_rule(_FASTER[rule]) for kind, rule in rules.items() if rule in _FASTER}
        rules[Staged] = lambda items, **_: torch.as_tensor(collate_staged(items, again))
        rules[_Record] = lambda items, **_: collate_fields(items, again)
        rules[Unstacked] = lambda items, **_: list(items)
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
        # A Subset has __getitems__ whether or not that saves anything.
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return super().reads_many(dataset)

    def columns(self, dataset: Any) -> Any:
        if type(dataset) is TensorDataset:
            return tuple(dataset.tensors)
        return dataset if type(dataset) is torch.Tensor else super().columns(dataset)

    def gather(self, column: Any, indices: Ids, allocate: Allocate) -> Any:
        if is_plain(column):
            out = _empty((len(indices), *column.shape[1:]), column.dtype, allocate)
            return torch.index_select(column, 0, torch.from_numpy(indices.copy()), out=out)
        if isinstance(column, np.ndarray) and column.dtype.kind in "US":
            return column[indices].tolist()
        return self.adopt(super().gather(column, indices, allocate))

    # Workers

    def enter_process(self, worker: Worker, dataset: Any) -> None:
        # This decides what torch.initial_seed() returns.
        torch.default_generator.manual_seed(worker.seed)
        set_torch_worker_info(worker, dataset)
        _RULES.update(self.rules)
        # A stream comes here in each epoch, and `worker_init_fn` may have changed a rule since.
        self.rules = {}
        # Seeing itself in a worker, default_collate would put every tensor in /dev/shm.
        if _RULES[torch.Tensor] is torch_collate.collate_tensor_fn:
            _RULES[torch.Tensor] = _stack_privately

    def init_worker(self, worker: Worker) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker.id)

    # Devices

    def convert(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        # With less than float32, weights would not sum to 1.
        if tensor.is_floating_point() and torch.get_default_dtype() is not torch.float64:
            tensor = tensor.float()
        if self.device is None:
            return tensor
        # A blocking copy would wait for the model's queued work. From pageable memory, CUDA has
        # read the source by the time it returns.
        gpu = self._gpu()
        return tensor.to(gpu or self.device, non_blocking=gpu is not None)

    def open_transfer(self) -> Transfer | None:
        if gpu := self._gpu():
            return CudaTransfer(gpu)
        if self.device is not None:
            return BlockingTransfer(self.device)
        # This is PyTorch's own pinned memory, not a locked slot. The caller's asynchronous copy
        # may outlive its last view of the batch, and only PyTorch's allocator waits for that.
        if self.pin_memory and torch.cuda.is_available():
            return PinningTransfer()
        return None

    def memory_hook(self) -> MemoryHook | None:
        gpu = self._gpu()
        return None if gpu is None else PageLocker(gpu)

    def on_host(self) -> Backend:
        return Torch(self.worker_init_fn, rules=dict(_RULES))

    def on_device(self, device: Any) -> Backend:
        return dataclasses.replace(self, device=self.device or device)

    def _gpu(self) -> torch.device | None:
        """Plain "cuda" is the caller's current device at first use, for batches and steps alike."""
        if self.device is None or self.device.type != "cuda":
            return None
        if self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        return self.device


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
            assert out is not None
            if first.nbytes >= LARGE and _stack_past_cache(tensors, out):
                return out
            return torch.stack(list(tensors), out=out)
    return _stack_privately(tensors)


def _stack_past_cache(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> bool:
    try:
        return stack_past_cache([tensor.numpy() for tensor in tensors], out.numpy())
    except (TypeError, RuntimeError):
        # NumPy lacks some dtypes, and cannot view every tensor.
        return False


def _stack_privately(tensors: Sequence[torch.Tensor], **_: Any) -> torch.Tensor:
    return torch.stack(list(tensors))


def _stack_integers(values: Sequence[Any]) -> torch.Tensor:
    if type(values[0]) is not int:
        return torch.tensor(values)
    try:
        # This takes a quarter of torch.tensor's time, and refuses anything but integers.
        return torch.from_numpy(np.frombuffer(array.array("q", values), np.int64))
    except (TypeError, OverflowError):
        return torch.tensor(values)


def _stack_arrays(arrays: Sequence[Array], allocate: Allocate) -> torch.Tensor:
    first = arrays[0]
    if type(first) in PLAIN_ARRAYS and first.dtype.kind in "biufc":
        if _copies_faster_in_threads(first) and (tensors := _view_as_tensors(arrays)):
            return _stack_tensors(tensors, allocate)
        stacked = stack_alike(arrays, allocate)
        if stacked is not None:
            return torch.from_numpy(stacked)
    # NumPy and torch promote mixed dtypes differently.
    return torch.stack([torch.as_tensor(each) for each in arrays])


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


# These take the place of PyTorch's rules.
_FASTER: dict[Any, Callable[[Sequence[Any], Allocate], torch.Tensor]] = {
    torch_collate.collate_tensor_fn: _stack_tensors,
    _stack_privately: _stack_tensors,
    torch_collate.collate_numpy_array_fn: _stack_arrays,
    torch_collate.collate_int_fn: lambda values, _: _stack_integers(values),
}
