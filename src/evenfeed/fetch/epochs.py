"""Decides who calls a dataset's `set_epoch`, and gives all its copies the same sequence of calls.

A `set_epoch` may build on the calls before it, as one that shuffles a list in place does. Copies
that had different calls would then disagree on which sample an id names.
"""

import copy
from typing import Any

from evenfeed.errors import warn
from evenfeed.fetch.followers import Followers, with_inner
from evenfeed.fetch.snapshots import Snapshot, epoch_attribute, snapshot


class EpochSetter:
    """Says for each pass whether the loader calls `set_epoch` on these datasets, or the script."""

    def __init__(self, datasets: list[Any], calls_set_epoch: bool | None) -> None:
        self._datasets = datasets
        self._choice = calls_set_epoch
        self._was_loader = True
        # These are the notes of a state that was loaded since the last pass.
        self._loaded: dict[str, Any] | None = None
        # The loader made the calls in the run that was resumed, and so goes on making them.
        self._goes_on = False
        # These tell, until that is known, whether the script calls it.
        self._first_epoch: int | None = None
        self._as_given = self._snapshots() if calls_set_epoch is None else []

    def is_loader(self, epoch: int, *, by_default: bool) -> bool:
        if self._choice is not None:
            return self._choice
        if self._loaded is not None:
            self._goes_on = bool(self._datasets) and not self._is_set_by_script(self._loaded)
            self._loaded = None
        self._was_loader = by_default or self._goes_on
        if not self._was_loader:
            self._warn_if_nobody_calls(epoch)
        return self._was_loader

    def notes(self) -> dict[str, Any]:
        is_scripts = self._datasets and not self._was_loader
        return {"script_sets_epoch": True} if is_scripts else {}

    def restore(self, notes: dict[str, Any]) -> None:
        """`steps(epochs - loader.epoch)` may now be a pass of one epoch, which must not matter."""
        self._loaded = notes
        self._was_loader = "script_sets_epoch" not in notes
        if "dataset" in notes and self._choice is None:
            self._as_given = self._snapshots()

    def _is_set_by_script(self, notes: dict[str, Any]) -> bool:
        if "script_sets_epoch" in notes:
            return True
        if not Followers(self._datasets).are_new:
            return False
        # A state from before any pass, or of version 0.2.0, may not say so.
        shows_epoch = "dataset" not in notes and any(map(epoch_attribute, self._datasets))
        return shows_epoch or self._snapshots() != self._as_given

    def _warn_if_nobody_calls(self, epoch: int) -> None:
        if self._first_epoch is None:
            self._first_epoch = epoch
        if not self._as_given or epoch == self._first_epoch:
            return
        is_untouched = self._snapshots() == self._as_given
        self._as_given = []
        if is_untouched:
            warn(
                f"The {type(self._datasets[0]).__name__} has a set_epoch, which nobody seems to "
                "have called for this second epoch. Call it before each pass, or pass "
                "calls_set_epoch=True to have the loader do so. False silences this."
            )

    def _snapshots(self) -> list[Snapshot]:
        return [snapshot(member) for dataset in self._datasets for member in with_inner(dataset)]


class DatasetEpochs:
    """The calls that bring a loader's dataset to the current epoch.

    A worker process gets a copy of this together with the dataset, and makes the calls that are
    left. The trainer's own dataset gets calls only if the trainer or its threads read it.
    """

    def __init__(self) -> None:
        self._calls: list[int] = []
        # This process's dataset has had that many of the calls.
        self._made = 0
        self._changes_seen = 0
        # What is known of the datasets lasts only while some loader holds them.
        self._followers = Followers([])

    @property
    def are_told(self) -> bool:
        """Whether the dataset has turned out to have a `set_epoch` for the loader to call."""
        return bool(self._calls)

    def copy(self) -> "DatasetEpochs":
        return copy.copy(self)

    def enter(self, epoch: int, *, copies_last: bool) -> bool:
        """Returns whether running workers can come here by themselves, by counting on.

        Without `copies_last`, each epoch has new worker processes.
        """
        # This is called for every batch, and nearly all are in the epoch of the one before.
        if self._calls[-1:] == [epoch]:
            return True
        can_count_on = self._calls[-1:] == [epoch - 1]
        self._calls = [*self._calls_before(epoch, copies_last), epoch]
        return can_count_on

    def _calls_before(self, epoch: int, copies_last: bool) -> list[int]:
        calls = self._calls
        if calls[-1:] == [epoch]:
            return calls[:-1]
        # The calls that this process's dataset has had cannot be undone.
        if self._made or (copies_last and calls[-1:] == [epoch - 1]):
            return calls
        # New workers copy a dataset that has had no call, so they can repeat an epoch exactly.
        return calls[: calls.index(epoch)] if copies_last and epoch in calls else []

    def were_moved(self, followers: Followers) -> bool:
        """Whether another loader has set their epoch since this one did."""
        return followers.count_changes() != self._changes_seen

    def take_due(self, followers: Followers, epoch: int) -> list[int]:
        """The calls that bring this process's datasets to `epoch`. The caller must `tell` each."""
        self._calls = [*self._calls, *range(self._calls[-1] + 1, epoch + 1)]
        if followers.are_new:
            self._made = 0
        elif self._made == len(self._calls) and self.were_moved(followers):
            self._made -= 1
        return self._calls[self._made :]

    def tell(self, followers: Followers, epoch: int, seed: int, *, must_repeat: bool) -> None:
        self._followers = followers
        followers.set_epoch(epoch, seed, must_repeat=must_repeat)
        self._made += 1
        self._changes_seen = followers.count_changes()

    def save(self, epoch: int, *, copies_last: bool) -> list[list[int]]:
        """For a state in `epoch`: the earlier calls, as the starts and stops of ranges."""
        # A state may be asked for a batch of the epoch before the current one.
        has_moved_on = self._calls[-2:] == [epoch, epoch + 1]
        earlier = self._calls[:-2] if has_moved_on else self._calls_before(epoch, copies_last)
        ranges: list[list[int]] = []
        for each in earlier:
            if ranges and ranges[-1][1] == each:
                ranges[-1][1] += 1
            else:
                ranges.append([each, each + 1])
        return ranges

    def restore(self, ranges: list[list[int]], epoch: int) -> None:
        calls = [*(each for start, stop in ranges for each in range(start, stop)), epoch]
        if not ranges and not self._made:
            # The dataset may have no `set_epoch`. If it has, `enter` adds the one call.
            self._calls = []
        elif self._calls[: self._made] == calls[: self._made]:
            self._calls = calls
        # Otherwise this process's dataset has gone another way, and can only be told the epoch.
