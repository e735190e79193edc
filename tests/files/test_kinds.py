"""A file of one kind is never read as another, and a header beside it is never passed over."""

import bz2
import gzip
import io
import lzma
import pickle
import struct

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from evenfeed import FileError, JsonLines, Parquet, Tar, Tokens
from evenfeed.errors import DamagedError
from tests.files.writing import counting_filesystem, write_tar

TOKENS = np.random.default_rng(0).integers(50_000, size=5000).astype("<u2")
RAW = TOKENS.tobytes()
TABLE = pyarrow.table({"tokens": TOKENS})


def written(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def torch_file(**options):
    import torch

    return written(lambda sink: torch.save(torch.arange(64), sink, **options))


def arrow_file(new):
    def write(sink):
        with new(sink, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return written(write)


def safetensors_file():
    header = b'{"t":{"dtype":"U16","shape":[5000],"data_offsets":[0,10000]}}   '
    return struct.pack("<Q", len(header)) + header + RAW


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


OTHERS = {
    "npz": ("zip", lambda: written(lambda sink: np.savez(sink, TOKENS))),
    "compressed npz": ("zip", lambda: written(lambda sink: np.savez_compressed(sink, TOKENS))),
    "torch": ("zip", torch_file),
    "older torch": ("pickle", lambda: torch_file(_use_new_zipfile_serialization=False)),
    "pickled array": ("pickle", lambda: pickle.dumps(TOKENS)),
    "array in protocol 2": ("pickle", lambda: pickle.dumps(TOKENS, 2)),
    "list in protocol 3": ("pickle", lambda: pickle.dumps(TOKENS.tolist(), 3)),
    "safetensors": ("safetensors", safetensors_file),
    "litgpt": ("LitGPT", lambda: b"LITPKDS" + struct.pack("<QBQ", 1, 8, 5000) + RAW),
    "litdata": ("LitData", lambda: struct.pack("<4I", 2, 16, 5016, 10_016) + RAW),
    "HDF5": ("HDF5", lambda: b"\x89HDF\r\n\x1a\n" + RAW),
    "Arrow file": ("Arrow", lambda: arrow_file(pyarrow.ipc.new_file)),
    "Arrow stream": ("Arrow", lambda: arrow_file(pyarrow.ipc.new_stream)),
    "Parquet": ("Parquet", lambda: written(lambda sink: parquet.write_table(TABLE, sink))),
    "gzip": ("gzip", lambda: gzip.compress(RAW)),
    "zstd": ("zstd", lambda: zstd(RAW)),
    "pzstd": ("zstd", lambda: b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd(RAW)),
    "bzip2": ("bzip2", lambda: bz2.compress(RAW)),
    "xz": ("xz", lambda: lzma.compress(RAW)),
    "lzma": ("lzma", lambda: lzma.compress(RAW, lzma.FORMAT_ALONE)),
    "LZ4": ("LZ4", lambda: pyarrow.compress(RAW, "lz4", asbytes=True)),
    "Megatron's index": ("index of Megatron", lambda: megatron_index([5000], 8, 2)),
    "Git LFS": ("Git LFS", lambda: b"version https://git-lfs.github.com/spec/v1\nsize 10\n"),
    "error page": ("web page", lambda: b"<!DOCTYPE html><title>Not found</title>\n"),
    "JSON Lines": ("JSON", lambda: b'{"input_ids": [1, 2, 3]}\n' * 2),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_a_container_is_refused_by_name_whatever_it_is_called(tmp_path, kind):
    name, make = OTHERS[kind]
    (tmp_path / "a.bin").write_bytes(make())
    with pytest.raises(FileError, match=f"a.bin is [^.]*{name}.*, not flat tokens"):
        len(Tokens(tmp_path, 4, dtype="uint16"))


@pytest.mark.parametrize(
    "start",
    [
        *(b"\x1f\x8b", b"\x1f\x8b\x08\0", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18", b"BZh9"),
        *(b"PK\3\4", b"PAR1", b"\x80\2", b"\x80\4\x95\0", b"\xff" * 4, b"\x93NUMPY", b"GGUF"),
        *(b'\x40\0\0\0\0\0\0\0{"', b'{"', struct.pack("<I", 20240520), struct.pack("<2I", 2, 16)),
    ],
)
def test_tokens_that_only_begin_as_a_container_does_are_read(tmp_path, start):
    (tmp_path / "a.bin").write_bytes(start + RAW)
    first = Tokens(tmp_path, 20, dtype="uint16")[0]["input_ids"]
    assert first.astype("<u2").tobytes() == (start + RAW)[:40]


def test_text_is_the_tokens_of_a_model_that_reads_bytes(tmp_path):
    (tmp_path / "a.bin").write_bytes(b'<?xml version="1.0"?>')
    assert bytes(Tokens(tmp_path, 5, dtype="uint8")[0]["input_ids"].tolist()) == b"<?xml"


@pytest.mark.parametrize("source", [JsonLines, Parquet, Tar])
def test_another_kind_of_file_is_named_and_is_not_called_damaged(tmp_path, source):
    for name, make in [OTHERS["npz"], OTHERS["Git LFS"], OTHERS["LZ4"], ("not", lambda: RAW)]:
        (tmp_path / "a").write_bytes(make())
        with pytest.raises(FileError, match=f"a is [^.]*{name}") as error:
            len(source(tmp_path / "a"))
        assert not isinstance(error.value, DamagedError)


def test_lines_in_a_tar_file_are_not_read_with_its_headers(tmp_path):
    write_tar(tmp_path / "a.jsonl.gz", [("a.jsonl", b"1\n2\n")], "w:gz")
    with pytest.raises(FileError, match="is a tar file, not JSON Lines"):
        len(JsonLines(tmp_path))


def test_arrays_that_were_saved_one_after_another_are_not_called_cut_short(tmp_path):
    (tmp_path / "a.npy").write_bytes(written(lambda sink: np.save(sink, TOKENS)) * 2)
    with pytest.raises(FileError, match="goes on after the 5,000 tokens"):
        len(Tokens(tmp_path, 4))


def megatron_index(lengths, code, itemsize, has_documents=True):
    lengths = np.array(lengths, "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    tables = lengths.tobytes() + offsets.tobytes()
    if not has_documents:
        return header + tables
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    return header + struct.pack("<Q", len(documents)) + tables + documents.tobytes()


class TestMegatron:
    @pytest.fixture
    def path(self, tmp_path):
        np.arange(100_000, 100_016, dtype="<i4").tofile(tmp_path / "web.bin")
        return tmp_path / "web.bin"

    @pytest.mark.parametrize("has_documents", [True, False], ids=["Megatron", "fairseq"])
    @pytest.mark.parametrize("is_remote", [False, True])
    def test_the_type_is_that_of_the_index(self, path, has_documents, is_remote):
        path.with_suffix(".idx").write_bytes(megatron_index([5, 7, 4], 4, 4, has_documents))
        options = {"filesystem": counting_filesystem() if is_remote else None}
        windows = [sample["input_ids"] for sample in Tokens(path.parent, 4, **options)]
        assert np.concatenate(windows).tolist() == list(range(100_000, 100_016))
        with pytest.raises(FileError, match=r"holds int32, and dtype is uint16. Leave dtype out"):
            len(Tokens(path, 4, dtype="uint16", **options))

    def test_an_index_that_comes_changes_or_goes_is_noticed_despite_the_cache(self, path):
        index = path.with_suffix(".idx")
        assert len(Tokens(path, 4, dtype="uint16")) == 8
        index.write_bytes(megatron_index([16], 4, 4))
        with pytest.raises(FileError, match="holds int32"):
            len(Tokens(path, 4, dtype="uint16"))
        assert len(Tokens(path, 4)) == 4
        index.write_bytes(megatron_index([8], 5, 8))
        assert len(Tokens(path, 4)) == 2
        index.unlink()
        with pytest.raises(FileError, match="Pass the dtype"):
            len(Tokens(path, 4))

    @pytest.mark.parametrize(
        ("index", "error", "message"),
        [
            (megatron_index([10, 10], 4, 4), DamagedError, "bin is cut short.*web.idx says"),
            (megatron_index([10], 4, 4), FileError, "bin goes on after the 10 tokens.*web.idx"),
            (megatron_index([8, 8], 4, 4)[:-9], DamagedError, "idx is cut short"),
            (b"", DamagedError, "idx is cut short"),
            (megatron_index([16], 7, 4), FileError, "type code 7"),
            (b"TNTIDX\0\0" + bytes(60), FileError, "--dataset-impl mmap"),
        ],
        ids=["short tokens", "long tokens", "short index", "empty index", "floats", "older kind"],
    )
    def test_a_pair_that_does_not_agree_is_refused(self, path, index, error, message):
        path.with_suffix(".idx").write_bytes(index)
        with pytest.raises(FileError, match=message) as raised:
            len(Tokens(path, 4, dtype="int32"))
        assert type(raised.value) is error

    def test_a_later_start_reads_nothing_and_asks_for_no_index(self, path, monkeypatch):
        path.with_suffix(".idx").write_bytes(megatron_index([16], 4, 4))
        np.arange(8, dtype="<i4").tofile(path.with_name("plain.bin"))
        filesystem = counting_filesystem()
        len(Tokens(path.parent, 4, dtype="int32", filesystem=filesystem))
        filesystem.ranges.clear()
        asked = []
        info = filesystem.info
        monkeypatch.setattr(filesystem, "info", lambda at: asked.append(str(at)) or info(at))
        assert len(Tokens(path.parent, 4, dtype="int32", filesystem=filesystem)) == 6
        assert not filesystem.ranges
        assert str(path.with_name("plain.idx")) not in asked

    def test_another_programs_index_is_left_alone(self, path):
        np.array([0, 5, 12, 16]).tofile(path.with_suffix(".idx"))
        assert len(Tokens(path, 4, dtype="int32")) == 4
