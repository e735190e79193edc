"""Files that version 0.2.0 misread without a word, with the indexes that it made of them.

    python -m tests.released.misread

Run with that version, this writes the fixture. It refuses to rewrite one that is there.
"""

import bz2
import gzip
import lzma
import shutil
import sys

import numpy as np

from evenfeed import JsonLines, Parquet, Tar, Tokens
from tests.files.writing import write_parquet, write_tar
from tests.released.files import FIXTURES, Timeless

FIXTURE = FIXTURES / "misread-v1"
SOURCES = {
    "padded.jsonl.xz": (JsonLines, {}),
    "damaged.jsonl.bz2": (JsonLines, {}),
    "hole.jsonl.gz": (JsonLines, {}),
    "unfinished.tar.gz": (Tar, {}),
    "archive.npz": (Tokens, {"length": 2, "dtype": "uint8"}),
    "flat.parquet": (Parquet, {"columns": ["n", "images.camera"]}),
}


def source(name, cache):
    filesystem = Timeless()
    filesystem.pipe_file(f"/misread/{name}", (FIXTURE / "data" / name).read_bytes())
    kind, options = SOURCES[name]
    return kind(f"/misread/{name}", filesystem=filesystem, cache_dir=cache, **options)


def write(data):
    (data / "padded.jsonl.xz").write_bytes(bytes(4).join(map(lzma.compress, [b"1\n", b"2\n"])))
    (data / "damaged.jsonl.bz2").write_bytes(bz2.compress(b"1\n") + b"?" + bz2.compress(b"2\n")[1:])
    (data / "hole.jsonl.gz").write_bytes(bytes(22).join(map(gzip.compress, [b"1\n", b"3\n"])))
    tar = data / "unfinished.tar.gz"
    write_tar(tar, [(f"{n}.txt", b"text") for n in range(25)])
    tar.write_bytes(gzip.compress(tar.read_bytes()[:2048].ljust(tar.stat().st_size, b"\0")))
    np.savez(data / "archive.npz", np.arange(4))
    write_parquet(data / "flat.parquet", [{"n": 1, "images.camera.left": 2}])


if __name__ == "__main__":
    if FIXTURE.exists():
        sys.exit(f"{FIXTURE} is there.")
    (FIXTURE / "data").mkdir(parents=True)
    write(FIXTURE / "data")
    for name in SOURCES:
        source(name, FIXTURE)
    shutil.rmtree(FIXTURE / "blocks")
