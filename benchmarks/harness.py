"""What the benchmarks share: a fresh process for each measurement, and tables."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")


def isolated(measure: Callable[..., T], *arguments: object) -> T:
    """Measure in a process of its own, so that no loader inherits another's heap or workers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()


def in_new_interpreter(module: str, *arguments: object) -> Any:
    """For memory: a fork's pages would be shared with this process, and count only in part."""
    command = [sys.executable, "-m", module, json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def spread(ratios: Sequence[float]) -> str:
    return f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
