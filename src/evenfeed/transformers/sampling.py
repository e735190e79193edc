"""Turns the sampler that a trainer has chosen into arguments of evenfeed's loader."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import trainer_pt_utils

from evenfeed.errors import ConfigError
from evenfeed.plan.balance import Dealer
from evenfeed.plan.seeds import digest
from evenfeed.plan.sharding import Split
from evenfeed.torch.samplers import kind_of
from evenfeed.util.arrays import Ids

# This is missing from older versions of transformers.
_Rebalancing: Any = getattr(trainer_pt_utils, "BatchRebalanceSampler", None)


def arguments_for(sampler: Any, length: int | None) -> dict[str, Any]:
    if sampler is None:
        return {}
    kind = kind_of(sampler, length)
    if kind == "distributed" or (kind and getattr(sampler, "generator", None) is not None):
        # The sampler has a seed of its own.
        return {"sampler": sampler, "seed": None}
    if kind in ("sequential", "random"):
        return {"shuffle": kind == "random"}
    return {"sampler": sampler}


def shuffles_scan(args: Any) -> bool:
    """The Trainer builds no sampler for data that has no length, so its strategy is read here."""
    older = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    strategy = getattr(args, "train_sampling_strategy", older)
    if strategy not in ("random", "sequential"):
        raise ConfigError(f"{strategy} needs lengths, which a Scan does not know ahead. Remove it.")
    return bool(strategy == "random")


def is_rebalancing(sampler: Any) -> bool:
    return type(sampler) is _Rebalancing


def arguments_for_training(sampler: Any, length: int | None, update_size: int) -> dict[str, Any]:
    """Two of transformers' samplers depend on the ranks. These give the same updates on any."""
    if type(sampler) is trainer_pt_utils.LengthGroupedSampler:
        sampler = copy.copy(sampler)
        sampler.batch_size = update_size
    if is_rebalancing(sampler):
        lengths = np.array(sampler.lengths, np.int64)
        return {"sampler": TorchShuffle(len(lengths), sampler.seed), "balance": ByPadding(lengths)}
    return arguments_for(sampler, length)


class TorchShuffle:
    """The order that Accelerate's seedable sampler and `batch_rebalance` both have."""

    def __init__(self, length: int, seed: int) -> None:
        self._length = length
        self._seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        return iter(torch.randperm(self._length, generator=generator).tolist())


class ByPadding(Dealer):
    """Has transformers' `batch_rebalance` cut each step into batches of similar lengths."""

    keeps_row_counts = False

    def __init__(self, lengths: Ids) -> None:
        self._lengths = lengths
        self.name = digest(lengths)

    def require_length(self, samples: int) -> None:
        """The trainer has measured these lengths on this dataset."""

    def deal(self, ids: Ids, real: Ids, per_batch: int, split: Split) -> list[Ids]:
        if len(ids) < split.batches:
            # It would repeat samples to fill every batch. These get filler instead.
            first = split.rank * split.micro_batches
            places = np.arange(len(ids))
            bounds = itertools.pairwise(range(first, first + split.micro_batches + 1))
            return [places[start:stop] for start, stop in bounds]
        batches = _Rebalancing(
            self._lengths[ids].tolist(),
            effective_batch_size=len(ids),
            dp_size=split.world_size,
            grad_accum=split.micro_batches,
            shuffle=False,
            rank=split.rank,
        )
        return [np.array(batch, np.int64) for batch in batches]
