"""File sources for the suite of the promises. Each row holds its id, and is really read."""

import atexit
import json
import os
import shutil
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np

import evenfeed
from tests.files.writing import write_mds, write_megatron, write_parquet, write_tar
from tests.sources.outside import Text


@cache
def _root():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _write_json_lines(path, ids):
    path.write_text("".join(json.dumps({"id": id}) + "\n" for id in ids))


def _write_documents(path, ids):
    """Each id has two documents, which fill one row of 8 tokens between them."""
    path.write_text("".join(json.dumps({"input_ids": [1] * n}) + "\n" for _ in ids for n in (3, 5)))


def _write_mds(folder, ids):
    folder.mkdir()
    write_mds(folder, [ids[:7], ids[7:]])


_WRITERS = {
    "parquet": lambda path, ids: write_parquet(path, [{"id": id} for id in ids], row_group_size=11),
    "jsonl": _write_json_lines,
    "ndjson": _write_documents,
    "tar": lambda path, ids: write_tar(path, [(f"{n}.id", b"%d" % id) for n, id in enumerate(ids)]),
    "txt": lambda path, ids: path.write_text("".join(f"{id}\n" for id in ids)),
    "mds": _write_mds,
    "npy": lambda path, ids: np.save(path, np.array(ids, np.int32)),
    "bin": lambda path, ids: write_megatron(path, [[[id], [0] * (id % 3)] for id in ids]),
}


@cache
def _folder(suffix, ids):
    folder = Path(tempfile.mkdtemp(dir=_root()))
    for number, part in enumerate(np.array_split(np.array(ids, int), 1 + len(ids) % 4)):
        _WRITERS[suffix](folder / f"{number}.{suffix}", part.tolist())
    return os.fspath(folder)


def _open(kind, suffix, place, ids, *arguments, **options):
    ids = tuple(range(place.length) if ids is None else map(int, ids))
    options = {"lanes": 1 + place.length % 7, **options}
    with warnings.catch_warnings():
        # The shortest sources have files with no sample, which must keep the promises too.
        warnings.filterwarnings("ignore", "(?s).*empty", evenfeed.EvenfeedWarning)
        return kind(_folder(suffix, ids), *arguments, cache_dir=_root() / "cache", **options)


def _giving(kind, place, id_of):
    """`kind`, with `place.sample` of each row's id in place of the row."""

    class Giving(kind):
        gathers = False

        def read(self, ids, epochs=0):
            return (place.sample(int(id_of(row))) for row in super().read(ids, epochs))

    return Giving


def parquet(place, ids=None):
    return _open(_giving(evenfeed.Parquet, place, lambda row: row["id"]), "parquet", place, ids)


def json_lines(place, ids=None):
    return _open(_giving(evenfeed.JsonLines, place, lambda row: row["id"]), "jsonl", place, ids)


def tar(place, ids=None):
    return _open(_giving(evenfeed.Tar, place, lambda row: row["id"]), "tar", place, ids)


def tokens(place, ids=None, **options):
    kind = _giving(evenfeed.Tokens, place, lambda row: row["input_ids"][0])
    return _open(kind, "npy", place, ids, 1, **options)


def megatron(place, ids=None):
    kind = _giving(evenfeed.Megatron, place, lambda row: row["input_ids"][0])
    return _open(kind, "bin", place, ids)


def mds(place, ids=None):
    return _open(_giving(evenfeed.Mds, place, lambda row: row["id"]), "mds", place, ids)


def text(place, ids=None):
    kind = _giving(evenfeed.Files, place, lambda row: row["text"])
    return _open(kind, "txt", place, ids, Text(block_bytes=20))


def packed(place, ids, strategy="best_fit"):
    segments = {"best_fit": [1] * 5 + [2] * 3, "concat": [1] * 3 + [2] * 5}[strategy]

    class Rows(evenfeed.Packed):
        def read(self, rows, epochs=0):
            for number, row in zip(rows, super().read(rows, epochs), strict=True):
                assert row["segment_ids"].tolist() == segments
                yield place.sample(int(ids[number]))

    return Rows(_open(evenfeed.JsonLines, "ndjson", place, range(len(ids))), 8, strategy=strategy)


_SCANNED = {
    "parquet": evenfeed.Parquet,
    "jsonl": evenfeed.JsonLines,
    "mds": evenfeed.Mds,
    "txt": partial(evenfeed.Files, format=Text(block_bytes=20)),
}


def _scan(suffix, ids, lanes):
    """It leaves out the id -1, which is in the middle of the files."""
    ids = (*ids[:5], -1, *ids[5:])
    files = _SCANNED[suffix](_folder(suffix, ids), cache_dir=_root() / "cache")
    return evenfeed.Scan(files, where=lambda row: id_in(row) >= 0, lanes=lanes)


def _packed_scan(suffix, strategy, ids, lanes):
    """Each document fills a row."""
    scan = _scan(suffix, ids, lanes)
    return evenfeed.Packed(scan, 3, tokens=lambda row: [id_in(row)] * 3, strategy=strategy)


def _mix_of_scans(length, lanes):
    first = _packed_scan("parquet", "concat", range(length // 2), lanes)
    second = _packed_scan("jsonl", "best_fit", range(length // 2, length), lanes)
    return evenfeed.Mix([first, second], [3, 2], 10**12)


def id_in(sample):
    if "text" in sample:
        return int(sample["text"])
    return sample["id"] if "id" in sample else sample["input_ids"][0]


SCANS = {
    "Scan": lambda length, lanes: _scan("jsonl", range(length), lanes),
    "concat(Scan)": lambda length, lanes: _packed_scan("jsonl", "concat", range(length), lanes),
    "best_fit(Scan)": lambda length, lanes: _packed_scan(
        "parquet", "best_fit", range(length), lanes
    ),
    "Scan(Mds)": lambda length, lanes: _scan("mds", range(length), lanes),
    "concat(Scan(Files))": lambda length, lanes: _packed_scan(
        "txt", "concat", range(length), lanes
    ),
    "Mix(Packed(Scan))": _mix_of_scans,
}
