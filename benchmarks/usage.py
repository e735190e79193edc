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


def own_and_mapped_mib() -> tuple[float, float]:
    """The total PSS in two parts. The system can take back the pages of files at any time."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    text = "".join(Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in family)
    own, mapped = (re.findall(rf"Pss_{kind}:\s*(\d+)", text) for kind in ("(?:Anon|Shmem)", "File"))
    return sum(map(int, own)) / 1024, sum(map(int, mapped)) / 1024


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
