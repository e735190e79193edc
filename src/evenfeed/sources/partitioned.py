"""A dataset too big to open on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.reader import Reader


class Partitioned:
    """A dataset in groups, such as episodes or files, of which each rank opens about its share.

    Sample ids number the groups end to end. The steps are the same on any number of ranks.

    Args:
        open_groups: Given ascending group numbers, returns a dataset of those groups' samples,
            end to end. It is called once a rank, before any worker starts.
        group_sizes: How many samples each group has.
    """

    # No __getitem__, so that a loader which would need all of it fails instead.
    _if_wrapped = "To select samples, do so inside open_groups, or with episodes= and drop_n_*."

    def __init__(self, open_groups: Callable[[list[int]], Any], group_sizes: Sequence[int]) -> None:
        if not callable(open_groups):
            raise ConfigError(
                f"open_groups must be a function of group numbers, not {open_groups!r}."
            )
        self._open_groups = open_groups
        self.group_sizes = options.counts("group_sizes", group_sizes)
        self._length = int(self.group_sizes.sum())
        self._opened: tuple[list[int], Any] | None = None

    @property
    def groups(self) -> list[int]:
        """The groups that this process has open: none until its first batch."""
        return [] if self._opened is None else list(self._opened[0])

    def __len__(self) -> int:
        """The samples of all groups."""
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self):,} samples in {len(self.group_sizes):,} groups>"
        )

    def _read(self, groups: list[int], framework: Framework) -> Reader:
        if self._opened is not None and self._opened[0] == groups:
            return Reader(self._opened[1], framework)
        self._opened = None  # so that both are never in memory
        reader = Reader(self._open_groups(list(groups)), framework)
        promised = int(self.group_sizes[groups].sum())
        if len(reader) != promised:
            named = ", ".join(map(str, groups[:32])) + (", ..." if len(groups) > 32 else "")
            raise ConfigError(
                f"open_groups returned {len(reader)} samples for groups [{named}], but group_sizes "
                f"promises {promised}. Open them one at a time to find the size that is wrong."
            )
        self._opened = groups, reader.dataset
        return reader
