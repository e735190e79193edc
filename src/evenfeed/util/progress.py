"""The progress bar for work that comes before the first batch."""

import threading
import weakref
from typing import Any, ClassVar

from tqdm import tqdm

# Work that ends sooner than this is not worth a bar.
QUIET_SECONDS = 0.5


class Bar(tqdm):  # type: ignore[misc]
    """A tqdm that leaves nothing behind in a process that goes on to start workers."""

    # This turns off a thread that would live on after the bar.
    monitor_interval = 0
    # tqdm's own lock fixes multiprocessing's start method, and a killed worker could leave it held.
    _lock = threading.RLock()
    _instances: ClassVar[weakref.WeakSet[tqdm]] = weakref.WeakSet()

    def __init__(self, desc: str, total: int, **options: Any) -> None:
        # Drawing once for each percent keeps a job's log short.
        super().__init__(desc=desc, total=total, miniters=total // 100, **options)
