"""Keeps a loader's feed true to what can change after the loader is built, and lends its runs."""

import copy
import weakref
from typing import Any, Self

from evenfeed.config import Config
from evenfeed.distributed.ranks import ALONE, RankResolver, Ranks, process_ranks
from evenfeed.errors import ConfigError
from evenfeed.feed import Feed, Ledger, Run
from evenfeed.fetch.wrappers import epoch_followers
from evenfeed.indexed.planned import PlannedFeed
from evenfeed.indexed.sampled import SampledFeed
from evenfeed.indexed.samplers import Sampled
from evenfeed.sources.base import unwrap
from evenfeed.sources.stream import BareStream, Stream
from evenfeed.streams import hugging_face
from evenfeed.streams.feed import StreamFeed

_OF_THE_STEPS = ("source", "length", "batching", "global_batch_size")


class Supply:
    """Holds the data and the `Config`. A change of either, or of the ranks, gives a new feed."""

    def __init__(self, dataset: Any, data: Any, config: Config) -> None:
        self.ledger = Ledger(config, _with_epochs(dataset, data))
        self._resolver = RankResolver()
        self._was_used = False
        self._kept: Run | None = None
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self.replace_data(data, config)

        found = self._find_ranks()
        # Until the split is asked for, the loader cannot be used and its ranks do not matter.
        ranks = found if self.config.may_split else ALONE
        # This is the feed that was built last. Only `current` tells whether it still holds.
        self.feed: Feed = self._kind(self._data, self.config, ranks, self.ledger)
        if self.feed.check():
            self.announce(self.feed)

    def replace_data(self, data: Any, config: Config) -> None:
        self._kind: type[Feed] = PlannedFeed
        if isinstance(data, Sampled):
            self._kind = SampledFeed
        elif isinstance(data, Stream):
            self._kind = StreamFeed
        adapted, self.config = self._kind.adapt(data, config)
        self._data: Any = adapted

    def configure(self, config: Config) -> None:
        self.close()
        self.config = config

    def current(self) -> Feed:
        old = self.feed
        ranks = self._find_ranks()
        if ranks.world_size > 1 and not self.config.may_split:
            raise ConfigError(
                f"This is rank {ranks.rank} of {ranks.world_size}, and batch_size alone does not "
                "say whether to split the dataset among them. Pass distributed=True (or "
                "global_batch_size) to split it, or distributed=False if this rank is to read all "
                "of it. If it is this rank's share already, wrap it in evenfeed.Presplit."
            )
        is_as_asked = old.config is self.config and old.data is self._data
        if not is_as_asked or old.ranks != ranks or old.is_outdated():
            new = self._kind(self._data, self.config, ranks, self.ledger)
            if is_as_asked and old.ranks != ranks and self._was_used:
                _require_same_steps(old, new)
            self.feed = new
        self._was_used = True
        return self.feed

    def may_have_changed(self, feed: Feed) -> bool:
        """This is quick enough to be asked before every batch."""
        if self.config is not feed.config:
            return True
        return not self.config.reads_all and self._resolver.group_appeared

    # Ranks

    def announce(self, feed: Feed) -> None:
        group = feed.config.backend.group
        if group.board(feed.ranks) is not None:
            self.ledger.consistency.announce(group, feed.ranks, feed.identity)

    def warn_of_doubtful_split(self, feed: Feed) -> None:
        config = feed.config
        if config.reads_all and config.shuffle and process_ranks().world_size > 1:
            self.ledger.warn_once(
                "There are several ranks, and this loader shuffles and reads the whole dataset on "
                "each, as PyTorch's would. Pass distributed=True to split it among them, or "
                "distributed=False to silence this."
            )
        if self._resolver.is_from_scheduler and not config.distributed:
            self.ledger.warn_once(
                f"Slurm or MPI says that this is task {feed.ranks.rank} of "
                f"{feed.ranks.world_size}, so the loader gives it only its share. Pass "
                "distributed=True to silence this, or distributed=False if each task is a run of "
                "its own."
            )

    def _find_ranks(self) -> Ranks:
        if self.config.reads_all:
            return ALONE
        return self._resolver.resolve(self.config.ranks, may_split=self.config.may_split)

    # Runs

    def lend(self, feed: Feed, *, is_nested: bool = False) -> Run:
        """Return a run of `feed`. Unless its workers persist, they end when it is dropped."""
        kept = self._kept
        if kept is not None and not is_nested:
            if kept.feed is feed:
                return kept
            kept.close()
        run = feed.open()
        self._runs.add(run)
        if not is_nested:
            self._kept = run if run.outlives_pass else None
        return run

    def give_back(self, run: Run) -> None:
        if run is not self._kept:
            run.close()

    def close(self) -> None:
        for run in list(self._runs):
            run.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": None, "_runs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the loader has workers of its own."""
        self.__dict__.update(state, _runs=weakref.WeakSet())

    def for_copy(self) -> Self:
        """Return a supply over the same data, for a shallow copy of the loader."""
        supply = copy.copy(self)
        supply.ledger = copy.copy(self.ledger)
        supply.ledger.epoch_setter = copy.copy(self.ledger.epoch_setter)
        old = self.feed
        supply.feed = type(old)(old.data, old.config, old.ranks, supply.ledger)
        return supply


def _with_epochs(dataset: Any, data: Any) -> list[Any]:
    """Nobody need tell a stream that is read as PyTorch reads it, or one of Hugging Face's."""
    dataset = unwrap(dataset)
    if isinstance(data, BareStream) or hugging_face.is_hugging_face(dataset):
        return []
    return epoch_followers(dataset)


def _require_same_steps(old: Feed, new: Feed) -> None:
    if any(old.identity.get(name) != new.identity.get(name) for name in _OF_THE_STEPS):
        raise ConfigError(
            f"This loader was used with world size {old.ranks.world_size}, and there are now "
            f"{new.ranks.world_size} ranks, which changes its steps. Build it after "
            "init_process_group, or pass global_batch_size."
        )
