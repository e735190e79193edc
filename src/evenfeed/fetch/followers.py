"""The datasets that a loader tells their epoch, and what is known of the calls they have had."""

import weakref
from typing import Any

from evenfeed.errors import StateError
from evenfeed.fetch import wrappers
from evenfeed.fetch.seeding import run_with_seeds
from evenfeed.fetch.snapshots import Snapshot, orders
from evenfeed.plan.seeds import Label


class Calls:
    """What the loaders of this process have told one dataset. The dataset holds none of it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.epoch: int | None = None
        self.count = 0
        # These are the lists that `set_epoch` rearranged, as it left them in each epoch.
        self.orders: dict[int, Snapshot] = {}
        _known[id(dataset)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the dataset has had the same calls."""
        self.__dict__.update(state)
        _known[id(self.dataset)] = self


# An entry keeps its dataset alive, so no other object can take over that id.
_known: weakref.WeakValueDictionary[int, Calls] = weakref.WeakValueDictionary()


class Followers:
    """Several loaders may share these datasets, or datasets inside them."""

    def __init__(self, datasets: list[Any]) -> None:
        self._families = [list(map(_calls_to, with_inner(dataset))) for dataset in datasets]
        self._members = [member for family in self._families for member in family]

    def __bool__(self) -> bool:
        return bool(self._families)

    @property
    def are_new(self) -> bool:
        """Whether one has had no call from any loader, as when it has been opened again."""
        return not all(family[0].count for family in self._families)

    def count_changes(self) -> int:
        return sum(member.count for member in self._members)

    def set_epoch(self, epoch: int, seed: int, *, must_repeat: bool) -> None:
        """If `must_repeat`, some of this epoch has been read already, or other ranks read it."""
        # Another loader may have brought a dataset here, and a second call could change it.
        families = [
            family for family in self._families if any(each.epoch != epoch for each in family)
        ]
        members = [member for family in families for member in family]
        before = [orders(member.dataset) for member in members]

        def call() -> None:
            for outermost, *_ in families:
                outermost.dataset.set_epoch(epoch)

        # A dataset that rearranges itself must do so alike in every worker and rank.
        run_with_seeds(call, seed, epoch, Label.SET_EPOCH, is_first=self.are_new)
        for member, old in zip(members, before, strict=True):
            member.count += 1
            member.epoch = epoch
            changed = {n: new for n, new in orders(member.dataset).items() if new != old.get(n)}
            first = member.orders.setdefault(epoch, changed) if changed else {}
            others = [name for name in changed if first.get(name, changed[name]) != changed[name]]
            if others and must_repeat:
                member.epoch = None
                raise _rearranged(member.dataset, epoch, others[0])

    def forget_epoch(self) -> None:
        """The datasets may be in any epoch, since a state or the script has moved them."""
        for member in self._members:
            member.count += bool(member.count)
            member.epoch = None
            member.orders = {}


def with_inner(dataset: Any) -> list[Any]:
    """Return the dataset, and those among its attributes to which it may pass `set_epoch` on."""
    family = [dataset]
    for member in family:
        values = [*getattr(member, "__dict__", {}).values()]
        for value in values:
            values += wrappers.parts_of(value)
            if hasattr(type(value), "set_epoch") and all(value is not each for each in family):
                family.append(value)
    return family


def _calls_to(dataset: Any) -> Calls:
    return _known.get(id(dataset)) or Calls(dataset)


def _rearranged(dataset: Any, epoch: int, name: str) -> StateError:
    return StateError(
        f"{type(dataset).__name__}.set_epoch({epoch}) has put `{name}` in another order than the "
        "first time, so samples of that epoch would be lost and repeated. Have set_epoch start "
        "from the original order, or read the dataset only through worker processes, which get "
        "fresh copies. To call it yourself, pass calls_set_epoch=False."
    )
