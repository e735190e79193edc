"""Turns one track of a stream into batches, each with the place that follows it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.recipe import Recipe
from evenfeed.fetch.seeding import Seeding
from evenfeed.fetch.tracker import Costs, Tracker
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.permutation import permute
from evenfeed.plan.split import Split, ceil_div
from evenfeed.ranks import ALONE, Ranks
from evenfeed.torch.stream.blocks import BlockReader, Cursor
from evenfeed.torch.stream.source import Source


class Made(NamedTuple):
    batch: Any
    ids: Ids
    real: int
    track: int
    cursor: Cursor  # after this batch
    first: int = 0  # the fingerprint of the first sample that the track saw


@dataclass(frozen=True)
class Tracks:
    """All that a rank's tracks have in common."""

    source: Source
    recipe: Recipe
    framework: Framework
    split: Split
    count: int
    rows: int
    seed: int
    shuffle: bool
    last_batch: LastBatch

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.split.rank, self.split.world_size)

    @property
    def block_size(self) -> int:
        wanted = self.source.stream.shuffle_buffer if self.shuffle else 1
        return ceil_div(wanted, self.rows) * self.rows

    def read(self, track: int, epoch: int, cursor: Cursor) -> Iterator[Made]:
        if cursor.ended:
            return
        seed = self.seed if self.shuffle else None
        with self.source.opened(self.ranks, epoch, seed, cursor.source) as open_stream:
            seeding = Seeding(self.seed, borrowed=True)
            reader = BlockReader(self, track, epoch, seeding)
            reader.open(open_stream, cursor)
            while not cursor.ended:
                samples, following = reader.read(cursor.block)
                batches = self._batches_of(len(samples), track, epoch, cursor.block)
                for number, (rows, ids, real) in list(enumerate(batches))[cursor.batches :]:
                    batch = self._make([samples[row] for row in rows], real, ids, epoch, seeding)
                    is_last = number + 1 == len(batches)
                    after = following if is_last else cursor._replace(batches=number + 1)
                    yield Made(batch, ids, real, track, after, reader.first)
                cursor = following

    def first_sample(self) -> Any:
        """To make filler of. Always the same one, so that a resumed run has the same shapes."""
        with self.source.opened(ALONE, 0, None, None) as open_stream:
            seeding = Seeding(self.seed, borrowed=True)
            found = seeding.run_seeded(lambda: list(open_stream().take(1)), "filler", 0)
        if not found:
            raise ConfigError(
                f"The stream of rank {self.split.rank} is empty, so it has nothing to make filler "
                "from. Give every rank at least one sample."
            )
        return found[0]

    def filler(self, sample: Any, epoch: int) -> Made:
        ids = np.zeros(self.split.rows_kept(self.rows, 0), np.int64)
        seeding = Seeding(self.seed, borrowed=True)
        return Made(self._make([sample] * len(ids), 0, ids, epoch, seeding), ids, 0, -1, Cursor())

    def _batches_of(
        self, samples: int, track: int, epoch: int, block: int
    ) -> list[tuple[Ids, Ids, int]]:
        """For each batch of a block: its rows' places there, their ids, and how many are real."""
        # An id is a sample's place in its track, interleaved with the other tracks of all ranks.
        first_id = track * self.split.world_size + self.split.rank
        id_step = self.count * self.split.world_size
        order = np.arange(samples)
        if self.shuffle:
            order = permute(order, samples, derive_key(self.seed, epoch, "block", first_id, block))
        end = samples - samples % self.rows if self.last_batch == "drop" else samples
        batches = []
        for start in range(0, end, self.rows):
            real = min(self.rows, samples - start)
            rows = np.resize(order[start : start + real], self._rows_for(real))
            batches.append((rows, (block * self.block_size + rows) * id_step + first_id, real))
        return batches

    def _rows_for(self, real: int) -> int:
        # Tracks cannot know each other's sizes, so only a lone block of rows can be short.
        short = self.last_batch == "short" and self.split.blocks == 1
        return real if short else self.split.rows_kept(self.rows, real)

    def _make(self, samples: list[Any], real: int, ids: Ids, epoch: int, seeding: Seeding) -> Any:
        def make() -> Any:
            # Filler is a sample again, and must not be the object that a transform edits.
            own = samples[:real] + [copy.deepcopy(sample) for sample in samples[real:]]
            transformed = self.recipe.transform_samples(
                own, ids, ids, self.seed, epoch, None, Tracker(Costs())
            )
            return self.recipe.collate(transformed, ids, self.framework, np.empty)

        if self.recipe.transform is None and self.recipe.collate_fn is None:
            return make()
        return seeding.run_seeded(make, f"batch of {ids[0]}", epoch)
