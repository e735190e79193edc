"""What an adapter may know of a loader and change in it, beyond the loader's public members."""

from dataclasses import replace
from typing import Any

from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks
from evenfeed.loader import Loader
from evenfeed.plan.plan import Plan
from evenfeed.plan.sharding import Split
from evenfeed.position import Position


class Handle:
    """An adapter's view of a loader. It keeps nothing itself, so one can be made anywhere.

    For the facts about one batch, adapters use `evenfeed.step.record_of`.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def config(self) -> Config:
        return self._loader._feed.config

    @property
    def position(self) -> Position:
        return self._loader._feed.position

    @property
    def has_state_per_rank(self) -> bool:
        """Whether each rank must save and load its own state."""
        return self._loader._feed.has_state_per_rank

    @property
    def split(self) -> Split:
        """Who shares a step. This raises if there are several ranks and no split was asked for."""
        return self._loader._current_feed().split

    def rows(self) -> int:
        """The rows in this rank's largest batch."""
        return self._loader._current_feed().rows()

    def plan(self) -> Plan:
        """The current plan. A loader over a stream has none, and raises TypeError."""
        return self._loader._current_feed().plan()

    def configure(self, **changes: Any) -> None:
        """Change fields of the `Config`. Workers are stopped, and the position stays."""
        self._loader._feed.reconfigure(replace(self.config, **changes))

    def split_among(self, ranks: Ranks | None) -> None:
        """Ask for the split: among the caller's ranks, else among these, else among those found."""
        self._loader._feed.reconfigure(self.config.split_among(ranks))

    def note_filler_handled(self) -> None:
        """The adapter keeps filler out of losses or metrics, so the loader need not warn of it."""
        self._loader._feed.watch.seen = True
