"""Gives every copy of a dataset the same sequence of `set_epoch` calls.

A `set_epoch` may build on the calls before it, as one that shuffles a list in place does. Copies
that had different calls would then disagree on which sample an id names.
"""

import copy
from typing import Any

from evenfeed.fetch import wrappers
from evenfeed.fetch.seeding import run_with_seeds
from evenfeed.plan.seeds import Label

# A dataset keeps these two among its attributes, so that all its loaders and copies have them.
_EPOCH = "_evenfeed_epoch"
_CHANGES = "_evenfeed_epoch_changes"
# Datasets that take no new attributes share this record, which tells only that one has changed.
_shared_record: dict[str, Any] = {}


class DatasetEpochs:
    """The epochs that one loader has been in, and how many of them this process's dataset has had.

    A worker gets a copy together with the dataset, and makes the calls that are left.
    """

    def __init__(self) -> None:
        self._history: list[int] = []
        self._told = 0
        self._changes_seen = 0

    @property
    def are_told(self) -> bool:
        """Whether the dataset has turned out to have a `set_epoch` for the loader to call."""
        return bool(self._history)

    def copy(self) -> "DatasetEpochs":
        epochs = copy.copy(self)
        vars(epochs)["_history"] = list(self._history)
        return epochs

    def enter(self, epoch: int) -> bool:
        """Returns whether workers can come here by themselves, which they do by counting on."""
        last = self._history[-1] if self._history else None
        if epoch != last:
            self._history.append(epoch)
        return last in (epoch, epoch - 1)

    def count_on_to(self, epoch: int) -> None:
        self._history.extend(range(self._history[-1] + 1, epoch + 1))

    def were_moved(self, datasets: list[Any]) -> bool:
        """Whether another loader has set their epoch since this one did."""
        return _count_changes(datasets) != self._changes_seen

    def due(self, datasets: list[Any], *, with_current: bool) -> list[int]:
        """The calls that these datasets have not had. The caller must `tell` each."""
        if not all(_CHANGES in _record(dataset) for dataset in datasets):
            self._told = 0
        if not with_current:
            return self._history[self._told : -1]
        if self._told == len(self._history) and self.were_moved(datasets):
            self._told -= 1
        return self._history[self._told :]

    def tell(self, datasets: list[Any], epoch: int, seed: int) -> None:
        # Another loader may have brought a dataset here, and a second call could change it.
        elsewhere = [dataset for dataset in datasets if _record(dataset).get(_EPOCH) != epoch]
        # A dataset that rearranges itself must do so alike in every worker and rank.
        run_with_seeds(lambda: wrappers.set_epoch(elsewhere, epoch), seed, epoch, Label.SET_EPOCH)
        for dataset in elsewhere:
            _note_change(dataset, epoch)
        self._told += 1
        self._changes_seen = _count_changes(datasets)

    def before(self, epoch: int) -> list[list[int]]:
        """For a state in `epoch`: the earlier epochs, as the starts and stops of ranges."""
        history = self._history
        # A state may be asked for a batch of the epoch before the current one.
        for ending in ([epoch, epoch + 1], [epoch]):
            if history[-len(ending) :] == ending:
                history = history[: -len(ending)]
                break
        ranges: list[list[int]] = []
        for each in history:
            if ranges and ranges[-1][1] == each:
                ranges[-1][1] += 1
            else:
                ranges.append([each, each + 1])
        return ranges

    def restore(self, ranges: list[list[int]], epoch: int) -> None:
        history = [each for start, stop in ranges for each in range(start, stop)]
        if self._history[: self._told] == [*history, epoch]:
            history.append(epoch)
        elif self._history[: self._told] != history[: self._told]:
            self._told = 0
        self._history = history


def forget_epoch(dataset: Any) -> None:
    """The dataset has loaded a state, which may have put it in any epoch."""
    for follower in wrappers.epoch_followers(dataset):
        _note_change(follower, None)


def _record(dataset: Any) -> dict[str, Any]:
    return getattr(dataset, "__dict__", _shared_record)


def _note_change(dataset: Any, epoch: int | None) -> None:
    record = _record(dataset)
    record[_CHANGES] = record.get(_CHANGES, 0) + 1
    if record is not _shared_record:
        record[_EPOCH] = epoch


def _count_changes(datasets: list[Any]) -> int:
    return sum(_record(dataset).get(_CHANGES, 0) for dataset in datasets)
