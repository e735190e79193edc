"""Joins an order, a batching and a sharding, to say what any batch of this rank holds.

Kinds of index:
    id        a sample's index in the dataset
    position  a place in one epoch's order
    draw      what seeds a row's augmentation: its id, or under Weighted its position
    step      a global batch within an epoch: one optimiser update
    index     one rank's batch within an epoch; a step has micro_batches of them, its parts
    update    a step counted from the start of training
    stage     the updates to which a ramp gives one global batch size
"""

import itertools
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.balance import BalancedSharding
from evenfeed.plan.batching import FIXED, Batching, FixedBatches, Ramp, Span
from evenfeed.plan.cut import Cut
from evenfeed.plan.order import Order
from evenfeed.plan.seeds import Label, derive_key, hash_counters, to_uniform
from evenfeed.plan.sharding import SamplerSharding, Sharding, Split
from evenfeed.util.arrays import Array, Ids, clamp
from evenfeed.util.recent import Recent

# Ids are computed for a chunk of steps at once, which spreads NumPy's cost per call.
_CHUNK_ROWS = 16384
_CHUNK_STEPS = 256
_CACHED_CHUNKS = 4
_STEPS_AHEAD = range(4, 257)

# This is the largest float32 below 1, so a draw stays inside [0, 1) when it is narrowed.
_BELOW_ONE = 1 - 2.0**-24


class Layout(NamedTuple):
    """What a source contributes to a plan. `samples` counts an epoch's real rows on all ranks."""

    order: Order
    sharding: Sharding
    samples: int
    # If the source knows them, this gives the real tokens of these ids, padding left out.
    tokens_of: Callable[[Ids], Ids] | None = None
    # A source that is slow to begin on new data is told its ids this many positions ahead.
    lookahead: int = 0
    # This tells apart data of one name and length, where that can be known.
    contents: str = ""
    # If the source knows them, this gives how many labels of these ids count in a loss.
    labels_of: Callable[[Ids], Ids] | None = None
    # In a plan, this is the order that the source gave, which a batching may have sorted anew.
    source_order: Order | None = None
    # In a plan, this is where a mixture's weights changed while samples waited in buckets.
    cut: Cut | None = None


class PlanPosition(NamedTuple):
    """A place between two steps, in terms that outlive a change of batch size."""

    epoch: int = 0
    offset: int = 0
    update: int = 0


class BatchRecord(NamedTuple):
    """The facts about one batch of this rank. A `Step` shows them to the caller."""

    epoch: int
    batch_index: int
    update: int
    global_size: int
    rows: int
    real: int  # The real rows come first, but for `gaps`, and the filler after them.
    full_rows: int
    is_last: bool
    spec: Any
    seed: int
    split: Split
    # Most callers never ask for these two, so they are computed on demand.
    ids_and_draws: Callable[[], tuple[Ids, Ids]]
    count_tokens: Callable[[], float] | None
    bookmark: Any  # The feed finds the state after this batch from it.
    gaps: tuple[int, ...] = ()  # These rows, of skipped samples, are filler among the real ones.
    count_labels: Callable[[], int] | None = None
    # A ramp may have changed the micro-batches, so its batches count their parts from this index.
    counted_from: int = 0
    tokens_of: Callable[[Ids], Ids] | None = None

    @property
    def ends_update(self) -> bool:
        return (self.batch_index - self.counted_from + 1) % self.split.micro_batches == 0

    def with_rows(self, ids: Ids, draws: Ids, real: int, gaps: tuple[int, ...]) -> "BatchRecord":
        rows = constant(ids, draws)
        return self._replace(rows=len(ids), real=real, ids_and_draws=rows, gaps=gaps)

    def lengths(self) -> list[int] | None:
        """Return the length that each row was planned with, if that is known."""
        return self.tokens_of(self.ids_and_draws()[0]).tolist() if self.tokens_of else None

    def mask(self) -> Array:
        mask = np.arange(self.rows) < self.real + len(self.gaps)
        if self.gaps:
            mask[list(self.gaps)] = False
        return mask

    def random(self, n: int, key: str | int) -> Array:
        step_key = derive_key(self.seed, self.epoch, Label.STEP_RANDOM, key)
        row_keys = hash_counters(step_key, self.ids_and_draws()[1])
        words = hash_counters(row_keys[:, None], np.arange(n, dtype=np.int64))
        return np.minimum(to_uniform(words), _BELOW_ONE)


def constant(ids: Ids, draws: Ids) -> Callable[[], Any]:
    """A function that returns known ids and draws. Unlike a lambda, it can be pickled."""
    return partial(tuple, (ids, draws))


class _Chunk(NamedTuple):
    """This rank's ids and draws in some consecutive steps, with one row for each step."""

    ids: Ids | list[Ids]
    draws: Ids | list[Ids]


class Plan:
    """A pure function from (epoch, index) to a batch's rows.

    Steps are counted from `origin`, which is the start of training, or the place where the batch
    size or the dataset's length last changed.
    """

    epochs_differ = False

    def __init__(
        self, layout: Layout, batching: Batching, split: Split, origin: PlanPosition | None = None
    ) -> None:
        self.layout = layout
        self.order = layout.order
        self.sharding = layout.sharding
        self.batching = batching
        self.split = split
        self.origin = origin or PlanPosition()
        # A plan without a ramp has one stage.
        self.ramp: Ramp = [(0, batching.global_size)]
        self.full_rows = split.count_held(split.batch_rows(batching.global_size), 0)[0]

        # The rest of a resized epoch is numbered so that it ends where every epoch ends.
        self.first_step = 0
        if self.origin.offset:
            self.first_step = batching.steps_after(0) - batching.steps_after(self.origin.offset)
        # In the commonest plan, all steps but the last are full and alike, which is much quicker.
        is_regular = (
            batching.name == FIXED
            and type(self.sharding) in (Sharding, SamplerSharding)
            and batching.global_size % split.divisor == 0
        )
        self._regular_steps = batching.steps_after(0) - 1 if is_regular else 0
        lengths = batching.lengths
        self._tokens_of = layout.tokens_of or (None if lengths is None else lengths.take)
        rank_rows = self.full_rows * split.micro_batches
        self._chunk_steps = min(max(_CHUNK_ROWS // rank_rows, 1), _CHUNK_STEPS)
        if isinstance(self.sharding, BalancedSharding):
            # Balancing takes far longer than finding ids, so a worker does it for its steps alone.
            self._chunk_steps = 1
        self._chunks: Recent[_Chunk] = Recent(_CACHED_CHUNKS)

    # Counting

    @cached_property
    def steps(self) -> int:
        """Those of every epoch. Where `epochs_differ`, use `steps_in`."""
        return self.batching.steps_after(0)

    @property
    def batches(self) -> int:
        return self.steps * self.split.micro_batches

    def steps_in(self, epoch: int) -> int:
        return self.steps

    def batches_in(self, epoch: int) -> int:
        return self.index_of(epoch, self.steps_in(epoch))

    def has_step(self, epoch: int, step: int) -> bool:
        """A plan may know this long before it knows how many steps the epoch has."""
        return step < self.steps_in(epoch)

    def has_batch(self, epoch: int, index: int) -> bool:
        return self.has_step(epoch, self.step_of(epoch, index)[0])

    def index_of(self, epoch: int, step: int) -> int:
        """Return the index of a step's first batch."""
        return step * self.split.micro_batches

    def step_of(self, epoch: int, index: int) -> tuple[int, int]:
        """Return a batch's step, and which part of that step it is."""
        return divmod(index, self.split.micro_batches)

    # Batches

    def record(self, epoch: int, index: int, seed: int = 0) -> BatchRecord:
        """`seed` is the augmentation's, which a plan does not depend on."""
        step, part = self.step_of(epoch, index)
        split = self._split_in(epoch, step)
        if step < self._regular_steps:
            global_size = self.batching.global_size
            rows = real = self.full_rows
            spec = None
            is_last = False
        else:
            span = self.span(epoch, step)
            global_size, per_batch, rank_real = self.sharding.rows(span, split)
            rows, real = split.count_held(per_batch, clamp(rank_real - part * per_batch, per_batch))
            rows = split.rows_kept(rows, real)
            spec = span.spec
            is_last = not self.has_batch(epoch, index + 1)
        return BatchRecord(
            epoch,
            index,
            self.update(epoch, step),
            global_size,
            rows,
            real,
            self.full_rows,
            is_last,
            spec,
            seed,
            split,
            partial(self.ids_and_draws, epoch, index),
            self._tokens_of and partial(self._count, self._tokens_of, epoch, step),
            self,
            (),
            self.layout.labels_of and partial(self._count, self.layout.labels_of, epoch, step),
            index - part,
            self._tokens_of,
        )

    def ids_and_draws(self, epoch: int, index: int) -> tuple[Ids, Ids]:
        """Those of one of this rank's batches, filler included. The ids are read-only."""
        step, part = self.step_of(epoch, index)
        parts = self._split_in(epoch, step).micro_batches
        chunk, within = self._chunk_with(epoch, step)
        ids = chunk.ids[within]
        draws = chunk.draws[within]
        if parts == 1 and not self.split.trims_filler:
            return ids, draws
        rows = len(ids) // parts
        kept = self.record(epoch, index).rows if self.split.trims_filler else rows
        batch = slice(part * rows, part * rows + kept)
        return ids[batch], draws[batch]

    def upcoming_ids(self, epoch: int, index: int) -> Ids | None:
        """Those of the batch that is the layout's `lookahead` later, if the epoch has one."""
        step, _ = self.step_of(epoch, index)
        steps = self.layout.lookahead // self._batching_at(self.update(epoch, step)).global_size
        steps = min(max(steps, _STEPS_AHEAD[0]), _STEPS_AHEAD[-1])
        later = index + steps * self._split_in(epoch, step).micro_batches
        return self.ids_and_draws(epoch, later)[0] if self.has_batch(epoch, later) else None

    def span(self, epoch: int, step: int) -> Span:
        return self.batching.span(epoch, self._offset(epoch, step))

    def step_ids(self, epoch: int, step: int) -> Ids:
        """The real ids of all ranks."""
        return self.order.ids(epoch, self.sharding.step_positions(self.span(epoch, step)))

    def _count(self, count_each: Callable[[Ids], Array], epoch: int, step: int) -> Any:
        return count_each(self.step_ids(epoch, step)).sum().item()

    def _chunk_with(self, epoch: int, step: int) -> tuple[_Chunk, int]:
        """The chunk that has this step, and the step's place in it."""
        first_step = self.first_step if epoch == self.origin.epoch else 0
        within = (step - first_step) % self._chunk_steps
        key = (epoch, step - within)
        return self._chunks.recall(key, lambda: self._compute_chunk(*key)), within

    def _compute_chunk(self, epoch: int, first: int) -> _Chunk:
        steps = range(first, first + self._chunk_steps)
        if not self.has_step(epoch, steps[-1]):
            steps = range(first, self.steps_in(epoch))
        if steps.stop <= self._regular_steps:
            starts = self.batching.stride * np.arange(len(steps), dtype=np.int64)
            table = starts[:, None] + self._positions(epoch, steps[:1])[0]
            ids, draws = self._look_up(epoch, table.reshape(-1))
            return _Chunk(ids.reshape(table.shape), draws.reshape(table.shape))
        positions = self._positions(epoch, steps)
        ids, draws = self._look_up(epoch, np.concatenate(positions))
        bounds = itertools.accumulate(map(len, positions), initial=0)
        rows = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        return _Chunk([ids[each] for each in rows], [draws[each] for each in rows])

    def _positions(self, epoch: int, steps: range) -> list[Ids]:
        held_rows = cache(Split.held_rows)
        positions = []
        for step in steps:
            span = self.span(epoch, step)
            split = self._split_in(epoch, step)
            per_batch = self.sharding.rows(span, split).per_batch
            rows = held_rows(split, per_batch)
            positions.append(self.sharding.positions(span, split, per_batch, rows))
        return positions

    def _look_up(self, epoch: int, positions: Ids) -> tuple[Ids, Ids]:
        ids, draws = self.order.ids_and_draws(epoch, positions)
        ids.flags.writeable = False
        return ids, draws

    # Updates and resuming

    def update(self, epoch: int, step: int) -> int:
        epochs = epoch - self.origin.epoch
        return self.origin.update + epochs * self.steps + step - self.first_step

    def find(self, update: int) -> tuple[int, int]:
        """The epoch and step of an update."""
        self._require_reached(update)
        epochs, step = divmod(update - self.origin.update + self.first_step, self.steps)
        return self.origin.epoch + epochs, step

    def reaching(self, update: int) -> "Plan":
        """This plan, or one with the same updates whose origin is not after that one."""
        return self

    def _require_reached(self, update: int) -> None:
        if update < self.origin.update:
            raise ConfigError(
                f"Update {update} lies before update {self.origin.update}, when the batch size or "
                "the dataset's length or weights were other ones. Ask a loader that has the "
                "earlier settings."
            )

    def position_of(self, epoch: int, index: int) -> PlanPosition:
        """The start of the update that a batch belongs to."""
        step, _ = self.step_of(epoch, index)
        return PlanPosition(epoch, self._offset(epoch, step), self.update(epoch, step))

    def knows(self, epoch: int, step: int) -> bool:
        """Whether a step can still be worked out, after a resume with other weights."""
        return self.batching.knows(self.order, epoch, self._offset(epoch, step))

    def samples_before(self, position: PlanPosition) -> int:
        return self.batching.samples_before(position.epoch, position.offset)

    def save(self, position: PlanPosition) -> dict[str, Any]:
        """The notes that a state needs for the order and the batching. Some may be empty."""
        samples = self.samples_before(position)
        filled = self.batching.save(position.epoch, position.offset)
        # Any sample of the epoch so far may wait in a bucket, and so must keep its position.
        order = self.order.save(position.epoch, samples, back=samples if filled else 0)
        return {"order": order, "filled": filled, "settled": self.order.settled}

    def resume(self, position: PlanPosition) -> "Plan":
        """A plan that has an update start at `position`, whichever plan that came from."""
        if not self._batching_at(position.update).steps_after(position.offset):
            position = PlanPosition(position.epoch + 1, 0, position.update)
        if position.update >= self.origin.update:
            epoch, step = self.find(position.update)
            if (epoch, self._offset(epoch, step)) == (position.epoch, position.offset):
                return self
        if self.origin == PlanPosition():
            return self._counted_from(position)
        return self.from_start().resume(position)

    def from_start(self) -> "Plan":
        """This plan as it would be had it never been resized."""
        return self._counted_from(PlanPosition())

    def keeping_last(self) -> "Plan":
        """This plan of fixed batches, with the samples that it would drop."""
        positions = self.sharding.positions_to_cut(self.layout.samples, drops=False)
        batching = FixedBatches(positions, self.batching.global_size, "short")
        return Plan(self.layout, batching, self.split)

    def _counted_from(self, origin: PlanPosition) -> "Plan":
        return type(self)(self.layout, self.batching, self.split, origin)

    def _batching_at(self, update: int) -> Batching:
        return self.batching

    def _split_in(self, epoch: int, step: int) -> Split:
        return self.split

    def _offset(self, epoch: int, step: int) -> int:
        if epoch == self.origin.epoch:
            return self.origin.offset + (step - self.first_step) * self.batching.stride
        return step * self.batching.stride
