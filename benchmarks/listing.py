"""What it costs to list a sampler that evenfeed does not know."""

import time
from collections import deque
from collections.abc import Iterator
from statistics import median

import torch

from benchmarks.harness import isolated, print_header, print_row, spread
from evenfeed.torch import DataLoader

KEYS = 10**7
ROUNDS = 21


class Shuffles:
    """It is written as most samplers are: a permutation, made into a list."""

    def __len__(self) -> int:
        return KEYS

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(KEYS).tolist())


class Yields(Shuffles):
    def __iter__(self) -> Iterator[int]:
        yield from super().__iter__()


def seconds_alone(kind: type[Shuffles]) -> float:
    start = time.perf_counter()
    deque(kind(), maxlen=0)
    return time.perf_counter() - start


def seconds_to_first_batch(kind: type[Shuffles]) -> float:
    start = time.perf_counter()
    next(iter(DataLoader(range(KEYS), 256, sampler=kind())))
    return time.perf_counter() - start


def main() -> None:
    print_header("10^7 shuffled keys", "The sampler alone", "The first batch", "Ratio (range)")
    for name, kind in (("From a list", Shuffles), ("From a generator", Yields)):
        rounds = [
            (isolated(seconds_alone, kind), isolated(seconds_to_first_batch, kind))
            for _ in range(ROUNDS)
        ]
        medians = [f"{median(column):.2f} s" for column in zip(*rounds, strict=True)]
        print_row(name, *medians, spread([listed / alone for alone, listed in rounds]))
