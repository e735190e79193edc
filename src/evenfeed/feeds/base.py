"""What a loader draws its batches from."""

from abc import ABC, abstractmethod
from typing import Any

from evenfeed.arrays import Ids, ceil_div
from evenfeed.config import Config
from evenfeed.distributed.consistency import ConsistencyCheck
from evenfeed.distributed.ranks import ALONE, RankResolver
from evenfeed.errors import ConfigError
from evenfeed.fetch.seeding import ThreadDrawCheck
from evenfeed.fetch.skipping import SkipLimit
from evenfeed.plan.plan import BatchRecord, Plan
from evenfeed.plan.sharding import Split
from evenfeed.position import Position
from evenfeed.state import State
from evenfeed.stats import Meter
from evenfeed.step import MaskWatch, Step


class Feed(ABC):
    """Holds a loader's configuration, ranks, seed and position, and gives the batch there.

    The loader moves the position, and the feed only reads it. The ranks and the seed may become
    known after the loader is built, so every use of the loader begins with `refresh`.
    """

    # A stream's state holds places in this rank's own shards.
    has_state_per_rank = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.position = Position()
        self.last_step: Step | None = None
        self.meter = Meter()
        self.watch = MaskWatch(seen=config.mask_key is not None)
        self._skip_limit = SkipLimit(config.max_skipped, self.meter.skipped)
        self._draw_check = ThreadDrawCheck()
        self._consistency = ConsistencyCheck(config.backend.group)

        self._resolver = RankResolver()
        found = self._resolver.resolve(config.ranks)
        # Until the split is asked for, the loader cannot be used and its ranks do not matter.
        self.ranks = found if config.may_split else ALONE
        self.seed = config.seed
        self._choose_seed = config.choose_seed
        if self._choose_seed is not None and found == self.ranks:
            self.seed = self._choose_seed(found)

    @property
    def split(self) -> Split:
        return self.config.split(self.ranks)

    def refresh(self) -> None:
        ranks = self._resolver.resolve(self.config.ranks)
        if ranks.world_size > 1 and not self.config.may_split:
            raise ConfigError(
                f"This is rank {ranks.rank} of {ranks.world_size}, and batch_size alone does not "
                "say whether to split the dataset among them. Pass distributed=True (or "
                "global_batch_size) to split it, or distributed=False if this rank is to read all "
                "of it. If it is this rank's share already, wrap it in evenfeed.Presplit."
            )
        if self._choose_seed is not None and self.ranks.world_size == 1 < ranks.world_size:
            # A seed that one process chose alone may differ from the others'.
            self.seed = self._choose_seed(ranks)
        self.ranks = ranks

    def reconfigure(self, config: Config) -> None:
        self.close()
        self.config = config

    def rows(self) -> int:
        """The rows in the largest batch."""
        split = self.split
        return ceil_div(self.config.step_sizes(split)[0], split.batches)

    def _adopt_seed(self, seed: int) -> None:
        self.seed = seed
        self._choose_seed = None

    def _hand_out(self, batch: Any, record: BatchRecord) -> tuple[Any, Step]:
        config = self.config
        step = Step(record, config.backend.convert, config.loss_scale(record.split), self.watch)
        if config.finish is not None:
            batch = config.finish(batch, step)
        return batch, step

    @abstractmethod
    def plan(self) -> Plan:
        """The current plan. A feed that has none raises TypeError."""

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
