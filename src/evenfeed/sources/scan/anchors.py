"""Anchors, which are the index that a scan learns as it reads, and how they travel with a batch.

A lane is a sequence of **units**, which are rows or tokens. It is made a **chunk** at a time, and
only reading tells how many units a chunk has. An anchor says at which unit one begins. Any earlier
anchor gives the right rows, by reading on from it, and a late one makes that quick.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# This names a scan's order, and one of its lanes.
LaneName = tuple[str, int]
# A state may be of a step that a rank has gone past, so none of a lane's last anchors is dropped.
_ALL_KEPT = 4


class Place(NamedTuple):
    """Where a chunk begins in a lane's files. Each field counts turns, in the lane's own order."""

    lap: int = 0
    portion: int = 0
    block: int = 0
    row: int = 0


class Anchor(NamedTuple):
    """The default is where a lane begins."""

    start: int = 0
    place: Place = Place()
    # This is the chunk's checksum, by which other data or another tokenizer shows.
    check: int | None = None
    # This is about how many times the lane's bytes have been read before the chunk.
    laps: float = 0.0

    @classmethod
    def from_json(cls, values: list[Any]) -> "Anchor":
        start, place, check, laps = values
        return cls(start, Place(*place), check, laps)


BEGINNING = Anchor()


def latest_before(unit: int, anchors: Iterable[Anchor]) -> Anchor:
    """One at the unit itself will not do: an empty chunk before it may have faults to report."""
    latest = BEGINNING
    for anchor in anchors:
        # Even at the first unit, an anchor that was found is better, since it has a checksum.
        if anchor.start < unit and (anchor.start > latest.start or latest == BEGINNING):
            latest = anchor
    return latest


def followed_by(history: list[Anchor], newest: Anchor) -> list[Anchor]:
    """Return a lane's anchors, newest first. The older ones are kept ever further apart."""
    earlier = [anchor for anchor in history if anchor.start < newest.start]
    kept = [newest, *earlier[:_ALL_KEPT]]
    earlier = earlier[_ALL_KEPT:]
    for anchor, before_it in zip(earlier, earlier[1:], strict=False):  # noqa: RUF007
        if newest.start - before_it.start > 2 * (newest.start - kept[-1].start):
            kept.append(anchor)
    return kept + earlier[-1:]


@dataclass
class Trail:
    """Goes to a worker with a job, and comes back with the batch."""

    skips: bool
    # The trainer gives the best anchors that it knows, and the worker finds those of its last rows.
    given: dict[LaneName, Anchor]
    found: dict[LaneName, Anchor] = field(default_factory=dict)
    # These are of the chunks that begin within the batch's rows. Faults are by their place.
    documents: int = 0
    faults: dict[str, str] = field(default_factory=dict)
