"""The time that planning packed rows takes, and the share of their tokens that is padding."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import isolated, print_header, print_row
from evenfeed import Packed, Parquet

DOCUMENTS = 10_000_000
FEWER_DOCUMENTS = 200_000
ROW_LENGTHS = (2048, 8192)


def draw_lengths(count: int) -> np.ndarray:
    """Their median is 400 tokens, and one in twenty is above 2,048."""
    return np.ceil(np.random.default_rng(0).lognormal(6, 1, count)).astype(np.int64)


def pack(count: int, row_length: int, is_in_files: bool) -> tuple[float, float]:
    lengths = draw_lengths(count)
    with tempfile.TemporaryDirectory() as folder:
        documents: Any = range(count)
        if is_in_files:
            path = Path(folder, "documents.parquet")
            pq.write_table(pa.table({"length": lengths}), path, row_group_size=1000)
            documents = Parquet(path, cache_dir=folder)
            len(documents)
        start = time.perf_counter()
        rows = Packed(documents, row_length, lengths=lengths)
        seconds = time.perf_counter() - start
    return seconds, 1 - lengths.sum() / (len(rows) * row_length)


def main() -> None:
    print_header("Documents", "Row length", "Seconds", "Padding")
    for count, is_in_files in ((DOCUMENTS, False), (DOCUMENTS, True), (FEWER_DOCUMENTS, True)):
        for row_length in ROW_LENGTHS:
            seconds, waste = isolated(pack, count, row_length, is_in_files)
            place = "Parquet" if is_in_files else "a dataset"
            print_row(f"{count:,} in {place}", str(row_length), f"{seconds:.2f}", f"{waste:.3%}")
