"""The time and memory that it takes to get one rank's first shuffled batch."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch.utils.data

import evenfeed.torch
from benchmarks.harness import isolated, print_header, print_row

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


def status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def first_batch(build: Callable[..., Any], samples: int, state: Any) -> tuple[float, float]:
    """Milliseconds, and MiB by which the peak of resident memory grew."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status_mib("VmRSS"), time.perf_counter()
    next(iter(build(samples, state)))
    return (time.perf_counter() - start) * 1000, status_mib("VmHWM") - before


def main() -> None:
    cases = [
        ("evenfeed, fresh", evenfeed_loader, 12, None, 5),
        ("evenfeed, resumed at 90%", evenfeed_loader, 12, isolated(late_state, 10**12), 5),
        ("PyTorch with DistributedSampler, fresh", pytorch_loader, 8, None, 1),
    ]
    print_header("First batch", "Samples", "Time", "Peak memory added")
    for name, build, power, state, rounds in cases:
        runs = [isolated(first_batch, build, 10**power, state) for _ in range(rounds)]
        milliseconds, mib = (median(column) for column in zip(*runs, strict=True))
        print_row(name, f"10^{power}", f"{milliseconds:,.0f} ms", f"{mib:,.0f} MiB")
