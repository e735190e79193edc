"""Works on all files of a source at once, with a progress bar, and names all that are damaged."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import numpy as np

from evenfeed.engine.resources import cores_of_rank
from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.store import File
from evenfeed.util.progress import QUIET_SECONDS, Bar

T = TypeVar("T")

_REMOTE_THREADS = 16
_FAULTS_SHOWN = 10


def count_threads(*, is_local: bool) -> int:
    """Work on a disk needs a core, while that on a remote store mostly waits."""
    return cores_of_rank() if is_local else _REMOTE_THREADS


def for_each_file(
    action: str, files: list[File], work: Callable[[int, Callable[[int], None]], T]
) -> list[T]:
    """`work` gets a file's number, and a function that it may tell how many bytes it has read."""
    bytes_done = np.zeros(len(files), np.int64)
    has_stopped = threading.Event()
    results: dict[int, T] = {}
    faults: dict[int, str] = {}

    def report(number: int, count: int) -> None:
        if has_stopped.is_set():
            raise FileError(f"{action} was stopped.")
        bytes_done[number] = count

    # Ranks that start together take the files in different orders, and so share the work.
    waiting = iter(random.Random().sample(range(len(files)), len(files)))

    def take_files() -> None:
        for number in waiting:
            report(number, 0)
            try:
                results[number] = work(number, partial(report, number))
            except DamagedError as error:
                faults[number] = str(error)
            bytes_done[number] = files[number].size

    is_local = all(file.store.is_local for file in files)
    count = count_threads(is_local=is_local)
    title = f"{action} {len(files):,} file(s)"
    total = sum(file.size for file in files)
    bar = Bar(title, total, unit="B", unit_scale=True, delay=QUIET_SECONDS)
    with bar, ThreadPoolExecutor(count) as threads:
        try:
            running = {threads.submit(take_files) for _ in files[:count]}
            while running:
                done, running = wait(running, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                bar.update(int(bytes_done.sum()) - bar.n)
        finally:
            has_stopped.set()
    if faults:
        raise DamagedError(_name_all(files, faults))
    return [results[number] for number in range(len(files))]


def _name_all(files: list[File], faults: dict[int, str]) -> str:
    numbers = sorted(faults)
    lines = [faults[number] for number in numbers[:_FAULTS_SHOWN]]
    if len(numbers) > 1:
        lines.insert(0, f"{len(numbers):,} of the {len(files):,} files are damaged.")
    if others := numbers[_FAULTS_SHOWN:]:
        lines.append(f"The others are {', '.join(format(files[number]) for number in others)}.")
    return "\n".join(lines)
