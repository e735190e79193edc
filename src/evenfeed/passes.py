"""Iterators over a loader, and what happens when there are several or one fails."""

import copy
import dis
import math
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from evenfeed.callers import outside_caller
from evenfeed.distributed.ranks import process_ranks
from evenfeed.errors import (
    EmptyError,
    EvenfeedError,
    SampleError,
    WarnOnce,
    of_its_causes_type,
    warn,
)
from evenfeed.feeds.base import EpochEnded, Feed
from evenfeed.position import Pass
from evenfeed.step import LaterStep, Step, record_of

_PEEKS_BEFORE_WARNING = 10
# With `pytorch_passes`, a peek or a failed batch is repeated this often in a row.
_MOST_REPEATS = 3


class Passes:
    """Holds a loader's feed, which is that of the iterator that was last used.

    With `pytorch_passes`, a pass that begins inside another gets a fork of the feed. When it ends,
    the loader goes back to the outer pass.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self._latest: Callable[[], PassIterator | None] = _nothing
        self.warn_once = WarnOnce()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no iterator, so its first pass goes on where the loader is."""
        feed = self.feed.copy()
        position = feed.position
        is_running = self._is_in_a_loop()
        if position.is_in_peek and not is_running:
            position.resolve_abandoned(math.inf)
        elif is_running or not feed.config.pytorch_passes:
            position.current = None
        return {"feed": feed, "_latest": _nothing, "warn_once": copy.deepcopy(self.warn_once)}

    def _is_in_a_loop(self) -> bool:
        iterator = self._latest()
        if iterator is None or iterator.feed is not self.feed or not iterator.is_in_pass:
            return False
        # PyTorch's programs keep the iterator with which they have looked at one batch.
        return not (self.feed.config.pytorch_passes and iterator.is_peek)

    def go_to(self, iterator: "PassIterator") -> None:
        self.feed = iterator.feed
        self._latest = weakref.ref(iterator)

    def unfinished(self) -> "PassIterator | None":
        """The iterator that is in the middle of a pass, if the caller still holds it."""
        iterator = self._latest()
        if iterator is None or iterator.feed is not self.feed or not iterator.is_in_pass:
            return None
        return iterator if self.feed.config.pytorch_passes else None

    def make_room(self) -> "PassIterator | None":
        """Move to where a new pass begins. Returns the pass that it is inside of, if any."""
        other = self.unfinished()
        if other is not None and not other.is_peek:
            self._fork_for_inner_pass(other)
            return other
        if other is not None and self.feed.can_seek:
            # The new pass gets the workers, since a peek is seldom continued.
            other.move_to(self.feed.fork())
        elif other is not None:
            self.feed = self.feed.fork()
        return None

    def resolve_abandoned(self) -> None:
        feed = self.feed
        position = feed.position
        most_peeks = _MOST_REPEATS if feed.config.pytorch_passes else math.inf
        gave_up = position.resolve_abandoned(most_peeks)
        if position.peeks_in_a_row > most_peeks:
            self.warn_once(
                "next(iter(loader)) has given the same batch several times, so from now on each "
                "such pass starts a new epoch. Keeping one iterator is much faster, and gives "
                "every sample once: it = loader.forever()."
            )
        elif position.peeks_in_a_row == _PEEKS_BEFORE_WARNING and feed.config.shuffle:
            warn(
                "next(iter(loader)) is taken for a look at the next batch, so it keeps giving the "
                "same one. To draw batches one by one, keep one iterator: it = loader.forever()."
            )
        elif gave_up and feed.ranks.world_size > 1 and feed.config.shuffle:
            self.warn_once(
                "The last pass was left unfinished, so this one starts the next epoch. All ranks "
                "must do the same, or their samples will overlap. To be explicit, call set_epoch "
                "on every rank; to go on with the old pass, keep its iterator."
            )

    def begin(self) -> Pass:
        feed = self.feed
        feed.end_pass()
        feed.begin_pass()
        if feed.reads_all and feed.config.shuffle and process_ranks().world_size > 1:
            self.warn_once(
                "There are several ranks, and this loader shuffles and reads the whole dataset on "
                "each, as PyTorch's would. Pass distributed=True to split it among them, or "
                "distributed=False to silence this."
            )
        if feed.guesses_ranks:
            self.warn_once(
                f"Slurm or MPI says that this is task {feed.ranks.rank} of "
                f"{feed.ranks.world_size}, so the loader gives it only its share. Pass "
                "distributed=True to silence this, or distributed=False if each task is a run of "
                "its own."
            )
        return feed.position.begin()

    def _fork_for_inner_pass(self, outer: "PassIterator") -> None:
        outer.inner_passes += 1
        outer.passes_since_batch += 1
        self.feed = feed = self.feed.fork()
        repeats = feed.position.current is not None and feed.position.current.repeats
        feed.move_to_start_of(feed.position.epoch + (0 if repeats else outer.inner_passes))


class PassIterator:
    """Takes batches from a feed and moves its position on.

    It is not a generator, which an error would end: here the next call tries the batch again.
    """

    def __init__(
        self,
        passes: Passes,
        prepare: Callable[[], object],
        count_batches: Callable[[], int],
        epochs: int | None,
        *,
        with_steps: bool,
        is_plain: bool,
    ) -> None:
        """`prepare` brings the loader up to date. `is_plain` means `iter(loader)`."""
        self.feed = passes.feed
        self.inner_passes = 0
        self.passes_since_batch = 0
        self._passes = passes
        self._prepare = prepare
        self._count_batches = count_batches
        self._epochs = epochs
        self._epochs_left = epochs
        self._with_steps = with_steps
        self._is_plain = is_plain
        self._pass: Pass | None = None
        self._outer: Callable[[], PassIterator | None] = _nothing
        self.is_for_loop = False

    @property
    def is_in_pass(self) -> bool:
        is_current = self._pass is self.feed.position.current and self.feed.position.is_in_pass
        return is_current and (self.is_for_loop or self._epochs_left != 0)

    @property
    def is_peek(self) -> bool:
        return self._pass is not None and self._pass.handed_out == 1 and not self.is_for_loop

    def move_to(self, fork: Feed) -> None:
        self.feed = fork
        self._pass = fork.position.current

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while self._epochs_left != 0:
            try:
                return self._next_batch()
            except EpochEnded:
                self._end_epoch()
            except BaseException:
                if self._pass is not None:
                    self.feed.position.fail(self._pass)
                raise
        if self._pass is not None:
            self.feed.position.keep(self._pass)
            self._return_to_outer()
            self.feed.watch.check()
        raise StopIteration

    def __len__(self) -> int:
        """The batches in as many whole epochs, for progress bars."""
        if self._epochs is None:
            raise TypeError("an endless iterator has no length")
        return self._epochs * self._count_batches()

    def state_dict(self) -> dict[str, Any]:
        """torchdata's iterators have this too."""
        return self.feed.state(None)

    def _shutdown_workers(self) -> None:
        """Programs call this member of PyTorch's iterators to free memory early."""
        self.feed.close()

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        if self._pass is not None and self._pass is self.feed.position.current:
            self.feed.end_pass()
            self._return_to_outer()

    def _begin(self) -> Pass:
        passes = self._passes
        outer = passes.make_room()
        self._prepare()
        self.feed = feed = passes.feed
        feed.reads_next_epoch = not (self._is_plain and feed.config.pytorch_passes)
        feed.needs_is_last = self._with_steps
        own = passes.begin()
        self._outer = _nothing if outer is None else weakref.ref(outer)
        self.is_for_loop = _is_called_by_for_loop()
        passes.go_to(self)
        return own

    def _next_batch(self) -> Any:
        if self._pass is None:
            self._pass = self._begin()
        else:
            self.feed.watch.check()
        feed = self.feed
        own = self._pass
        position = feed.position
        position.require_current(own)
        if self.passes_since_batch or self._passes.feed is not feed:
            self.passes_since_batch = 0
            self._passes.go_to(self)
        # One rank may retry alone, so a retry is not compared.
        if not (own.handed_out and position.index) and not position.is_retry:
            feed.compare_with_ranks()
        asked = perf_counter()
        step: Step | LaterStep
        quick = None if self._with_steps else feed.get_quickly()
        if quick is not None:
            batch, step = quick
            is_last = has_filler = False
        else:
            batch, step = self._get(own)
            record = record_of(step)
            is_last = record.is_last
            has_filler = record.real < record.rows

        before = position.epoch, position.index, own.handed_out, self._epochs_left
        try:
            position.advance(own, ends_epoch=is_last)
            if is_last:
                self._count_epoch()
            if has_filler:
                feed.watch.filler_is_out = True
            feed.meter.note_batch(asked, first=own.handed_out == 1)
            feed.recent_steps.note(step)
            return (batch, step) if self._with_steps else batch
        except BaseException:
            # After Ctrl-C in here, the caller does not get the batch.
            position.epoch, position.index, own.handed_out, self._epochs_left = before
            raise

    def _get(self, own: Pass) -> tuple[Any, Step]:
        try:
            return self.feed.get()
        except EvenfeedError as error:
            if isinstance(error, SampleError):
                self._give_up_if_hopeless(own)
            raise of_its_causes_type(error) from error.__cause__

    def _end_epoch(self) -> None:
        position = self.feed.position
        if self._epochs is None and position.index == 0:
            raise EmptyError("An epoch has no batches, so this would never give one. Add data.")
        assert self._pass is not None
        position.end_epoch(self._pass)
        self._count_epoch()

    def _count_epoch(self) -> None:
        if self._epochs_left is not None:
            self._epochs_left -= 1
        self.feed.end_pass()

    def _give_up_if_hopeless(self, own: Pass) -> None:
        """A program that swallows errors would otherwise try one batch for ever."""
        feed = self.feed
        if not feed.config.pytorch_passes or feed.ranks.world_size > 1:
            return
        if feed.position.count_failure() > _MOST_REPEATS:
            is_last = feed.is_at_last_batch()
            feed.position.advance(own, ends_epoch=is_last, failed=True)
            if is_last:
                self._count_epoch()
            self._passes.warn_once(
                "A batch has failed several times in a row, so the loader moves on without it, or "
                'without the rest of a stream\'s epoch. on_error="skip" loses only the bad sample.'
            )

    def _return_to_outer(self) -> None:
        outer = self._outer()
        self._outer = _nothing
        if outer is None or self._passes.feed is not self.feed or not outer.is_in_pass:
            return
        # An iterator that is only kept, while the caller makes pass after pass, has been left.
        if outer.is_for_loop or outer.passes_since_batch == 1:
            self.feed.close()
            self._passes.go_to(outer)


def _nothing() -> None:
    """Stands in for a weak reference to no iterator."""


def _is_called_by_for_loop() -> bool:
    """A loop's first batch is not a peek, although an iterator that is only kept has one too."""
    frame, _ = outside_caller()
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]
