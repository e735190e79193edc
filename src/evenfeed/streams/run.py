"""Makes a stream's batches. The ranks count each update together, and so stay in step."""

import contextlib
import copy
import os
from collections import UserDict
from typing import Any, NamedTuple

from evenfeed.cursor import Cursor, EpochEnded
from evenfeed.delivery import Started
from evenfeed.distributed.ranks import ALONE
from evenfeed.engine.base import Made
from evenfeed.errors import ConfigError, SampleError, warn
from evenfeed.feed import Feed, Run, Wants
from evenfeed.plan.plan import BatchRecord, constant
from evenfeed.step import Step, record_of
from evenfeed.streams import saving
from evenfeed.streams.check import StreamCheck
from evenfeed.streams.fetcher import ShardBatch
from evenfeed.streams.opener import StreamOpener
from evenfeed.streams.reader import ShardPlace
from evenfeed.streams.round_robin import RoundRobin, ShardEngines, open_engines
from evenfeed.streams.saving import StreamPosition


class Whereabouts(NamedTuple):
    """The `extra` of a stream's cursor."""

    # This is the start of the cursor's update.
    position: StreamPosition
    # These are the states in which the copies of an unsplit dataset ended their last epoch.
    carried: tuple[ShardPlace, ...] = ()
    # This knows what the readers have seen in the epoch so far.
    check: StreamCheck | None = None


def whereabouts(at: Cursor) -> Whereabouts:
    return at.extra or Whereabouts(StreamPosition(at.epoch, 0, 0))


def cursor_at(where: Whereabouts, feed: Feed) -> Cursor:
    position = where.position
    return Cursor(position.epoch, position.step * feed.config.micro_batches, extra=where)


class _Update(NamedTuple):
    before: Whereabouts
    after: Whereabouts
    global_size: int
    parts: list[Made]  # There is one for each micro-batch, filler included.


class _Ahead(NamedTuple):
    made: Made
    started: Started


class _Failed(NamedTuple):
    """An update that the ranks have counted, and in which a transform failed at this cursor."""

    at: Cursor
    update: _Update


class StreamRun(Run):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._source: StreamOpener = feed.data
        self._config = feed.config
        self._engines: ShardEngines | None = None
        self._update: _Update | None = None
        self._ahead: _Ahead | None = None
        self._failed: _Failed | None = None
        self._filler_sample: list[Any] = []
        self._sets_epoch: bool | None = None

    @property
    def outlives_pass(self) -> bool:
        return bool(self._config.num_workers) and self._config.persistent_workers

    def begin(self, at: Cursor, wants: Wants) -> None:
        ranks = self.feed.ranks
        if ranks.world_size > 1 and not self._config.backend.group.can_gather():
            raise ConfigError(
                "The ranks of a Stream must tell each other when they run out, which needs a "
                "process group. Call torch.distributed.init_process_group first (under JAX, "
                "jax.distributed.initialize, with a mesh of all hosts), or pass distributed=False."
            )
        self._source.check_ranks(ranks)
        # The workers' copies of the dataset would not have the script's calls.
        is_up_to_script = not wants.sets_epoch or wants.sets_epoch != self._sets_epoch
        if is_up_to_script and self._source.takes_epoch and not at.index:
            self.close()
        self._sets_epoch = wants.sets_epoch
        self._source.let_loader_set_epoch(wants.sets_epoch)

    def get(self, at: Cursor, wants: Wants) -> tuple[Any, Step, Cursor]:
        update = self._update_under_way(at)
        if update is None:
            # The last update's memory is free for the workers while this waits for them.
            self._update = None
            update = self._update = self._next_update(at, wants)
            turns = self._running().turns
            assert turns is not None
            turns.advance(len(update.parts), update.after.position)
            if update.after.position.epoch != at.epoch:
                self._running().turns = None
        try:
            batch, step, after = self._deliver(update, at, update.parts[self._part(at)])
        except SampleError:
            # The transform may have edited the batch itself, so a retry must read that again.
            self._update = None
            self._failed = _Failed(at, update._replace(parts=[]))
            raise
        if self._config.skips:
            info = update.parts[self._part(at)].info
            self.feed.ledger.skip_limit.note(info.real, info.skipped)
        self._start_following(update, record_of(step), after)
        return batch, step, after

    def peek(self, at: Cursor, wants: Wants) -> Any:
        update = self._update_under_way(at)
        if update is None:
            update = self._assemble(whereabouts(at), wants, together=False)
        batch, info = update.parts[self._part(at)]
        return self._deliver(update, at, Made(copy.deepcopy(batch), info))[0]

    def skip(self, at: Cursor) -> Cursor:
        """An iterator that has raised cannot be trusted to go on, so the epoch ends."""
        return self.feed.start_of(at.epoch + 1, at)

    def settle(self, at: Cursor) -> Cursor:
        """A stream that is not read ahead has not looked whether its last batch ended the epoch."""
        position = whereabouts(at).position
        turns = self._engines and self._engines.turns
        may_be_at_end = self._source.is_bare and position.step > 0
        if may_be_at_end and turns and turns.is_at(position) and not turns.look(0, 1)[1]:
            return cursor_at(self._next_epoch(turns, position.update), self.feed)
        return at

    def close(self) -> None:
        engines = self._engines
        self._engines = None
        self._ahead = None
        if engines is not None:
            engines.close()

    def _part(self, at: Cursor) -> int:
        return at.index % self._config.micro_batches

    def _update_under_way(self, at: Cursor) -> _Update | None:
        update = self._update
        if update is not None and self._part(at) and update.before is at.extra:
            return update
        return None

    # Updates

    def _next_update(self, at: Cursor, wants: Wants) -> _Update:
        failed = self._failed
        if failed is None or failed.at is not at:
            return self._assemble(whereabouts(at), wants, together=True)
        # The other ranks have gone on, and would take a second count for that of the next update.
        parts = self._assemble(failed.update.before, wants, together=False).parts
        self._failed = None
        return failed.update._replace(parts=parts)

    def _assemble(self, where: Whereabouts, wants: Wants, *, together: bool) -> _Update:
        """Without `together`, the update is as far as this rank alone can tell."""
        config = self._config
        position = where.position
        parts = config.micro_batches
        drops = config.last_batch == "drop"
        # A rank takes part in an update if it has this many batches.
        needed = parts if drops else 1
        # An unsplit dataset may depend on the training, so it is not read ahead.
        is_lazy = self._source.is_bare and not wants.is_last
        turns, taken, found = self._look(where, parts if is_lazy else parts + needed)
        if self._source.is_bare and not found:
            raise self._end_of_epoch(turns)

        samples = sum(info.real + len(info.skipped) for _, info in taken)
        has_update = found >= needed
        has_next_update = is_lazy or found >= parts + needed
        ranks = self.feed.ranks if together else ALONE
        counts = [samples, has_update, has_next_update]
        sizes, have_this, have_next = turns.check.exchange(config.backend.group, ranks, counts)
        enough = all if drops else any
        if not enough(have_this) and ranks == self.feed.ranks:
            if drops and any(place.parts is not None for place in position.cursors):
                # The old ranks had an update left between them, and some new one has no share.
                raise self._end_of_epoch(turns)
            raise saving.ran_dry(position, drops)

        if enough(have_next):
            after = Whereabouts(turns.position_after(taken), where.carried, turns.check)
        else:
            after = self._next_epoch(turns, position.update + 1)
        if together:
            self._warn_of_uneven_shares(turns, sum(sizes), is_last=not enough(have_next))
        if together and not all(sizes) and not self._source.splits_ranks:
            # Reading may move the dataset's own generators, which must stay alike on all ranks.
            self._find_filler_sample()

        made = [self._with_batch(each, position.epoch) for each in taken or [Made(None, None)]]
        while len(made) < parts:
            batch, info = made[0]
            made.append(Made(copy.deepcopy(batch), ShardBatch(info.ids, 0, {})))
        return _Update(where._replace(check=turns.check), after, sum(sizes), made)

    def _warn_of_uneven_shares(self, turns: RoundRobin, size: int, *, is_last: bool) -> None:
        config = self._config
        workers = max(config.most_workers, 1)
        if is_last and config.last_batch == "drop" and self.feed.ranks.world_size > 1:
            # Even equal shares may differ by a batch for each worker.
            too_many = 3 * config.micro_batches + workers
            if turns.look(0, too_many)[1] == too_many:
                turns.check.note_dropped_updates()
        is_short = size < config.step_sizes(self.feed.split)[0]
        if is_short and not is_last and not self._source.is_bare:
            turns.check.note_short_update(workers)

    def _end_of_epoch(self, turns: RoundRobin) -> EpochEnded:
        self._running().turns = None
        return EpochEnded(cursor_at(self._next_epoch(turns, turns.position.update), self.feed))

    def _next_epoch(self, turns: RoundRobin, update: int) -> Whereabouts:
        """Workers that are not persistent begin each epoch with a fresh copy of the dataset."""
        is_kept = self._config.persistent_workers or not self._config.num_workers
        carried = turns.final_cursors() if is_kept else ()
        return Whereabouts(StreamPosition(turns.position.epoch + 1, 0, update), carried)

    def _look(self, where: Whereabouts, ahead: int) -> tuple[RoundRobin, list[Made], int]:
        watching = self.feed.ledger.draw_check.watching
        try:
            with watching() if self._config.uses_threads else contextlib.nullcontext():
                turns = self._turns_at(where)
                return turns, *turns.look(self._config.micro_batches, ahead)
        except BaseException:
            self.close()
            raise

    def _turns_at(self, where: Whereabouts) -> RoundRobin:
        ledger = self.feed.ledger
        position = where.position
        engines = self._running()
        turns = engines.turns
        if turns is not None and turns.is_at(position):
            return turns
        # Kept workers know only the start of an epoch. And ids name other samples in each epoch,
        # so what a pool has learned of fatal samples must not outlive one.
        if position.cursors or engines.replaced != ledger.meter.costs.replaced:
            self.close()
            engines = self._running()
        if any(place.needs_replay for place in position.cursors) and not self._source.is_replayed:
            warn(saving.describe_replay(position, self._source.dataset))
        if position.step == 0:
            ledger.skip_limit.forget_ids()
        check = where.check or StreamCheck(self._source.alike(self.feed.ranks), ledger.warn_once)
        check.begin_reading()
        engines.turns = RoundRobin(engines.shards, position, check)
        return engines.turns

    def _running(self) -> ShardEngines:
        if self._engines is None or self._engines.pid != os.getpid():
            self.close()
            self._engines = open_engines(self._source, self.feed)
        return self._engines

    # Batches

    def _with_batch(self, made: Made, epoch: int) -> Made:
        """Filler takes the place of a batch that is missing, or whose samples all failed."""
        if made.info is not None and made.info.real:
            return made
        sample = self._find_filler_sample()
        batch, ids = self._running().own.make_filler(sample, epoch)
        return Made(batch, ShardBatch(ids, 0, made.info.skipped if made.info else {}))

    def _find_filler_sample(self) -> Any:
        engines = self._running()
        if not self._filler_sample:
            if not self._config.num_workers:
                # The dataset cannot be open twice. Its reader opens it again where it was.
                engines.shards[0].engine.close()
            self._filler_sample.append(engines.own.find_filler_sample())
        return self._filler_sample[0]

    def _deliver(self, update: _Update, at: Cursor, made: Made) -> tuple[Any, Step, Cursor]:
        after = Cursor(at.epoch, at.index + 1, extra=update.before)
        if self._part(after) == 0:
            after = cursor_at(update.after, self.feed)
        record = self._record(at, made.info, update.global_size, is_last=after.epoch != at.epoch)
        ahead = self._ahead
        self._ahead = None
        if ahead is not None and ahead.made is made and ahead.started.fits(record):
            started = ahead.started
        else:
            started = self._start_moving(made.batch, record)
        batch = self._running().delivery.finish(started, record)
        return batch, self.feed.step(record, after), after

    def _start_following(self, update: _Update, last: BatchRecord, at: Cursor) -> None:
        """The ranks have not counted the next update yet, so it is taken to be like the last."""
        engines = self._running()
        # A `batch_transform` may edit its batch, so it cannot be run on a guess.
        may_guess = self._config.batch_transform is None
        if not (engines.delivery.moves_batches and may_guess and engines.turns):
            return
        part = self._part(at)
        made = update.parts[part] if part else engines.turns.upcoming()
        if made is None or not isinstance(made.info, ShardBatch) or not made.info.real:
            return
        batch = made.batch
        if self._config.mask_key is not None:
            # The mask must not go into the batch itself, which may yet be started again.
            if not isinstance(batch, dict | UserDict):
                return
            batch = copy.copy(batch)
        if engines.delivery.transfer.can_repeat(batch):
            record = self._record(at, made.info, last.global_size, is_last=False)
            # An error comes again when that batch is asked for.
            with contextlib.suppress(Exception):
                self._ahead = _Ahead(made, self._start_moving(batch, record))

    def _start_moving(self, batch: Any, record: BatchRecord) -> Started:
        config = self._config
        feed = self.feed
        engines = self._running()
        if config.batch_transform is not None or config.mask_key is not None:
            convert = config.backend.on_host().convert
            step = Step(record, convert, feed.loss_scale, feed.ledger.watch)
            batch = engines.own.finish_in_trainer(batch, step, feed.ledger.meter.costs)
        return engines.delivery.start(batch, record)

    def _record(self, at: Cursor, info: ShardBatch, size: int, *, is_last: bool) -> BatchRecord:
        return BatchRecord(
            epoch=at.epoch,
            batch_index=at.index,
            update=whereabouts(at).position.update,
            global_size=size,
            rows=len(info.ids),
            real=info.real,
            full_rows=self._running().own.shard.rows,
            is_last=is_last,
            spec=None,
            seed=self.feed.augmentation_seed,
            split=self.feed.split,
            ids_and_draws=constant(info.ids, info.ids),
            count_tokens=None,
            bookmark=None,
        )
