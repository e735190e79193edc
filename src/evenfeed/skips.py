"""Lists the samples that were skipped, and stops a run that skips too many."""

import logging
from collections import deque

from evenfeed.errors import SampleError

_SHORTEST_WINDOW = 1000  # samples
_FEWEST_JUDGED = 32  # failures; fewer could be chance

_log = logging.getLogger("evenfeed")


class Skips:
    def __init__(self, most: int | float, errors: dict[int, str]) -> None:
        """`most` is a count of distinct samples, or a share of the latest ones."""
        self._most, self._errors = most, errors
        self._window = max(_SHORTEST_WINDOW, _FEWEST_JUDGED / (most or 1))
        self._seen = 0
        self._recent: deque[tuple[int, int]] = deque()  # samples seen before a batch, its failures

    def note(self, good: int, skipped: dict[int, str]) -> None:
        """For each batch that is about to be handed out."""
        seen = self._seen + good + len(skipped)
        if skipped:
            new = {id: error for id, error in skipped.items() if id not in self._errors}
            if excess := self._excess(seen, len(skipped), len(new)):
                raise SampleError(
                    f"{excess}, more than max_skipped={self._most} allows. Mend the data or raise "
                    f"that limit; loader.stats().skipped has earlier errors. The loader stays at "
                    f"this batch. The latest: {next(iter(skipped.values()))}",
                    tuple(skipped),
                )
            for error in new.values():
                _log.warning("Skipped: %s", error)
            self._errors.update(new)
            self._recent.append((self._seen, len(skipped)))
        self._seen = seen

    def _excess(self, seen: int, failed: int, new: int) -> str | None:
        start = min(max(int(seen - self._window), 0), self._seen)
        while self._recent and self._recent[0][0] < start:
            self._recent.popleft()
        if isinstance(self._most, int):
            count = len(self._errors) + new
            return f"{count:,} sample(s) have failed" if count > self._most else None
        failed += sum(count for _, count in self._recent)
        if failed >= _FEWEST_JUDGED and failed > self._most * (seen - start):
            return f"{failed:,} of this rank's last {seen - start:,} samples have failed"
        return None
