"""A loader's checked arguments, in the form in which an adapter amends them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evenfeed.agreement import Peers, group_peers
from evenfeed.engine.base import Workers
from evenfeed.engine.delivering import Destination
from evenfeed.fetch.collate import Array
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.recipe import Recipe
from evenfeed.plan.sizes import Sizes
from evenfeed.plan.step import MaskWatch, Step, StepStyle
from evenfeed.ranks import Ranks


@dataclass(frozen=True)
class Intent:
    """What decides the contents of this rank's batches."""

    sizes: Sizes
    shuffle: bool
    seed: int | Callable[[Ranks], int]  # a function if none was given; a state's then replaces it
    ranks: Ranks | None  # None: detect them
    may_split: bool
    equal_shares: bool = False  # leave out length % world_size samples of each epoch
    trims_filler: bool = False
    shards: int = 1  # these three as in Split
    held: tuple[int, ...] = (0,)
    host: int | None = None
    find_peers: Callable[[Ranks], Peers | None] = group_peers


@dataclass(frozen=True)
class Settings:
    intent: Intent
    recipe: Recipe
    workers: Workers
    framework: Framework
    destination: Destination
    max_skipped: int | float | None = None  # None: a sample that fails is an error
    loss_divisor: int = 1  # what the training framework divides each loss by
    loss_scale: int | None = None  # if the framework does not average over the ranks
    peers_share_batches: bool = False
    finish: Callable[[Any, Step], Any] | None = None  # in the caller, on the delivered batch

    def styles(self, world_size: int, watch: MaskWatch) -> tuple[StepStyle, StepStyle]:
        """For the steps that workers see, and for those that the caller gets."""
        convert, scale = self.framework.convert, self.loss_scale or world_size * self.loss_divisor
        placed = partial(_convert_and_place, convert, self.destination)
        made = StepStyle(
            convert, scale, watch, self.peers_share_batches, self.max_skipped is not None
        )
        return made, replace(made, convert=placed)


def _convert_and_place(convert: Callable[[Array], Any], to: Destination, array: Array) -> Any:
    return to.place(convert(array))
