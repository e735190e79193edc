"""What a loader draws its batches from: a `Feed` says what they are, and a `Run` makes them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.distributed.consistency import Consistency
from evenfeed.distributed.peers import Peers
from evenfeed.distributed.ranks import ALONE, Ranks, group_ranks, process_ranks
from evenfeed.engine.autotune import Tuner
from evenfeed.errors import ConfigError, StateError, WarnOnce
from evenfeed.fetch.epochs import DatasetEpochs, EpochSetter
from evenfeed.fetch.skipping import SkipLimit
from evenfeed.fetch.threads import IN_WORKER_THREADS, DrawCheck
from evenfeed.plan.plan import BatchRecord, Plan
from evenfeed.sources.scan.anchors import Anchor, LaneName
from evenfeed.state import Notes, SavedState, State
from evenfeed.stats import Meter
from evenfeed.step import MaskWatch, Step
from evenfeed.util.arrays import Ids, ceil_div

# Ranks that augment with seeds of their own lose no sample, so this is not worth a long wait.
_SECONDS_TO_WAIT = 30


class Ledger:
    """What a loader has learned while running. It outlives each of the loader's feeds."""

    def __init__(self, config: Config, with_epochs: list[Any]) -> None:
        """`with_epochs` are the datasets whose `set_epoch` somebody should call."""
        self.peers = Peers(*config.description)
        self.consistency = Consistency()
        self.meter = Meter()
        self.skip_limit = SkipLimit(config.max_skipped, self.meter.skipped)
        self.watch = MaskWatch(seen=config.mask_key is not None)
        self.draw_check = DrawCheck(IN_WORKER_THREADS)
        self.warn_once = WarnOnce()
        self.tuner = Tuner(config.most_workers)
        self.epoch_setter = EpochSetter(with_epochs, config.calls_set_epoch)
        self.dataset_epochs = DatasetEpochs()
        # These are of scans: each lane's anchors, newest first, and the last lap that was logged.
        self.anchors: dict[LaneName, list[Anchor]] = {}
        self.laps_reported: dict[str, int] = {}


class Wants(NamedTuple):
    """What an iterator asks of a run, beyond its batches."""

    # The loader calls the dataset's `set_epoch`, rather than the script.
    sets_epoch: bool
    # Batches of the next epoch may be made ahead.
    next_epoch: bool
    # `step.is_last` must be right, which may take reading a batch ahead.
    is_last: bool


class Feed(ABC):
    """The batches of some data under one `Config` on one set of ranks.

    A feed is never edited, and has neither a position nor workers. When the configuration, the
    ranks or the data change, the loader builds another and has it `carry` the cursor over.
    """

    # A stream's state holds places in this rank's own shards.
    has_state_per_rank = False
    # It has a length, and one rank's state is right for all.
    has_shared_state = True

    def __init__(self, data: Any, config: Config, ranks: Ranks, ledger: Ledger) -> None:
        self.data = data
        self.config = config
        self.ranks = ranks
        self.ledger = ledger
        self.split = config.split(ranks)
        self.loss_scale = config.loss_scale(self.split)

        has_peers = config.peers_share_batches and (group_ranks() or ALONE).world_size > 1
        self._shares_seeds = ranks.world_size > 1 or has_peers
        self.seed = self._choose_seed()
        # The first process's draw may be the order's seed too, and the others still wait for it.
        if self._shares_seeds and config.drawn_seed is not None:
            ledger.peers.offer("augmentation", config.drawn_seed)

    @classmethod
    @abstractmethod
    def adapt(cls, data: Any, config: Config) -> tuple[Any, Config]:
        """Return what all feeds over `data` are built from, or raise if `config` does not fit."""

    # What the batches are

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides the steps. It must be equal on all ranks."""

    @abstractmethod
    def count_batches(self, at: Cursor) -> int:
        """Return the batches of a whole epoch, or raise TypeError if they are not known."""

    def count_batches_before(self, at: Cursor) -> int:
        """Return the batches of the epoch that has just ended at this cursor."""
        return self.count_batches(at)

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def open(self) -> "Run":
        """Return a run, whose workers start with its first batch."""

    def check(self) -> bool:
        """Raise for arguments that cannot work. Return whether `identity` is known already."""
        return True

    def is_outdated(self) -> bool:
        """Whether the data has changed since this feed was built."""
        return False

    @property
    def is_endless(self) -> bool:
        """Whether it has no epochs, so that a new pass goes on where the last was left."""
        return False

    @property
    def has_scans(self) -> bool:
        """Whether some of its data is a scan, which a framework's counts must not move."""
        return False

    @property
    def epochs_differ(self) -> bool:
        """Whether its epochs are planned with different numbers of batches."""
        return self.config.ramp is not None

    def scanned(self) -> dict[str, float]:
        """Return how often each of its scans has been gone through."""
        return {}

    def rows(self) -> int:
        """Return the rows in this rank's largest batch."""
        return ceil_div(self.config.step_sizes(self.split)[0], self.split.batches)

    def plan(self, at: Cursor) -> Plan:
        raise TypeError(f"A loader over {self.describe()} has no ids known ahead.")

    def ends_with_filler_alone(self) -> bool:
        """Whether this rank's last batch of an epoch is known to have no real row."""
        return False

    def step(self, record: BatchRecord, after: Cursor | None = None) -> Step:
        """Only a step that is handed out has the cursor `after` its batch."""
        place = None if after is None else (self, after)
        return Step(record, self.config.backend.convert, self.loss_scale, self.ledger.watch, place)

    # Cursors

    @abstractmethod
    def start_of(self, epoch: int, at: Cursor) -> Cursor:
        """Return the start of `epoch`, for a loader that is `at` another place."""

    @abstractmethod
    def find(self, update: int, at: Cursor) -> Cursor:
        """Return the start of an update."""

    @abstractmethod
    def ids_at(self, update: int, at: Cursor) -> Ids: ...

    def origins_at(self, update: int, at: Cursor) -> dict[int, list[tuple[str, int]]]:
        raise ConfigError(
            "origins_at is for data that has a Scan. Use ids_at, and a file source's locate."
        )

    @abstractmethod
    def carry(self, old: Any, at: Cursor) -> Cursor:
        """Return the place here that `at` is in an `old` feed over the same data."""

    def counted_to(self, epoch: int, index: int, at: Cursor) -> Cursor:
        """Return the place of a batch, for a framework whose checkpoints only count batches."""
        if epoch == at.epoch and index >= at.index > 0:
            return at._replace(index=index)
        return self.start_of(epoch, at)._replace(index=index)

    def enter(self, at: Cursor) -> Cursor:
        """Return the same place, ready to be read. A sampler's iteration begins here."""
        return at

    def place(self, at: Cursor) -> dict[str, int]:
        """Return what must be equal on ranks that are at one place."""
        return {"batch": at.index, "epoch": at.epoch}

    # States

    @abstractmethod
    def save(self, at: Cursor) -> State: ...

    @abstractmethod
    def load(self, state: SavedState, *, resize: bool, compare: bool) -> tuple[Self, Cursor]:
        """Return a feed that has the state's seeds, and the state's place in that feed."""

    def _notes(self) -> Notes:
        """Return what any kind of state holds beyond the position."""
        notes = self.ledger.epoch_setter.notes()
        if self.augmentation_seed != self.seed or self.config.augmentation_seed is not None:
            notes["augmentation_seed"] = self.augmentation_seed
        if self._owner() is not None:
            notes["process"] = self._owner()
        return notes

    def _owner(self) -> int | None:
        """Return this process's number, if its state is of no use to the other processes."""
        process = process_ranks()
        has_own_seeds = self.config.reads_all and self.config.seed_from != "caller"
        return process.rank if has_own_seeds and process.world_size > 1 else None

    def _is_own(self, notes: Notes) -> bool:
        """Programs often load rank 0's state everywhere, which must not make all ranks alike."""
        owner = self._owner()
        if owner is None:
            owner = process_ranks().rank
        return bool(notes.get("process", owner) == owner)

    def with_seeds(self, seed: int, notes: Notes) -> Self:
        """Return a feed that has the seeds of a state."""
        config = self.config
        given = config.augmentation_seed
        saved = notes.get("augmentation_seed", given)
        if given is not None and saved != given:
            raise StateError(
                f"This state belongs to another loader: augmentation_seed was {saved} and is now "
                f"{given}. Pass the one that it was saved with, or none."
            )
        seeds = (seed, notes.get("augmentation_seed", seed))
        is_same = config.drawn_seed is None and seeds == (self.seed, self.augmentation_seed)
        if is_same or not self._is_own(notes):
            return self
        return type(self)(self.data, replace(config, saved_seeds=seeds), self.ranks, self.ledger)

    # Seeds

    def _choose_seed(self) -> int:
        config = self.config
        if config.saved_seeds is not None:
            return config.saved_seeds[0]
        if config.seed_from != "process" or not self._shares_seeds:
            return config.seed
        if config.shuffle:
            self.ledger.warn_once(
                "This loader shuffles with seed 0, whatever torch.manual_seed says, since the "
                "ranks must share a seed and their global generators may differ. Pass seed= to "
                "choose it."
            )
        return 0

    @cached_property
    def augmentation_seed(self) -> int:
        """This may wait for the first rank, so it is found only when it is needed."""
        config = self.config
        if config.saved_seeds is not None:
            return config.saved_seeds[1]
        if config.augmentation_seed is not None:
            return config.augmentation_seed
        if config.drawn_seed in (None, self.seed):
            return self.seed
        assert config.drawn_seed is not None
        if not self._shares_seeds:
            return config.drawn_seed
        return int(self.ledger.peers.agree("augmentation", config.drawn_seed, _SECONDS_TO_WAIT))

    @cached_property
    def seeded_config(self) -> Config:
        """The configuration with the seeds that are in force, for the code that makes batches."""
        return replace(self.config, seed=self.seed, augmentation_seed=self.augmentation_seed)


class Run(ABC):
    """Makes a feed's batches, and owns the workers that do so.

    It serves any cursor, and is fast if each follows the last. A run that is dropped ends its
    workers, and one that is closed starts them again when it is used.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    @property
    def outlives_pass(self) -> bool:
        """Workers that are not persistent go with their pass, and so does their dataset."""
        return self.feed.config.persistent_workers or not self.feed.config.num_workers

    @abstractmethod
    def begin(self, at: Cursor, wants: Wants) -> None:
        """A pass begins, was moved, or has come to another epoch."""

    @abstractmethod
    def get(self, at: Cursor, wants: Wants) -> tuple[Any, Step, Cursor]:
        """Return the batch, its step and the next cursor, or raise `EpochEnded`."""

    @abstractmethod
    def peek(self, at: Cursor, wants: Wants) -> Any:
        """Return the batch. Unlike `get`, one rank may call this alone."""

    @abstractmethod
    def skip(self, at: Cursor) -> Cursor:
        """Return where to go on without a batch that cannot be made."""

    @abstractmethod
    def close(self) -> None: ...

    def settle(self, at: Cursor) -> Cursor:
        """Return the cursor to save for `at`, which may turn out to be its epoch's end."""
        return at
