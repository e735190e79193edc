"""What a loader draws its batches from."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

from evenfeed.config import Config
from evenfeed.distributed.consistency import ConsistencyCheck, PassFacts
from evenfeed.distributed.ranks import ALONE, RankResolver, Ranks, group_ranks, process_ranks
from evenfeed.errors import ConfigError
from evenfeed.feeds.seeds import Seeds
from evenfeed.fetch import wrappers
from evenfeed.fetch.followers import Followers
from evenfeed.fetch.skipping import SkipLimit
from evenfeed.fetch.threads import IN_WORKER_THREADS, DrawCheck, is_background
from evenfeed.plan.plan import BatchRecord, Plan
from evenfeed.plan.sharding import Split
from evenfeed.position import Position
from evenfeed.state import Notes, State
from evenfeed.stats import Meter
from evenfeed.step import LaterStep, MaskWatch, RecentSteps, Step
from evenfeed.util.arrays import Ids, ceil_div
from evenfeed.util.encoding import from_text, to_text


class EpochEnded(Exception):
    """A feed has no batch at the position, and did not know that at the batch before."""


class Feed(ABC):
    """Holds a loader's configuration, ranks, seed and position, and gives the batch there.

    The loader moves the position, and the feed only reads it. The ranks and the seed may become
    known after the loader is built, so every use of the loader begins with `refresh`.
    """

    # A stream's state holds places in this rank's own shards.
    has_state_per_rank = False
    # A stream reaches a place only by reading up to it, or from a state.
    can_seek = True

    def __init__(self, config: Config) -> None:
        self.config = config
        self.position = Position()
        self.recent_steps = RecentSteps()
        # The loader sets these for each pass. `is_last` may take reading a batch ahead.
        self.reads_next_epoch = True
        self.needs_is_last = True
        self.meter = Meter()
        self.watch = MaskWatch(seen=config.mask_key is not None)
        self._skip_limit = SkipLimit(config.max_skipped, self.meter.skipped)
        self._draw_check = DrawCheck(IN_WORKER_THREADS)
        self._consistency = ConsistencyCheck(config.backend.group)

        self._resolver = RankResolver()
        found = self._find_ranks()
        # Until the split is asked for, the loader cannot be used and its ranks do not matter.
        self.ranks = found if config.may_split else ALONE
        self.seeds = Seeds(config)
        if found == self.ranks:
            self._settle_seeds()

    @property
    def split(self) -> Split:
        return self.config.split(self.ranks)

    def refresh(self) -> None:
        ranks = self._find_ranks()
        if ranks.world_size > 1 and not self.config.may_split:
            raise ConfigError(
                f"This is rank {ranks.rank} of {ranks.world_size}, and batch_size alone does not "
                "say whether to split the dataset among them. Pass distributed=True (or "
                "global_batch_size) to split it, or distributed=False if this rank is to read all "
                "of it. If it is this rank's share already, wrap it in evenfeed.Presplit."
            )
        self.ranks = ranks
        self._settle_seeds()

    @property
    def reads_all(self) -> bool:
        """Whether no split was asked for, and this process reads everything as PyTorch would."""
        return self.config.may_read_all and not self.config.may_split

    @property
    def guesses_ranks(self) -> bool:
        """Whether it splits among Slurm's or MPI's tasks without having been told to."""
        return self._resolver.is_from_scheduler and not self.config.distributed

    def _find_ranks(self) -> Ranks:
        if self.reads_all:
            return ALONE
        return self._resolver.resolve(self.config.ranks, may_split=self.config.may_split)

    def compare_with_ranks(self) -> None:
        """A pass starts at the position, or has come to the start of an epoch."""
        if self._consistency.has_peers:
            self._consistency.compare_pass(self.ranks, self._facts(), in_background=is_background())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    def fork(self) -> Self:
        """A feed at the same place, which has its own position and workers."""
        feed = copy.copy(self)
        feed.position = self.position.copy()
        feed.recent_steps = copy.copy(self.recent_steps)
        return feed

    def copy(self) -> Self:
        """A fork for another loader, which may load a state of its own."""
        feed = self.fork()
        feed.seeds = copy.copy(self.seeds)
        return feed

    def take_over(self, old: "Feed") -> None:
        """Go on after a feed of the same loader, which read the data in another way."""
        old.close()
        if self.config.choose_seed is not None:
            self.seeds = old.seeds
        self.meter = old.meter
        self._skip_limit = SkipLimit(self.config.max_skipped, self.meter.skipped)
        self.watch = old.watch
        self._consistency.take_over(old._consistency)  # noqa: SLF001
        self.position.follows_sampler = old.position.follows_sampler
        self.move_to_start_of(old.position.epoch)

    def move_to_start_of(self, epoch: int) -> None:
        self.position.move(epoch, 0)
        self.start_epoch(epoch)

    def reconfigure(self, config: Config) -> None:
        self.close()
        if config.choose_seed is not self.config.choose_seed:
            self.seeds = Seeds(config)
        self.config = config

    def rows(self) -> int:
        """The rows in the largest batch."""
        split = self.split
        return ceil_div(self.config.step_sizes(split)[0], split.batches)

    def ends_with_filler_alone(self) -> bool:
        """Whether this rank's last batch of an epoch is known to have no real row."""
        return False

    def get_quickly(self) -> tuple[Any, LaterStep] | None:
        """As `get`, if the batch is full, is not the last, and there is a shortcut to it."""
        return None

    def _settle_seeds(self) -> None:
        has_peers = self.config.peers_share_batches and (group_ranks() or ALONE).world_size > 1
        self.seeds.settle(is_shared=self.ranks.world_size > 1 or has_peers)

    def _fetcher_config(self) -> Config:
        return replace(
            self.config, seed=self.seeds.order, augmentation_seed=self.seeds.augmentation()
        )

    def _notes(self) -> Notes:
        """What any kind of state holds beyond the position."""
        notes = self.seeds.notes()
        process = process_ranks()
        if self._has_own_seeds() and process.world_size > 1:
            notes["process"] = process.rank
        if self.config.stateful is not None:
            notes["dataset"] = to_text([self.config.stateful.state_dict()], "dataset")
        return notes

    def _has_own_seeds(self) -> bool:
        return self.reads_all and self.config.choose_seed is not None

    def _is_another_processes(self, notes: Notes) -> bool:
        """Programs often load rank 0's state everywhere, which must not make all ranks alike."""
        process = process_ranks().rank
        return bool(notes.get("process", process) != process)

    def _restore_dataset(self, notes: Notes) -> None:
        if self.config.stateful is not None and "dataset" in notes:
            self.close()
            self.config.stateful.load_state_dict(*from_text(notes["dataset"]))
            wrappers.ignore_assignments([self.config.stateful])
            Followers(wrappers.epoch_followers(self.config.stateful)).forget_epoch()

    def _hand_out(self, batch: Any, record: BatchRecord) -> tuple[Any, Step]:
        config = self.config
        step = Step(record, config.backend.convert, config.loss_scale(record.split), self.watch)
        if config.finish is not None:
            batch = config.finish(batch, step)
        return batch, step

    @abstractmethod
    def _facts(self) -> PassFacts:
        """What must be equal on all ranks when a pass starts at the position."""

    @abstractmethod
    def plan(self) -> Plan:
        """The current plan. A feed that has none raises TypeError."""

    @abstractmethod
    def count_batches(self) -> int:
        """Those of a whole epoch. A feed that cannot tell raises TypeError."""

    @abstractmethod
    def is_at_last_batch(self) -> bool:
        """Whether the epoch ends if the batch at the position is left out."""

    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def get(self) -> tuple[Any, Step]:
        """The batch at the position, which is then handed out."""

    @abstractmethod
    def peek(self) -> Any:
        """The batch at the position. Unlike `get`, one rank may call this alone."""

    @abstractmethod
    def end_pass(self) -> None: ...

    @abstractmethod
    def state(self, after: BatchRecord | None) -> State: ...

    @abstractmethod
    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        """Take up a saved state, and return its epoch and index."""

    @abstractmethod
    def find(self, update: int) -> tuple[int, int]:
        """The epoch and index at which an update starts."""

    @abstractmethod
    def ids_at(self, update: int) -> Ids: ...

    @abstractmethod
    def start_epoch(self, epoch: int) -> None:
        """The position has been moved to the start of `epoch`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def describe(self) -> str: ...
