"""The order of an epoch: which id stands at each position."""

from dataclasses import dataclass

from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.permutation import permute


@dataclass(frozen=True)
class Order:
    length: int
    seed: int
    shuffle: bool

    @property
    def source(self) -> str:
        """Names the kind of order in a state."""
        return "indexed"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.shuffle:
            return positions
        return permute(positions, self.length, derive_key(self.seed, epoch, "order"))

    def indices(self, ids: Ids) -> Ids:
        """Where samples are in this rank's dataset."""
        return ids

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        """What seeds each row's augmentation: its id, unless an epoch may repeat ids."""
        return ids
