"""The memory and CPU time that a process and its workers use."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import psutil


def total_pss_mib(pid: int | None = None) -> float:
    """PSS divides a shared page among its users, so it adds up over a process and its workers.

    In a fork, pass the parent's `pid`: else each new fork would seem to add a share of its pages.
    """
    root, total = psutil.Process(pid), 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def seconds_and_peak(work: Callable[[], object]) -> tuple[float, int]:
    """The time that `work` takes, and the bytes by which resident memory grows at most."""
    # Writing 5 resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    start = perf_counter()
    work()
    return perf_counter() - start, _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024
