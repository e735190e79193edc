"""The cores and memory that this process really has, which in a container is not the machine's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from evenfeed.errors import WorkerError

_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)
# The first entry is for cgroups version 2, and the second for version 1.
_MEMORY_FILES = (
    ("", "memory.max", "memory.stat", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", "memory.stat", ("total_rss", "total_shmem")),
)
_BYTES_WORTH_CHECKING = 4 << 20


def cores_of_rank(root: Path = Path("/")) -> int:
    variable, ranks = _ranks_on_node()
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = os.sched_getaffinity(0)
        own = shared = len(cores)
        # A launcher that binds its ranks to cores has all of their cores itself.
        with contextlib.suppress(OSError):
            shared = len(cores | os.sched_getaffinity(_launcher(root, variable)))
    if variable.startswith("SLURM"):
        shared = max(shared, _count("SLURM_CPUS_ON_NODE"), _count("SLURM_CPUS_PER_TASK") * ranks)
    share = min([shared, *_cpu_quotas(root)]) / ranks
    return max(int(min(own, share)), 1)


def free_memory(root: Path = Path("/")) -> float:
    """In bytes, counting the cache that the system can give up; infinite if unknown."""
    free = _table(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    for controller, limit, stat, kinds in _MEMORY_FILES:
        for folder in _cgroups(root, controller):
            for most in _numbers(folder / limit):
                used = _table(folder / stat)
                free = min(free, most - sum(used.get(kind, 0) for kind in kinds))
    return max(free, 0)


def require_memory(nbytes: int) -> None:
    """Beyond what is free, the system would kill some process without a word."""
    if nbytes >= _BYTES_WORTH_CHECKING and nbytes > (free := free_memory()):
        raise WorkerError(
            f"A batch needs {nbytes:,} more bytes of memory, and {free:,.0f} are free. Use smaller "
            "batches, fewer workers or a lower prefetch_bytes, or give the job more memory."
        )


def _ranks_on_node() -> tuple[str, int]:
    """The variable that counts them, and their count."""
    return next(((name, _count(name)) for name in _RANKS_ON_NODE if _count(name)), ("", 1))


def _count(variable: str) -> int:
    # Slurm writes lists such as "4(x2),3".
    first = os.environ.get(variable, "").partition(",")[0].partition("(")[0]
    return int(first) if first.isdecimal() else 0


def _launcher(root: Path, variable: str) -> int:
    """The nearest ancestor that lacks `variable`. Those that have it are scripts around a rank."""
    pid = os.getppid()
    while variable and f"\0{variable}=" in "\0" + _read(root / f"proc/{pid}/environ"):
        # The parent's id is the second field after the program's name.
        fields = _read(root / f"proc/{pid}/stat").rpartition(")")[2].split()
        if len(fields) < 2 or fields[1] == "0":
            break
        pid = int(fields[1])
    return pid


def _cpu_quotas(root: Path) -> Iterator[float]:
    pairs = [_numbers(folder / "cpu.max") for folder in _cgroups(root, "")]
    for folder in _cgroups(root, "cpu"):
        pairs.append(_numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us"))
    return (pair[0] / pair[1] for pair in pairs if len(pair) == 2)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents)
            )


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean that there is no limit."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _table(path: Path) -> dict[str, float]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
