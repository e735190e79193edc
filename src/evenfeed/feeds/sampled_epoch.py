"""Cuts one listing of a sampler into steps, and the steps into this rank's batches."""

from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from evenfeed.config import Config
from evenfeed.errors import ConfigError
from evenfeed.fetch.key_fetcher import KeyBatch, KeyJob
from evenfeed.plan.balance import real_rows
from evenfeed.plan.batching import Span
from evenfeed.plan.plan import BatchRecord, PlanPosition, constant
from evenfeed.plan.sharding import Sharding, Split
from evenfeed.sources.listing import Listing
from evenfeed.sources.sampled import Sampled
from evenfeed.util.arrays import Ids, ceil_div, clamp


def check_options(sampled: Sampled, config: Config) -> None:
    if config.batching is not None:
        raise ConfigError(
            "A batching decides which samples share a step, and so does this sampler. Remove one "
            "of them."
        )
    config.refuse_repeats("this sampler decides the samples itself")
    if sampled.own_ranks or sampled.yields_batches:
        config.refuse_balance("this sampler decides those itself")
    if config.balance is not None and isinstance(sampled.dataset, Sized):
        config.balance.require_length(len(sampled.dataset))


class Cutting(NamedTuple):
    """How items make steps. `among` is who shares one listing: the ranks, or this one alone."""

    among: Split
    items_per_step: int
    drops: bool

    @classmethod
    def of(cls, sampled: Sampled, config: Config, split: Split) -> "Cutting":
        among = split._replace(rank=0, world_size=1) if sampled.own_ranks else split
        if not sampled.yields_batches:
            items = config.step_sizes(split)[0] * among.world_size // split.world_size
        elif config.global_batch_size is None:
            # Whole batches are dealt to the ranks.
            items = among.batches
        else:
            # Each batch is a step, which is cut among the ranks.
            items = 1
        return cls(among, items, config.last_batch == "drop")

    def count_steps(self, items: int) -> int:
        return items // self.items_per_step if self.drops else ceil_div(items, self.items_per_step)


class SampledEpoch:
    """Steps are counted from `origin`: the epoch's start, or where a state was loaded."""

    def __init__(
        self,
        sampled: Sampled,
        listing: Listing,
        config: Config,
        split: Split,
        origin: PlanPosition,
    ) -> None:
        self.listing = listing
        self.origin = origin
        self.cutting = Cutting.of(sampled, config, split)
        self.first_step = ceil_div(origin.offset, self.cutting.items_per_step)
        # These are the items of each rank, once ranks with samplers of their own have told them.
        self.lengths: list[int] | None = None
        self._sampled = sampled
        self._config = config
        self._split = split
        self._jobs: dict[int, KeyJob] = {}
        self._dealt: tuple[int, list[Ids]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a Step must not bring the sampler and the dataset along.
        return type(None), ()

    def offset(self, step: int) -> int:
        return self.origin.offset + (step - self.first_step) * self.cutting.items_per_step

    def update(self, step: int) -> int:
        return self.origin.update + step - self.first_step

    def has_kept(self, step: int) -> bool:
        return step >= self.first_step and self.listing.has_kept(self.offset(step))

    def has_step(self, step: int) -> bool:
        """This draws the step's items."""
        if self._count_items(step):
            return True
        # Without a key of its own, a rank has nothing to make filler from.
        longest = max(self.lengths) if self.lengths and self.listing.count else 0
        return self.cutting.count_steps(longest - self.offset(step)) > 0

    def is_last(self, index: int, *, looks_ahead: bool) -> bool:
        step, part = divmod(index + 1, self._split.micro_batches)
        return part == 0 and (looks_ahead or self.listing.ended) and not self.has_step(step)

    def job(self, index: int) -> KeyJob | None:
        """The same object each time, since jobs are compared by identity. None is past the end."""
        job = self._jobs.get(index)
        if job is None and self.has_step(index // self._split.micro_batches):
            job = self._jobs[index] = (self.listing.epoch, index, self._cut(index))
        return job

    def forget_before(self, index: int) -> None:
        for old in [old for old in self._jobs if old < index]:
            del self._jobs[old]
        # The step before stays, for a state that is asked for late and for filler.
        self.listing.forget_before(self.offset(index // self._split.micro_batches - 1))

    def global_size(self, step: int) -> int:
        start = self.offset(step)
        items = self._count_items(step)
        key_number = self.listing.key_number
        own = key_number(start + items) - key_number(start) if items else 0
        if self._sampled.own_ranks is None:
            return own
        size = self.cutting.items_per_step
        lengths = self.lengths
        if not lengths or (items and start + items > lengths[self._split.rank]):
            # If the samplers may be endless, the others are taken to give as much as this one.
            lengths = [start + items] * self._split.world_size
        counts = [clamp(length - start, size) for length in lengths]
        counts = [count for count in counts if count == size or not self.cutting.drops]
        if not self._sampled.yields_batches:
            return sum(counts)
        # Other ranks' batches are taken to be as large as this one's, which gives DDP's own mean.
        return max(own * sum(counts) // max(items, 1), 1)

    def step_ids(self, step: int) -> Ids:
        start = self.offset(step)
        bounds = map(self.listing.key_number, (start, start + self._count_items(step)))
        numbers = np.arange(*bounds, dtype=np.int64)
        return _ids_of(self.listing.keys(numbers), numbers)

    def _count_items(self, step: int) -> int:
        size = self.cutting.items_per_step
        start = self.offset(step)
        count = max(self.listing.reach(start + size) - start, 0)
        is_cut_short = self.cutting.drops or self.listing.error is not None
        return 0 if count < size and is_cut_short else count

    def _cut(self, index: int) -> KeyBatch:
        split = self._split
        step, part = divmod(index, split.micro_batches)
        numbers, real = self._key_numbers(step, part)
        if not self._sampled.yields_batches or self._config.global_batch_size is not None:
            # A sampler's own batch stays whole even as filler, since its rows may belong together.
            numbers = numbers[: split.rows_kept(len(numbers), real)]
        keys = self.listing.keys(numbers)
        # Repeated draws of a key get different augmentation, on different ranks too.
        draws = numbers * split.world_size + split.rank if self._sampled.own_ranks else numbers
        is_regular = not (self._sampled.yields_batches or self._sampled.own_ranks)
        is_regular &= self._config.balance is None or self._config.balance.keeps_row_counts
        seed = self._config.augmentation_seed
        assert seed is not None
        record = BatchRecord(
            epoch=self.listing.epoch,
            batch_index=index,
            update=self.update(step),
            global_size=self.global_size(step),
            rows=len(numbers),
            real=real,
            full_rows=split.batch_rows(self.cutting.items_per_step) if is_regular else 0,
            is_last=self.is_last(index, looks_ahead=self._config.batch_transform is not None),
            spec=None,
            seed=seed,
            split=split,
            ids_and_draws=constant(_ids_of(keys, draws), draws),
            count_tokens=None,
            bookmark=None,
        )
        return KeyBatch(record, keys)

    def _key_numbers(self, step: int, part: int) -> tuple[Ids, int]:
        """Those of a batch's rows, and how many of them are real."""
        listing = self.listing
        among, size, _ = self.cutting
        start = self.offset(step)
        items = self._count_items(step)
        if not items:
            # Other ranks have more steps, so this one repeats its last items as filler.
            count = 1 if self._sampled.yields_batches else among.batch_rows(size)
            bounds = map(
                listing.key_number, (max(listing.count - count, listing.first), listing.count)
            )
            return np.arange(*bounds, dtype=np.int64), 0

        if self._sampled.yields_batches and self._config.global_batch_size is None:
            place = part * among.world_size + among.rank
            item = start + place % items
            numbers = np.arange(listing.key_number(item), listing.key_number(item + 1))
            return numbers, len(numbers) if place < items else 0

        first = listing.key_number(start)
        count = listing.key_number(start + items) - first
        full = count if self._sampled.yields_batches else size
        span = Span(first, count, full, self._config.last_batch == "pad", listing.epoch)
        _, per_batch, real = Sharding().rows(span, among)
        rows = np.arange(part * per_batch, (part + 1) * per_batch)
        numbers = Sharding().positions(span, among, per_batch, rows)
        if self._config.balance is None:
            return numbers, clamp(real - part * per_batch, per_batch)
        own = first + self._deal(step, span, per_batch)[part]
        return np.concatenate([own, numbers[len(own) :]]), len(own)

    def _deal(self, step: int, span: Span, per_batch: int) -> list[Ids]:
        if self._dealt is None or self._dealt[0] != step:
            keys = self.listing.keys(Sharding().step_positions(span))
            if not isinstance(keys[0], int | np.integer):
                self._config.refuse_balance(
                    f"this sampler's keys, such as {keys[0]!r}, have no cost"
                )
            real = real_rows(Sharding(), span, self._split)
            places = self._config.balance.deal(keys.astype(np.int64), real, per_batch, self._split)
            self._dealt = step, places
        return self._dealt[1]


def _ids_of(keys: Ids, otherwise: Ids) -> Ids:
    """A key that is not an integer has its place in the listing for an id."""
    if not keys.dtype.hasobject:
        return keys
    are_integers = all(isinstance(key, np.integer) for key in keys)
    return keys.astype(np.int64) if are_integers else otherwise
