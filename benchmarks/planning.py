"""The time and memory that it takes to plan with a length or a weight for each sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import isolated, print_header, print_row
from benchmarks.usage import seconds_and_peak
from evenfeed import Buckets, Loader, TokenBudget, Weighted

SAMPLES = 10**8
IDS = range(SAMPLES)
OPTIONS: dict[str, Any] = {"shuffle": True, "rank": 0, "world_size": 8}

LOADERS: dict[str, Callable[[np.ndarray], Loader]] = {
    "`TokenBudget`": lambda lengths: Loader(IDS, batching=TokenBudget(lengths, 65_536), **OPTIONS),
    "`Buckets`": lambda keys: Loader(IDS, batching=Buckets(keys, 256), **OPTIONS),
    "`Weighted`": lambda weights: Loader(Weighted(IDS, weights, SAMPLES), 32, **OPTIONS),
    "`Weighted`, no replacement": lambda weights: Loader(
        Weighted(IDS, weights, SAMPLES, replacement=False), 32, **OPTIONS
    ),
}


def first_batch(name: str) -> tuple[float, int]:
    values = np.random.default_rng(0).integers(8, 2048, SAMPLES)
    return seconds_and_peak(lambda: LOADERS[name](values).peek())


def main() -> None:
    print_header("First batch of 10^8 samples", "Time", "Peak memory added, bytes a sample")
    for name in LOADERS:
        seconds, peak = isolated(first_batch, name)
        print_row(name, f"{seconds:.1f} s", f"{peak / SAMPLES:.1f}")
