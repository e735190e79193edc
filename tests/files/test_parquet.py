"""Parquet's columns, its partitions, and the memory that it takes."""

import gc
import io

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from evenfeed import FileError, Loader, Packed, Parquet
from evenfeed.sources.files import row_groups
from tests.files.writing import write_parquet
from tests.support import real_rows


def write_folders(root, *folders):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        write_parquet(root / folder / "a.parquet", [{"x": number}])


def column(source, name):
    return [row[name] for row in sorted(source, key=lambda row: row["x"])]


class TestPartitions:
    def test_what_pyarrow_writes_comes_back(self, tmp_path):
        rows = [
            {"x": 0, "label": -3, "place": "a/b=c 100%", "code": "007"},
            {"x": 1, "label": None, "place": "São+Paulo", "code": "12"},
            {"x": 2, "label": 10, "place": None, "code": "12"},
        ]
        table = pyarrow.Table.from_pylist(rows)
        parquet.write_to_dataset(table, tmp_path, partition_cols=["label", "place", "code"])
        for paths in (tmp_path, tmp_path / "**/*.parquet", sorted(tmp_path.rglob("*.parquet"))):
            assert sorted(Parquet(paths), key=lambda row: row["x"]) == rows

    def test_columns_may_name_them_in_any_order(self, tmp_path):
        write_folders(tmp_path, "lang=en/day=1")
        assert list(Parquet(tmp_path, columns=["day", "x"])[0].items()) == [("day", 1), ("x", 0)]
        assert list(Parquet(tmp_path, columns=["lang"])) == [{"lang": "en"}]
        assert list(Parquet(tmp_path, columns=["x"])) == [{"x": 0}]
        with pytest.raises(FileError, match="has no column 'year'"):
            len(Parquet(tmp_path, columns=["year"]))

    def test_folders_above_the_one_that_is_passed_count_only_if_named(self, tmp_path):
        write_folders(tmp_path, "run=3/lang=en")
        assert Parquet(tmp_path)[0] == {"x": 0, "run": 3, "lang": "en"}
        assert Parquet(tmp_path / "run=3")[0] == {"x": 0, "lang": "en"}
        assert Parquet(tmp_path / "run=3", columns=["run"])[0] == {"run": 3}

    def test_a_files_own_column_wins_and_a_missing_key_is_none(self, tmp_path):
        write_folders(tmp_path, "other", "x=7/lang=en")
        assert list(Parquet(tmp_path)) == [{"x": 0, "lang": None}, {"x": 1, "lang": "en"}]

    def test_a_type_follows_the_files_that_are_there_now_and_so_do_lengths(self, tmp_path):
        def packed_length():
            rows = Packed(Parquet(tmp_path), 8, tokens=lambda row: [1] * len(repr(row["part"])))
            return sum(int((row["segment_ids"] > 0).sum()) for row in rows)

        write_folders(tmp_path, "part=1")
        assert (column(Parquet(tmp_path), "part"), packed_length()) == ([1], 1)
        write_folders(tmp_path, "part=a")
        assert (column(Parquet(tmp_path), "part"), packed_length()) == (["1", "a"], 6)


def test_the_start_of_flat_names_is_no_column(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"images.left": 1, "pose": {"arm.x": 2}}])
    for name in ("images", "pose.arm"):
        with pytest.raises(FileError, match=f"has no column '{name}'"):
            len(Parquet(tmp_path, columns=[name]))
    both = Parquet(tmp_path, columns=["images.left", "pose.arm.x"])
    assert list(both) == [{"images.left": 1, "pose": {"arm.x": 2}}]


def test_columns_of_one_name_do_not_replace_each_other(tmp_path):
    parquet.write_table(pyarrow.table([[1], [2], [3]], ["a", "a", "b"]), tmp_path / "a.parquet")
    with pytest.raises(FileError, match="several columns named 'a'"):
        len(Parquet(tmp_path))
    assert list(Parquet(tmp_path, columns=["b"])) == [{"b": 3}]


@pytest.mark.parametrize("has_page_index", [False, True])
def test_files_that_were_joined_are_not_read_as_one_of_them(tmp_path, has_page_index):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for number, path in enumerate(paths):
        write_parquet(path, [{"x": number}], write_page_index=has_page_index)
    assert column(Parquet(paths), "x") == [0, 1]
    paths[0].write_bytes(paths[0].read_bytes() + paths[1].read_bytes())
    with pytest.raises(FileError, match="several Parquet files that were joined"):
        len(Parquet(paths))


def test_indexing_frees_large_footers_at_once(tmp_path):
    def count_footers():
        return sum(type(each) is parquet.FileMetaData for each in gc.get_objects())

    for name in "abc":
        parquet.write_table(pyarrow.table({"x": range(1000)}), tmp_path / f"{name}.pq", 1)
    gc.disable()
    try:
        before = count_footers()
        source = Parquet(tmp_path, columns=["x"])
        assert (len(source), count_footers()) == (3000, before)
    finally:
        gc.enable()


def repeated(texts, indices):
    return pyarrow.DictionaryArray.from_arrays(np.array(indices, np.int32), texts)


LONG = "x" * 50_000
SHORT_THEN_LONG = repeated(["a", LONG], [0] * 2000 + [1] * 1500)
NOISE = np.random.default_rng(0).bytes(50_000)
REPEATS = {
    "long after short": lambda: SHORT_THEN_LONG,
    "in a struct": lambda: pyarrow.StructArray.from_arrays([SHORT_THEN_LONG], ["text"]),
    "after empty lists": lambda: pyarrow.array([[]] * 1000 + [[LONG]] * 1500),
    "that do not compress": lambda: pyarrow.array([NOISE] * 1500),
    "of fixed width": lambda: pyarrow.array([NOISE] * 1500, pyarrow.binary(len(NOISE))),
}


def parts_of(values, **options):
    stream = io.BytesIO()
    parquet.write_table(pyarrow.table({"x": values}), stream, **options)
    parts = list(row_groups.decode(stream, parquet.read_metadata(stream), 0, None, "It"))
    assert pyarrow.Table.from_batches(parts) == parquet.read_table(stream)
    return parts


@pytest.mark.parametrize("how", REPEATS)
def test_values_that_are_stored_once_are_decoded_in_small_parts(how):
    assert max(part.nbytes for part in parts_of(REPEATS[how](), store_schema=False)) < 20 << 20


def test_categories_do_not_count_towards_each_part(monkeypatch):
    monkeypatch.setattr(row_groups, "_PART_BYTES", 50_000)
    texts = [NOISE[start : start + 100] for start in range(1000)]
    assert len(parts_of(repeated(texts, np.arange(5000) % 1000))) < 50


def test_tokens_that_are_nearly_all_padding_are_read(tmp_path):
    rows, length = 8000, 4096
    tokens = np.zeros((rows, length), np.int16)
    tokens[:, :10] = np.random.default_rng(0).integers(30_000, size=(rows, 10))
    ids = pyarrow.FixedSizeListArray.from_arrays(tokens.ravel(), length)
    parquet.write_table(pyarrow.table({"ids": ids}), tmp_path / "a.parquet")
    assert Parquet(tmp_path)[-1] == {"ids": tokens[-1].tolist()}


def test_a_small_file_with_a_huge_row_or_countless_rows_is_refused(tmp_path):
    row = pyarrow.ListArray.from_arrays([0, 100_000], repeated(["x" * 100_000], [0] * 100_000))
    bombs = {"in each row": row, "more than 10,000,000 rows": pyarrow.nulls(11_000_000)}
    for message, values in bombs.items():
        parquet.write_table(
            pyarrow.table({"x": values}), tmp_path / "a.parquet", store_schema=False
        )
        with pytest.raises(FileError, match=message) as error:
            Parquet(tmp_path)[0]
        assert "damaged" not in str(error.value)


def test_a_row_group_that_would_fill_the_cache_is_refused_and_can_be_skipped(tmp_path, monkeypatch):
    small = row_groups.PARQUET_DECODED._replace(allowed=1 << 20, per_byte=500)
    monkeypatch.setattr(row_groups, "PARQUET_DECODED", small)
    table = pyarrow.table({"n": range(3500), "x": SHORT_THEN_LONG})
    parquet.write_table(table, tmp_path / "a.parquet", 2000, store_schema=False)
    first = Loader(Parquet(tmp_path), 100)
    with pytest.raises(FileError, match=r'(?s)smaller row groups.*1,500 sample.*"skip"'):
        list(first)
    second = Loader(Parquet(tmp_path), 100, on_error="skip", max_skipped=1.0)
    second.load_state_dict(first.state_dict())
    assert real_rows(second, "n") == []
    assert real_rows(second, "n") == list(range(2000))


def test_values_are_those_of_pyarrow_with_and_without_nulls(tmp_path):
    rng = np.random.default_rng(0)

    def sometimes(make, share):
        return [None if rng.random() < share else make() for _ in range(1100)]

    def numbers(kind):
        size = np.dtype(kind).itemsize
        return lambda count: np.frombuffer(rng.bytes(count * size), kind).tolist()

    columns = {}
    for share in (0, 0.3):
        for name in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"):
            kind, draw = pyarrow.from_numpy_dtype(name), numbers(name)
            values = sometimes(lambda draw=draw: draw(1)[0], share)
            columns[f"{name} {share}"] = pyarrow.array(values, kind)
            lists = sometimes(lambda draw=draw: draw(rng.integers(3)), share)
            columns[f"list of {name} {share}"] = pyarrow.array(lists, pyarrow.list_(kind))
        columns[f"large list {share}"] = pyarrow.array(lists, pyarrow.large_list(kind))
        texts = sometimes(lambda: "a\0é語\U0001f600"[: rng.integers(6)], share)
        columns[f"text {share}"] = pyarrow.array(texts)
        columns[f"large text {share}"] = pyarrow.array(texts, pyarrow.large_string())
        inner = [{"text": text, "flag": text == ""} if text != "a" else None for text in texts]
        rows = [{"inner": each, "list": lists[0]} if each else None for each in inner[::-1]]
        columns[f"struct {share}"] = pyarrow.array(rows)
    columns["empty texts"] = pyarrow.array([""] * 1100)
    columns["empty lists"] = pyarrow.array([[]] * 1100, pyarrow.list_(pyarrow.int32()))
    columns["lists with nulls"] = pyarrow.array([[1, None], [2]] * 550)
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")

    expected = parquet.read_table(tmp_path / "a.parquet").to_pylist()
    found = Parquet(tmp_path / "a.parquet").read(np.arange(1100))
    # Unlike equality, a text tells 1 from 1.0, and takes NaN for itself.
    for row, wanted in zip(found, expected, strict=True):
        assert repr(row) == repr(wanted)
