"""What an adapter may know of a loader and change in it, beyond the loader's public members."""

# Accelerate's adapter is below `Loader`, which calls it, so this file cannot name that class.
# mypy: warn-return-any=False

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks
from evenfeed.feeds.planned import PlannedFeed
from evenfeed.feeds.sampled import SampledFeed
from evenfeed.plan.plan import Plan
from evenfeed.plan.sharding import Split
from evenfeed.position import Position
from evenfeed.step import Step
from evenfeed.streams.feed import StreamFeed
from evenfeed.util.encoding import has_state


def is_loader(value: object) -> bool:
    return hasattr(type(value), "_attached")


def attached_to(value: Any) -> Any:
    """The `Prepared` of a loader that has been through `accelerator.prepare`, or else None."""
    return value._attached if is_loader(value) else None


class Handle:
    """An adapter's view of a loader. It keeps nothing itself, so one can be made anywhere.

    For the facts about one batch, adapters use `evenfeed.step.record_of`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def detached(self) -> "Handle":
        """A handle on the same position, which does not keep the loader itself alive."""
        return Handle(self._loader._detached())

    @property
    def config(self) -> Config:
        return self._loader._feed.config

    @property
    def position(self) -> Position:
        self._loader._follow_caller()
        return self._loader._feed.position

    @property
    def has_state_per_rank(self) -> bool:
        """Whether each rank must save and load its own state."""
        return self._loader._feed.has_state_per_rank

    @property
    def reads_all(self) -> bool:
        """Whether no split was asked for, which is so in a program that was written for PyTorch."""
        return self._loader._feed.reads_all

    @property
    def splits_itself(self) -> bool:
        """Whether the data is of a kind that asks for the split, as a `Presplit` does."""
        return not self.config.may_read_all and self.config.may_split

    @property
    def has_shared_state(self) -> bool:
        """Whether the loader has a length, and a state that is right for every rank."""
        feed = self._loader._feed
        if isinstance(feed, SampledFeed):
            is_by_rank = feed.has_state_per_rank and has_state(feed.sampled.sampler)
            return feed.sampled.length() is not None and not is_by_rank
        return not feed.has_state_per_rank

    @property
    def has_plan(self) -> bool:
        self._loader._follow_caller()
        return isinstance(self._loader._feed, PlannedFeed)

    def count_batches(self) -> int:
        """`len(loader)`, which a subclass may have given another meaning."""
        return self._loader._current_feed().count_batches()

    def ends_with_filler_alone(self) -> bool:
        return self._loader._current_feed().ends_with_filler_alone()

    def sampler_batches(self) -> Iterator[list[Any]]:
        """The keys of this rank's batches in this epoch, if the loader iterates a sampler."""
        feed = self._loader._current_feed()
        return feed.batches_of_keys() if isinstance(feed, SampledFeed) else iter(())

    @property
    def split(self) -> Split:
        """Who shares a step. This raises if there are several ranks and no split was asked for."""
        return self._loader._current_feed().split

    @property
    def last_steps(self) -> tuple[Step | None, Step | None]:
        """Those of the two batches last handed out. The latest is last."""
        return self._loader._feed.recent_steps.get()

    def steps(self, epochs: int | None, *, is_plain: bool = False) -> Iterator[tuple[Any, Step]]:
        """`loader.steps`, without any adapter. `is_plain` means that it serves `iter(loader)`."""
        return self._loader._open_pass(epochs, with_steps=True, is_plain=is_plain)

    def state(self, after: Step | None = None) -> dict[str, Any]:
        """`loader.state_dict`, which a subclass may have given another meaning."""
        return self._loader._state_dict(after)

    def load(self, state: Any, *, resize: bool = False) -> None:
        self._loader._load_state_dict(state, resize)

    def set_epoch(self, epoch: int) -> None:
        self._loader._follow_caller()
        self._loader._set_epoch(epoch)

    def start_epoch(self, epoch: int) -> None:
        """Unlike `set_epoch`, this also moves within an epoch, and never warns."""
        self._loader._current_feed().move_to_start_of(epoch)

    def skip(self, batches: int) -> bool:
        """Move to that batch of this epoch, and return whether that is possible without reading."""
        feed = self._loader._current_feed()
        if feed.position.index != batches:
            self.start_epoch(feed.position.epoch)
            if not feed.can_seek:
                return batches == 0
            feed.position.move(feed.position.epoch, batches)
        return True

    def replay_to(self, epoch: int, index: int) -> None:
        """Move to where an unbroken run would be. A stream must be one that is read in order."""
        feed = self._loader._current_feed()
        if isinstance(feed, StreamFeed):
            feed.replay_to(epoch, index)
            return
        # A sampler may carry a generator from each epoch into the next.
        for earlier in range(epoch if isinstance(feed, SampledFeed) else 0):
            feed.move_to_start_of(earlier)
            next(self.sampler_batches(), None)
        feed.move_to_start_of(epoch)
        feed.position.move(epoch, index, restored=True)

    def sampler_draws(self) -> bool:
        """Whether the loader iterates a sampler that takes its order from the global generators."""
        feed = self._loader._current_feed()
        return isinstance(feed, SampledFeed) and feed.current_epoch().listing.has_drawn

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
        self._loader._split_among(ranks)

    def note_filler_handled(self) -> None:
        """The adapter keeps filler out of losses or metrics, so the loader need not warn of it."""
        self._loader._feed.watch.seen = True
