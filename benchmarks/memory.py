"""The memory of a trainer and its workers over a shuffled epoch of a 1 GiB array."""

import json
import subprocess
import sys
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import print_header, print_row

BATCH_SIZE, WORKERS = 64, 4
SAMPLES = {"4 kB samples": (1024,), "602 kB samples": (3, 224, 224)}


def peak_pss_mib(library: str, shape: list[int], workers: int) -> float:
    """PSS divides a shared page among its users, so it adds up over processes."""
    if library == "PyTorch":
        from torch.utils.data import DataLoader as loader_type
    else:
        from evenfeed.torch import DataLoader as loader_type

    dataset: Any = np.ones((2**28 // int(np.prod(shape)), *shape), np.float32)
    loader = loader_type(
        dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    trainer, peak = psutil.Process(), 0
    for index, batch in enumerate(loader):
        batch.sum()
        if index % (len(loader) // 16) == 0:
            family = [trainer, *trainer.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
    return peak / 2**20


def measure(*arguments: object) -> float:
    # Not a fork, whose pages would be shared with this process and count only in part.
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def main() -> None:
    print_header("Peak total PSS", "No workers", f"{WORKERS} workers", "Ratio")
    for name, shape in SAMPLES.items():
        for library in ("evenfeed", "PyTorch"):
            none, some = measure(library, shape, 0), measure(library, shape, WORKERS)
            cells = f"{none:,.0f} MiB", f"{some:,.0f} MiB", f"{some / none:.2f}x"
            print_row(f"{library}, {name}", *cells)


if __name__ == "__main__":
    print(peak_pss_mib(*json.loads(sys.argv[1])))
