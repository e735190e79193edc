"""What the plan costs one rank, among 8 ranks and among 4,096. No data is read."""

import time
from statistics import median

import evenfeed
from benchmarks.harness import isolated, print_header, print_row, spread

ROWS, STEPS, ROUNDS = 32, 5000, 7
SAMPLES, WORLDS = 10**12, (8, 4096)


def microseconds_a_step(scheduled: bool, ranks: int) -> float:
    size = ROWS * ranks
    batching = evenfeed.Schedule({1: size // 2, 2: size * 3 // 2})
    sizes = {"batching": batching} if scheduled else {"global_batch_size": size}
    loader = evenfeed.Loader(
        range(SAMPLES), shuffle=True, rank=ranks - 1, world_size=ranks, **sizes
    )
    loader.seek(len(loader) // 2)
    steps = loader.steps()
    next(steps)
    start = time.process_time()
    for _ in range(STEPS):
        _, step = next(steps)
        assert step.weights.any()
    return (time.process_time() - start) / STEPS * 1e6


def main() -> None:
    print_header("CPU µs a step", *(f"{ranks:,} ranks" for ranks in WORLDS), "Ratio (range)")
    for name, scheduled in (("Fixed batches", False), ("`Schedule`", True)):
        rounds = [
            [isolated(microseconds_a_step, scheduled, ranks) for ranks in WORLDS]
            for _ in range(ROUNDS)
        ]
        ratios = [large / small for small, large in rounds]
        print_row(
            name,
            *(f"{median(column):.0f}" for column in zip(*rounds, strict=True)),
            spread(ratios),
        )
