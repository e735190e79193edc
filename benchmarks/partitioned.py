"""A rank's memory for 2 GiB of data in 500 uneven groups, its workers included."""

import json
import sys

import numpy as np

from benchmarks.harness import in_new_interpreter, print_header, print_row
from benchmarks.usage import total_pss_mib
from evenfeed import Loader, Partitioned

GROUPS, WHOLE_MIB, GLOBAL_BATCH_SIZE, WORKERS = 500, 2048, 256, 2
SAMPLE = 1024  # float32 values


def peak_pss_mib(rank: int, world_size: int, holds_data: bool) -> float:
    spread = np.random.default_rng(0).lognormal(0, 0.7, GROUPS)
    sizes = np.round(spread / spread.sum() * WHOLE_MIB * 2**18 / SAMPLE).astype(int)

    def open_groups(groups: list[int]) -> np.ndarray:
        shape = sizes[groups].sum(), SAMPLE
        return np.ones(shape, np.float32) if holds_data else np.broadcast_to(np.float32(1), shape)

    loader = Loader(
        Partitioned(open_groups, sizes),
        global_batch_size=GLOBAL_BATCH_SIZE,
        shuffle=True,
        num_workers=WORKERS,
        rank=rank,
        world_size=world_size,
    )
    return max(
        total_pss_mib() for _, step in loader.steps() if step.mask.any() and step.index % 256 == 255
    )


def main() -> None:
    print_header("Ranks", "Largest rank's PSS", "Of which data", "Data over whole / ranks")
    for world_size in (2, 4, 8):
        peak = max(in_new_interpreter(__name__, r, world_size, True) for r in range(world_size))
        data = peak - in_new_interpreter(__name__, 0, world_size, False)
        ratio = data / (WHOLE_MIB / world_size)
        print_row(str(world_size), f"{peak:,.0f} MiB", f"{data:,.0f} MiB", f"{ratio:.2f}x")


if __name__ == "__main__":
    print(peak_pss_mib(*json.loads(sys.argv[1])))
