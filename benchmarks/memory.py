"""The memory of a trainer and its workers over a shuffled epoch of a 1 GiB array."""

import json
import sys
from typing import Any

import numpy as np

from benchmarks.harness import in_new_interpreter, print_header, print_row
from benchmarks.usage import total_pss_mib

BATCH_SIZE, WORKERS = 64, 4
SAMPLES = {"4 kB samples": (1024,), "602 kB samples": (3, 224, 224)}


def peak_pss_mib(library: str, shape: list[int], workers: int) -> float:
    if library == "PyTorch":
        from torch.utils.data import DataLoader as loader_type
    else:
        from evenfeed.torch import DataLoader as loader_type

    dataset: Any = np.ones((2**28 // int(np.prod(shape)), *shape), np.float32)
    loader = loader_type(
        dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    peak = 0.0
    for index, batch in enumerate(loader):
        batch.sum()
        if index % (len(loader) // 16) == 0:
            peak = max(peak, total_pss_mib())
    return peak


def main() -> None:
    print_header("Peak total PSS", "No workers", f"{WORKERS} workers", "Ratio")
    for name, shape in SAMPLES.items():
        for library in ("evenfeed", "PyTorch"):
            none, some = (in_new_interpreter(__name__, library, shape, n) for n in (0, WORKERS))
            cells = f"{none:,.0f} MiB", f"{some:,.0f} MiB", f"{some / none:.2f}x"
            print_row(f"{library}, {name}", *cells)


if __name__ == "__main__":
    print(peak_pss_mib(*json.loads(sys.argv[1])))
