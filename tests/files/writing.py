"""Writes small files in each format, and counts what is read of them."""

import io
import json
import struct
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np


def write_parquet(path, rows, **options):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


def write_json_lines(path, rows):
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    # Plain files are also tested where there is no pyarrow.
    if str(path).endswith(".jsonl"):
        Path(path).write_bytes(lines)
        return
    import pyarrow

    # The suffix decides the compression.
    with pyarrow.output_stream(path) as file:
        file.write(lines)


def write_tar(path, members, mode="w", **options):
    """A member is its name and its bytes, or a TarInfo without content."""
    with tarfile.open(path, mode, **options) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))


FORMATS = ("parquet", "jsonl", "jsonl.zst", "tar", "npy")
WINDOW = 256


def write_corpus(folder, suffix, files=8, rows=500):
    """Samples of about 500 bytes that do not compress, and hold their own ids."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(files):
        path = folder / f"part-{number:03}.{suffix}"
        ids = range(number * rows, (number + 1) * rows)
        samples = [{"id": id, "text": rng.bytes(250).hex()} for id in ids]
        if suffix == "parquet":
            write_parquet(path, samples, row_group_size=50, write_statistics=False)
        elif suffix == "tar":
            write_tar(path, [(f"{id}.id", b"%d" % id) for id in ids])
        elif suffix == "npy":
            np.save(path, np.repeat(ids, WINDOW).astype(np.uint16))
        else:
            write_json_lines(path, samples)
    return folder


def open_corpus(paths, suffix, **options):
    import evenfeed

    if suffix == "npy":
        return evenfeed.Tokens(paths, WINDOW, **options)
    kinds = {"parquet": evenfeed.Parquet, "tar": evenfeed.Tar}
    return kinds.get(suffix, evenfeed.JsonLines)(paths, **options)


def stored_ids(batch):
    """The ids that the rows of a batch hold."""
    if "input_ids" in batch:
        assert (batch["input_ids"] == batch["input_ids"][:, :1]).all()
        return batch["input_ids"][:, 0].tolist()
    return [int(id) for id in batch["id"]]


def write_megatron(path, documents, dtype="int32"):
    """Each document is a list of sequences. A test compares this with Megatron-LM's own files."""
    code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}[dtype]
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    marks = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(marks))
    path.with_suffix(".bin").write_bytes(b"".join(map(bytes, sequences)))
    path.with_suffix(".idx").write_bytes(header + b"".join(map(bytes, (lengths, offsets, marks))))


def write_mds(folder, shards):
    """Each shard is a list of ids."""
    columns = {"column_encodings": ["int"], "column_names": ["id"], "column_sizes": [8]}
    settings = {**columns, "compression": None, "format": "mds", "version": 2}
    text = json.dumps(settings).encode()
    described = []
    for number, ids in enumerate(shards):
        offsets = 4 * (len(ids) + 2) + len(text) + 8 * np.arange(len(ids) + 1)
        data = np.array([len(ids), *offsets], "<u4").tobytes() + text + bytes(np.array(ids, "<i8"))
        (folder / f"{number}.mds").write_bytes(data)
        raw = {"basename": f"{number}.mds", "bytes": len(data)}
        described.append({**settings, "samples": len(ids), "raw_data": raw})
    (folder / "index.json").write_text(json.dumps({"shards": described}))


def counting_filesystem():
    """The local disk as a remote one. It notes each range that is read, and can be made to fail."""
    from fsspec.implementations.local import LocalFileSystem

    class Counting(LocalFileSystem):
        cachable = False

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.ranges = Counter()
            self.failures = 0

        def cat_file(self, path, start=None, end=None, **options):
            if self.failures:
                self.failures -= 1
                raise ConnectionResetError("the connection was reset")
            self.ranges[path, start, end] += 1
            return super().cat_file(path, start, end, **options)

        @property
        def bytes_read(self):
            return sum((end - start) * count for (_, start, end), count in self.ranges.items())

    return Counting()
