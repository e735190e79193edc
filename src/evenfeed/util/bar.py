"""A progress bar on standard error, for work that comes before the first batch."""

import sys
import time

_WIDTH = 30
# Work that ends sooner than this is not worth a bar.
_QUIET_SECONDS = 0.5


def show_progress(title: str, done: int, total: int, before: int | None = None) -> None:
    """Draw the bar, if it has moved by one percent since `before`, which is `done - 1` if None."""
    before = done - 1 if before is None else before
    if done == total or done * 100 // total > before * 100 // total:
        bar = "#" * (_WIDTH * done // total)
        end = "\n" if done == total else ""
        print(f"\r{title} [{bar:{_WIDTH}}] {done / total:4.0%}", end=end, file=sys.stderr)


class Bar:
    """For work that may turn out to be quick. It appears only once that has gone on a while."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = max(total, 1)
        self._began = time.monotonic()
        self._shown = -self._total

    def show(self, done: int) -> None:
        done = min(done, self._total)
        if done != self._shown and time.monotonic() - self._began > _QUIET_SECONDS:
            show_progress(self._title, done, self._total, self._shown)
            self._shown = done
