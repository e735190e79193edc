"""Cuts one listing of a sampler into steps, and the steps into this rank's batches."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenfeed.config import Config
from evenfeed.cursor import Cursor, EpochEnded
from evenfeed.engine.base import Job
from evenfeed.errors import ConfigError
from evenfeed.feed import Feed, Wants
from evenfeed.fetch.reader import Reader
from evenfeed.indexed.fetcher import Steps
from evenfeed.indexed.listing import Listing
from evenfeed.indexed.run import EpochSteps
from evenfeed.indexed.samplers import Sampled
from evenfeed.plan.balance import real_rows
from evenfeed.plan.batching import Span
from evenfeed.plan.plan import BatchRecord, PlanPosition, constant
from evenfeed.plan.sharding import Sharding, Split
from evenfeed.util.arrays import Array, Ids, ceil_div, clamp


@dataclass(frozen=True, eq=False)
class KeyBatch:
    """`keys` are the ids themselves if they are integers, and else objects, one for each id."""

    record: BatchRecord
    keys: Array


KeyJob = tuple[int, int, KeyBatch]


class KeySteps(Steps):
    """A job is a batch's epoch, index and keys, so only the trainer ever runs the sampler."""

    def after(self, job: KeyJob) -> KeyJob | None:
        return None

    def record(self, job: KeyJob) -> BatchRecord:
        return job[2].record

    def rows(self, job: KeyJob, reader: Reader) -> tuple[Reader, Ids, Ids]:
        keys = job[2].keys
        ids, draws = job[2].record.ids_and_draws()
        if not len(keys):
            return reader.sample_by_sample(), ids, draws
        if keys.dtype.hasobject:
            by_id = dict(zip(ids.tolist(), keys, strict=True))
            reader = reader.through(lambda some: _look_up(by_id, some))
            # A dict of arrays takes rows by any index, but a dict of samples takes its own keys.
            if isinstance(keys[0], str) or not isinstance(reader.dataset, dict):
                return reader.without_columns(), ids, draws
            return reader.sample_by_sample(), ids, draws
        # A gather neither checks an index nor counts one from the end.
        if reader.gathers and not 0 <= keys.min() <= keys.max() < len(reader):
            reader = reader.sample_by_sample()
        return reader, ids, draws

    def substitutes(self, job: KeyJob, reader: Reader) -> Iterator[tuple[int, int]]:
        """A worker knows no keys but its batch's, so it tries the dataset's first samples."""
        if not job[2].keys.dtype.hasobject:
            yield from ((id, id) for id in range(reader.length() or 0))


def check_options(sampled: Sampled, config: Config) -> None:
    if config.batching is not None:
        raise ConfigError(
            "A batching decides which samples share a step, and so does this sampler. Remove one "
            "of them."
        )
    config.refuse_ramp("this sampler's keys are not known ahead")
    config.refuse_repeats("this sampler decides the samples itself")
    config.refuse_replacing(
        "only this sampler knows which samples may come",
        "choose them with shuffle, Ranges, Weighted or a batching",
    )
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


class ListedSteps(KeySteps, EpochSteps):
    """Steps are counted from `origin`: the epoch's start, or where a state was loaded."""

    def __init__(self, feed: Feed, cutting: Cutting, at: Cursor) -> None:
        self.listing: Listing = at.extra
        self.origin = at.origin
        self.cutting = cutting
        self.first_step = ceil_div(at.origin.offset, cutting.items_per_step)
        self.batches = self.listing.claimed_length or math.inf
        # Ranks with samplers of their own are evened if the feed says how to learn their lengths.
        self.gather_lengths: Callable[[], list[int]] | None = None
        self._warn_once = feed.ledger.warn_once
        self._sampled: Sampled = feed.data
        self._config = feed.seeded_config
        self._split = feed.split
        self._jobs: dict[int, KeyJob] = {}
        self._dealt: tuple[int, list[Ids]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither a worker nor a copy of a step needs the sampler."""
        return KeySteps, ()

    @property
    def lengths(self) -> list[int] | None:
        """The items of each rank, once they have told them."""
        return self.listing.lengths if self._config.evens_ranks else None

    def open(self) -> Reader:
        return Reader(self._sampled.dataset, self._config.backend.on_host(), needs_length=False)

    def can_replace(self, other: Steps) -> bool:
        return True

    def job(self, at: Cursor, wants: Wants) -> tuple[Job, BatchRecord, Cursor]:
        listing = self.listing
        step = at.index // self._split.micro_batches
        self._forget_before(at.index)
        self.warn_if_steered(step)
        # The first batch waits for no other rank, so that one rank can take a look alone.
        may_wait = listing.lengths is None
        if self.gather_lengths and may_wait and (at.index or not self.has_step(step + 1)):
            listing.lengths = self.gather_lengths()

        job = self.job_at(at.index)
        if job is None and listing.error is not None:
            error = listing.error
            listing.error = None
            raise error
        if job is None:
            raise EpochEnded(self.end(step))
        is_at_length = self.offset(step + 1) >= self.batches
        is_last = self.is_last(at.index, looks_ahead=wants.is_last or is_at_length)
        is_last = is_last and listing.error is None
        record = job[2].record._replace(
            is_last=is_last, global_size=self.global_size(step), bookmark=self
        )
        self.warn_if_steered(step + 1)
        return job, record, self.end(step + 1) if is_last else at._replace(index=at.index + 1)

    def foresee(self, job: KeyJob) -> BatchRecord:
        _, index, batch = job
        is_last = self.is_last(index, looks_ahead=False)
        size = self.global_size(index // self._split.micro_batches)
        return batch.record._replace(is_last=is_last, global_size=size)

    def note_handed_out(self) -> None:
        self.listing.was_read = True

    def after(self, job: KeyJob) -> KeyJob | None:
        # Without workers, a transfer to a device must not draw from the sampler early.
        return self.job_at(job[1] + 1) if self._config.num_workers else None

    def end(self, steps: int) -> Cursor:
        """Return the start of the next epoch, if this one ends after that many steps."""
        epoch = self.listing.epoch + 1
        return Cursor(epoch, 0, PlanPosition(epoch, 0, self.update(steps)), self.listing)

    def warn_if_steered(self, step: int) -> None:
        """Without workers, PyTorch draws a batch's keys only when that batch is asked for."""
        listing = self.listing
        if self._config.num_workers or listing.is_made or listing.count <= self.offset(step):
            return
        if listing.was_edited():
            self._warn_once(
                "The script has changed the sampler within an epoch, and the loader cannot follow "
                "that at once, because it has drawn keys ahead. It draws a step ahead for steps() "
                "and state_dict(), and the whole epoch to keep several ranks together."
            )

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

    def job_at(self, index: int) -> KeyJob | None:
        """The same object each time, since jobs are compared by identity. None is past the end."""
        job = self._jobs.get(index)
        if job is None and self.has_step(index // self._split.micro_batches):
            job = self._jobs[index] = (self.listing.epoch, index, self._cut(index))
        return job

    def _forget_before(self, index: int) -> None:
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


def _look_up(keys: dict[int, Any], ids: Ids) -> Array:
    return np.fromiter((keys[id] for id in ids.tolist()), object, len(ids))


def _ids_of(keys: Ids, otherwise: Ids) -> Ids:
    """A key that is not an integer has its place in the listing for an id."""
    if not keys.dtype.hasobject:
        return keys
    are_integers = all(isinstance(key, np.integer) for key in keys)
    return keys.astype(np.int64) if are_integers else otherwise
