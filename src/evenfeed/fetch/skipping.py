"""`on_error`: samples that fail give way to others or to filler, unless there are too many."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import SampleError
from evenfeed.util.arrays import Ids

MOST_SUBSTITUTES_TRIED = 1000
_SHORTEST_WINDOW = 1000
# A share is judged only from this many failures on, because fewer could be chance.
_FEWEST_FAILURES = 32

_log = logging.getLogger("evenfeed")


class Skipped(NamedTuple):
    """A batch's rows after its failures, and each error by id."""

    ids: Ids
    draws: Ids
    real: int
    errors: dict[int, str]
    gaps: tuple[int, ...] = ()  # The rows of the samples that failed, if filler is to take them.
    replaced: int = 0  # This many of the real rows hold a replacement.

    def with_filler(self, count: int) -> tuple["Skipped", Ids]:
        """`count` rows, and the place of each in a list of the good rows and then the filler."""
        others = [row for row in range(count) if row not in self.gaps]
        places = np.argsort([*others[: self.real], *self.gaps, *others[self.real :]])
        ids = np.resize(self.ids, count)[places]
        draws = np.resize(self.draws, count)[places]
        return self._replace(ids=ids, draws=draws), places


def first_line(error: SampleError) -> str:
    return str(error).partition("\n")[0]


def try_each(
    rows: Iterable[tuple[int, int]],
    substitutes: Iterable[tuple[int, int]],
    read: Callable[[Ids, Ids], Any],
    replacements: Callable[[int, int], Iterable[int]] | None = None,
) -> tuple[Skipped, list[Any]]:
    """Read (id, draw) pairs one at a time. If all fail, read substitutes until one does not.

    A row that fails first tries its `replacements`. Returns the rows that worked, and what `read`
    gave for each.
    """
    good: list[tuple[int, int, Any]] = []
    errors: list[tuple[int, SampleError]] = []

    def works(id: int, draw: int) -> bool:
        try:
            good.append((id, draw, read(np.array([id]), np.array([draw]))))
        except SampleError as error:
            errors.append((id, error))
            return False
        return True

    gaps = []
    replaced = 0
    # A replacement that fails is not listed here. It counts when its own turn comes.
    skipped = {}
    for row, (id, draw) in enumerate(rows):
        if works(id, draw):
            continue
        skipped[id] = first_line(errors[-1][1])
        if replacements is None:
            gaps.append(row)
        # The row keeps its draw, so that the replacement is not augmented as in its own turn.
        elif any(works(other, draw) for other in replacements(id, draw)):
            replaced += 1
        else:
            gaps.append(row)
            skipped[id] += " (No sample was left to replace it, so its row is filler.)"
    real = len(good)
    for id, draw in itertools.islice(substitutes, MOST_SUBSTITUTES_TRIED):
        if good or (id not in skipped and works(id, draw)):
            break
    if not good:
        raise none_to_fill_with([error for _, error in errors], tuple(skipped))
    ids, draws, samples = zip(*good, strict=True)
    worked = Skipped(np.array(ids), np.array(draws), real, skipped, tuple(gaps), replaced)
    return worked, list(samples)


def none_to_fill_with(errors: list[SampleError], ids: tuple[int, ...] = ()) -> SampleError:
    error = SampleError(
        f"All {len(errors)} samples that were tried failed, so there is none to make filler "
        f"of, and the data is probably out of reach. {first_line(errors[0])}",
        ids,
    )
    error.__cause__ = errors[0].__cause__
    return error


class SkipLimit:
    """Runs in the trainer. It lists the samples that were skipped, and stops a run at too many."""

    def __init__(self, most: float, errors: dict[int | str, str]) -> None:
        """An integer `most` counts distinct samples. A float is a share of the latest ones."""
        self._most = most
        self._errors = errors
        self._window = max(_SHORTEST_WINDOW, _FEWEST_FAILURES / (most or 1))
        self._seen = 0
        # For each recent batch with failures, these are the samples seen before it and its count.
        self._recent: deque[tuple[int, int]] = deque()

    def note(self, good: int, skipped: Mapping[Any, str]) -> None:
        """Count a batch that is about to be handed out. A scan's faults are known by place."""
        seen = self._seen + good + len(skipped)
        if skipped:
            new = {id: error for id, error in skipped.items() if id not in self._errors}
            if excess := self._excess(seen, len(skipped), len(new)):
                raise SampleError(
                    f"{excess}, more than max_skipped={self._most} allows. Fix the data or raise "
                    f"that limit; loader.stats().skipped has earlier errors. The loader stays at "
                    f"this batch. The latest: {next(iter(skipped.values()))}",
                    tuple(id for id in skipped if isinstance(id, int)),
                )
            for error in new.values():
                _log.warning("Skipped: %s", error)
            self._errors.update(new)
            self._recent.append((self._seen, len(skipped)))
        self._seen = seen

    def forget_ids(self) -> None:
        """A stream's ids name other samples in each epoch."""
        self._errors.clear()

    def _excess(self, seen: int, failed: int, new: int) -> str | None:
        start = min(max(int(seen - self._window), 0), self._seen)
        while self._recent and self._recent[0][0] < start:
            self._recent.popleft()
        if isinstance(self._most, int):
            count = len(self._errors) + new
            return f"{count:,} sample(s) have failed" if count > self._most else None
        failed += sum(count for _, count in self._recent)
        if failed >= _FEWEST_FAILURES and failed > self._most * (seen - start):
            return f"{failed:,} of this rank's last {seen - start:,} samples have failed"
        return None
