"""Gives the very batches of the stock Trainer, for runs that must have them.

A run that goes on from a stock checkpoint must, and so must sentence-transformers, whose losses
compare the rows of a batch. A **round** is one batch for each rank.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.trainer_pt_utils import LengthGroupedSampler

from evenfeed.errors import StateError
from evenfeed.fetch.generators import global_generators
from evenfeed.plan.balance import Dealer
from evenfeed.plan.sharding import Split
from evenfeed.torch.samplers import kind_of
from evenfeed.transformers.sampling import TorchShuffle
from evenfeed.util.arrays import Ids, ceil_div
from evenfeed.util.encoding import from_text, to_text


class StockOrder(NamedTuple):
    """How the run began. It keeps these batches and counts of steps on any other hardware."""

    processes: int
    batch_size: int
    drops: bool
    # These are the states of the global generators before the first epoch, if they are known.
    generators: str | None = None

    @classmethod
    def of(cls, args: Any) -> "StockOrder":
        return cls(args.world_size, args.train_batch_size, args.dataloader_drop_last)

    def go_on_with_sentences(self, trainer: Any) -> None:
        """That library sets `dataloader_drop_last` on several ranks, which changes its batches."""
        args = trainer.args
        losses = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
        modules = [module for loss in losses for module in loss.modules()]
        gathers = any(getattr(module, "gather_across_devices", False) for module in modules)
        has_whole_rounds = self.drops and self.processes % args.world_size == 0
        if gathers and args.world_size > 1 and not has_whole_rounds:
            raise StateError(
                f"The checkpoint is from {self.processes} rank(s), and its epochs may end with "
                f"batches that {args.world_size} cannot share equally, as gather_across_devices "
                "needs. Resume on the same ranks, or set ignore_data_skip=True."
            )
        args.dataloader_drop_last = self.drops

    def for_keys(self, trainer: Any, request: Any, size: int) -> dict[str, Any]:
        """The loader's arguments, for updates of `size` samples."""
        args = trainer.args
        sampler = as_accelerate_has_it(request.sampler, request.length, trainer.accelerator)
        if type(sampler) is LengthGroupedSampler:
            sampler = copy.copy(sampler)
            sampler.batch_size = size // self.processes
        # A trainer's own loader may have a multiple of the batch size in its arguments.
        rows = self.batch_size * (request.batch_size or 1) // args.train_batch_size
        ranks = 1 if args.accelerator_config.split_batches else self.processes
        rounds = _Rounds(sampler, rows * ranks if request.drop_last else 1, self.generators)
        return {"sampler": rounds, "balance": _InTurn(size)}

    def for_batches(self, request: Any) -> dict[str, Any]:
        round_size = self.processes if request.drop_last else 1
        return {"batch_sampler": _Rounds(request.batch_sampler, round_size, self.generators)}


def is_sentence_trainer(trainer: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    return "sentence_transformers" in packages


def as_accelerate_has_it(sampler: Any, length: int | None, accelerator: Any) -> Any:
    """It replaces a random sampler with a seeded one."""
    options = accelerator.dataloader_config
    if length is None or kind_of(sampler, length) != "random" or not options.use_seedable_sampler:
        return sampler
    seed = torch.initial_seed() if options.data_seed is None else options.data_seed
    return TorchShuffle(length, seed)


def save_generators() -> str:
    return to_text([{each.name: each.get_state() for each in global_generators()}], "generator")


class _Rounds:
    """The items of `sampler`, without a last round that is not whole."""

    def __init__(self, sampler: Any, round_size: int, generators: str | None) -> None:
        self.sampler = sampler
        self._round_size = round_size
        self._generators = generators
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        inner = getattr(self.sampler, "sampler", None)
        for each in (self.sampler, inner):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)  # type: ignore[union-attr]

    def __len__(self) -> int:
        return len(self.sampler) - len(self.sampler) % self._round_size

    def __iter__(self) -> Iterator[Any]:
        if self.epoch == 0 and self._generators is not None:
            # The loader gives a sampler global generators of its own, so these may be set.
            [states] = from_text(self._generators)
            for generator in global_generators():
                generator.set_state(states[generator.name])
            # PyTorch's loader draws a seed for its workers before it asks the sampler.
            torch.empty((), dtype=torch.int64).random_()
        # A batch sampler may fill one list again and again, so each item is copied.
        rounds = zip(*[map(copy.copy, self.sampler)] * self._round_size, strict=False)
        return itertools.chain.from_iterable(rounds)


class _InTurn(Dealer):
    """Fills whole batches round by round, so that a partial update lacks whole rounds."""

    name = "in turn"
    keeps_row_counts = False

    def __init__(self, update_size: int) -> None:
        self._update_size = update_size

    def require_length(self, samples: int) -> None:
        """It knows nothing of the samples."""

    def deal(self, ids: Ids, real: Ids, per_batch: int, split: Split) -> list[Ids]:
        rows = ceil_div(self._update_size, split.batches)
        firsts = rows * np.arange(split.rank, split.batches, split.world_size)
        return [np.arange(len(ids))[first : first + rows] for first in firsts]
