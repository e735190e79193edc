"""Where a pass begins after `load_state`, and after either kind of `skip_first_batches`."""

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from evenfeed.handle import Handle
from evenfeed.position import Place
from evenfeed.streams.feed import StreamFeed


class NextPass:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._handle = Handle(loader)
        self._starts_epoch_again = False
        self._lent_epoch: int | None = None

    def note_loaded(self, *, starts_epoch_again: bool) -> None:
        """Accelerate goes on in mid-epoch only if it is configured to, or is told what to skip."""
        self._starts_epoch_again = starts_epoch_again
        self._lent_epoch = None

    def begin(self) -> None:
        self.end_lent_epoch()
        feed, cursor, is_restored = self._handle.current.place
        # An epoch of scans may be the whole run, so they go on from their state.
        if self._starts_epoch_again and is_restored and cursor.index and not feed.has_scans:
            self._handle.move_to(cursor.epoch)
        self._starts_epoch_again = False

    def without_first(self, batches: int) -> Iterator[Any]:
        self._starts_epoch_again = False
        if self._length() > batches:
            return itertools.islice(self._loader, self._skip(batches), None)
        # Nothing of this epoch is left.
        self.lend_epoch(batches)
        self.end_lent_epoch()
        return iter(())

    def lend_epoch(self, skipped: int) -> None:
        """Accelerate's function `skip_first_batches` makes this pass, with a loader of its own."""
        feed, cursor, is_restored = self._settle()
        # A state from an epoch's last batch is at the start of the next one already.
        if not (is_restored and cursor.index == 0 and self._length() <= skipped):
            self._lent_epoch = cursor.epoch
            # That pass uses the restored position up, so a later `set_epoch` throws none away.
            self._handle.position.move(Place(feed, cursor), revives=False)

    def end_lent_epoch(self) -> None:
        if self._lent_epoch is not None and self._lent_epoch == self._handle.current.cursor.epoch:
            self._handle.move_to(self._lent_epoch + 1)
        self._lent_epoch = None

    def _settle(self) -> Place:
        """Take back a look, and close a pass that was left, so that the next begins right here."""
        self.end_lent_epoch()
        own = self._handle.current
        self._handle.position.move(own.start if own.is_look else own.place, revives=False)
        return self._handle.current.place

    def _skip(self, batches: int) -> int:
        """Move to that batch of the epoch. Return how many are still to be read and dropped."""
        feed, cursor, _ = self._settle()
        # A scan that is under way is past those batches, however the script counts its epochs.
        if cursor.index == batches or (feed.is_endless and cursor.index):
            return 0
        left = batches if isinstance(feed, StreamFeed) else 0
        self._handle.move_to(cursor.epoch, batches - left)
        return left

    def _length(self) -> int:
        return operator.length_hint(self._loader, sys.maxsize)


class Skipping:
    """The result of `accelerator.skip_first_batches`: the loader, whose passes begin later."""

    def __init__(self, loader: Any, next_pass: NextPass, batches: int) -> None:
        self._loader = loader
        self._next_pass = next_pass
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._next_pass.without_first(self._batches)

    def __len__(self) -> int:
        return max(len(self._loader) - self._batches, 0)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            # Unpickling asks for attributes before there is a loader.
            raise AttributeError(name)
        return getattr(self._loader, name)
