"""A compressed file is read to its true end, or is refused."""

import bz2
import gzip
import lzma
import subprocess

import numpy as np
import pyarrow
import pytest

from evenfeed import FileError, JsonLines
from evenfeed.errors import DamagedError

COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}
ROWS = np.random.default_rng(0).integers(10**9, size=900).tolist()
TEXTS = [b"".join(b"%d\n" % row for row in ROWS[start : start + 300]) for start in (0, 300, 600)]


@pytest.fixture(params=COMPRESSORS)
def streams(request):
    return [COMPRESSORS[request.param](text) for text in TEXTS]


def saved(tmp_path, *parts):
    (tmp_path / "a.jsonl").write_bytes(b"".join(parts))
    return JsonLines(tmp_path / "a.jsonl")


def test_all_streams_are_read_also_if_a_record_was_filled_with_zeros(tmp_path, streams):
    padded = [stream + bytes(-len(stream) % 10240) for stream in streams]
    for parts in (streams, padded, [*streams, bytes(100)]):
        assert list(saved(tmp_path, *parts)) == ROWS


def test_xz_may_have_zeros_between_its_streams(tmp_path):
    assert list(saved(tmp_path, bytes(4).join(map(lzma.compress, TEXTS)))) == ROWS


def test_streams_do_not_depend_on_where_reads_end(tmp_path, streams, monkeypatch):
    monkeypatch.setattr("evenfeed.sources.files.compression._INPUT_BYTES", 3)
    monkeypatch.setattr("evenfeed.sources.files.records._BUFFER_BYTES", 5)
    assert list(saved(tmp_path, *streams, bytes(7))) == ROWS


@pytest.mark.parametrize("lost", [1, 2])
def test_a_later_stream_that_is_lost_or_damaged_is_not_passed_over(tmp_path, streams, lost):
    stream = streams[lost]
    half = len(stream) // 2
    faults = [
        bytes(len(stream)),
        stream[:half] + bytes(len(stream) - half),
        b"?" + stream[1:],
        stream[:3],
        stream[:half],
        stream[:-1],
    ]
    for fault in faults:
        with pytest.raises(DamagedError, match=r"a.jsonl is (cut short or )?damaged"):
            len(saved(tmp_path, *streams[:lost], fault, *streams[lost + 1 :]))


@pytest.mark.parametrize("tail", [b"rubbish", bytes(1 << 20), bytes(20) + b"x"], ids=len)
def test_nothing_else_may_follow_the_last_stream(tmp_path, streams, tail):
    with pytest.raises(DamagedError, match=r"zeros begin at|is not (gzip|zstd|bzip2|xz)"):
        len(saved(tmp_path, *streams, tail))


def zstd_command(*flags):
    return subprocess.run(["zstd", *flags], input=TEXTS[0], capture_output=True, check=True).stdout


def test_zstd_with_the_longest_window_is_read(tmp_path):
    assert list(saved(tmp_path, zstd_command("--long=31"))) == ROWS[:300]


def test_a_file_that_needs_a_dictionary_is_not_called_damaged(tmp_path):
    # After the magic, this says that one byte names a dictionary. One raw block follows.
    frame = b"\x28\xb5\x2f\xfd\x01\x00\x07" + b"\x11\0\0" + b"1\n"
    with pytest.raises(FileError, match="with no dictionary") as error:
        len(saved(tmp_path, frame))
    assert not isinstance(error.value, DamagedError)


@pytest.mark.parametrize(
    ("line", "limit"),
    [(b'"%s"\n' % (b"a" * 1021), "more than 268,435,456 bytes"), (b"1\n", "10,000,000 rows")],
    ids=["bytes", "lines"],
)
def test_a_bomb_is_refused_long_before_its_end(tmp_path, line, limit):
    mebibyte = COMPRESSORS["zstd"](line * ((1 << 20) // len(line)))
    with pytest.raises(FileError, match=f"{limit}.*decompress it yourself") as error:
        len(saved(tmp_path, mebibyte * 2000, b"The end is never reached."))
    assert not isinstance(error.value, DamagedError)


def test_a_line_that_would_be_gigabytes_of_lists_is_refused(tmp_path):
    with pytest.raises(FileError, match="10,000,000 rows or values"):
        len(saved(tmp_path, COMPRESSORS["zstd"](b"1\n[" + b"[]," * 6_000_000 + b"1]\n")))
