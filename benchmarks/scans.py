"""What a scan reads and holds: at its start, and over a long run."""

import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from pyarrow.fs import FileSystem
from tokenizers import Tokenizer

from benchmarks import corpora
from benchmarks.corpus import Remote, finish_reading_ahead
from benchmarks.harness import in_new_interpreter, isolated, print_header, print_row
from benchmarks.usage import own_and_mapped_mib
from evenfeed import JsonLines, Loader, Packed, Parquet, Scan
from tests.services.conftest import Server
from tests.services.meter import Meter

EOS = 50256
LENGTH = 1024
ROWS = 64
STRATEGIES = ("concat", "best_fit")
BATCHES = 100
FILE_BYTES = 16 << 20
# A file system allows only so many links to one file.
MOST_LINKS = 50_000


def gpt2() -> Tokenizer:
    """`make bench` has downloaded it."""
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=True)
    return Tokenizer.from_file(path)


class Words:
    """Four bytes make a token, as in prose. This is quick enough for long runs."""

    count = 0

    def __call__(self, sample: dict[str, str]) -> np.ndarray:
        text = sample["text"].encode()
        Words.count += len(text) // 4
        return np.frombuffer(text, np.int32, len(text) // 4)


class Counting(Remote):
    def __init__(self) -> None:
        super().__init__()
        self.paths: list[str] = []

    def cat_file(self, path: str, *arguments: Any) -> bytes:
        self.paths.append(path)
        return super().cat_file(path, *arguments)


def write_original(path: Path, group_rows: int = 1000) -> None:
    corpora.write_documents(path, corpora.real_documents(FILE_BYTES), group_rows)


def link(original: Path, folder: Path, count: int) -> str:
    """Hard links take no room, and evenfeed reads each as a file of its own."""
    folder.mkdir()
    for number in range(count):
        path = folder / f"{number:06}{original.suffix}"
        if number % MOST_LINKS:
            os.link(folder / f"{number - 1:06}{original.suffix}", path)
        else:
            shutil.copy(original, path)
    return str(folder)


@contextmanager
def open_loader(
    paths: str, tokens: Any, strategy: Any, workers: int, **files: Any
) -> Iterator[Any]:
    kind = JsonLines if paths.startswith("s3:") else Parquet
    with tempfile.TemporaryDirectory() as cache:
        scan = Scan(kind(paths, cache_dir=cache, **files))
        rows = Packed(scan, LENGTH, tokens=tokens, strategy=strategy, eos_id=EOS)
        with Loader(rows, ROWS, shuffle=True, num_workers=workers) as loader:
            yield iter(loader)
        finish_reading_ahead()


def seconds_to_first_batch(paths: str, strategy: str) -> float:
    tokenizer = gpt2()
    begin = time.perf_counter()
    with open_loader(paths, lambda row: tokenizer.encode(row["text"]).ids, strategy, 2) as batches:
        next(batches)
        return time.perf_counter() - begin


def first_reads(paths: str, **files: Any) -> None:
    with open_loader(paths, Words(), "concat", 0, **files) as batches:
        next(batches)


def peak_mib(paths: str, stretches: int) -> list[float]:
    """Return the most memory of the processes' own in each stretch of the run."""
    with open_loader(paths, Words(), "concat", 2) as batches:
        every_20th = itertools.islice(batches, 0, stretches * BATCHES, 20)
        found = [own_and_mapped_mib()[0] for _ in every_20th]
    return np.reshape(found, (stretches, -1)).max(axis=1).tolist()


def _print_start(name: str, paths: str, reads: tuple[int, int, int], stretches: int) -> None:
    seconds = [isolated(seconds_to_first_batch, paths, each) for each in STRATEGIES]
    files, requests, size = reads
    peaks = in_new_interpreter(__name__, paths, stretches)
    memory = f"{peaks[0]:.0f}", f"{max(peaks):.0f}" if stretches > 1 else ""
    times = [f"{each:.1f} s" for each in seconds]
    print_row(name, *times, str(files), str(requests), f"{size / 2**20:.0f}", *memory)


@contextmanager
def _bucket_of(original: Path, count: int) -> Iterator[Server]:
    server = Server(original.parent)
    server.start()
    try:
        server.wait_until_up()
        isolated(_upload, original, server.url("bucket"), count)
        yield server
    finally:
        server.kill()


def _upload(original: Path, url: str, count: int) -> None:
    filesystem, bucket = FileSystem.from_uri(f"{url}&allow_bucket_creation=true")
    filesystem.create_dir(bucket)
    for number in range(count):
        path = f"{bucket}/{number % 10}/{number:03}.jsonl.zst"
        with filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(original.read_bytes())


def main() -> None:
    times = "First batch, `concat`", "`best_fit`"
    memory = f"Own MiB, {BATCHES} batches", f"{10 * BATCHES:,} batches"
    print_header("Files", *times, "Files read", "Requests", "MiB read", *memory)
    with tempfile.TemporaryDirectory() as root:
        original = Path(root, "original.parquet")
        isolated(write_original, original)
        for count, stretches in ((2000, 10), (20_000, 1), (200_000, 1)):
            paths = link(original, Path(root, str(count)), count)
            reads = isolated(_count_reads_of_folder, paths)
            _print_start(f"{count:,} Parquet", paths, reads, stretches)

        original = Path(root, "original.jsonl.zst")
        isolated(write_original, original)
        with _bucket_of(original, 320) as server:
            for count, path, stretches in ((32, "bucket/0", 1), (320, "bucket", 10)):
                with Meter(server.ports["s3"]) as meter:
                    isolated(first_reads, meter.url(path))
                files = {path for _, path in meter.requests if path.endswith(".zst")}
                reads = len(files), len(meter.requests), sum(meter.sizes)
                _print_start(f"{count} JSON Lines, zstd, on S3", server.url(path), reads, stretches)


def _count_reads_of_folder(paths: str) -> tuple[int, int, int]:
    store = Counting()
    first_reads(paths, filesystem=store)
    return len(set(store.paths)), len(store.paths), store.bytes_read


if __name__ == "__main__":
    print(json.dumps(peak_mib(*json.loads(sys.argv[1]))))
