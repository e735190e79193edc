"""Races loaders on one piece of work: each is tuned first, then all run in turns."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import print_header, print_row, spread
from benchmarks.usage import cpu_seconds, total_pss_mib

OURS = "evenfeed"
ROUNDS = 3
WARM_UP_SECONDS = 0.5
_LIBRARIES = "evenfeed.torch", "torchvision", "torchdata.stateful_dataloader", "grain", "jax"


class Setting(NamedTuple):
    build: Callable[[], Iterable[Any]]  # the batches, for one epoch or without end
    copies: int = 1  # independent processes, whose rates add up


class Work(NamedTuple):
    name: str
    rows: int  # in every batch
    check: Callable[[Any], bool]  # whether a batch is the output that all must give
    loaders: dict[str, dict[str, Setting]]  # each loader's settings, of which the best counts
    seconds: float = 1.5
    rounds: int = ROUNDS


class Run(NamedTuple):
    rate: float  # samples a second
    cpu: float  # seconds a sample, with workers
    pss: float  # MiB that the loader, its workers and the data have added


def measure(setting: Setting, work: Work) -> Run:
    """In new processes, so that no loader inherits another's heap or workers."""
    before = total_pss_mib()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    copies = [
        context.Process(target=_run, args=(setting, work, results)) for _ in range(setting.copies)
    ]
    for copy in copies:
        copy.start()
    try:
        rates, cpus, sizes = zip(*(results.get(timeout=120) for _ in copies), strict=True)
    finally:
        for copy in copies:
            end_family(copy)
    return Run(sum(rates), median(cpus), max(sizes) - before)


def end_family(process: Any) -> None:
    """Not every loader can be stopped in mid-epoch without waiting for ever."""
    root = psutil.Process(process.pid)
    for member in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(member.cmdline()):  # it clears /dev/shm
                member.kill()
    process.join()


def _run(setting: Setting, work: Work, results: Any) -> None:
    def epochs(loader: Iterable[Any]) -> Iterator[Any]:
        while True:
            yield from loader

    def take(seconds: float) -> tuple[int, float]:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            count += work.rows
        return count, elapsed

    batches = epochs(setting.build())
    assert work.check(next(batches)), f"{setting} gives another output"
    take(WARM_UP_SECONDS)
    cpu = cpu_seconds()
    samples, seconds = take(work.seconds)
    cpu = (cpu_seconds() - cpu) / samples
    results.put(Run(samples / seconds, cpu, total_pss_mib(os.getppid())))
    signal.pause()  # with its workers still there, to be ended with it


def race(work: Work) -> dict[str, tuple[str, list[Run]]]:
    """Each loader's best setting, and its runs."""

    def best(settings: dict[str, Setting]) -> str:
        if len(settings) == 1:
            return next(iter(settings))
        return max(settings, key=lambda name: measure(settings[name], work).rate)

    chosen = {loader: best(settings) for loader, settings in work.loaders.items()}
    runs: dict[str, list[Run]] = {loader: [] for loader in chosen}
    for _ in range(work.rounds):
        for loader, setting in chosen.items():
            runs[loader].append(measure(work.loaders[loader][setting], work))
    return {loader: (chosen[loader], runs[loader]) for loader in chosen}


def print_races(works: Iterable[Work]) -> None:
    for library in _LIBRARIES:  # once here, rather than in the time and memory of each run
        importlib.import_module(library)
    for work in works:
        results = race(work)
        columns = "Setting", "Samples/s", "CPU µs a sample", "PSS, MiB", f"{OURS} over it"
        print_header(work.name, *columns)
        for loader, (setting, runs) in results.items():
            rate, cpu, pss = map(median, zip(*runs, strict=True))
            pairs = zip(results[OURS][1], runs, strict=True)
            ratio = "" if loader == OURS else spread([ours.rate / run.rate for ours, run in pairs])
            print_row(loader, setting, f"{rate:,.0f}", f"{cpu * 1e6:,.2f}", f"{pss:,.0f}", ratio)
        print()
