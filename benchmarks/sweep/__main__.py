"""Runs the sweep, or the part of it that is named: python -m benchmarks.sweep --works Tar Mix"""

import argparse
import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", JAX_PLATFORMS="cpu")

import datasets
import psutil

from benchmarks.harness import isolated, print_header, print_row
from benchmarks.race import end_family
from benchmarks.sweep import inputs
from benchmarks.sweep.interfaces import INTERFACES, Program
from benchmarks.sweep.works import WORKS, Input, Work
from benchmarks.usage import total_pss_mib

SIZES = (3_000, 60_000)
WORKERS = (0, 2)
ROUNDS = 3
# Not every loader gives the last rows of an epoch.
_SHARE_READ = 0.9


class Cell(NamedTuple):
    first_batch: float  # seconds from building the source, with an empty cache
    rate: float  # rows a second, from then too
    trainer: float  # seconds of CPU a row
    workers: float


class Meter:
    """Counts the rows of batches, and reports once there are enough."""

    def __init__(self, rows: int, report: Any) -> None:
        self._wanted = _SHARE_READ * rows
        self._report = report
        self._rows = 0
        self._first_batch = 0.0
        self._start = perf_counter()

    def __call__(self, batch: dict[str, Any]) -> None:
        if not self._rows:
            self._first_batch = perf_counter() - self._start
        self._rows += len(next(iter(batch.values())))
        if self._rows < self._wanted:
            return
        rate = self._rows / (perf_counter() - self._start)
        trainer = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        workers = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        workers += sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))
        cpu = trainer / self._rows, workers / self._rows
        self._report.send(Cell(self._first_batch, rate, *cpu))
        # The parent ends this process together with its workers.
        signal.pause()


@contextlib.contextmanager
def measured(
    work: Work, data: Input, interface: str, workers: int, is_ours: bool
) -> Iterator[Cell]:
    """The loader and its workers live until the block ends."""
    shutil.rmtree(data.root / "cache", ignore_errors=True)
    context = multiprocessing.get_context("fork")
    results, report = context.Pipe(duplex=False)

    def run() -> None:
        meter = Meter(work.rows(data), report)
        try:
            dataset, options = work.ours(data) if is_ours else work.theirs(data)
            # PyTorch may otherwise wait for seconds on a worker that has run out of data.
            options = {**options, "num_workers": workers, "persistent_workers": workers > 0}
            INTERFACES[interface](Program(is_ours, dataset, options, data.root / "run"), meter)
            report.send("The loader ended early.")
        except Exception:
            report.send(traceback.format_exc())
        signal.pause()

    process = context.Process(target=run)
    process.start()
    report.close()
    try:
        cell = results.recv()
        assert isinstance(cell, Cell), f"{work.name}, {interface}, ours={is_ours}: {cell}"
        yield cell
    finally:
        end_family(process)


def _prepared(sizes: tuple[int, ...]) -> Iterator[Input]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    for count in sizes:
        with tempfile.TemporaryDirectory() as folder:
            isolated(inputs.write, Path(folder), count)
            data = Input.of(Path(folder), count)
            # A collection in a fork would copy every page, which a program's own would not.
            gc.freeze()
            yield data


def _ratio(work: Work, data: Input, interface: str) -> float:
    """The first round also finds each loader's better number of workers."""

    def rate(workers: int, is_ours: bool) -> float:
        with measured(work, data, interface, workers, is_ours) as cell:
            return cell.rate

    ours, our_workers = max((rate(count, True), count) for count in WORKERS)
    theirs, their_workers = max((rate(count, False), count) for count in WORKERS)
    later = [rate(our_workers, True) / rate(their_workers, False) for _ in range(ROUNDS - 1)]
    return median([ours / theirs, *later])


def _cell_and_mib(*arguments: Any) -> tuple[Cell, float]:
    before = total_pss_mib()
    with measured(*arguments) as cell:
        return cell, total_pss_mib() - before


def ratios() -> None:
    """Our rate over the peer's, each at its better number of workers, for small and large input."""
    found: dict[tuple[str, str], list[str]] = {}
    for data in _prepared(SIZES):
        for work in WORKS:
            for name in INTERFACES:
                found.setdefault((work.name, name), []).append(f"{_ratio(work, data, name):.1f}")
    print_header("Source or batching", "Peer", *INTERFACES)
    for work in WORKS:
        print_row(work.name, work.peer, *(" / ".join(found[work.name, n]) for n in INTERFACES))


def costs(
    works: list[Work] = WORKS,
    interfaces: tuple[str, ...] = ("PyTorch",),
    sizes: tuple[int, ...] = SIZES[1:],
    workers: tuple[int, ...] = WORKERS[1:],
) -> None:
    """Each cell has our figure and then the peer's."""
    columns = "First batch, ms", "Rows/s", "Trainer, µs a row", "Workers, µs a row", "PSS, MiB"
    print_header("Source or batching", "Interface, samples, workers", *columns)
    for data in _prepared(sizes):
        for work, name, count in itertools.product(works, interfaces, workers):
            both = [_cell_and_mib(work, data, name, count, is_ours) for is_ours in (True, False)]
            pair, sizes_in_mib = zip(*both, strict=True)
            print_row(
                work.name,
                f"{name}, {data.count:,}, {count}",
                " / ".join(f"{cell.first_batch * 1e3:,.0f}" for cell in pair),
                " / ".join(f"{cell.rate:,.0f}" for cell in pair),
                " / ".join(f"{cell.trainer * 1e6:,.1f}" for cell in pair),
                " / ".join(f"{cell.workers * 1e6:,.1f}" for cell in pair),
                " / ".join(f"{mib:,.0f}" for mib in sizes_in_mib),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--workers", nargs="+", type=int, default=WORKERS)
    chosen = parser.parse_args()
    named = [work for work in WORKS if any(part in work.name for part in chosen.works)]
    costs(named, tuple(chosen.interfaces), tuple(chosen.sizes), tuple(chosen.workers))
