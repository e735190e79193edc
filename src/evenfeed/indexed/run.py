"""What the feeds for data that is read by id share: one run, one fetcher, and a dataset's state."""

import contextlib
import math
import os
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from evenfeed.cursor import Cursor
from evenfeed.delivery import Delivery, Started
from evenfeed.distributed.ranks import process_ranks
from evenfeed.engine import open_engine
from evenfeed.engine.autotune import AutoEngine
from evenfeed.engine.base import Engine, Job
from evenfeed.feed import Feed, Run, Wants
from evenfeed.fetch.followers import Followers
from evenfeed.fetch.reader import Reader
from evenfeed.fetch.wrappers import epoch_followers
from evenfeed.indexed.fetcher import BatchNotes, Fetcher, Steps
from evenfeed.plan.plan import BatchRecord
from evenfeed.sources.scan.anchors import Trail
from evenfeed.state import Notes, SavedState
from evenfeed.step import Step
from evenfeed.util.encoding import from_text, to_text

_NO_NOTES = BatchNotes()


class EpochSteps(Steps):
    """The trainer's side of some `Steps`."""

    # An epoch has at most this many batches.
    batches: float = math.inf
    # Workers may go on into the next epoch by themselves.
    crosses_epochs = False

    @abstractmethod
    def job(self, at: Cursor, wants: Wants) -> tuple[Job, BatchRecord, Cursor]:
        """Return the batch's job and record and the next cursor, or raise `EpochEnded`."""

    @abstractmethod
    def open(self) -> Reader: ...

    @abstractmethod
    def can_replace(self, other: Steps) -> bool:
        """Whether workers that have a copy of `other` can do the jobs of these steps."""

    def foresee(self, job: Job) -> BatchRecord:
        """Return the record that `job` is likely to give for this job, and change nothing."""
        return self.record(job)

    def learn(self, trail: Trail) -> None:
        """A worker has found anchors of scans."""

    def note_handed_out(self) -> None:
        """A batch has gone to the caller, and not only to a peek."""


class IndexedFeed(Feed):
    @abstractmethod
    def steps_at(self, at: Cursor) -> EpochSteps:
        """Return those of the cursor's epoch, or raise `EpochEnded` if it has none."""

    def open(self) -> Run:
        return IndexedRun(self)

    @property
    def keeps_dataset(self) -> bool:
        """Whether the dataset that is read in one epoch is read in the next too."""
        config = self.config
        return not config.num_workers or config.uses_threads or config.persistent_workers

    def _notes_in(self, epoch: int) -> Notes:
        notes = self._notes()
        if self.config.stateful is not None:
            # A dataset with a state of its own keeps there what its earlier epochs did.
            notes["dataset"] = to_text([self.config.stateful.state_dict()], "dataset")
        elif earlier := self.ledger.dataset_epochs.save(epoch, copies_last=self.keeps_dataset):
            notes["epochs"] = earlier
        return notes

    def _own_state(self, state: SavedState) -> Any:
        """A list holds the states of all processes, or of all data-parallel ranks."""
        if not isinstance(state, list | tuple) or not state:
            return state
        ranks = process_ranks()
        if len(state) != ranks.world_size:
            ranks = self.ranks
        return state[ranks.rank % len(state)]

    def _restore_dataset(self, notes: Notes) -> None:
        dataset = self.config.stateful
        if dataset is not None and "dataset" in notes:
            dataset.load_state_dict(*from_text(notes["dataset"]))
            Followers(epoch_followers(dataset)).forget_epoch()

    def _restore_epochs(self, notes: Notes, epoch: int) -> None:
        self.ledger.epoch_setter.restore(notes)
        self.ledger.dataset_epochs = self.ledger.dataset_epochs.copy()
        self.ledger.dataset_epochs.restore(notes.get("epochs", []), epoch)


class _Workers(NamedTuple):
    """What is made for a run's first batch. It serves one process."""

    fetcher: Fetcher
    engine: Engine
    delivery: Delivery
    pid: int


@dataclass(slots=True)
class _Moving:
    """A batch that has left its engine."""

    job: Job
    started: Started
    notes: BatchNotes


class IndexedRun(Run):
    feed: IndexedFeed

    def __init__(self, feed: IndexedFeed) -> None:
        super().__init__(feed)
        self._workers: _Workers | None = None
        self._ahead: _Moving | None = None
        self._steps: EpochSteps | None = None
        self._place: tuple[Any, ...] = ()
        self._epochs = feed.ledger.dataset_epochs

    def begin(self, at: Cursor, wants: Wants) -> None:
        self._steps = None
        if self._workers is None:
            return
        fetcher = self._workers.fetcher
        fetcher.forget_data()
        # Copies of the dataset would not have the script's calls, and threads may have read ahead.
        is_up_to_script = fetcher.has_epochs and not wants.sets_epoch
        if bool(fetcher.followers) != (fetcher.has_epochs and wants.sets_epoch) or (
            is_up_to_script and self.feed.config.num_workers
        ):
            self.close()
        elif not self.feed.config.uses_threads:
            # The script may have given the dataset other generators.
            fetcher.forget_epoch()

    def get(self, at: Cursor, wants: Wants) -> tuple[Any, Step, Cursor]:
        steps = self._steps_at(at)
        batch, record, after, notes = self._make(steps, at, wants)
        if self.feed.config.skips:
            self._count_skipped(record, notes)
        steps.note_handed_out()
        return batch, self.feed.step(record, after), after

    def _count_skipped(self, record: BatchRecord, notes: BatchNotes) -> None:
        good = record.real
        errors: dict[int | str, str] = {}
        if notes.skipped is not None:
            good -= notes.skipped.replaced
            errors.update(notes.skipped.errors.items())
        if notes.trail is not None:
            good = max(good, notes.trail.documents)
            errors.update(notes.trail.faults.items())
        self.feed.ledger.skip_limit.note(good, errors)

    def peek(self, at: Cursor, wants: Wants) -> Any:
        return self._make(self._steps_at(at), at, wants)[0]

    def skip(self, at: Cursor) -> Cursor:
        wants = Wants(sets_epoch=False, next_epoch=False, is_last=False)
        return self._steps_at(at).job(at, wants)[2]

    def close(self) -> None:
        workers = self._workers
        self._workers = None
        self._ahead = None
        if workers is not None:
            workers.delivery.transfer.close()
            workers.engine.close()

    def _steps_at(self, at: Cursor) -> EpochSteps:
        # A peek may have used this run for another pass.
        place = (at.epoch, at.origin, id(at.extra))
        if self._steps is None or place != self._place:
            self._steps = self.feed.steps_at(at)
            self._place = place
        return self._steps

    def _make(
        self, steps: EpochSteps, at: Cursor, wants: Wants
    ) -> tuple[Any, BatchRecord, Cursor, BatchNotes]:
        job, record, after = steps.job(at, wants)
        workers = self._workers_for(steps, at.epoch, wants)
        fetcher = workers.fetcher
        # A `set_epoch` cannot be undone, so no worker may call it before the loader is there.
        reads_on = wants.next_epoch and steps.crosses_epochs and not fetcher.has_epochs
        fetcher.last_epoch = at.epoch + reads_on

        moving = self._ahead
        self._ahead = None
        if moving is None or moving.job != job or not moving.started.fits(record):
            moving = self._start_moving(workers, job, record)
        notes = moving.notes
        if notes.trail is not None:
            steps.learn(notes.trail)
        record = _without_skipped(record, notes)
        batch = workers.delivery.finish(moving.started, record)
        if workers.delivery.moves_batches:
            self._start_following(workers, steps, job)
        return batch, record, after, notes

    def _start_following(self, workers: _Workers, steps: EpochSteps, job: Job) -> None:
        following = workers.fetcher.after(job)
        if following is not None and workers.engine.ready(following):
            # An error comes again when that batch is asked for.
            with contextlib.suppress(Exception):
                self._ahead = self._start_moving(workers, following, steps.foresee(following))

    def _start_moving(self, workers: _Workers, job: Job, record: BatchRecord) -> _Moving:
        ledger = self.feed.ledger
        engine = workers.engine
        if self.feed.config.uses_threads and not engine.ready(job):
            with ledger.draw_check.watching():
                batch, notes = engine.get(job)
        else:
            batch, notes = engine.get(job)
        notes = notes or _NO_NOTES
        ledger.watch.seen |= notes.mask_seen
        return _Moving(job, workers.delivery.start(batch, _without_skipped(record, notes)), notes)

    def _workers_for(self, steps: EpochSteps, epoch: int, wants: Wants) -> _Workers:
        workers = self._workers
        if workers is None or not self._can_go_on(workers, steps, epoch):
            self.close()
            workers = self._workers = self._start(steps, epoch, wants)
        workers.fetcher.steps = steps
        return workers

    def _can_go_on(self, workers: _Workers, steps: EpochSteps, epoch: int) -> bool:
        fetcher = workers.fetcher
        if workers.pid != os.getpid():
            return False
        if steps is not fetcher.steps and not steps.can_replace(fetcher.steps):
            return False
        if not fetcher.followers:
            return True
        if not self._enter_epoch(epoch):
            return False
        if self._epochs.were_moved(fetcher.followers):
            fetcher.forget_epoch()
            # Threads may have read ahead in the other loader's epoch.
            return not self.feed.config.uses_threads
        return True

    def _enter_epoch(self, epoch: int) -> bool:
        """Return whether running workers can bring their datasets there by themselves."""
        self.feed.ledger.dataset_epochs = self._epochs
        return self._epochs.enter(epoch, copies_last=self.feed.keeps_dataset)

    def _start(self, steps: EpochSteps, epoch: int, wants: Wants) -> _Workers:
        feed = self.feed
        config = replace(feed.seeded_config, calls_set_epoch=wants.sets_epoch)
        # A nested pass must not change the calls that the outer pass's workers get.
        self._epochs = feed.ledger.dataset_epochs.copy()
        reader = steps.open()
        fetcher = Fetcher(config, feed.split, steps, reader, self._epochs)
        if fetcher.followers:
            self._enter_epoch(epoch)
        elif fetcher.has_epochs:
            Followers(epoch_followers(reader.dataset)).forget_epoch()

        costs = feed.ledger.meter.costs
        options = config.engine_options(range(config.most_workers))
        # Only a worker can time out or be set up, so then there must be some from the start.
        needs_workers = config.timeout is not None or config.backend.sets_up_workers
        engine: Engine
        if config.num_workers == "auto" and not needs_workers:
            life = math.inf if config.persistent_workers else steps.batches
            engine = AutoEngine(fetcher, options, costs, feed.ledger.tuner, life)
        else:
            engine = open_engine(fetcher, options, costs)
        return _Workers(fetcher, engine, Delivery(feed), os.getpid())


def _without_skipped(record: BatchRecord, notes: BatchNotes) -> BatchRecord:
    left = notes.skipped
    if left is None:
        return record
    return record.with_rows(left.ids, left.draws, left.real, left.gaps)
