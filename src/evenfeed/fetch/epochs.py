"""Gives every copy of a dataset the same sequence of `set_epoch` calls.

A `set_epoch` may build on the calls before it, as one that shuffles a list in place does. Copies
that had different calls would then disagree on which sample an id names.
"""

from evenfeed.fetch.followers import Followers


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

    @property
    def are_told(self) -> bool:
        """Whether the dataset has turned out to have a `set_epoch` for the loader to call."""
        return bool(self._calls)

    def copy(self) -> "DatasetEpochs":
        epochs = DatasetEpochs()
        vars(epochs).update(vars(self), _calls=list(self._calls))
        return epochs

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
        self._calls.extend(range(self._calls[-1] + 1, epoch + 1))
        if followers.are_new:
            self._made = 0
        elif self._made == len(self._calls) and self.were_moved(followers):
            self._made -= 1
        return self._calls[self._made :]

    def tell(self, followers: Followers, epoch: int, seed: int) -> None:
        followers.set_epoch(epoch, seed)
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
