"""Reads PyTorch's samplers as settings. Applying one on top of the plan would split twice."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from evenfeed.arrays import ceil_div
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.sources.weighted import Weighted

if TYPE_CHECKING:
    from evenfeed.torch.loader import DataLoader


@dataclass(frozen=True)
class Sampling:
    """What a sampler asks for."""

    shuffle: bool
    generator: torch.Generator | None = None
    distributed: DistributedSampler[Any] | None = None
    weighted: Weighted | None = None


def read_sampler(sampler: Any, dataset: Any) -> Sampling:
    if _acts_as(sampler, DistributedSampler):
        _require_whole(sampler, sampler.dataset, dataset)
        return Sampling(bool(sampler.shuffle), distributed=sampler)
    if _acts_as(sampler, SequentialSampler):
        _require_whole(sampler, sampler.data_source, dataset)
        return Sampling(False)
    if _acts_as(sampler, WeightedRandomSampler):
        draws = Weighted(
            dataset, sampler.weights, sampler.num_samples, replacement=sampler.replacement
        )
        return Sampling(True, sampler.generator, weighted=draws)
    if _acts_as(sampler, RandomSampler):
        _require_whole(sampler, sampler.data_source, dataset)
        if sampler.replacement or sampler.num_samples != len(dataset):
            raise ConfigError(
                "A RandomSampler with replacement or num_samples does not give every sample once. "
                "Use evenfeed.Weighted with equal weights for such draws."
            )
        return Sampling(True, sampler.generator)
    raise ConfigError(
        f"evenfeed decides the order itself and cannot apply a {type(sampler).__name__}. Use "
        "shuffle=True for a random order, and torch.utils.data.Subset(dataset, indices) to select, "
        "repeat or order samples, or evenfeed.Ranges for stretches. DistributedSampler, "
        "RandomSampler, SequentialSampler and WeightedRandomSampler work."
    )


def require_unchanged(sampler: Any, weighted: Weighted) -> None:
    same_weights = np.array_equal(np.asarray(sampler.weights, np.float64), weighted.weights)
    if not same_weights or sampler.num_samples != weighted.num_samples:
        raise ConfigError(
            "The WeightedRandomSampler has changed since the loader was built, and a loader's "
            "weights are fixed. Build a new loader, and call its set_epoch to go on."
        )


def unwrap_batch_sampler(batch_sampler: Any) -> tuple[Any, int, bool]:
    """Its sampler, batch size and drop_last."""
    if not _acts_as(batch_sampler, BatchSampler):
        raise ConfigError(
            f"evenfeed forms the batches itself and cannot apply a {type(batch_sampler).__name__}. "
            "Use batch_size or global_batch_size, with shuffle=True for a random order."
        )
    return batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last


class EpochCalls:
    """Counts the calls of a sampler's `set_epoch`, since one may repeat the epoch that it has."""

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler = sampler
        self.count = 0

    @classmethod
    def of(cls, sampler: Any) -> "EpochCalls":
        if not isinstance(sampler.set_epoch, cls):
            sampler.set_epoch = cls(sampler)
        calls: EpochCalls = sampler.set_epoch
        return calls

    def __call__(self, epoch: int) -> None:
        type(self._sampler).set_epoch(self._sampler, epoch)
        self.count += 1


def _acts_as(sampler: Any, kind: Any) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _require_whole(sampler: Any, source: Any, dataset: Any) -> None:
    if len(source) != len(dataset):
        raise ConfigError(
            f"The {type(sampler).__name__} covers {len(source)} samples, but the dataset has "
            f"{len(dataset)}. Build it on the same dataset, or take a torch.utils.data.Subset."
        )


class BatchView:
    """`loader.batch_sampler`: the ids of this rank's batches in the current epoch."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    @property
    def sampler(self) -> "SamplerView":
        return SamplerView(self._loader)

    @property
    def batch_size(self) -> int:
        return Handle(self._loader).rows()

    @property
    def drop_last(self) -> bool:
        return self._loader.drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        plan = Handle(self._loader).plan().from_start()
        epoch = self._loader.epoch
        return (plan.ids_and_draws(epoch, index)[0].tolist() for index in range(plan.batches))


class SamplerView:
    """`loader.sampler`: the ids of this rank's rows in the current epoch, filler included."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        if Handle(self._loader).position.follows_sampler:
            self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        """A rank's share of an epoch, as PyTorch's samplers count it."""
        plan = Handle(self._loader).plan()
        return ceil_div(plan.batching.samples, plan.split.world_size)

    def __iter__(self) -> Iterator[int]:
        return (id for ids in BatchView(self._loader) for id in ids)
