"""The datasets that a loader tells their epoch, and what they remember of that."""

import reprlib
import sys
from typing import Any

import numpy as np

from evenfeed.errors import warn
from evenfeed.fetch import wrappers
from evenfeed.fetch.seeding import run_with_seeds
from evenfeed.plan.seeds import Label, derive_key

# A dataset keeps these among its attributes, so that all its loaders and copies have them.
_EPOCH = "_evenfeed_epoch"
_CHANGES = "_evenfeed_epoch_changes"
_ORDERS = "_evenfeed_epoch_orders"
# Datasets that take no new attributes share this record, which tells only that one has changed.
_shared_record: dict[str, Any] = {}

_ITEMS_TO_COMPARE = 16


class Followers:
    """Several loaders may share these datasets, or datasets inside them."""

    def __init__(self, datasets: list[Any]) -> None:
        self._families = [_with_inner(dataset) for dataset in datasets]
        self._members = [member for family in self._families for member in family]

    def __bool__(self) -> bool:
        return bool(self._families)

    @property
    def are_new(self) -> bool:
        """Whether one has had no call from any loader, as when it has been opened again."""
        return not all(_CHANGES in _record(family[0]) for family in self._families)

    def count_changes(self) -> int:
        return sum(_record(member).get(_CHANGES, 0) for member in self._members)

    def set_epoch(self, epoch: int, seed: int) -> None:
        # Another loader may have brought a dataset here, and a second call could change it.
        families = [
            family
            for family in self._families
            if any(_record(member).get(_EPOCH) != epoch for member in family)
        ]
        outermost = [family[0] for family in families]
        members = [member for family in families for member in family]
        orders = [_orders(member) for member in members]
        is_first = self.are_new
        # A dataset that rearranges itself must do so alike in every worker and rank.
        purpose = seed, epoch, Label.SET_EPOCH
        run_with_seeds(lambda: wrappers.set_epoch(outermost, epoch), *purpose, is_first=is_first)
        for member, before in zip(members, orders, strict=True):
            _note_change(member, epoch)
            _check_order(member, epoch, before)

    def forget_epoch(self) -> None:
        """The datasets have loaded a state, which may have put them in any epoch."""
        for member in self._members:
            _note_change(member, None)
            _record(member).pop(_ORDERS, None)


def _with_inner(dataset: Any) -> list[Any]:
    """The dataset, and those among its attributes to which it may pass `set_epoch` on."""
    family = [dataset]
    for member in family:
        values = [*getattr(member, "__dict__", {}).values()]
        for value in values:
            values += wrappers.parts_of(value)
            if hasattr(type(value), "set_epoch") and all(value is not each for each in family):
                family.append(value)
    return family


def _record(dataset: Any) -> dict[str, Any]:
    return getattr(dataset, "__dict__", _shared_record)


def _note_change(dataset: Any, epoch: int | None) -> None:
    record = _record(dataset)
    record[_CHANGES] = record.get(_CHANGES, 0) + 1
    if record is not _shared_record:
        record[_EPOCH] = epoch


def _orders(dataset: Any) -> dict[tuple[str, int], int]:
    """A hash of how each of the dataset's lists and arrays begins, by its name and length."""
    arrays = (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray))
    return {
        (name, len(value)): derive_key(*map(reprlib.repr, value[:_ITEMS_TO_COMPARE]))
        for name, value in _record(dataset).items()
        if isinstance(value, list) or (isinstance(value, arrays) and value.ndim == 1)
        if not name.startswith("_evenfeed")
    }


def _check_order(dataset: Any, epoch: int, before: dict[tuple[str, int], int]) -> None:
    """Warn if the dataset has been in this epoch before, and in another order."""
    changed = dict(_orders(dataset).items() - before.items())
    if not changed:
        return
    record = _record(dataset)
    # A shallow copy of the dataset shares the dict, so that is replaced rather than edited.
    record[_ORDERS] = {epoch: changed} | record.get(_ORDERS, {})
    first = record[_ORDERS][epoch]
    for (name, length), order in changed.items():
        if first.get((name, length), order) != order:
            warn(
                f"{type(dataset).__name__}.set_epoch({epoch}) has put `{name}` in another order "
                "than the first time, so samples are lost and repeated if that epoch was under "
                "way or other ranks read it. Have set_epoch start from the original order, or "
                "read the dataset only through worker processes, which get fresh copies."
            )
