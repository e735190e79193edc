import bz2
import codecs
import gzip
import json
import lzma
import math
import random
import sys

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenfeed import ConfigError, EvenfeedWarning, FileError, JsonLines, Loader, SampleError
from evenfeed.errors import DamagedError
from evenfeed.sources.files import json_lines, lines
from tests.support import real_rows

ROWS = [{"n": 0, "text": "café \u2028 \x85 \U0001f600"}, {"n": 1, "text": "a\nb"}, {"n": 2**70}]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
PLAIN = b"\n".join(LINES) + b"\n"


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def saved(tmp_path, data, name="data.jsonl", **options):
    (tmp_path / name).write_bytes(data)
    return JsonLines(tmp_path / name, **options)


SAVED = {
    "plain": PLAIN,
    "no final newline": PLAIN[:-1],
    "BOM": codecs.BOM_UTF8 + PLAIN,
    "BOM on a line of its own": codecs.BOM_UTF8 + b"\r\n" + PLAIN,
    "joined, each with a BOM": b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES),
    "CRLF": PLAIN.replace(b"\n", b"\r\n"),
    "CR": PLAIN.replace(b"\n", b"\r"),
    "CRLF made twice": PLAIN.replace(b"\n", b"\r\r\n"),
    "blank lines": b"\n \t\n" + PLAIN.replace(b"\n", b"\n\n") + b"  ",
    "indented": b"".join(b"  " + line + b" \n" for line in LINES),
    "gzip": gzip.compress(PLAIN),
    "gzip members that end within a line": gzip.compress(PLAIN[:9]) + gzip.compress(PLAIN[9:]),
    "gzip, padded": gzip.compress(PLAIN) + bytes(100),
    "zstd frames": zstd(PLAIN[:9]) + zstd(PLAIN[9:]),
    "zstd after a skippable frame": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd(PLAIN),
    "bzip2": bz2.compress(PLAIN),
    "xz": lzma.compress(PLAIN),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_ordinary_way_of_saving_gives_the_same_samples(tmp_path, how):
    assert list(saved(tmp_path, SAVED[how])) == ROWS


def test_what_pythons_json_writes_comes_back(tmp_path):
    source = saved(tmp_path, b'NaN\n"\\ud83d"\nnull\n[1]\n')
    assert math.isnan(source[0])
    assert [source[1], source[2], source[-1]] == ["\ud83d", None, [1]]


@pytest.mark.filterwarnings("ignore:.* are empty")
@settings(suppress_health_check=list(HealthCheck), max_examples=60)
@given(
    lines=st.lists(st.tuples(st.sampled_from(["", " ", "12", '"ab cd"']), st.integers(0, 2))),
    chunk=st.integers(2, 9),
)
def test_lines_and_their_numbers_do_not_depend_on_where_reads_end(
    tmp_path_factory, monkeypatch, lines, chunk
):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", chunk)
    data = "".join(text + ("\n", "\r\n", "\r")[end] for text, end in lines).encode()
    expected = [
        (n, json.loads(line)) for n, line in enumerate(data.splitlines(), 1) if line.strip()
    ]
    source = saved(tmp_path_factory.mktemp("lines"), data)
    assert list(source) == [value for _, value in expected]
    for row, (number, _) in enumerate(expected):
        assert source.describe_sample(row).endswith(f"row {row} (line {number})")


def test_empty_files_have_no_samples(tmp_path):
    for name, data in {"a": b"", "b": PLAIN, "c": b"\n\n", "d": gzip.compress(b"")}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(data)
    with pytest.warns(EvenfeedWarning, match=r"a\.jsonl\) are empty"):
        source = JsonLines(tmp_path)
    assert list(source) == ROWS
    assert source.locate(2) == (str(tmp_path / "b.jsonl"), 2)


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (b'{"n": ', "is not JSON"),
        (b'{"n": 1} {"n": 2}', r"is not JSON \(Extra data, at column 10"),
        (b'{"n": "caf\xe9"}', "is not UTF-8"),
        (b"[" * 100_000, "(cannot be read|is not JSON)"),
    ],
    ids=["unfinished", "two values", "Latin-1", "too deep"],
)
def test_a_bad_line_names_its_file_and_number_and_can_be_skipped(tmp_path, bad, fault):
    source = saved(tmp_path, b'{"n": 0}\r\n\r\n' + bad + b'\r\n{"n": 2}\r\n')
    with pytest.raises(SampleError, match=f"data.jsonl, line 3, {fault}") as error:
        Loader(source, 3, shuffle=True).peek()
    assert error.value.ids == (1,)
    assert real_rows(Loader(source, 3, on_error="skip"), "n") == [0, 2]


def test_a_last_line_that_is_cut_short_says_so(tmp_path):
    with pytest.raises(ValueError, match=r"line 3, is not JSON.*may be cut short"):
        saved(tmp_path, PLAIN[:-3])[2]


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, compress):
    with pytest.raises(FileError, match=r"data.jsonl is cut short or damaged, at or before byte"):
        len(saved(tmp_path, compress(PLAIN * 50)[:-6]))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_refused_as_not_utf8(tmp_path, encoding):
    with pytest.raises(FileError, match="is not UTF-8"):
        len(saved(tmp_path, PLAIN.decode().encode(encoding)))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS[0], indent=2),
        "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
    ],
    ids=["a list", "an indented list", "an indented object", "a list with a row a line"],
)
def test_a_json_document_is_not_taken_for_lines(tmp_path, text):
    with pytest.raises(FileError, match="one JSON document"):
        len(saved(tmp_path, text.encode(), "data.json"))


def write_tables(folder, names, orient):
    import pandas

    for number, name in enumerate(names):
        pandas.DataFrame({"x": [number, 2], "y": [3, 4]}).to_json(folder / name, orient=orient)


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
def test_a_table_on_one_line_is_not_taken_for_one_sample(tmp_path, orient):
    write_tables(tmp_path, ["a.json"], orient)
    with pytest.raises(FileError, match=r"whole table on one line|one JSON document"):
        len(JsonLines(tmp_path))


@pytest.mark.parametrize("names", [["a.jsonl"], ["a.jsonl", "b.jsonl"], ["a.json", "b.json"]])
def test_pandas_default_layout_is_refused_under_any_name(tmp_path, names):
    write_tables(tmp_path, names, None)
    with pytest.raises(FileError, match="whole table on one line"):
        len(JsonLines(tmp_path))


def test_a_file_may_hold_one_chat_as_a_list(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for count, name in enumerate(["a.jsonl", "b.jsonl"], 1):
        (tmp_path / name).write_text(json.dumps(chat))
        with pytest.warns(EvenfeedWarning, match="If that is a whole table"):
            assert list(JsonLines(tmp_path)) == [chat] * count


@pytest.mark.parametrize("sample", [{"ids": [1], "labels": [2]}, {"0": {"x": 1}, "1": {"x": 2}}])
def test_each_file_may_hold_one_sample(tmp_path, sample):
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps(sample))
    assert list(JsonLines(tmp_path)) == [sample] * 2


def test_one_sample_may_hold_lists_if_its_file_is_named_as_lines(tmp_path):
    text = b'{"version": 2, "messages": [{"role": "user"}, {"role": "assistant"}]}'
    with pytest.raises(FileError, match=r"whole table on one line.*ends in \.jsonl"):
        len(saved(tmp_path, text, "data.json"))
    assert list(saved(tmp_path, text)) == [json.loads(text)]


@pytest.mark.parametrize("start", [0, 1000, 5000])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_stretch_of_zeros_is_damage_and_not_one_bad_line(tmp_path, start, compress):
    data = (PLAIN * 100)[:6000]
    with pytest.raises(DamagedError, match=f"zeros begin at byte {start:,} "):
        len(saved(tmp_path, compress(data[:start] + bytes(1000) + data[start + 1000 :])))


def test_a_line_past_the_limit_is_refused_without_reading_on(tmp_path):
    # The end is damaged, which reading all of it would report instead.
    data = gzip.compress(PLAIN) + gzip.compress(b"7" * (1 << 20)) * 50 + b"\x1f\x8bdamage"
    with pytest.raises(FileError, match="line 4, is longer than max_line_bytes=2,000,000"):
        len(saved(tmp_path, data, max_line_bytes=2_000_000))


def test_a_folders_json_files_are_data_only_if_it_has_no_other(tmp_path):
    (tmp_path / "c4.json.gz").write_bytes(gzip.compress(PLAIN))
    assert list(JsonLines(tmp_path)) == ROWS
    (tmp_path / "more.jsonl").write_bytes(b"1\n")
    with pytest.raises(FileError, match=r"c4.json.gz\) may be data too"):
        JsonLines(tmp_path)


def test_a_compressed_copy_is_pointed_out(tmp_path):
    import pandas

    table = pandas.DataFrame({"x": [1, 2, 3]})
    (tmp_path / "both").mkdir()
    for name in ("a.jsonl", "a.jsonl.gz"):
        table.to_json(tmp_path / "both" / name, orient="records", lines=True)
    with pytest.raises(FileError, match=r"a\.jsonl is listed 2 times"):
        JsonLines(tmp_path / "both")


ODD_VALUES = ["NaN", "Infinity", "-Infinity", "1e999", "-1e-999", "-0", "-0.0", "null", "true"]
ODD_TEXTS = ["a", "é", "語", "\U0001f600", "\x7f", r"\n", r"\/", r"\u0000", r"\ud83d", r"\ude00"]


def random_json(rng, depth=3):
    def digits():
        return str(rng.randrange(10 ** rng.choice([1, 5, 17, 19, 20, 21, 40])))

    def text():
        return '"' + "".join(rng.choices(ODD_TEXTS, k=rng.randrange(3))) + '"'

    def some():
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(4))]

    sign = rng.choice(["", "-"])
    makers = [
        lambda: rng.choice(ODD_VALUES),
        lambda: sign + digits(),
        lambda: sign + str(rng.choice([2**53, 2**63, 2**64, 10**19]) + rng.randrange(-2, 3)),
        lambda: f"{sign}{digits()}.{digits()}",
        lambda: f"{sign}{digits()}{rng.choice(['e', '.5E'])}{rng.randrange(-350, 320)}",
        text,
        lambda: "[" + ", ".join(some()) + "]",
        # There are so few texts that keys repeat.
        lambda: "{" + ",".join(f"{text()}:{value}" for value in some()) + "}",
    ]
    return rng.choice(makers if depth else makers[:-2])()


def test_any_line_has_the_value_or_the_fault_that_json_finds():
    rng = random.Random(0)
    for _ in range(20_000):
        line = bytearray(random_json(rng).encode())
        if rng.random() < 0.3:
            at = rng.randrange(len(line) + 1)
            line[at : at + rng.randrange(2)] = [rng.choice(b'\0\t\f "\\,.0e+-]}\xed\xff')]
        line = rng.choice([b"", b" ", codecs.BOM_UTF8]) + line + rng.choice([b"", b"\r\n"])
        try:
            expected = json.loads(line.strip(lines.BLANK).decode())
        except ValueError:
            with pytest.raises(lines.BadLine, match=r"is not (JSON|UTF-8)"):
                lines.parse(line)
        else:
            # Unlike equality, a text tells 1 from 1.0 and the order of keys.
            assert ascii(lines.parse(line)) == ascii(expected), line


def test_a_missing_parser_is_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    lines.strict_parser.cache_clear()
    with pytest.raises(ConfigError, match=r"needs msgspec.*files extra"):
        saved(tmp_path, PLAIN)
