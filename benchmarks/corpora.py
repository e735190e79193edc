"""Writes one synthetic corpus, sorted by class, in each format. Also finds some real text."""

import io
import json
import sysconfig
import tarfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CLASSES = 100
FILES = 16
WINDOW = 2048
_ROWS_IN_A_GROUP = 1000


@cache
def _text() -> str:
    """Words with Zipf's frequencies, which compress about as well as prose does."""
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlcumwfgypbvk")
    words = ["".join(rng.choice(letters, size)) for size in rng.integers(2, 10, 30_000)]
    words[8] = "\n"
    return " ".join(words[rank % len(words)] for rank in rng.zipf(1.15, 4_000_000).tolist())


def _rows(number: int, total: int) -> list[dict[str, Any]]:
    """Those of one file. Their texts have 2 kB on average."""
    text = _text()
    rng = np.random.default_rng(number)
    ids = range(number * total // FILES, (number + 1) * total // FILES)
    starts = rng.integers(len(text) - 4000, size=len(ids)).tolist()
    sizes = rng.integers(500, 3500, len(ids)).tolist()
    return [
        {"id": id, "label": id * CLASSES // total, "text": text[start : start + size]}
        for id, start, size in zip(ids, starts, sizes, strict=True)
    ]


def _files(folder: Path, suffix: str, total: int) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        yield folder / f"part-{number:02}{suffix}", _rows(number, total)


def write_parquet(folder: Path, total: int) -> None:
    for path, rows in _files(folder, ".parquet", total):
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=_ROWS_IN_A_GROUP)


def write_json_lines(folder: Path, total: int, suffix: str = ".jsonl") -> None:
    for path, rows in _files(folder, suffix, total):
        # The suffix decides the compression.
        with pa.output_stream(path) as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows).encode())


def write_tar(folder: Path, total: int) -> None:
    for path, rows in _files(folder, ".tar", total):
        with tarfile.open(path, "w") as tar:
            for row in rows:
                for suffix, value in (("txt", row["text"]), ("cls", str(row["label"]))):
                    member = tarfile.TarInfo(f"{row['id']:09}.{suffix}")
                    member.size = len(value.encode())
                    tar.addfile(member, io.BytesIO(value.encode()))


def windows(number: int, total: int) -> np.ndarray:
    """Those of one file, end to end. The first token of each is its class."""
    ids = np.arange(number * total // FILES, (number + 1) * total // FILES)
    tokens = np.random.default_rng(number).integers(50_000, size=(len(ids), WINDOW), dtype="u2")
    tokens[:, 0] = ids * CLASSES // total
    return tokens.reshape(-1)


def write_tokens(folder: Path, total: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        windows(number, total).tofile(folder / f"part-{number:02}.bin")


def real_documents(total_bytes: int) -> list[str]:
    """The distinct top-level definitions in PyTorch's source, with their documentation."""
    documents: dict[str, None] = {}
    size = 0
    for path in sorted(Path(sysconfig.get_path("purelib"), "torch").rglob("*.py")):
        for text in path.read_text().split("\n\n\n"):
            if text and text not in documents:
                documents[text] = None
                size += len(text)
        if size >= total_bytes:
            return list(documents)
    raise ValueError(f"There are only {size:,} bytes.")


def write_documents(path: Path, texts: list[str], group_rows: int = _ROWS_IN_A_GROUP) -> None:
    """The suffix decides the format."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=group_rows)
        return
    with pa.output_stream(path) as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
