"""An order, a batching and a split, joined to say what any batch of any rank holds.

Kinds of index:
    id        a sample's index in the dataset
    position  a place in one epoch's order
    draw      what seeds a row's augmentation: its id, or under Weighted its position
    step      a global batch within an epoch: one optimiser update
    index     one rank's batch within an epoch: step * micro_batches + part
    update    a step counted from the start of training
    number    one rank's batch counted from the start of training: epoch * len + index
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Batching, Cut, FixedBatches
from evenfeed.plan.hashing import Ids
from evenfeed.plan.order import Order
from evenfeed.plan.split import Split, clamp

# Ids are worked out for a run of steps at once, which spreads NumPy's cost per call.
_RUN_ROWS = 8192
_RUN_STEPS = 256


class Mark(NamedTuple):
    """A place between two steps, in terms that outlive a change of batch size."""

    epoch: int = 0
    offset: int = 0  # positions consumed in this epoch; steps, if they vary in size
    update: int = 0


class Plan:
    """Steps are laid out from `origin`: the start of training, or where it was resized."""

    def __init__(
        self, order: Order, batching: Batching, split: Split, origin: Mark | None = None
    ) -> None:
        self.order, self.batching, self.split = order, batching, split
        self.origin = origin or Mark()
        self.steps = batching.steps_after(0)
        self.batches = self.steps * split.micro_batches
        self.full_rows = split.block_rows(batching.global_size) // split.shards * len(split.held)
        # The rest of a resized epoch is numbered so that it ends where every epoch ends.
        self._first_step = self.steps - batching.steps_after(self.origin.offset)
        plain = type(batching) is FixedBatches and batching.global_size % split.pieces == 0
        self._full_batches = self.batches - split.micro_batches if plain else 0  # come first
        rank_rows = self.full_rows * split.micro_batches
        self._run_steps = min(max(_RUN_ROWS // rank_rows, 1), _RUN_STEPS)
        self._runs: dict[tuple[int, int], list[tuple[Ids, Ids]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_runs": {}}

    @property
    def seed(self) -> int:
        return self.order.seed

    def size(self, epoch: int, step: int) -> int:
        return self._cut(epoch, step).size

    def rows(self, epoch: int, index: int) -> tuple[int, int]:
        """How many rows a batch has, and how many are real. Its filler comes after those."""
        if index < self._full_batches:
            return self.full_rows, self.full_rows
        step, part = divmod(index, self.split.micro_batches)
        cut = self._cut(epoch, step)
        rows, real = self.split.rows_held(cut.rows, clamp(cut.real - part * cut.rows, cut.rows))
        return self.split.rows_kept(rows, real), real

    def is_last(self, epoch: int, index: int) -> bool:
        return index + 1 == self.batches

    def ids(self, epoch: int, index: int) -> Ids:
        return self.ids_and_draws(epoch, index)[0]

    def draws(self, epoch: int, index: int) -> Ids:
        return self.ids_and_draws(epoch, index)[1]

    def ids_and_draws(self, epoch: int, index: int) -> tuple[Ids, Ids]:
        """Those of one of this rank's batches, filler included; read-only."""
        step, part = divmod(index, self.split.micro_batches)
        skipped = self._skipped(epoch)
        within = (step - skipped) % self._run_steps
        key, runs = (epoch, step - within), self._runs
        run = runs.get(key)
        if run is None:
            run = self._run_ids(*key)
            # Threads straddle two runs, so keep two. Rebinding the dict needs no lock.
            self._runs = dict([*list(runs.items())[-1:], (key, run)])
        if index < self._full_batches and self.split.micro_batches == 1:
            return run[within]
        ids, draws = run[within]
        rows = len(ids) // self.split.micro_batches
        kept = self.rows(epoch, index)[0] if self.split.trims_filler else rows
        batch = slice(part * rows, part * rows + kept)
        return ids[batch], draws[batch]

    def step_ids(self, epoch: int, step: int) -> Ids:
        """The real ids of all ranks."""
        return self.order.ids(epoch, self.batching.positions(epoch, self._offset(epoch, step)))

    def spec(self, epoch: int, step: int) -> Any:
        return self.batching.spec(epoch, self._offset(epoch, step))

    def tokens(self, epoch: int, step: int) -> int | None:
        lengths = self.batching.lengths
        return None if lengths is None else int(lengths[self.step_ids(epoch, step)].sum())

    def update(self, epoch: int, step: int) -> int:
        epochs = epoch - self.origin.epoch
        return self.origin.update + epochs * self.steps + step - self._first_step

    def find(self, update: int) -> tuple[int, int]:
        """The epoch and step of an update."""
        if update < self.origin.update:
            raise ConfigError(
                f"Update {update} lies before update {self.origin.update}, when the batch size or "
                "the dataset's length was another. Ask a loader that has the earlier settings."
            )
        epochs, step = divmod(update - self.origin.update + self._first_step, self.steps)
        return self.origin.epoch + epochs, step

    def mark(self, epoch: int, index: int) -> Mark:
        """The start of the update that a batch belongs to."""
        step = index // self.split.micro_batches
        return Mark(epoch, self._offset(epoch, step), self.update(epoch, step))

    def resume(self, mark: Mark) -> "Plan":
        """A plan whose update `mark.update` starts at `mark`, whichever plan that came from."""
        if not self.batching.steps_after(mark.offset):
            mark = Mark(mark.epoch + 1, 0, mark.update)
        if mark.update >= self.origin.update:
            epoch, step = self.find(mark.update)
            if (epoch, self._offset(epoch, step)) == (mark.epoch, mark.offset):
                return self
        if self.origin == Mark():
            return Plan(self.order, self.batching, self.split, mark)
        return self.from_start().resume(mark)

    def from_start(self) -> "Plan":
        """This plan as it would be had it never been resized."""
        return Plan(self.order, self.batching, self.split)

    def _cut(self, epoch: int, step: int) -> Cut:
        return self.batching.cut(epoch, self._offset(epoch, step), self.split)

    def _skipped(self, epoch: int) -> int:
        return self._first_step if epoch == self.origin.epoch else 0

    def _offset(self, epoch: int, step: int) -> int:
        if epoch == self.origin.epoch:
            return self.origin.offset + (step - self._first_step) * self.batching.stride
        return step * self.batching.stride

    def _run_ids(self, epoch: int, first: int) -> list[tuple[Ids, Ids]]:
        """This rank's ids and draws in each step of the run that begins at step `first`."""
        steps = range(first, min(first + self._run_steps, self.steps))
        if steps.stop * self.split.micro_batches <= self._full_batches and self.split.shards == 1:
            return self._full_run_ids(epoch, steps)
        cuts = np.array([self._cut(epoch, step) for step in steps], np.int64)
        _, rows, _, base, shift, period = cuts.T
        split, shard = self.split, rows // self.split.shards
        counts = shard * len(split.held) * split.micro_batches
        ends = np.cumsum(counts)
        places = np.arange(ends[-1]) + np.repeat(counts - ends, counts)  # within the rank's rows
        if len(split.held) < split.shards:
            shard = np.repeat(shard, counts)
            part, held = np.divmod(places // shard, len(split.held))
            places = (part * split.shards + np.array(split.held)[held]) * shard + places % shard
        shifted = places + np.repeat(shift, counts)
        positions = np.repeat(base, counts) + shifted % np.repeat(period, counts)
        ids, draws = self._look_up(epoch, positions)
        return [(ids[a:b], draws[a:b]) for a, b in itertools.pairwise([0, *ends.tolist()])]

    def _full_run_ids(self, epoch: int, steps: range) -> list[tuple[Ids, Ids]]:
        """The same, without a call for each step, where all are alike."""
        share = self.full_rows * self.split.micro_batches
        first = self._offset(epoch, steps.start) + self.split.rank * share
        starts = first + self.batching.stride * np.arange(len(steps), dtype=np.int64)
        ids, draws = self._look_up(epoch, (starts[:, None] + np.arange(share)).reshape(-1))
        return list(zip(ids.reshape(-1, share), draws.reshape(-1, share), strict=True))

    def _look_up(self, epoch: int, positions: Ids) -> tuple[Ids, Ids]:
        ids = self.order.ids(epoch, positions)
        ids.flags.writeable = False
        return ids, self.order.draws(positions, ids)
