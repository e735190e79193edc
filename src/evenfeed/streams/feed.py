"""The feed for a `Stream`: the ranks count each update together, and so stay in step."""

import contextlib
import copy
import os
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

from evenfeed.config import Config
from evenfeed.distributed.checkpointing import JointSaves
from evenfeed.distributed.consistency import PassFacts, Place
from evenfeed.distributed.ranks import ALONE
from evenfeed.engine.base import Made
from evenfeed.engine.progress import Stage
from evenfeed.errors import ConfigError, StateError, warn
from evenfeed.feeds.base import EpochEnded, Feed
from evenfeed.plan.plan import BatchRecord, constant
from evenfeed.sources.stream import Stream
from evenfeed.state import State
from evenfeed.step import Step
from evenfeed.streams import check, loading, saving
from evenfeed.streams.bare import opener_of
from evenfeed.streams.check import StreamCheck
from evenfeed.streams.fetcher import ShardBatch
from evenfeed.streams.reader import ShardPlace
from evenfeed.streams.round_robin import RoundRobin, ShardEngines, open_engines
from evenfeed.streams.saving import StreamPosition
from evenfeed.util.arrays import Ids, ceil_div


class Bookmark(NamedTuple):
    """The positions before and after an update."""

    before: StreamPosition
    after: StreamPosition


class _Update(NamedTuple):
    bookmark: Bookmark
    global_size: int
    parts: list[Made]  # There is one for each micro-batch, filler included.


class StreamFeed(Feed):
    """A stream has no plan, so it learns what an update holds only by reading it."""

    has_state_per_rank = True
    can_seek = False

    def __init__(self, stream: Stream, config: Config) -> None:
        check.refuse_what_needs_a_plan(config)
        self._source = opener_of(stream)
        self._source.recognise_workers(are_threads=config.uses_threads)
        self._source.check_workers(config.most_workers, are_threads=config.uses_threads)
        super().__init__(config.split_among(None) if self._source.is_presplit else config)
        self.meter.costs.workers = config.most_workers
        self._announce()

        # The loader's position can be at any of these. The latest is last.
        self._known: list[StreamPosition] = [StreamPosition(0, 0, 0)]
        self._pass_start = self._known[0]
        self._update: _Update | None = None
        self._filler_sample: list[Any] = []
        self._check = StreamCheck(self._source.alike(self.ranks))
        self._joint_saves = JointSaves(config.description)
        # These are the states in which a bare dataset's copies ended their last epoch.
        self._carried: tuple[ShardPlace, ...] = ()
        self._running: ShardEngines | None = None

    def plan(self) -> NoReturn:
        raise TypeError("A loader over a Stream has no length, and no ids known ahead.")

    def count_batches(self) -> int:
        length = self._source.length(self.ranks)
        if length is None:
            self.plan()
        size = self.config.step_sizes(self.split)[0]
        steps = length // size if self.config.last_batch == "drop" else ceil_div(length, size)
        return steps * self.config.micro_batches

    def is_at_last_batch(self) -> bool:
        """An iterator that has raised cannot be trusted to go on."""
        return True

    def reconfigure(self, config: Config) -> None:
        self._source.check_workers(config.most_workers, are_threads=config.uses_threads)
        super().reconfigure(config)

    def find(self, update: int) -> NoReturn:
        raise ConfigError(
            "A Stream has no plan to look an update up in. Use set_epoch, or load a saved state."
        )

    ids_at = find

    def describe(self) -> str:
        return "a stream"

    # Batches

    def begin_pass(self) -> None:
        if self.ranks.world_size > 1 and not self.config.backend.group.can_gather():
            raise ConfigError(
                "The ranks of a Stream must tell each other when they run out, which needs a "
                "process group. Call torch.distributed.init_process_group first (under JAX, "
                "jax.distributed.initialize, with a mesh of all hosts), or pass distributed=False."
            )
        self._source.check_ranks(self.ranks)
        self._check.alike = self._source.alike(self.ranks)
        self._pass_start = self._stream_position()
        self._announce()
        self._consistency.check(self.ranks)

    def get(self) -> tuple[Any, Step]:
        part = self.position.index % self.config.micro_batches
        if self._update is None or part == 0:
            # The last update's memory is free for the workers while this waits for them.
            self._update = None
            self._update = self._assemble(together=True)
            self._known = [self._pass_start, *self._update.bookmark]
            self._advance(self._update)
        batch, info = self._update.parts[part]
        if self.config.skips:
            self._skip_limit.note(info.real, info.skipped)
        return self._deliver(self._update, batch, info)

    def peek(self) -> Any:
        part = self.position.index % self.config.micro_batches
        update = self._update
        if update is None or part == 0:
            update = self._assemble(together=False)
        batch, info = update.parts[part]
        return self._deliver(update, copy.deepcopy(batch), info)[0]

    def end_pass(self) -> None:
        # Without workers, closing rewinds the dataset for whoever reads it next.
        if not (self.config.num_workers and self.config.persistent_workers):
            self.close()

    def close(self) -> None:
        running = self._running
        self._running = None
        if running is not None:
            running.close()

    def _assemble(self, *, together: bool) -> _Update:
        """The update at the position. Without `together`, as far as this rank alone can tell."""
        if self._resolver.group_appeared and not self.reads_all:
            self._join_group()
        position = self._stream_position()
        parts = self.config.micro_batches
        drops = self.config.last_batch == "drop"
        # A rank takes part in an update if it has this many batches.
        needed = parts if drops else 1
        # A bare dataset may depend on the training, so it is not read ahead.
        is_lazy = self._source.is_bare and not self.needs_is_last
        turns, taken, found = self._look(position, parts, parts if is_lazy else parts + needed)
        if self._source.is_bare and not found:
            self._end_epoch(turns)
            raise EpochEnded

        samples = sum(info.real + len(info.skipped) for _, info in taken)
        counts = [samples, found >= needed, is_lazy or found >= parts + needed]
        ranks = self.ranks if together else ALONE
        sizes, have_this, have_next = self._check.exchange(self.config.backend.group, ranks, counts)
        enough = all if drops else any
        if ranks.world_size > 1 and drops and not enough(have_next):
            # Even equal shares may differ by a batch for each worker.
            too_many = 3 * parts + max(self.config.most_workers, 1)
            if turns.look(0, too_many)[1] == too_many:
                self._check.note_dropped_updates()
        if not enough(have_this) and ranks == self.ranks:
            if drops and any(cursor.parts is not None for cursor in position.cursors):
                # The old ranks had an update left between them, and some new one has no share.
                self._end_epoch(turns)
                raise EpochEnded
            raise saving.ran_dry(position, drops)
        after = turns.position_after(taken, ends_epoch=not enough(have_next))
        is_short = sum(sizes) < self.config.step_sizes(self.split)[0] and enough(have_next)
        if together and is_short and not self._source.is_bare:
            self._check.note_short_update(max(self.config.most_workers, 1))
        if together and not all(sizes) and not self._source.splits_ranks:
            # Reading may move the dataset's own generators, which must stay alike on all ranks.
            self._find_filler_sample()

        made = [self._with_batch(each) for each in taken or [Made(None, None)]]
        while len(made) < parts:
            batch, info = made[0]
            made.append(Made(copy.deepcopy(batch), ShardBatch(info.ids, 0, {})))
        return _Update(Bookmark(position, after), sum(sizes), made)

    def _look(
        self, position: StreamPosition, wanted: int, ahead: int
    ) -> tuple[RoundRobin, list[Made], int]:
        uses_threads = self.config.uses_threads
        try:
            with self._draw_check.watching() if uses_threads else contextlib.nullcontext():
                turns = self._turns_at(position)
                return turns, *turns.look(wanted, ahead)
        except BaseException:
            self.close()
            raise

    def _turns_at(self, position: StreamPosition) -> RoundRobin:
        running = self._ensure_running()
        if running.turns is not None and running.turns.position is position:
            return running.turns
        # Kept workers know only the start of an epoch. And ids name other samples in each epoch,
        # so what a pool has learned of fatal samples must not outlive one.
        if position.cursors or running.replaced != self.meter.costs.replaced:
            self.close()
            running = self._ensure_running()
        if any(cursor.needs_replay for cursor in position.cursors) and not self._source.is_replayed:
            warn(saving.describe_replay(position, self._source.dataset))
        self._check.begin_reading()
        if position.step == 0:
            self._skip_limit.forget_ids()
            self._check.begin_epoch()
        running.turns = RoundRobin(running.shards, position, self._check)
        return running.turns

    def _advance(self, update: _Update) -> None:
        turns = self._ensure_running().turns
        assert turns is not None
        turns.advance(len(update.parts), update.bookmark.after)
        if update.bookmark.after.epoch != update.bookmark.before.epoch:
            self._end_epoch(turns)

    def _end_epoch(self, turns: RoundRobin) -> None:
        self._carried = self._carried_by(turns)
        self._ensure_running().turns = None

    def _carried_by(self, turns: RoundRobin) -> tuple[ShardPlace, ...]:
        """Workers that are not persistent begin each epoch with a fresh copy."""
        is_kept = self.config.persistent_workers or not self.config.num_workers
        return turns.final_cursors() if is_kept else ()

    def _with_batch(self, made: Made) -> Made:
        """Filler takes the place of a batch that is missing, or whose samples all failed."""
        if made.info is not None and made.info.real:
            return made
        sample = self._find_filler_sample()
        batch, ids = self._ensure_running().own.make_filler(sample, self.position.epoch)
        return Made(batch, ShardBatch(ids, 0, made.info.skipped if made.info else {}))

    def _find_filler_sample(self) -> Any:
        running = self._ensure_running()
        if not self._filler_sample:
            if not self.config.num_workers:
                # The dataset cannot be open twice. Its reader opens it again where it was.
                running.shards[0].engine.close()
            self._filler_sample.append(running.own.find_filler_sample())
        return self._filler_sample[0]

    def _deliver(self, update: _Update, batch: Any, info: ShardBatch) -> tuple[Any, Step]:
        config = self.config
        running = self._ensure_running()
        record = self._record(update, info.ids, info.real, running)
        if config.batch_transform is not None or config.mask_key is not None:
            convert = config.backend.on_host().convert
            step = Step(record, convert, config.loss_scale(record.split), self.watch)
            batch = running.own.finish_in_trainer(batch, step, self.meter.costs)
        if running.transfer is not None:
            began = perf_counter()
            batch = running.transfer.finish(running.transfer.start(batch))
            self.meter.costs.seconds[Stage.TRANSFERRING] += perf_counter() - began
        return self._hand_out(batch, record)

    def _record(self, update: _Update, ids: Ids, real: int, running: ShardEngines) -> BatchRecord:
        epoch = self.position.epoch
        index = self.position.index
        before, after = update.bookmark
        is_last = after.epoch > epoch and (index + 1) % len(update.parts) == 0
        return BatchRecord(
            epoch=epoch,
            batch_index=index,
            update=before.update,
            global_size=update.global_size,
            rows=len(ids),
            real=real,
            full_rows=running.own.shard.rows,
            is_last=is_last,
            spec=None,
            seed=self.seeds.augmentation(),
            split=self.split,
            ids_and_draws=constant(ids, ids),
            count_tokens=None,
            bookmark=update.bookmark,
        )

    # Workers

    def _ensure_running(self) -> ShardEngines:
        key = (self.ranks, self.seeds.order, self.seeds.augmentation(), os.getpid())
        if self._running is None or self._running.key != key:
            self.close()
            config = self._fetcher_config()
            costs = self.meter.costs
            self._running = open_engines(key, self._source, config, self.split, self.rows(), costs)
        return self._running

    # The position

    def state(self, after: BatchRecord | None) -> State:
        position = self._stream_position()
        if after is not None:
            if not isinstance(after.bookmark, Bookmark):
                raise ConfigError("after must be a Step of this loader.")
            ends_update = (after.batch_index + 1) % after.split.micro_batches == 0
            position = after.bookmark.after if ends_update else after.bookmark.before
        if self._source.is_bare:
            position = self._bare_position(position)
        owner = {**self._identity(), "rank": self.ranks.rank}
        notes = self._notes() | loading.notes_of(self.config, self._source)
        state = saving.write(owner, position, notes)
        states = self._joint_saves.gather(state, self.ranks)
        return state if states is None else saving.write_for_all(owner, states)

    def _bare_position(self, position: StreamPosition) -> StreamPosition:
        """A bare stream has not looked whether its last batch ended the epoch, so this does."""
        if position.step == 0:
            # Workers begin with copies, whose states may differ from the trainer's.
            state = None if self.config.num_workers else self._source.unread_state()
            unread = () if state is None else (ShardPlace(state=state),)
            return position._replace(cursors=position.cursors or self._carried or unread)
        turns = self._running and self._running.turns
        if not turns or turns.position is not position or turns.look(0, 1)[1]:
            # A worker that has not had its turn yet is still where its last epoch left it.
            pairs = zip(position.cursors, self._carried or position.cursors, strict=True)
            cursors = tuple(carried if own == ShardPlace() else own for own, carried in pairs)
            return position._replace(cursors=cursors)
        return StreamPosition(position.epoch + 1, 0, position.update, 0, self._carried_by(turns))

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        owner = {**self._identity(), "rank": self.ranks.rank}
        saved = loading.load(state, owner, self._source, self.config, resize=resize)
        fields, position, notes = saved
        self.seeds.check(notes)
        if not self._is_another_processes(notes):
            self.seeds.adopt(fields["seed"], notes)
        elif position.cursors:
            raise StateError(
                f"This is the state of rank {notes['process']}'s stream. Save and load one state "
                "for each rank."
            )
        if len(position.cursors) not in (0, max(self.config.most_workers, 1)):
            position = position._replace(cursors=())
        position = saving.without_faulty_states(position, self._source.dataset)
        self._source.restore_split(notes, is_within_epoch=position.step > 0)
        self._source.check_workers(self.config.most_workers, are_threads=self.config.uses_threads)
        self._check.begin_epoch()
        self._carried = ()
        self.close()
        self._known = [position]
        return position.epoch, position.step * self.config.micro_batches

    def replay_to(self, epoch: int, index: int) -> None:
        """Within an epoch, this is for a stream that one worker of each rank reads in order."""
        self.close()
        step = index // self.config.micro_batches
        self._known = [StreamPosition(epoch, step, step, 0, (ShardPlace(index),) if step else ())]
        self.position.move(epoch, index, restored=True)

    def start_epoch(self, epoch: int) -> None:
        self._known = [StreamPosition(epoch, 0, self._known[-1].update)]

    def _stream_position(self) -> StreamPosition:
        epoch = self.position.epoch
        step = self.position.index // self.config.micro_batches
        for known in self._known[::-1]:
            if (known.epoch, known.step) == (epoch, step):
                return known
        # The last pass was abandoned, so this is the start of the next epoch.
        return StreamPosition(epoch, 0, self._known[-1].update)

    def _identity(self) -> State:
        self.config.check_split(self.split, "Stream")
        buffer = self._source.shuffle_buffer
        identity = saving.identity(self.config, self.split, self.seeds.order, buffer)
        return {**identity, "source": "stream, read whole"} if self._source.is_bare else identity

    def _announce(self) -> None:
        self._consistency.announce(self.ranks, self._facts().identity)

    def _facts(self) -> PassFacts:
        identity = {**self._identity(), **self._source.identity()}
        return PassFacts(identity, Place(self.position.epoch, self.position.index))

    def _join_group(self) -> None:
        before = self.ranks
        self.refresh()
        if self.ranks != before and self._stream_position().step:
            raise ConfigError(
                "This stream was started before the process group, so its epoch is not split. "
                "Build the loader after init_process_group."
            )
