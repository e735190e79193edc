"""What a state keeps of a mixture, and how that of version 0.2.0 is brought up to date."""

import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.turns import Stage, Weights

Name = str | int
# These are the first place of each stage and its weights.
Stages = tuple[tuple[int, Weights], ...]


class Record(NamedTuple):
    """One source. Its weight, its count and what it is owed are those of the stage's start."""

    name: Name
    identity: str
    samples: int
    weight: float = 0.0
    drawn: int = 0
    owed: float = 0.0
    contents: str = ""
    inner: Any = None  # This is what its own order has saved, if it is a mixture too.


class Saved(NamedTuple):
    total: int  # This counts the samples that have been drawn since the start of training.
    in_stage: int
    records: list[Record]
    # If earlier places must stay as they were, these are their stages: how long ago each began,
    # and its records.
    earlier: list[tuple[int, list[Record]]] | None = None

    def as_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def records_now(self) -> list[Record]:
        """The records as they are at the saved place."""
        weights = tuple(record.weight for record in self.records)
        counts = tuple(record.drawn for record in self.records)
        owed = tuple(record.owed for record in self.records)
        now = Stage(0, weights, counts, owed).followed_by(self.in_stage, weights)
        return [
            record._replace(drawn=count, owed=debt)
            for record, count, debt in zip(self.records, now.counts, now.owed, strict=True)
        ]


def read_saved(fields: dict[str, Any]) -> Saved:
    total = fields["total"]
    in_stage = fields["in_stage"]
    if "sources" in fields:
        return _from_release(Saved(total, in_stage, [Record(*each) for each in fields["sources"]]))
    saved = Saved(total, in_stage, [Record(*each) for each in fields["records"]])
    if "earlier" not in fields:
        return saved
    earlier = [(ago, [Record(*each) for each in records]) for ago, records in fields["earlier"]]
    return saved._replace(earlier=earlier)


def with_known_sources(settled: dict[str, Any], fields: dict[str, Any] | None) -> dict[str, Any]:
    """A state settles nothing for a source that has the usual lanes, and these must stay too."""
    if fields is None:
        return settled
    sources = dict(settled.get("sources", {}))
    for record in read_saved(fields).records:
        name = str(record.name)
        sources[name] = with_known_sources(sources.get(name, {}), record.inner)
    return {**settled, "sources": sources}


def inner_as_released(sources: list[Record], stages: Stages, place: int) -> Saved:
    """Version 0.2.0 kept nothing of an inner mixture, which followed its stages alone."""
    begun = [stage for stage in stages if stage[0] <= place]
    counts = np.zeros(len(sources), np.int64)
    for (start, weights), (stop, _) in itertools.pairwise(begun):
        counts += _deal_as_released(weights, stop - start)
    start, weights = begun[-1]
    records = [
        source._replace(weight=weight, drawn=count)
        for source, weight, count in zip(sources, weights, counts.tolist(), strict=True)
    ]
    return _from_release(Saved(place, place - start, records))


def _from_release(saved: Saved) -> Saved:
    """The sources then took turns by another rule, so a new stage begins at their counts."""
    dealt = _deal_as_released([record.weight for record in saved.records], saved.in_stage)
    pairs = zip(saved.records, dealt, strict=True)
    records = [record._replace(drawn=record.drawn + more) for record, more in pairs]
    # Where the rules agree, the stage goes on, and its earlier updates can still be sought.
    if [record.drawn for record in records] == [record.drawn for record in saved.records_now()]:
        return saved
    return Saved(saved.total, 0, records)


def _deal_as_released(weights: Sequence[float], count: int) -> list[int]:
    """How many of a stage's first `count` draws each source got.

    Draw j of a source came at the time (j + 0.5) / weight, and the earlier source won a tie.
    """
    # The nth draw came within this margin of the time n.
    margin = len(weights)
    dealt = [int(max((count - margin) * weight - 1, 0)) for weight in weights]
    coming = [((dealt[source] + 0.5) / w, source) for source, w in enumerate(weights) if w]
    heapq.heapify(coming)
    for _ in range(count - sum(dealt)):
        _, source = coming[0]
        dealt[source] += 1
        heapq.heapreplace(coming, ((dealt[source] + 0.5) / weights[source], source))
    return dealt
