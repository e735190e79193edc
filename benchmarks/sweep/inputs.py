"""The sweep's data, which is unlike that of the other benchmarks: short, nested and not ASCII."""

import io
import json
import struct
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILES = 10
WINDOW = 768
FEATURES = 160
CHUNK_ROWS = 250
_GROUP_ROWS = 1500
_LETTERS = list("etaoinshrdlu" * 6 + "éüñжд語")


def lengths(count: int) -> np.ndarray:
    """Tokens in each document. Most are short, as in chat data."""
    drawn = np.random.default_rng(1).lognormal(4.9, 0.8, count)
    return np.clip(drawn, 4, WINDOW).astype(np.int64)


def documents(count: int) -> list[np.ndarray]:
    sizes = lengths(count)
    tokens = np.random.default_rng(2).integers(32_000, size=sizes.sum(), dtype=np.int32)
    return np.split(tokens, np.cumsum(sizes)[:-1])


def features(count: int) -> np.ndarray:
    return np.random.default_rng(3).normal(size=(count, FEATURES)).astype(np.float32).round(2)


def records(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(4)
    words = ["".join(rng.choice(_LETTERS, size)) for size in rng.integers(2, 9, 5000)]
    text = " ".join(rng.choice(words, 200_000))
    starts = rng.integers(len(text) - 6 * WINDOW, size=count).tolist()
    sizes = (6 * lengths(count)).tolist()
    return [
        {
            "id": id,
            "text": text[start : start + size],
            "score": size / 7,
            "is_checked": id % 3 == 0,
            "language": ("en", "es", "ru", "ja")[id % 4],
            "origin": {"url": f"site-{id % 997}/page/{id}", "year": 2000 + id % 25},
        }
        for id, (start, size) in enumerate(zip(starts, sizes, strict=True))
    ]


def _shards(folder: Path, suffix: str, items: Any) -> Iterator[tuple[Path, Any]]:
    folder.mkdir()
    for number in range(FILES):
        share = slice(number * len(items) // FILES, (number + 1) * len(items) // FILES)
        yield folder / f"{number:02}{suffix}", items[share]


def write(root: Path, count: int) -> None:
    rows = records(count)
    for path, part in _shards(root / "parquet", ".parquet", rows):
        pq.write_table(pa.Table.from_pylist(part), path, row_group_size=_GROUP_ROWS)
    for path, part in _shards(root / "lines", ".jsonl", rows):
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in part]
        path.write_text("".join(lines), encoding="utf-8")
    for path, part in _shards(root / "tar", ".tar", rows):
        _write_tar(path, part)
    for path, part in _shards(root / "lists", ".parquet", documents(count)):
        pq.write_table(pa.table({"input_ids": part}), path, row_group_size=_GROUP_ROWS)
    for path, part in _shards(root / "megatron", ".bin", documents(count)):
        _write_megatron(path, part)
    with h5py.File(root / "features.h5", "w") as file:
        chunks = (CHUNK_ROWS, FEATURES)
        file.create_dataset("x", data=features(count), chunks=chunks, compression="lzf")
    tokens = np.random.default_rng(5).integers(32_000, size=(count, WINDOW), dtype=np.uint16)
    for path, part in _shards(root / "tokens", ".bin", tokens):
        part.tofile(path)


def _write_megatron(path: Path, documents: list[np.ndarray]) -> None:
    np.concatenate(documents).astype(np.uint16).tofile(path)
    count = len(documents)
    sizes = np.array(list(map(len, documents)), np.int32)
    offsets = 2 * (np.cumsum(sizes) - sizes)
    # After the version comes the code for uint16.
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
    tables = sizes, offsets, np.arange(count + 1)
    path.with_suffix(".idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, tables)))


def _write_tar(path: Path, rows: list[dict[str, Any]]) -> None:
    with tarfile.open(path, "w") as tar:
        for row in rows:
            for suffix, value in (("txt", row["text"]), ("json", json.dumps(row["origin"]))):
                member = tarfile.TarInfo(f"{row['id']:09}.{suffix}")
                member.size = len(value.encode())
                tar.addfile(member, io.BytesIO(value.encode()))
