"""The order of an epoch: which sample is at each position."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from evenfeed.plan.permutation import permute, permute_within
from evenfeed.plan.seeds import Label, derive_key, digest, hash_counters, to_uniform
from evenfeed.plan.weights import CumulativeShares, rank_by_weight
from evenfeed.util.arrays import Array, Ids, segment_of
from evenfeed.util.recent import Recent

# These are the choices that a loaded state has made for a source, as JSON values: its "lanes", its
# "runs", its "seed", and those of a mixture's "sources".
Settled = dict[str, Any]


class Leaf(NamedTuple):
    """An order that holds no other, with the names that lead to it through any mixtures."""

    order: "Order"
    names: tuple[str | int, ...]
    first_id: int
    drawn: int  # This counts its positions before some place, over all epochs.


@dataclass(frozen=True, eq=False)
class Order(ABC):
    """Maps the positions of an epoch to ids. Every method is a pure function of its arguments."""

    length: int
    seed: int
    shuffle: bool

    # With this, a state resumes on another length even within an epoch, given `resize=True`.
    is_resizable: ClassVar[bool] = False
    # With this, the name changes with the data, even if the length does not.
    names_its_data: ClassVar[bool] = False
    # With this, its one epoch never ends, and a position is reached by reading on from another.
    is_endless: ClassVar[bool] = False
    # With this, every epoch has the same samples.
    has_each_id_once: ClassVar[bool] = False
    # With this, it knows which samples are stored beside one, and may give any of them.
    has_neighbours: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """A state's "source". It must differ between orders that give different samples."""

    @abstractmethod
    def ids(self, epoch: int, positions: Ids) -> Ids: ...

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        """What seeds each row's augmentation: its id, unless an epoch may repeat ids."""
        return ids

    def ids_and_draws(self, epoch: int, positions: Ids) -> tuple[Ids, Ids]:
        ids = self.ids(epoch, positions)
        return ids, self.draws(positions, ids)

    @property
    def as_laid_out(self) -> "Order":
        """The order that the source gave, if this one wraps it."""
        return self

    @property
    def is_costly(self) -> bool:
        """Whether each epoch takes work for every sample, which workers should not repeat."""
        return False

    @property
    def is_sequential(self) -> bool:
        """Whether the steps must take its positions from first to last."""
        return False

    @property
    def is_plain(self) -> bool:
        """Whether it is a uniform shuffle or none, so that its samples may be sorted ahead."""
        return False

    @cached_property
    def has_lanes(self) -> bool:
        return self.places_across(0, np.zeros(1, np.int64)) is not None

    def places_across(self, epoch: int, positions: Ids) -> Array | None:
        """If the order has lanes, where each position's lane lies among them, from 0 to 1."""
        lanes = self.count_lanes()
        return None if lanes is None else (positions % lanes + 0.5) / lanes

    def places_in_source(self, epoch: int, positions: Ids) -> Array | None:
        """As `places_across`, but each source of a mixture spans the whole range, lane by lane."""
        return self.places_across(epoch, positions)

    def count_lanes(self) -> int | None:
        """If this is not None, position p is in the lane `p % count`."""
        return None

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        """Given a random word for each id, return an id of its block. It may be that id."""
        return ids

    def leaves(self, epoch: int, position: int) -> list[Leaf]:
        return [Leaf(self, (), 0, epoch * self.length + position)]

    @cached_property
    def has_scans(self) -> bool:
        return self.is_endless

    @property
    def settled(self) -> Settled:
        """What was chosen for it, and must stay so after a resume."""
        return {}

    # An order may go on with other settings than it began with, as a mixture does with its weights.

    @property
    def settings(self) -> dict[str, Any]:
        """What the ranks must agree on, though a resume may change it."""
        return {}

    def save(self, epoch: int, position: int, back: int = 0) -> Any:
        """What a state needs beyond the position, as JSON values, if anything.

        The `back` positions before that one must stay as they are after a resume.
        """
        return None

    def restore(self, saved: Any, epoch: int, position: int) -> Any:
        """The `history` for a layout that goes on from what `save` gave there."""
        return None

    def knows(self, epoch: int, position: int) -> bool:
        """Whether the history reaches back to this position."""
        return True


def contents_differ(saved: str, present: str) -> bool:
    """Compare two of a layout's `contents`, either of which may be unknown."""
    return bool(saved and present) and saved != present


def draw_in_block(starts: Ids, sizes: Ids, ids: Ids, words: Array) -> Ids:
    """The `neighbours` of ids, in blocks that lie end to end."""
    blocks = segment_of(starts, ids)
    others: Ids = starts[blocks] + (words % sizes[blocks].astype(np.uint64)).astype(np.int64)
    return others


class IndexOrder(Order):
    """Every id once, in a uniform shuffle or in the dataset's own order."""

    name = "indexed"
    is_plain = True
    has_each_id_once = True
    has_neighbours = True

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.shuffle:
            return positions
        return permute(positions, self.length, derive_key(self.seed, epoch, Label.ORDER))

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        return (words % np.uint64(self.length)).astype(np.int64)


@dataclass(frozen=True, eq=False)
class BucketOrder(Order):
    """`members` lists the ids bucket by bucket, and each bucket is shuffled within itself."""

    members: Ids
    counts: Ids
    data_name: str

    @property
    def name(self) -> str:
        return self.data_name

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if self.shuffle:
            positions = permute_within(positions, self.counts, self.seed, epoch, Label.BUCKET)
        return self.members[positions].astype(np.int64, copy=False)


@dataclass(frozen=True, eq=False)
class WeightedOrder(Order):
    """`count` weighted random draws an epoch."""

    weights: Array
    count: int
    replacement: bool
    _latest_ranking: Recent[Ids] = field(default_factory=lambda: Recent(1), init=False)

    @cached_property
    def name(self) -> str:
        kind = "with" if self.replacement else "without"
        return f"{self.count} weighted draws {kind} replacement ({digest(self.weights)})"

    @property
    def is_costly(self) -> bool:
        return not self.replacement

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if self.replacement:
            return self._cumulative.search(self.uniform(epoch, positions), inclusive=True)
        rank = partial(rank_by_weight, self.weights, self.count, partial(self.uniform, epoch))
        ranking = self._latest_ranking.recall(epoch, rank)
        return ranking[positions].astype(np.int64)

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        return positions

    def uniform(self, epoch: int, counters: Ids) -> Array:
        return to_uniform(hash_counters(derive_key(self.seed, epoch, Label.DRAW), counters))

    @cached_property
    def _cumulative(self) -> CumulativeShares:
        return CumulativeShares(self.weights)
