"""`Mds` beside Mosaic's own readers, on shards from its own writer.

Mosaic's pins clash with the tests', so install it apart, and put that folder last in PYTHONPATH:

    pip install --no-deps --target FOLDER mosaicml-streaming zstd python-snappy \\
        cramjam brotli catalogue
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from streaming import LocalDataset, MDSWriter, StreamingDataset
from torch.utils.data import DataLoader

import evenfeed
from benchmarks.harness import isolated, print_header, print_row, spread

ROUNDS = 3
BATCH = 64
SHARD_BYTES = 8 << 20
Sample = dict[str, Any]


def text(id: int, rng: np.random.Generator) -> Sample:
    return {"id": id, "text": rng.bytes(500).hex()}


def tokens(id: int, rng: np.random.Generator) -> Sample:
    return {"id": id, "input_ids": rng.integers(0, 50_000, 2048, np.uint16)}


def blob(id: int, rng: np.random.Generator) -> Sample:
    return {"id": id, "image": rng.bytes(100_000)}


KINDS = {
    "1 KB of text": (text, {"text": "str"}, 60_000),
    "2,048 tokens": (tokens, {"input_ids": "ndarray:uint16"}, 40_000),
    "100 KB of bytes": (blob, {"image": "bytes"}, 5_000),
}


def ours(folder: Path) -> Iterable[list[Sample]]:
    data = evenfeed.Mds(folder, cache_dir=folder.parent / "cache")
    return evenfeed.Loader(data, BATCH, shuffle=True, collate_fn=list)


def streaming(folder: Path) -> Iterable[list[Sample]]:
    data = StreamingDataset(local=str(folder), batch_size=BATCH, shuffle=True)
    return DataLoader(data, BATCH, collate_fn=list)


def local(folder: Path) -> Iterable[list[Sample]]:
    """This is its quickest reader. It has no ranks, no resuming and no decompression."""
    return DataLoader(LocalDataset(str(folder)), BATCH, shuffle=True, collate_fn=list)


def rate(open_loader: Callable[[Path], Iterable[list[Sample]]], written: Path, count: int) -> float:
    """Samples for each CPU second of a first epoch, with the start and any decompression."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(written, Path(scratch, "shards"), copy_function=os.link)
        start = time.process_time()
        ids = [sample["id"] for batch in open_loader(folder) for sample in batch]
        seconds = time.process_time() - start
    assert sorted(ids) == list(range(count))
    return count / seconds


def write(folder: Path, name: str, compression: str | None) -> None:
    make, columns, count = KINDS[name]
    rng = np.random.default_rng(0)
    options = {"compression": compression, "size_limit": SHARD_BYTES}
    with MDSWriter(out=str(folder), columns={"id": "int", **columns}, **options) as writer:
        for id in range(count):
            writer.write(make(id, rng))


def main() -> None:
    # Importing is no part of reading, for either library.
    import pyarrow.fs  # noqa: F401

    assert evenfeed.Mds
    print_header("Shards", "evenfeed", "Over `StreamingDataset`", "Over `LocalDataset`")
    for name, (_, _, count) in KINDS.items():
        for compression in (None, "zstd"):
            loaders = [ours, streaming] if compression else [ours, streaming, local]
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, "written")
                isolated(write, folder, name, compression)
                rounds = [
                    [isolated(rate, each, folder, count) for each in loaders] for _ in range(ROUNDS)
                ]
            ratios = [
                spread([each[0] / each[peer] for each in rounds]) for peer in range(1, len(loaders))
            ]
            own = f"{median(each[0] for each in rounds):,.0f}/s"
            print_row(f"{name}, {compression or 'plain'}", own, *[*ratios, "cannot"][:2])


if __name__ == "__main__":
    main()
