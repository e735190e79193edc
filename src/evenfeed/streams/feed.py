"""The feed for a `Stream`. It has no plan, so it learns what an update holds only by reading it."""

from typing import Any, NoReturn, Self

from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.distributed.checkpointing import gather_in_joint_save
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.feed import Feed, Ledger, Run
from evenfeed.sources.stream import Stream
from evenfeed.state import SavedState, State
from evenfeed.streams import check, loading, saving
from evenfeed.streams.bare import opener_of
from evenfeed.streams.opener import StreamOpener
from evenfeed.streams.reader import ShardPlace
from evenfeed.streams.run import StreamRun, Whereabouts, cursor_at, whereabouts
from evenfeed.streams.saving import StreamPosition
from evenfeed.util.arrays import ceil_div


class StreamFeed(Feed):
    data: StreamOpener
    has_state_per_rank = True
    has_shared_state = False

    def __init__(self, data: StreamOpener, config: Config, ranks: Ranks, ledger: Ledger) -> None:
        data.check_workers(config.most_workers, are_threads=config.uses_threads)
        super().__init__(data, config, ranks, ledger)
        ledger.meter.costs.workers = config.most_workers

    @classmethod
    def adapt(cls, data: Stream, config: Config) -> tuple[StreamOpener, Config]:
        check.refuse_what_needs_a_plan(config)
        config.refuse_ramp("a Stream does not know its samples ahead")
        opener = opener_of(data, config.calls_set_epoch)
        opener.recognise_workers(are_threads=config.uses_threads)
        return opener, config.split_among(None) if opener.is_presplit else config

    def check(self) -> bool:
        # This raises early if `datasets` has renamed the stage that shuffles.
        self.data.shuffles()
        return bool(self.identity)

    @property
    def identity(self) -> dict[str, Any]:
        self.config.check_split(self.split, "Stream")
        identity = saving.identity(self.config, self.split, self.seed, self.data.shuffle_buffer)
        return {**identity, "source": self.data.name}

    def count_batches(self, at: Cursor) -> int:
        length = self.data.length(self.ranks)
        if length is None:
            raise TypeError("A loader over a Stream has no length.")
        [size] = self.config.step_sizes(self.split)
        steps = length // size if self.config.last_batch == "drop" else ceil_div(length, size)
        return steps * self.config.micro_batches

    def describe(self) -> str:
        return "a stream"

    def open(self) -> Run:
        return StreamRun(self)

    # Cursors

    def start_of(self, epoch: int, at: Cursor) -> Cursor:
        position, carried, _ = whereabouts(at)
        return cursor_at(Whereabouts(StreamPosition(epoch, 0, position.update), carried), self)

    def find(self, update: int, at: Cursor) -> NoReturn:
        raise ConfigError(
            "A Stream has no plan to look an update up in. Use set_epoch, or load a saved state."
        )

    ids_at = find

    def counted_to(self, epoch: int, index: int, at: Cursor) -> Cursor:
        """Another update is found only in a stream that one worker of each rank reads in order."""
        if not index:
            return self.start_of(epoch, at)
        if (epoch, index // self.config.micro_batches) == whereabouts(at).position[:2]:
            return at._replace(index=index)
        step = index // self.config.micro_batches
        places = (ShardPlace(index),) if step else ()
        return Cursor(epoch, index, extra=Whereabouts(StreamPosition(epoch, step, step, 0, places)))

    def carry(self, old: Self, at: Cursor) -> Cursor:
        if not at.index or old.identity == self.identity:
            return at
        if old.config is self.config:
            raise ConfigError(
                "This stream was started before the process group, so its epoch is not split. "
                "Build the loader after init_process_group."
            )
        # What is left of the epoch is dealt to the new workers, as at a resume.
        return self.load(old.save(at), resize=True, compare=True)[1]

    # States

    def save(self, at: Cursor) -> State:
        owner = {**self.identity, "rank": self.ranks.rank}
        notes = self._notes() | loading.notes_of(self.config, self.data)
        state = saving.write(owner, self._position_to_save(whereabouts(at)), notes)
        states = gather_in_joint_save(state, self.ranks, self.ledger.peers)
        return state if states is None else saving.write_for_all(owner, states)

    def _position_to_save(self, where: Whereabouts) -> StreamPosition:
        """A shard that has not had its turn yet is still where its last epoch left it."""
        position, carried, _ = where
        if position.cursors and carried:
            pairs = zip(position.cursors, carried, strict=True)
            places = tuple(old if own == ShardPlace() else own for own, old in pairs)
            return position._replace(cursors=places)
        if position.cursors or carried:
            return position._replace(cursors=position.cursors or carried)
        # Workers begin with copies, whose states may differ from the trainer's.
        state = None if self.config.num_workers else self.data.unread_state()
        return position if state is None else position._replace(cursors=(ShardPlace(state=state),))

    def load(self, state: SavedState, *, resize: bool, compare: bool) -> tuple[Self, Cursor]:
        owner = {**self.identity, "rank": self.ranks.rank}
        fields, position, notes = loading.load(state, owner, self.data, self.config, resize=resize)
        feed = self.with_seeds(fields["seed"], notes)
        if position.cursors and not self._is_own(notes):
            raise StateError(
                f"This is the state of rank {notes['process']}'s stream. Save and load one state "
                "for each rank."
            )
        if len(position.cursors) not in (0, max(self.config.most_workers, 1)):
            position = position._replace(cursors=())
        position = saving.without_faulty_states(position, self.data.dataset)
        self.data.restore_split(notes, is_within_epoch=position.step > 0)
        self.data.check_workers(self.config.most_workers, are_threads=self.config.uses_threads)
        self.ledger.epoch_setter.restore(notes)
        return feed, cursor_at(Whereabouts(position), self)
