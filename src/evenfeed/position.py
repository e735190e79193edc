"""Where the loader is, and every rule by which that changes."""

import copy
from dataclasses import dataclass

from evenfeed.errors import StateError, warn


@dataclass(eq=False)
class Pass:
    """One iterator's use of the loader. The first three fields say where it began."""

    epoch: int
    index: int
    restored: bool
    handed_out: int = 0
    # Its epoch was set again, so abandoning it does not end that epoch.
    repeats: bool = False
    # It is between two batches, where the caller may abandon it.
    open: bool = False


class Position:
    """The next batch to hand out. It knows nothing of what has been prefetched.

    A pass that the caller abandons is dealt with when the next one begins. After one batch it was
    a peek, and is undone. After more, the rest of its epoch is given up, as in PyTorch.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.index = 0
        self.current: Pass | None = None
        self.peeks_in_a_row = 0
        self._failures = 0
        # The last request for this batch failed or was interrupted.
        self.is_retry = False
        # It was loaded from a state, and nothing has been handed out since.
        self.restored = False
        # An adapter that moves the position itself turns `loader.sampler.set_epoch` off.
        self.follows_sampler = True

    @property
    def is_in_pass(self) -> bool:
        return self.current is not None and self.current.open

    def copy(self) -> "Position":
        position = copy.copy(self)
        position.current = copy.copy(self.current)
        return position

    @property
    def is_in_peek(self) -> bool:
        return self._peek() is not None

    def resolve_abandoned(self, most_peeks: float) -> bool:
        """Deal with an abandoned pass. Returns whether the rest of its epoch was given up."""
        peek = self._peek()
        self.peeks_in_a_row = 0 if peek is None else self.peeks_in_a_row + 1
        if peek is not None and self.peeks_in_a_row <= most_peeks:
            self._undo(peek)
            return False
        last = self.current
        self.current = None
        if last is None or not last.open or self.index == 0:
            return False
        if last.repeats:
            self.index = last.index if last.epoch == self.epoch else 0
            return False
        self._next_epoch()
        return True

    def begin(self) -> Pass:
        self.current = Pass(self.epoch, self.index, self.restored)
        return self.current

    def require_current(self, own: Pass) -> None:
        if own is not self.current:
            raise StateError(
                "This iterator has lost its place: since its last batch, the loader was moved, "
                "loaded a state, or began a newer iterator. Call iter(loader) again."
            )

    def advance(self, own: Pass, *, ends_epoch: bool, failed: bool = False) -> None:
        # The epoch ends with its last batch, because trainers count batches and then stop asking.
        if ends_epoch:
            self._next_epoch()
        else:
            self.index += 1
        own.handed_out += 1
        own.open = True
        own.repeats = False
        self.restored = self.is_retry = False
        if not failed:
            self._failures = 0

    def end_epoch(self, own: Pass) -> None:
        """The data has run out, which was not known at its last batch."""
        self._next_epoch()
        self.restored = self.is_retry = False
        self.keep(own)

    def fail(self, own: Pass) -> None:
        """The batch was not handed out, so this pass or the next tries it again."""
        self.keep(own)
        self.is_retry |= own is self.current

    def count_failure(self) -> int:
        """How many failures there have been since the last batch that was handed out."""
        self._failures += 1
        return self._failures

    def keep(self, own: Pass) -> None:
        """The pass ended or failed rather than being abandoned, so the next goes on from here."""
        own.open = False

    def set_epoch(self, epoch: int) -> bool:
        """Returns whether this is a move to the start of another epoch."""
        peek = self._peek()
        if peek is not None and peek.epoch == epoch:
            # A peek at this epoch stays a peek, however often the caller asks for that.
            self.peeks_in_a_row = 0
            if self.epoch != epoch:
                self._undo(peek)
            return False
        if epoch == self.epoch:
            if peek is not None:
                # That one batch ended the last epoch, and the caller has moved on.
                self.keep(peek)
            elif self.current is not None:
                self.current.repeats = True
            return False
        if self.restored or (peek is not None and peek.restored):
            warn(
                f"set_epoch({epoch}) throws away the position restored from a state, in epoch "
                f"{self.epoch}. To resume, loop over range(loader.epoch, epochs)."
            )
        self.move(epoch, 0)
        return True

    def move(self, epoch: int, index: int, *, restored: bool = False) -> None:
        self.epoch = epoch
        self.index = index
        self.current = None
        self.restored = restored
        self.is_retry = False
        self._failures = 0

    def _next_epoch(self) -> None:
        self.epoch += 1
        self.index = 0

    def _peek(self) -> Pass | None:
        """The current pass, if it is no more than `next(iter(loader))` so far."""
        current = self.current
        if current is not None and current.open and current.handed_out == 1:
            return current
        return None

    def _undo(self, peek: Pass) -> None:
        self.move(peek.epoch, peek.index, restored=peek.restored)
