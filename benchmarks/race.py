"""Races loaders on one piece of work: each is tuned first, then all run in turns."""

import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import cpu_seconds, isolated, print_header, print_row, total_pss_mib

OURS = "evenfeed"
ROUNDS = 5
WARM_UP_SECONDS, SECONDS = 0.7, 1.5

Build = Callable[[], Iterable[Any]]  # of batches, for one epoch or without end


class Work(NamedTuple):
    name: str
    rows: int  # in every batch
    check: Callable[[Any], bool]  # whether a batch is the output that all must give
    loaders: dict[str, dict[str, Build]]  # each loader's settings, of which the best counts


class Run(NamedTuple):
    rate: float  # samples a second
    cpu: float  # seconds a sample, with workers
    pss: float  # MiB, with workers


def measure(build: Build, work: Work) -> Run:
    def epochs(loader: Iterable[Any]) -> Iterator[Any]:
        while True:
            yield from loader

    def run(seconds: float) -> tuple[int, float]:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            count += work.rows
        return count, elapsed

    batches = epochs(build())
    assert work.check(next(batches)), f"{build} gives another output"
    run(WARM_UP_SECONDS)
    cpu = cpu_seconds()
    samples, seconds = run(SECONDS)
    return Run(samples / seconds, (cpu_seconds() - cpu) / samples, total_pss_mib())


def race(work: Work) -> dict[str, tuple[str, list[Run]]]:
    """Each loader's best setting, and its runs."""

    def best(settings: dict[str, Build]) -> str:
        if len(settings) == 1:
            return next(iter(settings))
        return max(settings, key=lambda name: isolated(measure, settings[name], work).rate)

    chosen = {loader: best(settings) for loader, settings in work.loaders.items()}
    runs: dict[str, list[Run]] = {loader: [] for loader in chosen}
    for _ in range(ROUNDS):
        for loader, setting in chosen.items():
            runs[loader].append(isolated(measure, work.loaders[loader][setting], work))
    return {loader: (chosen[loader], runs[loader]) for loader in chosen}


def print_race(work: Work) -> None:
    results = race(work)
    print_header(
        work.name, "Best setting", "Samples/s", "CPU µs a sample", "PSS, MiB", f"{OURS} over it"
    )
    for loader, (setting, runs) in results.items():
        rate, cpu, pss = map(median, zip(*runs, strict=True))
        ratios = [ours.rate / run.rate for ours, run in zip(results[OURS][1], runs, strict=True)]
        ratio = f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
        cells = f"{rate:,.0f}", f"{cpu * 1e6:,.1f}", f"{pss:,.0f}", "" if loader == OURS else ratio
        print_row(loader, setting, *cells)
    print()
