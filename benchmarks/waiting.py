"""Samples that take their time by sleeping, so that only the loader's scheduling is measured."""

import time
from functools import partial
from operator import methodcaller
from statistics import median
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.harness import isolated, print_header, print_row
from benchmarks.race import Work, print_races
from benchmarks.samples import has_shape

WORKERS, SECONDS = 4, 0.001
EPOCHS, STEPS, STEP_SECONDS = 20, 12, 0.01


class Stragglers:
    """One sample in 100 takes 50 times as long."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, id: int) -> dict[str, Any]:
        time.sleep(SECONDS * (50 if id % 100 == 0 else 1))
        return {"x": np.zeros(16, np.float32), "label": id}


class ShortEpoch(Stragglers):
    def __len__(self) -> int:
        return 16 * STEPS

    def __getitem__(self, id: int) -> dict[str, Any]:
        return super().__getitem__(1)


def stragglers() -> None:
    print_races(
        Work(
            f"One slow sample in 100, batch {rows}",
            rows,
            partial(has_shape, (rows, 16)),
            peers.everyone(Stragglers, rows, [WORKERS], depth=8),
            seconds=4,
        )
        for rows in (8, 64)
    )


def waits(build: Any, iterate: Any) -> np.ndarray:
    """Milliseconds for each step of each epoch but the first, with what ends the epoch before."""
    loader, times = build(ShortEpoch, 16, WORKERS), []
    asked = time.perf_counter()
    for _ in range(EPOCHS + 1):
        for _ in iterate(loader):
            times.append(time.perf_counter() - asked)
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
    return np.reshape(times, (-1, STEPS))[1:] * 1000


def boundary() -> None:
    print_header("Wait, ms", "An epoch's first step", "Other steps", "Their 95th percentile")
    loaders = {
        "evenfeed, `loader.steps()`": (peers.ours, methodcaller("steps")),
        "evenfeed, `for batch in loader`": (peers.ours, iter),
        "PyTorch": (peers.pytorch, iter),
        "StatefulDataLoader": (peers.stateful, iter),
    }
    for name, (build, iterate) in loaders.items():
        table = isolated(waits, build, iterate)
        figures = median(table[:, 0]), np.median(table[:, 1:]), np.percentile(table[:, 1:], 95)
        print_row(name, *(f"{figure:.2f}" for figure in figures))
