"""What an adapter may know of a loader and change in it, beyond the loader's public members."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evenfeed import iterator
from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks
from evenfeed.iterator import PassIterator, Request
from evenfeed.plan.plan import Plan
from evenfeed.position import Pass, Place, Position
from evenfeed.step import Step, place_after


def is_loader(value: object) -> bool:
    """Accelerate's adapter is below `Loader`, which calls it, so it cannot name that class."""
    return hasattr(type(value), "_attached")


def attached_to(value: Any) -> Any:
    """The `Prepared` of a loader that has been through `accelerator.prepare`, or else None."""
    return value._attached if is_loader(value) else None


class Handle:
    """An adapter's view of a loader, to whose public names a subclass may give other meanings.

    It keeps nothing itself, so one can be made anywhere. Adapters learn the facts about the steps
    from `current.feed`, and those about one batch from `evenfeed.step.record_of`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def position(self) -> Position:
        position: Position = self._loader._position
        return position

    @property
    def config(self) -> Config:
        return self.position.supply.config

    @property
    def current(self) -> Pass:
        """The feed and the cursor. This raises on several ranks if no split was asked for."""
        self._loader._follow_caller()
        return self.position.refresh()

    def count_batches(self) -> int:
        self._loader._follow_caller()
        return iterator.count_batches(self.position)

    def plan(self) -> Plan:
        """A loader over a stream or a sampler has none, and raises TypeError."""
        own = self.current
        return own.feed.plan(own.cursor)

    def steps(self, request: Request) -> Iterator[tuple[Any, Step]]:
        """`loader.steps` for an adapter, whose framework would call the dataset's `set_epoch`."""
        request = self._loader._as_asked(request)._replace(with_steps=True, sets_epoch=True)
        return PassIterator(self.position, request, self._loader._prepare_pass)

    def state(self, after: Step | None = None) -> dict[str, Any]:
        return iterator.save(self.current, None if after is None else place_after(after))

    def load(self, state: Any, *, resize: bool = False, compare: bool = True) -> None:
        self._loader._prepare_for(state)
        self._loader._follow_caller()
        self.position.load(state, resize=resize, compare=compare)

    def set_epoch(self, epoch: int) -> None:
        self._loader._follow_caller()
        self.position.set_epoch(epoch)

    def move_to(self, epoch: int, index: int = 0) -> None:
        """Move to where an unbroken run would be. Unlike `set_epoch`, this never warns."""
        own = self.current
        cursor = own.feed.counted_to(epoch, index, own.cursor)
        self.position.move(Place(own.feed, cursor), revives=False)

    def configure(self, **changes: Any) -> None:
        """Change fields of the `Config`. Workers are stopped, and the position stays."""
        self.position.supply.configure(replace(self.config, **changes))

    def split_among(self, ranks: Ranks | None) -> None:
        """Ask for the split: among the caller's ranks, else among these, else among those found."""
        self._loader._split_among(ranks)

    def note_filler_handled(self) -> None:
        """The adapter keeps filler out of losses or metrics, so the loader need not warn of it."""
        self.position.supply.ledger.watch.seen = True
