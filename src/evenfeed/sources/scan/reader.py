"""Reads the rows of a scan by their ids."""

from collections import defaultdict
from typing import Any

from evenfeed.engine.progress import Costs, Progress
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.reader import Reader
from evenfeed.fetch.seeding import Reseed
from evenfeed.sources.scan.order import ScanOrder
from evenfeed.sources.scan.walk import Lane, Walk
from evenfeed.util.arrays import Ids
from evenfeed.util.recent import Recent


class ScanReader(Reader):
    def __init__(self, dataset: Any, order: ScanOrder, backend: Backend) -> None:
        # The base class needs something that can be indexed, which a scan cannot.
        super().__init__(range(0), backend)
        self.dataset = dataset
        self._order = order
        self._lanes: Recent[Lane] = Recent(order.lanes + 1)
        order.prepare()

    def read(
        self,
        ids: Ids,
        progress: Progress,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        return [walk.row(row) for walk, row in self._walk_to(ids, progress)]

    def origins_of(self, ids: Ids) -> dict[int, list[tuple[str, int]]]:
        found = [walk.origins(row) for walk, row in self._walk_to(ids, Progress(Costs()))]
        return dict(zip(ids.tolist(), found, strict=True))

    def _walk_to(self, ids: Ids, progress: Progress) -> list[tuple[Walk, int]]:
        """Return for each id a walk that has its row, and that row's number in its lane."""
        places = [divmod(index, self._order.lanes) for index in self._indices(ids).tolist()]
        ids_by_row: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for id, (row, lane) in zip(ids.tolist(), places, strict=True):
            ids_by_row[lane][row] = id
        walks = {lane: self._begin(lane, rows) for lane, rows in ids_by_row.items()}
        _finish(list(walks.values()), progress)
        return [(walks[lane], row) for row, lane in places]

    def _begin(self, number: int, ids_by_row: dict[int, int]) -> Walk:
        lane = self._lanes.recall(number, lambda: Lane(self._order, number))
        first = min(ids_by_row)
        return Walk(lane, range(first, max(ids_by_row) + 1), ids_by_row[first], self.trail)


def _finish(walks: list[Walk], progress: Progress) -> None:
    """A worker that needs a chunk which another is making makes some other one meanwhile."""
    while walks := [walk for walk in walks if not walk.go_on(progress)]:
        if not any(walk.make_ahead() for walk in walks):
            walks[0].wait()
