"""The iterator of a pass: it takes batches from a run, and moves its own cursor on."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Self

from evenfeed.cursor import Cursor, EpochEnded
from evenfeed.errors import EmptyError, EvenfeedError, SampleError, of_its_causes_type
from evenfeed.feed import Feed, Run, Wants
from evenfeed.fetch.threads import is_background
from evenfeed.position import MOST_REPEATS, Pass, Place, Position
from evenfeed.step import Step, record_of


class Request(NamedTuple):
    """What kind of pass the caller has asked for. Without `epochs`, it never ends."""

    epochs: int | None = 1
    with_steps: bool = False
    # This holds unless the loader was given `calls_set_epoch`.
    sets_epoch: bool = True
    reads_next_epoch: bool = True
    # This is told where the pass begins, and where it has ended.
    around_pass: Callable[[Place], None] | None = None


class PassIterator:
    """It is not a generator, which an error would end: here the next call tries the batch again.

    It has no finaliser. Workers that are not persistent belong to it alone, and so go with it.
    """

    def __init__(
        self, position: Position, request: Request, follow_caller: Callable[[], object]
    ) -> None:
        """`follow_caller` brings the loader up to date before the pass begins."""
        self.run: Run | None = None
        self._position = position
        self._request = request
        self._follow_caller = follow_caller
        self._made_during: Pass | None = position.current
        self._pass: Pass | None = None
        self._is_exhausted = request.epochs == 0
        self._wants = Wants(False, False, False)
        # The ranks have yet to compare this batch. The flag is for the first of a pass or epoch.
        self._unchecked: tuple[Feed, Cursor, bool] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_exhausted:
            raise StopIteration
        own = self._pass or self._begin()
        try:
            self._finish_last_batch(own)
            while not own.is_finished:
                try:
                    return self._next_batch(own)
                except EpochEnded as end:
                    self._end_epoch(own, end.following)
        except BaseException:
            # The batch was not handed out, so this pass or the next tries it again.
            own.is_open = False
            raise
        self._position.end(own)
        self._is_exhausted = True
        self.run = None
        self._tell_watcher(own)
        raise StopIteration

    def __len__(self) -> int:
        """The batches in as many whole epochs, for progress bars."""
        if self._request.epochs is None:
            raise TypeError("an endless iterator has no length")
        if self._request.epochs > 1 and self._position.supply.feed.epochs_differ:
            raise TypeError("epochs differ under a ramp or these buckets, so only one has a length")
        if self._pass is None:
            self._follow_caller()
        return self._request.epochs * count_batches(self._position)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The state of this pass, whatever other passes have done since."""
        return save(self._position.refresh(self._pass))

    def _shutdown_workers(self) -> None:
        """Programs call this member of PyTorch's iterators to free memory early."""
        if self.run is not None:
            self.run.close()

    def _begin(self) -> Pass:
        assert self._made_during is not None
        self._follow_caller()
        self._pass = self._position.begin(self, self._request.epochs, self._made_during)
        self._made_during = None
        self._tell_watcher(self._pass)
        return self._pass

    def _tell_watcher(self, own: Pass) -> None:
        # Another thread would disturb the trainer's generators.
        if self._request.around_pass is not None and not is_background():
            self._request.around_pass(own.place)

    def _finish_last_batch(self, own: Pass) -> None:
        """The caller is back, so that batch was more than a look."""
        ledger = self._position.supply.ledger
        ledger.watch.check()
        if self._unchecked is not None:
            feed, at, was_first = self._unchecked
            self._unchecked = None
            ledger.consistency.note(
                partial(_facts, feed, at),
                is_start=was_first,
                is_in_step=not is_background(),
                is_nested=own.outer is not None,
            )

    def _next_batch(self, own: Pass) -> Any:
        position = self._position
        ledger = position.supply.ledger
        asked = perf_counter()
        is_first = not (own.batches and own.cursor.index)
        run = self.run
        if is_first or run is None or position.supply.may_have_changed(own.feed):
            self._wants, run = prepare(position, own, self._request, run)
            self.run = run
            position.supply.warn_of_doubtful_split(own.feed)
        at = own.cursor
        batch, step, after = self._get(run, own)

        batches = own.batches
        try:
            position.advance(own, after, step)
            if after.epoch != at.epoch:
                position.supply.give_back(run)
            record = record_of(step)
            if record.real < record.rows:
                ledger.watch.filler_is_out = True
            if ledger.consistency.has_peers:
                self._unchecked = (own.feed, at, is_first)
            ledger.meter.note_batch(asked, first=batches == 0)
            return (batch, step) if self._request.with_steps else batch
        except BaseException:
            # After Ctrl-C in here, the caller does not get the batch.
            own.cursor = at
            own.batches = batches
            raise

    def _get(self, run: Run, own: Pass) -> tuple[Any, Step, Cursor]:
        try:
            return run.get(own.cursor, self._wants)
        except EvenfeedError as error:
            if isinstance(error, SampleError):
                self._give_up_if_hopeless(run, own)
            raise of_its_causes_type(error) from error.__cause__

    def _end_epoch(self, own: Pass, following: Cursor) -> None:
        if self._request.epochs is None and own.cursor.index == 0:
            raise EmptyError("An epoch has no batches, so this would never give one. Add data.")
        own.start = own.start._replace(is_restored=False)
        own.is_open = False
        self._position.go_to(own, following)
        assert self.run is not None
        self._position.supply.give_back(self.run)

    def _give_up_if_hopeless(self, run: Run, own: Pass) -> None:
        """A program that swallows errors would otherwise try one batch for ever."""
        position = self._position
        position.failures_in_a_row += 1
        if own.feed.ranks.world_size > 1 or position.failures_in_a_row <= MOST_REPEATS:
            return
        position.advance(own, run.skip(own.cursor), None)
        position.supply.ledger.warn_once(
            "A batch has failed several times in a row, so the loader moves on without it, or "
            'without the rest of a stream\'s epoch. on_error="skip" loses only the bad sample.'
        )


def prepare(position: Position, own: Pass, request: Request, run: Run | None) -> tuple[Wants, Run]:
    """Make a pass ready to be read, with the `run` that it has had so far if that still fits."""
    supply = position.supply
    feed = position.refresh(own).feed
    supply.announce(feed)
    supply.ledger.consistency.check()
    if run is None or run.feed is not feed:
        run = supply.lend(feed, is_nested=own.outer is not None)

    setter = supply.ledger.epoch_setter
    sets_epoch = setter.is_loader(own.cursor.epoch, by_default=request.sets_epoch)
    wants = Wants(sets_epoch, request.reads_next_epoch, request.with_steps)
    own.cursor = feed.enter(own.cursor)
    if not own.batches:
        own.start = own.place
    run.begin(own.cursor, wants)
    return wants, run


def peek(position: Position, request: Request) -> Any:
    own = position.current
    running = _run_of(own)
    wants, run = prepare(position, own, request, running)
    try:
        return run.peek(own.cursor, wants)
    except EpochEnded:
        raise EmptyError("There is no batch to look at. Check the data.") from None
    except EvenfeedError as error:
        raise of_its_causes_type(error) from error.__cause__
    finally:
        if run is not running:
            position.supply.give_back(run)


def count_batches(position: Position) -> int:
    """If the data has changed since a pass was left, these are the batches of the next."""
    own = position.refresh()
    feed = position.supply.feed
    if own.feed is not feed and feed.epochs_differ:
        return feed.count_batches(position.start_of_next_epoch(own).cursor)
    at = own.cursor if own.feed is feed else Cursor()
    return feed.count_batches_before(at) if own.is_at_last_batch else feed.count_batches(at)


def save(own: Pass, place: tuple[Feed, Cursor] | None = None) -> dict[str, Any]:
    """Return the state of a pass, or that of an earlier `place` in it."""
    feed, at = place or (own.feed, own.cursor)
    run = _run_of(own)
    return feed.save(at if run is None else run.settle(at))


def _run_of(own: Pass) -> Run | None:
    iterator: PassIterator | None = own.iterator()
    return None if iterator is None else iterator.run


def _facts(feed: Feed, at: Cursor) -> tuple[dict[str, Any], dict[str, int]]:
    return feed.identity, feed.place(at)
