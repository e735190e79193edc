"""What a corpus of files costs: its index, the reads of many ranks, a late resume, and memory."""

import json
import shutil
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from benchmarks import corpora
from benchmarks.harness import in_new_interpreter, isolated, print_header, print_row
from benchmarks.usage import own_and_mapped_mib
from evenfeed import JsonLines, Loader, Parquet, Tar, Tokens

# The corpus is several copies of one set of files, and the larger corpus has ten times as many.
SAMPLES_IN_A_COPY = 50_000
COPIES = 4
LANES = 32
RANKS = 8
ROWS = 64
FORMATS: dict[str, tuple[Any, Any]] = {
    "Parquet": (corpora.write_parquet, Parquet),
    "JSON Lines": (corpora.write_json_lines, JsonLines),
    "JSON Lines, zstd": (partial(corpora.write_json_lines, suffix=".jsonl.zst"), JsonLines),
    "tar": (corpora.write_tar, Tar),
    "Tokens": (corpora.write_tokens, partial(Tokens, length=corpora.WINDOW, dtype="uint16")),
}


class Remote(LocalFileSystem):
    """evenfeed reads this as it does a bucket."""

    cachable = False
    bytes_read = 0

    def cat_file(self, *arguments: Any, **options: Any) -> bytes:
        data = super().cat_file(*arguments, **options)
        self.bytes_read += len(data)
        return data


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def open_source(name: str, folder: Path, **options: Any) -> Any:
    shutil.rmtree(folder / "cache/blocks", ignore_errors=True)
    return FORMATS[name][1](folder / "data", cache_dir=folder / "cache", **options)


def finish_reading_ahead() -> None:
    for thread in threading.enumerate():
        if thread.name == "evenfeed-read-ahead":
            thread.join()


def index(name: str, folder: Path) -> tuple[float, float]:
    """Seconds, and bytes a sample."""
    start = time.perf_counter()
    samples = len(open_source(name, folder))
    return time.perf_counter() - start, size_of(folder / "cache/indexes") / samples


def bytes_read_by(rank: int, name: str, folder: Path) -> int:
    remote = Remote()
    source = open_source(name, folder, filesystem=remote)
    len(source)
    remote.bytes_read = 0
    for _, step in Loader(source, ROWS, shuffle=True, rank=rank, world_size=RANKS).steps():
        assert step.mask is not None
    finish_reading_ahead()
    return remote.bytes_read


def blocks_at_a_late_resume(name: str, folder: Path) -> int:
    """Those that have been begun when the first batch is there."""
    source = open_source(name, folder, filesystem=Remote())
    # A larger batch may have samples from two blocks of a lane.
    saver, loader = (Loader(source, LANES, shuffle=True) for _ in range(2))
    saver.seek(len(saver) * 9 // 10)
    loader.load_state_dict(saver.state_dict())
    next(iter(loader))
    finish_reading_ahead()
    return len(list(folder.glob("cache/blocks/v*")))


def peak_mib(name: str, folder: Path) -> list[float]:
    """The processes' own memory, and the pages of files that they have mapped."""
    with Loader(open_source(name, folder), ROWS, shuffle=True, num_workers=2) as loader:
        found = [own_and_mapped_mib() for number, _ in enumerate(loader) if number % 100 == 0]
    return [max(column) for column in zip(*found, strict=True)]


def add_copies(folder: Path, numbers: range) -> None:
    for number in numbers:
        shutil.copytree(folder / "data/0", folder / f"data/{number}")


def main() -> None:
    columns = "Indexing", "Index, bytes a sample", f"{RANKS} ranks read", "Blocks at a resume"
    print_header("Files", "Size", *columns, "Own memory, MiB", "Mapped files, MiB")
    for name, (write, _) in FORMATS.items():
        with tempfile.TemporaryDirectory() as root:
            folder = Path(root)
            isolated(write, folder / "data/0", SAMPLES_IN_A_COPY)
            add_copies(folder, range(1, COPIES))
            size = size_of(folder / "data")
            seconds, index_bytes = isolated(index, name, folder)
            reads = sum(isolated(bytes_read_by, rank, name, folder) for rank in range(RANKS))
            blocks = isolated(blocks_at_a_late_resume, name, folder)
            small = in_new_interpreter(__name__, name, root)
            add_copies(folder, range(COPIES, 10 * COPIES))
            isolated(index, name, folder)
            large = in_new_interpreter(__name__, name, root)
        costs = f"{seconds:.1f} s", f"{index_bytes:.1f}", f"{reads / size:.2f}x", str(blocks)
        memory = (f"{one:.0f}, then {ten:.0f}" for one, ten in zip(small, large, strict=True))
        print_row(name, f"{size / 2**20:,.0f} MiB", *costs, *memory)


if __name__ == "__main__":
    name, root = json.loads(sys.argv[1])
    print(json.dumps(peak_mib(name, Path(root))))
