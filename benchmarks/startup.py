"""The time and memory that it takes to get one rank's first shuffled batch."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch.utils.data

import evenfeed.torch
from benchmarks.harness import isolated, print_header, print_row
from benchmarks.usage import seconds_and_peak

RANK, WORLD_SIZE, BATCH_SIZE = 3, 8, 32


def evenfeed_loader(samples: int, state: Any) -> evenfeed.torch.DataLoader:
    loader = evenfeed.torch.DataLoader(
        range(samples), BATCH_SIZE, shuffle=True, seed=0, rank=RANK, world_size=WORLD_SIZE
    )
    if state is not None:
        loader.load_state_dict(state)
    return loader


def pytorch_loader(samples: int, state: None) -> Any:
    dataset: Any = range(samples)
    sampler: Any = torch.utils.data.DistributedSampler(dataset, WORLD_SIZE, RANK)
    return torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=sampler)


def late_state(samples: int) -> Any:
    loader = evenfeed_loader(samples, None)
    loader.seek(len(loader) * 9 // 10)
    return loader.state_dict()


def first_batch(build: Callable[..., Any], samples: int, state: Any) -> tuple[float, int]:
    return seconds_and_peak(lambda: next(iter(build(samples, state))))


def main() -> None:
    cases = [
        ("evenfeed, fresh", evenfeed_loader, 12, None, 5),
        ("evenfeed, resumed at 90%", evenfeed_loader, 12, isolated(late_state, 10**12), 5),
        ("PyTorch with DistributedSampler, fresh", pytorch_loader, 8, None, 1),
    ]
    print_header("First batch", "Samples", "Time", "Peak memory added")
    for name, build, power, state, rounds in cases:
        runs = [isolated(first_batch, build, 10**power, state) for _ in range(rounds)]
        seconds, peak = (median(column) for column in zip(*runs, strict=True))
        print_row(name, f"10^{power}", f"{seconds * 1000:,.0f} ms", f"{peak / 2**20:,.0f} MiB")
