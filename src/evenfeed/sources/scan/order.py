"""The order of a scan: position p is row `p // lanes` of lane `p % lanes`, and is its own id."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.bands import spread_out
from evenfeed.plan.order import Order, Settled
from evenfeed.plan.permutation import permute
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.files.base import Files
from evenfeed.sources.files.cache import name_of
from evenfeed.sources.recipes import Unknowable, additions_to, fingerprint
from evenfeed.sources.scan.cutters import Cutter
from evenfeed.sources.scan.dealing import Dealing
from evenfeed.sources.scan.route import Route
from evenfeed.util.arrays import Ids


class Scanning(NamedTuple):
    """The arguments of a `Scan`, and of the `Packed` around it."""

    files: Files
    where: Callable[[Any], object] | None
    cutter: Cutter
    tokens_version: str | None = None


@dataclass(frozen=True, eq=False)
class ScanOrder(Order):
    scanning: Scanning
    lanes: int
    # Only this process and its workers have this name.
    run: str = field(default_factory=secrets.token_hex)

    is_endless = True
    is_sequential = True

    @property
    def name(self) -> str:
        files, _, cutter, _ = self.scanning
        return f"{cutter.name}a scan of {files.listing_name} in {self.lanes} lanes"

    @property
    def settled(self) -> Settled:
        return {"lanes": self.lanes}

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return positions

    def count_lanes(self) -> int:
        return self.lanes

    @cached_property
    def key(self) -> str:
        """A state and the other ranks know this order's anchors by this."""
        return f"{derive_key(self.name, self.seed, self.shuffle):016x}"

    @cached_property
    def recipe(self) -> str | None:
        """This changes with the caller's code that decides the rows. None if that is unknowable."""
        files, where, cutter, version = self.scanning
        try:
            return fingerprint([additions_to(files), where, version or cutter])
        except Unknowable:
            return None

    @cached_property
    def cache_name(self) -> str:
        """Without a recipe, only this process and its workers may share chunks."""
        return name_of("chunks", self.key, self.recipe or self.run)

    def route_of(self, lane: int) -> Route:
        key = derive_key(self.seed, lane) if self.shuffle else None
        files, _, cutter, _ = self.scanning
        # Lanes in step would all need a new chunk in one batch, and leave workers idle in between.
        phase = float(spread_out(self.lanes)[lane])
        return Route(files, self._dealing.portions(lane), key, cutter.budget, phase)

    def log_name(self, lane: int) -> str | None:
        """Return the name of a lane's anchors in the cache, unless a change could go unnoticed."""
        version = self.recipe and self.scanning.files.listing_version
        return version and name_of("anchors", self.cache_name, version, lane)

    @cached_property
    def _dealing(self) -> Dealing:
        sizes = self.scanning.files.listed.sizes
        line = np.arange(len(sizes))
        if self.shuffle:
            line = permute(line, len(line), derive_key(self.seed, Label.LINE))
        return Dealing(sizes, line, self.lanes)

    def prepare(self) -> None:
        """Work out once what each worker would otherwise work out for itself."""
        _ = self.cache_name, self._dealing
        self.scanning.files.expect_lanes(self.lanes)
