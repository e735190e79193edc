"""Where the loader is, and every rule by which that changes."""

from dataclasses import dataclass

from evenfeed.errors import StateError, warn


@dataclass(eq=False)
class Pass:
    """One iterator's run over the loader."""

    epoch: int  # where it began
    index: int
    restored: bool
    handed_out: int = 0
    repeats: bool = False  # its epoch was set again, so abandoning it does not end that epoch
    open: bool = False  # between batches, where the caller may abandon it


class Position:
    """The next batch to hand out. It knows nothing of what has been prefetched."""

    def __init__(self) -> None:
        self.epoch = self.index = 0
        self.peeks = 0  # passes in a row that were undone
        self.current: Pass | None = None
        self.restored = False  # loaded from a state, and nothing handed out since

    def settle(self) -> bool:
        """Deal with an abandoned pass. Returns whether the rest of its epoch was given up."""
        if peek := self._peek():
            self._undo(peek)
        self.peeks = self.peeks + 1 if peek else 0
        last, self.current = self.current, None
        if last is None or not last.open or self.index == 0:
            return False
        if last.repeats:
            self.index = last.index if last.epoch == self.epoch else 0
        else:
            self.epoch, self.index = self.epoch + 1, 0
        return not last.repeats

    def begin(self) -> Pass:
        self.current = Pass(self.epoch, self.index, self.restored)
        return self.current

    def require_current(self, run: Pass) -> None:
        if run is not self.current:
            raise StateError(
                "This iterator has lost its place: since its last batch, the loader was moved, "
                "loaded a state, or began a newer iterator. Call iter(loader) again."
            )

    def advance(self, run: Pass, *, ends_epoch: bool) -> None:
        # Roll over now, not when the iterator is exhausted: trainers count batches instead.
        self.epoch, self.index = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.index + 1)
        run.handed_out += 1
        run.open, run.repeats = True, False
        self.restored = False

    def keep(self, run: Pass) -> None:
        """The pass ended or failed rather than being abandoned, so the next goes on from here."""
        run.open = False

    def set_epoch(self, epoch: int) -> bool:
        """Returns whether this is a move to the start of another epoch."""
        peek = self._peek()
        if peek is not None and peek.epoch == epoch:
            if self.epoch != epoch:
                self._undo(peek)
            return False  # a peek at this epoch stays a peek
        if epoch == self.epoch:
            if peek is not None:
                self.keep(peek)  # it ended the last epoch, and the caller has moved on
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
        self.epoch, self.index = epoch, index
        self.current, self.restored = None, restored

    def _peek(self) -> Pass | None:
        """The current pass, if it is no more than `next(iter(loader))` so far."""
        run = self.current
        return run if run is not None and run.open and run.handed_out == 1 else None

    def _undo(self, run: Pass) -> None:
        self.move(run.epoch, run.index, restored=run.restored)
