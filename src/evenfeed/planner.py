"""Keeps a loader's plan true to what can change after it is built: the ranks and the length."""

from collections.abc import Callable, Sized
from dataclasses import dataclass

from evenfeed.agreement import Agreement
from evenfeed.errors import ConfigError, StateError
from evenfeed.options import Sizes
from evenfeed.plan.order import Order
from evenfeed.plan.plan import Mark, Plan, Split
from evenfeed.position import Position
from evenfeed.ranks import Ranks, environment_ranks, group_ranks, process_group
from evenfeed.state import identity, read_state


@dataclass(frozen=True)
class Intent:
    """What the caller has asked of the plan."""

    sizes: Sizes
    shuffle: bool
    seed: int | Callable[[Ranks], int]
    ranks: Ranks | None  # None: detect them
    may_split: bool
    adopts_seed: bool = False  # from a loaded state
    equal_shares: bool = False  # leave out length % world_size samples of each epoch


class Planner:
    def __init__(self, dataset: Sized, intent: Intent) -> None:
        self._dataset, self._intent, self._seed = dataset, intent, intent.seed
        self._fixed_ranks = intent.ranks
        self._agreement = Agreement()
        self._used = False
        self.ranks = self._detect()
        self.plan = self._build(self.ranks, self._choose_seed(self.ranks))
        self._announce()

    @property
    def group_appeared(self) -> bool:
        return self._fixed_ranks is None and process_group() is not None

    def current(self, position: Position) -> Plan:
        """The plan, brought up to date. Every use of the loader goes through here."""
        ranks = self._detect()
        if ranks.world_size > 1 and not self._intent.may_split:
            raise ConfigError(
                f"This is rank {ranks.rank} of {ranks.world_size}, and batch_size alone does not "
                "say whether to split the dataset among them. Pass distributed=True (or "
                "global_batch_size) to split it, or distributed=False if this rank is to read all "
                "of it. If it is this rank's share already, wrap it in evenfeed.Presplit."
            )
        if ranks != self.ranks:
            self._change_ranks(ranks)
        if position.index == 0 and len(self._dataset) != self.plan.order.length:
            mark = Mark(position.epoch, 0, self.plan.update(position.epoch, 0))
            self.plan = self._build(ranks, self.plan.order.seed).resume(mark)
        self._announce()
        self._used = True
        return self.plan

    def check(self) -> None:
        """Raise if batches made from the plan now would be wrong."""
        self._agreement.check(self.ranks)
        if (length := len(self._dataset)) != self.plan.order.length:
            raise StateError(
                f"The dataset's length changed from {self.plan.order.length} to {length} in the "
                "middle of an epoch. Change it only between epochs, or move on with set_epoch."
            )

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        """Take up a saved state, and return its epoch and index."""
        mark, seed = read_state(state, self.plan, resize=resize, any_seed=self._intent.adopts_seed)
        self._seed = seed
        plan = self.plan if seed == self.plan.order.seed else self._build(self.ranks, seed)
        self.plan = plan.resume(mark)
        return self.place(mark.update)

    def place(self, update: int) -> tuple[int, int]:
        """The epoch and index at which an update starts."""
        epoch, step = self.plan.find(update)
        return epoch, step * self.plan.split.micro_batches

    def enter(self, epoch: int) -> None:
        """Have `epoch` be whole, even if a resize cut into it or came after it."""
        if (epoch, 0) < self.plan.origin[:2]:
            self.plan = self.plan.from_start()

    def _detect(self) -> Ranks:
        # Once seen, a group's ranks hold, even after the group is destroyed.
        self._fixed_ranks = self._fixed_ranks or group_ranks()
        return self._fixed_ranks or environment_ranks()

    def _choose_seed(self, ranks: Ranks) -> int:
        return self._seed(ranks) if callable(self._seed) else self._seed

    def _build(self, ranks: Ranks, seed: int) -> Plan:
        intent, length = self._intent, len(self._dataset)
        samples = length - length % ranks.world_size if intent.equal_shares else length
        if length == 0:
            raise ConfigError("The dataset is empty. Check its path, split or filter.")
        if samples == 0:
            raise ConfigError(
                f"Equal shares of {length} sample(s) among {ranks.world_size} ranks are empty. "
                "Remove drop_last from the sampler."
            )
        split = Split(*(ranks if intent.may_split else (0, 1)), intent.sizes.micro_batches)
        return Plan(
            Order(length, seed, intent.shuffle), intent.sizes.batching(samples, split), split
        )

    def _change_ranks(self, ranks: Ranks) -> None:
        old, new = self.plan, self._build(ranks, self._choose_seed(ranks))
        if self._used and new.batching != old.batching:
            raise ConfigError(
                f"This loader was used with world size {self.ranks.world_size}, and there are now "
                f"{ranks.world_size} ranks, which changes its steps. Build it after "
                "init_process_group, or pass global_batch_size."
            )
        self.ranks, self.plan = ranks, new.resume(old.origin)

    def _announce(self) -> None:
        if self._intent.may_split:
            self._agreement.announce(self.ranks, identity(self.plan))
