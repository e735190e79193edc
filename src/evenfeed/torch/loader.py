"""`Loader` behind the arguments and attributes of PyTorch's `DataLoader`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from types import GenericAlias
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from evenfeed import options
from evenfeed.agreement import all_peers
from evenfeed.errors import ConfigError
from evenfeed.feed import Feed
from evenfeed.fetch.context import Context
from evenfeed.loader import Loader
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.buckets import VariableBatching
from evenfeed.plan.step import Step
from evenfeed.position import Pass
from evenfeed.settings import Settings
from evenfeed.sources.presplit import Presplit
from evenfeed.sources.stream import Stream
from evenfeed.sources.weighted import Weighted
from evenfeed.torch import arguments
from evenfeed.torch.device import Device, Pinned
from evenfeed.torch.framework import Torch
from evenfeed.torch.mesh import data_parallel_ranks
from evenfeed.torch.samplers import (
    BatchView,
    EpochCalls,
    SamplerView,
    Sampling,
    require_unchanged,
    understand,
    unwrap_batch_sampler,
)
from evenfeed.torch.stream.feed import StreamFeed

_UNSET: Any = ...  # PyTorch gives batch_size=None a meaning of its own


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

        if sampler is not None and shuffle:
            raise ConfigError("The sampler decides whether to shuffle. Remove shuffle=True.")
        if sampler is not None and isinstance(dataset, Presplit | Stream | Weighted):
            raise ConfigError(f"A {type(dataset).__name__} takes no sampler. Use shuffle=.")
        sampling = (
            Sampling(options.flag("shuffle", shuffle or False))
            if sampler is None
            else understand(sampler, dataset)
        )
        self._follows_sampler_view = True  # until an adapter takes charge of the epoch
        self._followed, self._last_seen = sampling.distributed, (0, 0)  # its epoch and calls
        if (followed := sampling.distributed) is not None:
            self._last_seen = 0, EpochCalls.of(followed).count
            seed = arguments.agree("seed", seed, followed.seed)
            rank = arguments.agree("rank", rank, followed.rank)
            world_size = arguments.agree("world_size", world_size, followed.num_replicas)

        self._has_mesh = mesh is not None
        if mesh is not None:
            found = data_parallel_ranks(mesh)
            rank = arguments.agree("rank", rank, found.rank, "mesh")
            world_size = arguments.agree("world_size", world_size, found.world_size, "mesh")

        self._weighted, self._sampler = sampling.weighted, sampler
        self._seed_given = seed is not None
        self._generator = arguments.check_generator(sampling.generator or generator)
        self._worker_init_fn = options.function("worker_init_fn", worker_init_fn)
        self._context = arguments.check_context(multiprocessing_context)
        self._prefetch_factor = (
            None
            if prefetch_factor is None
            else options.integer("prefetch_factor", prefetch_factor, 1)
        )
        self._device = arguments.check_device(device)
        self._pin_memory = bool(pin_memory)
        self._collate_fn = options.function("collate_fn", collate_fn) or (
            default_convert if self._unbatched else default_collate
        )
        super().__init__(
            dataset,
            batch_size,
            global_batch_size=global_batch_size,
            batching=batching,
            micro_batches=micro_batches,
            shuffle=sampling.shuffle,
            seed=0 if seed is None else seed,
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
        )

    # PyTorch's attributes. They are read-only: a change would silently do nothing.

    @property
    def batch_size(self) -> int | None:
        """Rows in each full batch of this rank; None if that varies."""
        varies = self._feed.settings.intent.sizes.batching is not None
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
        return self._feed.settings.intent.sizes.last_batch == "drop"

    @property
    def num_workers(self) -> int:
        """With `"auto"`, how many there are now."""
        workers = self._feed.settings.workers
        return self._feed.meter.costs.workers if workers.auto else workers.count

    @property
    def persistent_workers(self) -> bool:
        return self._feed.settings.workers.persistent

    @property
    def pin_memory(self) -> bool:
        return self._pin_memory

    @property
    def prefetch_factor(self) -> int | None:
        return self._prefetch_factor

    @property
    def timeout(self) -> float:
        return self._feed.settings.workers.timeout or 0

    @property
    def multiprocessing_context(self) -> BaseContext | None:
        return self._context

    @property
    def generator(self) -> torch.Generator | None:
        return self._generator

    @property
    def worker_init_fn(self) -> Any:
        return self._worker_init_fn

    def _effective_collate_fn(self) -> Any:
        if self._unbatched:
            return partial(_convert_one, self._collate_fn)
        return None if self._collate_fn is default_collate else self._collate_fn

    def _open(self, dataset: Any, settings: Settings) -> Feed:
        intent = settings.intent
        if not self._seed_given:
            seed = (
                partial(arguments.default_seed, warns=intent.shuffle, has_peers=self._has_mesh)
                if self._generator is None
                else partial(arguments.drawn_seed, arguments.draw_seed(self._generator))
            )
            intent = replace(intent, seed=seed)
        if self._followed is not None:
            intent = replace(intent, equal_shares=bool(self._followed.drop_last))
        if self._has_mesh:
            intent = replace(intent, find_peers=all_peers)
        destination = Pinned() if self._pin_memory else settings.destination
        settings = replace(
            settings,
            intent=intent,
            workers=replace(
                settings.workers, prefetch_factor=self._prefetch_factor, context=self._context
            ),
            framework=Torch(self._worker_init_fn),
            destination=destination if self._device is None else Device(self._device),
        )
        if isinstance(dataset, Stream):
            return StreamFeed(dataset, settings, self._position, self._watch)
        return super()._open(self._weighted or dataset, settings)

    def _begin(self) -> Pass:
        if self._weighted is not None:
            require_unchanged(self._sampler, self._weighted)
        return super()._begin()

    def _catch_up(self) -> None:
        if self._followed is not None:
            seen = self._followed.epoch, EpochCalls.of(self._followed).count
            if seen != self._last_seen:
                self._last_seen = seen
                self.set_epoch(self._followed.epoch)


def _convert_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
