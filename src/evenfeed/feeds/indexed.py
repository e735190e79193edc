"""What the feeds for data that is read by id share: one fetcher, and the engine that runs it."""

import math
import os
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from evenfeed.config import Config
from evenfeed.engine import open_engine
from evenfeed.engine.autotune import AutoEngine, Tuner
from evenfeed.engine.base import Engine, Job
from evenfeed.engine.transfer import DevicePrefetcher
from evenfeed.feeds.base import Feed
from evenfeed.fetch.epochs import DatasetEpochs
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.plan.plan import BatchRecord
from evenfeed.state import Notes
from evenfeed.step import Step

F = TypeVar("F", bound=Fetcher)


@dataclass
class _Running(Generic[F]):
    """What is made for the first batch. It serves one process."""

    fetcher: F
    engine: Engine
    pid: int


class IndexedFeed(Feed, Generic[F]):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._running: _Running[F] | None = None
        self._tuner = _tuner_for(config)
        self._dataset_epochs = DatasetEpochs()
        self._has_transfer = False

    @abstractmethod
    def _fetch(self) -> tuple[Any, BatchRecord, dict[int, str]]:
        """The batch at the position, its record, and the errors of its skipped samples."""

    def reconfigure(self, config: Config) -> None:
        if config.num_workers != self.config.num_workers:
            self._tuner = _tuner_for(config)
        super().reconfigure(config)

    def fork(self) -> Self:
        feed = super().fork()
        vars(feed)["_dataset_epochs"] = self._dataset_epochs.copy()
        return feed

    def take_over(self, old: Feed) -> None:
        super().take_over(old)
        if isinstance(old, IndexedFeed):
            self._dataset_epochs = vars(old)["_dataset_epochs"]

    def begin_pass(self) -> None:
        fetcher = self._running_fetcher()
        if fetcher is not None and fetcher.script_has_set_epoch():
            self.close()
        elif fetcher is not None and not self.config.uses_threads:
            # The script may have given the dataset other generators.
            fetcher.forget_epoch()

    def get(self) -> tuple[Any, Step]:
        batch, record, errors = self._fetch()
        if self.config.skips:
            self._skip_limit.note(record.real, errors)
        return self._hand_out(batch, record)

    def peek(self) -> Any:
        batch, record, _ = self._fetch()
        return self._hand_out(batch, record)[0]

    def end_pass(self) -> None:
        # Workers that are not persistent go, and with them their copy of the dataset.
        if self.config.num_workers and not self.config.persistent_workers:
            self.close()

    def close(self) -> None:
        running = self._running
        self._running = None
        if running is not None:
            running.engine.close()

    def _running_fetcher(self) -> F | None:
        running = self._running
        return running.fetcher if running is not None and running.pid == os.getpid() else None

    def _usable_fetcher(self) -> F | None:
        """The running one, if its copies of the dataset can come to the position's epoch."""
        fetcher = self._running_fetcher()
        if fetcher is None or not fetcher.followers:
            return fetcher
        if not self._enter_epoch():
            return None
        if self._dataset_epochs.were_moved(fetcher.followers):
            if self.config.uses_threads:
                # They may have read ahead in the other loader's epoch.
                return None
            fetcher.forget_epoch()
        return fetcher

    def _enter_epoch(self) -> bool:
        return self._dataset_epochs.enter(self.position.epoch, copies_last=self._copies_last)

    @property
    def _copies_last(self) -> bool:
        """Whether the dataset that is read in one epoch is read in the next too."""
        config = self.config
        return not config.num_workers or config.uses_threads or config.persistent_workers

    def _start(self, fetcher: F, batches: float) -> None:
        """`batches` is the length of an epoch."""
        self.close()
        if fetcher.followers:
            self._enter_epoch()
        config = self.config
        costs = self.meter.costs
        options = config.engine_options(range(config.most_workers))
        engine: Engine
        if self._tuner is None:
            engine = open_engine(fetcher, options, costs)
        else:
            life = math.inf if config.persistent_workers else batches
            engine = AutoEngine(fetcher, options, costs, self._tuner, life)
        transfer = config.backend.open_transfer()
        self._has_transfer = transfer is not None
        if transfer is not None:
            engine = DevicePrefetcher(engine, fetcher, transfer, costs)
        self._running = _Running(fetcher, engine, os.getpid())

    def _make(self, job: Job, record: BatchRecord) -> tuple[Any, BatchRecord, dict[int, str]]:
        assert self._running is not None
        engine = self._running.engine
        if self.config.uses_threads and not engine.ready(job):
            with self._draw_check.watching():
                batch, notes = engine.get(job)
        else:
            batch, notes = engine.get(job)
        if notes is None:
            return batch, record, {}
        self.watch.seen |= notes.mask_seen
        if notes.skipped is None:
            return batch, record, {}
        ids, draws, real, errors, gaps = notes.skipped
        return batch, record.with_rows(ids, draws, real, gaps), errors

    def _notes_in(self, epoch: int) -> Notes:
        notes = self._notes()
        earlier = self._dataset_epochs.save(epoch, copies_last=self._copies_last)
        # A dataset with a state of its own keeps there what its earlier epochs did.
        if earlier and self.config.stateful is None:
            notes["epochs"] = earlier
        return notes

    def _restore_epochs(self, notes: Notes, epoch: int) -> None:
        fetcher = self._running_fetcher()
        if fetcher is not None and fetcher.followers:
            self.close()
        self._dataset_epochs.restore(notes.get("epochs", []), epoch)

    def _adopt_seeds(self, seed: int, notes: Notes, *, by_row: bool = False) -> None:
        """Take up those of a state. Workers that have other ones are stopped."""
        before = self._running and (self.seeds.augmentation(), self.config.seeds_batches_by_row)
        self.seeds.adopt(seed, notes)
        self.config = replace(self.config, seeds_batches_by_row=by_row)
        if before != (self.seeds.augmentation(), by_row):
            self.close()


def _tuner_for(config: Config) -> Tuner | None:
    # Only a worker can time out or be set up, so then there must be some from the start.
    needs_workers = config.timeout is not None or config.backend.sets_up_workers
    tunes = config.num_workers == "auto" and not needs_workers
    return Tuner(config.most_workers) if tunes else None
