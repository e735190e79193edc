"""Collation, worker set-up and devices for PyTorch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.random  # Importing this now keeps the first batch from waiting for it.
import torch
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as torch_collate

from evenfeed.distributed.group import Group
from evenfeed.engine.base import Lender, MemoryHook
from evenfeed.engine.transfer import Transfer
from evenfeed.fetch.backend import Backend, Worker, set_torch_worker_info
from evenfeed.fetch.collate import LARGE
from evenfeed.fetch.joining import with_plain_keys
from evenfeed.torch import driver
from evenfeed.torch.collate import RULES, collate, empty, stack_privately
from evenfeed.torch.device import (
    BlockingTransfer,
    CudaTransfer,
    PinningTransfer,
    is_plain,
    refuse_xla,
)
from evenfeed.torch.locking import PageLocker, SlotLender
from evenfeed.util import small_floats
from evenfeed.util.arrays import Allocate, Array, Ids


@dataclasses.dataclass(eq=False)
class Torch(Backend):
    worker_init_fn: Callable[[int], object] | None = None
    device: torch.device | None = None
    # This is set where a framework, and not the loader, takes the batches to a device.
    step_device: torch.device | None = None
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
        if type(column) is dict:
            return with_plain_keys(column)
        return small_floats.for_torch(column)

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate)

    def empty_batch(self, value: Any, rows: int, allocate: Allocate) -> Any:
        if not is_plain(value):
            stock = RULES[np.ndarray] is torch_collate.collate_numpy_array_fn
            return super().empty_batch(value, rows, allocate) if stock else None
        stock = RULES[torch.Tensor] in (torch_collate.collate_tensor_fn, stack_privately)
        if not stock or value.nbytes < LARGE:
            return None
        return empty((rows, *value.shape), value.dtype, allocate)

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
            out = empty((len(indices), *column.shape[1:]), column.dtype, allocate)
            return torch.index_select(column, 0, torch.from_numpy(indices.copy()), out=out)
        if isinstance(column, np.ndarray) and column.dtype.kind in "US":
            return column[indices].tolist()
        return self.adopt(super().gather(column, indices, allocate))

    # Workers

    def enter_process(self, worker: Worker, dataset: Any) -> None:
        # This decides what torch.initial_seed() returns.
        torch.default_generator.manual_seed(worker.seed)
        set_torch_worker_info(worker, dataset)
        RULES.update(self.rules)
        # A stream comes here in each epoch, and `worker_init_fn` may have changed a rule since.
        self.rules = {}
        # Seeing itself in a worker, default_collate would put every tensor in /dev/shm.
        if RULES[torch.Tensor] is torch_collate.collate_tensor_fn:
            RULES[torch.Tensor] = stack_privately

    def init_worker(self, worker: Worker) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker.id)

    # Devices

    def convert(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())
        # With less than float32, weights would not sum to 1.
        if tensor.is_floating_point() and torch.get_default_dtype() is not torch.float64:
            tensor = tensor.float()
        device = self.step_device or self._gpu() or self.device
        if device is None:
            return tensor
        # A blocking copy would wait for the model's queued work. From pageable memory, CUDA has
        # read the source by the time it returns.
        return tensor.to(device, non_blocking=device.type == "cuda")

    def open_transfer(self) -> Transfer | None:
        if gpu := self._gpu():
            return CudaTransfer(gpu)
        if self.device is not None:
            return BlockingTransfer(self.device)
        return PinningTransfer() if self._pins() else None

    def lender(self) -> Lender | None:
        gpu = self._gpu()
        if not (gpu or self._pins()) or driver.load_driver() is None:
            return None
        return SlotLender() if gpu is None else PageLocker(gpu)

    def memory_hook(self) -> MemoryHook | None:
        gpu = self._gpu()
        return None if gpu is None else PageLocker(gpu)

    def on_host(self) -> Backend:
        return Torch(self.worker_init_fn, rules=dict(RULES))

    def on_device(self, device: Any) -> Backend:
        return dataclasses.replace(self, device=self.device or device)

    def _pins(self) -> bool:
        return self.pin_memory and self.device is None and torch.cuda.is_available()

    def _gpu(self) -> torch.device | None:
        """Plain "cuda" is the caller's current device at first use, for batches and steps alike."""
        if self.device is None or self.device.type != "cuda":
            return None
        if self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        return self.device
