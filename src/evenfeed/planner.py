"""Keeps a loader's plan true to what can change after it is built: the ranks and the length."""

from collections.abc import Sized

from evenfeed.agreement import Agreement
from evenfeed.errors import ConfigError, StateError
from evenfeed.layouts import lay_out
from evenfeed.plan.plan import Mark, Plan
from evenfeed.position import Position
from evenfeed.sources.presplit import Presplit, offer_size
from evenfeed.state import identity, read_state
from evenfeed.world import World


class Planner:
    def __init__(self, source: object, dataset: Sized, world: World) -> None:
        """`source` is what the caller gave, and `dataset` what is inside it, if anything."""
        self._source, self._dataset, self._world = source, dataset, world
        self._agreement = Agreement(world.intent.find_peers)
        self._used = False
        self._length = len(dataset)
        self.plan: Plan | None = None
        if isinstance(source, Presplit) and (source.sizes is None or world.intent.ranks is None):
            offer_size(source, world.ranks, self._length)  # the plan has to wait for first use
        else:
            self.plan = self._build()
            self._announce(self.plan)

    def current(self, position: Position) -> Plan:
        """The plan, brought up to date. Every use of the loader goes through here."""
        world = self._world
        world.refresh()
        plan = self.plan or self._build()
        if (plan.split, plan.order.seed) != (world.split, world.seed):
            plan = self._for_other_ranks(plan)
        if position.index == 0 and len(self._dataset) != self._length:
            plan = self._build().resume(Mark(position.epoch, 0, plan.update(position.epoch, 0)))
        self._announce(plan)
        self.plan, self._used = plan, True
        return plan

    def check(self) -> None:
        """Raise if batches made from the plan now would be wrong."""
        self._agreement.check(self._world.ranks)
        if (length := len(self._dataset)) != self._length:
            raise StateError(
                f"The dataset's length changed from {self._length} to {length} in the middle of "
                "an epoch. Change it only between epochs, or move on with set_epoch."
            )

    def compare(self, position: Position) -> None:
        self._agreement.compare_position(self._world.ranks, position.epoch, position.index)

    def load(self, position: Position, state: object, *, resize: bool) -> tuple[Plan, Mark]:
        plan = self.current(position)
        mark, seed = read_state(state, plan, resize=resize, any_seed=self._world.adopts_seed)
        self._world.adopt(seed)
        self.plan = (plan if seed == plan.order.seed else self._build()).resume(mark)
        return self.plan, mark

    def enter(self, epoch: int) -> None:
        """Have `epoch` be whole, even if a resize cut into it or came after it."""
        if self.plan is not None and (epoch, 0) < self.plan.origin[:2]:
            self.plan = self.plan.from_start()

    def _build(self) -> Plan:
        world, length = self._world, len(self._dataset)
        order, batching = lay_out(self._source, length, world)
        if not batching.steps_after(0):
            raise ConfigError(
                f"Dropping the last batch leaves nothing: there are {length} sample(s) here and a "
                f"step takes {batching.global_size}. Keep the last batch, or use a smaller one."
            )
        self._length = length
        return Plan(order, batching, world.split)

    def _for_other_ranks(self, old: Plan) -> Plan:
        new = self._build()
        if self._used and _steps_of(new) != _steps_of(old):
            raise ConfigError(
                f"This loader was used with world size {old.split.world_size}, and there are now "
                f"{new.split.world_size} ranks, which changes its steps. Build it after "
                "init_process_group, or pass global_batch_size."
            )
        return new.resume(old.origin)

    def _announce(self, plan: Plan) -> None:
        self._agreement.announce(self._world.ranks, identity(plan))


def _steps_of(plan: Plan) -> tuple[object, ...]:
    return plan.order.source, plan.batching.name, plan.batching.samples, plan.batching.global_size
