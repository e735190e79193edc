"""`Loader` behind the arguments and attributes of PyTorch's `DataLoader`."""

import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from types import GenericAlias
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from evenfeed import checks
from evenfeed.batchings.base import VariableBatching
from evenfeed.config import Config
from evenfeed.distributed.group import TorchGroup
from evenfeed.errors import ConfigError, warn
from evenfeed.fetch.context import Context
from evenfeed.loader import Loader
from evenfeed.plan.batching import LastBatch
from evenfeed.position import Pass
from evenfeed.sources.base import takes_sampler
from evenfeed.step import Step
from evenfeed.torch.backend import Torch
from evenfeed.torch.device import check_device
from evenfeed.torch.mesh import data_parallel_ranks
from evenfeed.torch.samplers import (
    BatchView,
    EpochCalls,
    SamplerView,
    Sampling,
    read_sampler,
    require_unchanged,
    unwrap_batch_sampler,
)

# PyTorch gives batch_size=None a meaning of its own.
_UNSET: Any = ...


class DataLoader(Loader):
    """Takes the arguments of `torch.utils.data.DataLoader` and of `evenfeed.Loader`.

    It is not a subclass of PyTorch's, which Accelerate would split a second time.

    Args:
        sampler: A `DistributedSampler`, `RandomSampler`, `SequentialSampler` or
            `WeightedRandomSampler`. Its settings are taken over; it is never iterated.
        persistent_workers: False, as in PyTorch, so that edits to the dataset reach the workers.
        seed: If None, it comes from the sampler, `generator` or, in one process, torch's global
            generator, and a loaded state replaces it.
        device: Deliver batches and the step's tensors there, one batch ahead.
        mesh: A `DeviceMesh`. Data is split along its data-parallel axes, and the same along others.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _UNSET,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        mesh: Any = None,
        global_batch_size: int | None = None,
        batching: VariableBatching | None = None,
        micro_batches: int = 1,
        seed: int | None = None,
        augmentation_seed: int | None = None,
        last_batch: LastBatch | None = None,
        uneven: bool = False,
        transform: Callable[[Any, Context], Any] | None = None,
        batch_transform: Callable[[Any, Step], Any] | None = None,
        mask_key: str | None = None,
        worker_type: Literal["process", "thread"] = "process",
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.5,
        prefetch_bytes: int | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise ConfigError(
                f"{type(dataset).__name__} is an IterableDataset, which cannot be read by id. Wrap "
                "it in evenfeed.Stream, and say there whether it splits itself."
            )
        sized_otherwise = global_batch_size is not None or batching is not None
        if batch_sampler is not None:
            if batch_size not in (_UNSET, 1) or sized_otherwise or drop_last or sampler is not None:
                raise ConfigError(
                    "batch_sampler excludes a batch size, sampler and drop_last. Remove those."
                )
            sampler, batch_size, drop_last = unwrap_batch_sampler(batch_sampler)
        self._unbatched = batch_size is None and not sized_otherwise
        if batch_size is _UNSET or batch_size is None:
            batch_size = None if sized_otherwise else 1
        if drop_last and last_batch not in (None, "drop"):
            raise ConfigError(f"drop_last=True contradicts last_batch={last_batch!r}. Remove one.")

        self._sampler = sampler
        self._sampling = sampling = _check_sampling(dataset, sampler, shuffle)
        if sampling.distributed is not None:
            self._epoch_calls_seen = (0, EpochCalls.of(sampler).count)
            seed = _agree("seed", seed, sampler.seed, "sampler")
            rank = _agree("rank", rank, sampler.rank, "sampler")
            world_size = _agree("world_size", world_size, sampler.num_replicas, "sampler")
        if mesh is not None:
            found = data_parallel_ranks(mesh)
            rank = _agree("rank", rank, found.rank, "mesh")
            world_size = _agree("world_size", world_size, found.world_size, "mesh")

        self._generator = _check_generator(sampling.generator or generator)
        default = default_convert if self._unbatched else default_collate
        self._collate_fn = checks.function("collate_fn", collate_fn) or default
        self._backend = Torch(
            checks.function("worker_init_fn", worker_init_fn),
            check_device(device),
            bool(pin_memory),
            TorchGroup(compares_all_processes=mesh is not None),
        )
        config = Config(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            batching=batching,
            micro_batches=micro_batches,
            shuffle=sampling.shuffle,
            seed=0 if seed is None else seed,
            augmentation_seed=augmentation_seed,
            last_batch=last_batch or ("drop" if drop_last else "short"),
            uneven=uneven,
            transform=transform,
            collate_fn=self._effective_collate_fn(),
            batch_transform=batch_transform,
            mask_key=mask_key,
            num_workers=num_workers,
            worker_type=worker_type,
            persistent_workers=persistent_workers,
            on_error=on_error,
            max_skipped=max_skipped,
            prefetch_bytes=prefetch_bytes,
            timeout=timeout or None,
            distributed=distributed,
            rank=rank,
            world_size=world_size,
            backend=self._backend,
            prefetch_factor=prefetch_factor,
            multiprocessing_context=_check_context(multiprocessing_context),
            equal_shares=sampling.distributed is not None and bool(sampler.drop_last),
        ).checked()
        if seed is None:
            drawn = None if self._generator is None else _draw_seed(self._generator)
            choose = partial(
                _choose_seed, drawn, shuffles=config.shuffle, has_mesh=mesh is not None
            )
            config = replace(config, choose_seed=choose)
        self._set_up(dataset, config, sampling.weighted or dataset)

    # PyTorch's attributes. They are read-only: a change would silently do nothing.

    @property
    def batch_size(self) -> int | None:
        """Rows in each full batch of this rank; None if that varies."""
        varies = self._feed.config.batching is not None
        return None if self._unbatched or varies else BatchView(self).batch_size

    @property
    def sampler(self) -> SamplerView:
        return SamplerView(self)

    @property
    def batch_sampler(self) -> BatchView:
        return BatchView(self)

    @property
    def collate_fn(self) -> Any:
        return self._collate_fn

    @property
    def drop_last(self) -> bool:
        return self._feed.config.last_batch == "drop"

    @property
    def num_workers(self) -> int:
        """With `"auto"`, how many there are now."""
        count = self._feed.config.num_workers
        return self._feed.meter.costs.workers if count == "auto" else count

    @property
    def persistent_workers(self) -> bool:
        return self._feed.config.persistent_workers

    @property
    def pin_memory(self) -> bool:
        return self._backend.pin_memory

    @property
    def prefetch_factor(self) -> int | None:
        return self._feed.config.prefetch_factor

    @property
    def timeout(self) -> float:
        return self._feed.config.timeout or 0

    @property
    def multiprocessing_context(self) -> Any:
        return self._feed.config.multiprocessing_context

    @property
    def generator(self) -> torch.Generator | None:
        return self._generator

    @property
    def worker_init_fn(self) -> Any:
        return self._backend.worker_init_fn

    def _effective_collate_fn(self) -> Any:
        if self._unbatched:
            return partial(_convert_one, self._collate_fn)
        return None if self._collate_fn is default_collate else self._collate_fn

    def _begin_pass(self) -> Pass:
        if self._sampling.weighted is not None:
            require_unchanged(self._sampler, self._sampling.weighted)
        return super()._begin_pass()

    def _follow_sampler(self) -> None:
        if self._sampling.distributed is None:
            return
        seen = (self._sampler.epoch, EpochCalls.of(self._sampler).count)
        if seen != self._epoch_calls_seen:
            self._epoch_calls_seen = seen
            self.set_epoch(self._sampler.epoch)


def _choose_seed(drawn: int | None, is_shared: bool, *, shuffles: bool, has_mesh: bool) -> int:
    """The seed of a loader that was given none. `drawn` comes from the caller's generator."""
    if drawn is not None:
        return drawn
    if not is_shared and not has_mesh:
        return _draw_seed(None)
    if shuffles:
        warn(
            "This loader shuffles with seed 0, whatever torch.manual_seed says, since the ranks "
            "must share a seed and their global generators may differ. Pass seed= to choose it."
        )
    return 0


def _draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    # 53 bits survive JSON readers that keep numbers as doubles.
    return int(torch.randint(2**53, (), generator=generator, device=device))


def _check_sampling(dataset: Any, sampler: Any, shuffle: Any) -> Sampling:
    if sampler is None:
        return Sampling(checks.flag("shuffle", shuffle or False))
    if shuffle:
        raise ConfigError("The sampler decides whether to shuffle. Remove shuffle=True.")
    if not takes_sampler(dataset):
        raise ConfigError(f"A {type(dataset).__name__} takes no sampler. Use shuffle=.")
    return read_sampler(sampler, dataset)


def _agree(name: str, given: int | None, found: int, source: str) -> int:
    if given is not None and given != found:
        raise ConfigError(f"{name}={given} contradicts the {source}'s {found}. Remove one.")
    return found


def _check_generator(generator: Any) -> torch.Generator | None:
    if generator is None or isinstance(generator, torch.Generator):
        return generator
    raise ConfigError(f"generator must be a torch.Generator or None, not {generator!r}.")


def _check_context(context: Any) -> BaseContext | None:
    if context is None or isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    method: str = checks.one_of("multiprocessing_context", context, methods)
    return multiprocessing.get_context(method)


def _convert_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
