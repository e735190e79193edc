"""Lists as arrays, a column of numbers, and the most lanes that a source offers."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from evenfeed import FileError, JsonLines, Loader, Parquet, SampleError
from evenfeed.sources.files import index
from evenfeed.sources.files.parquet import ParquetFormat
from evenfeed.sources.files.portions import Portion
from tests.files.writing import (
    counting_filesystem,
    open_corpus,
    write_corpus,
    write_json_lines,
    write_parquet,
)


def saved(tmp_path, **columns):
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=40)
    return tmp_path / "a.parquet"


class TestArrays:
    @pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", "float32", "bool"])
    @pytest.mark.parametrize("list_of", [pa.list_, pa.large_list, lambda kind: pa.list_(kind, 3)])
    def test_a_list_of_numbers_keeps_its_values_and_type(self, tmp_path, dtype, list_of):
        rows = (np.arange(300).reshape(100, 3) % 7).astype(dtype)
        column = pa.array(rows.tolist(), list_of(pa.from_numpy_dtype(rows.dtype)))
        source = Parquet(saved(tmp_path, ids=column), arrays=True)
        source[50]["ids"][:] = 0
        np.testing.assert_array_equal([sample["ids"] for sample in source], rows, strict=True)

    @pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float64"])
    def test_lists_of_any_length_are_found_in_each_part_of_a_group(self, tmp_path, dtype):
        # The first part has only empty lists, and so no numbers at all.
        rows = [np.arange(id, id + id // 20 % 4).astype(dtype) for id in range(2500)]
        parquet.write_table(pa.table({"ids": rows}), tmp_path / "a.parquet")
        for sample, row in zip(Parquet(tmp_path / "a.parquet", arrays=True), rows, strict=True):
            np.testing.assert_array_equal(sample["ids"], row, strict=True)

    def test_nested_lists_are_arrays_and_all_else_is_as_before(self, tmp_path):
        path = saved(
            tmp_path,
            ids=[[], None],
            more=[[[1], None, [2, 3]], []],
            meta=[{"ids": [4], "name": "a"}, None],
            words=[["a"], []],
            pairs=pa.array([[(1, 2)], []], pa.map_(pa.int8(), pa.int8())),
        )
        plain = Parquet(path)
        first, second = plain.with_arrays()
        assert second == plain[1]
        assert [repr(first["more"]), repr(first["meta"])] == [
            "[array([1]), None, array([2, 3])]",
            "{'ids': array([4]), 'name': 'a'}",
        ]
        assert (first["ids"], first["words"], first["pairs"]) == ([], ["a"], [(1, 2)])

    def test_a_null_in_a_list_fails_only_its_sample(self, tmp_path):
        source = Parquet(saved(tmp_path, ids=[[1, 2], [3, None]]), arrays=True)
        assert source[0]["ids"].dtype == np.int64
        with pytest.raises(SampleError, match="'ids' has a null among its numbers"):
            list(Loader(source, 1))

    def test_a_copy_shares_states_and_blocks_but_not_what_is_made_of_samples(self, tmp_path):
        filesystem = counting_filesystem()
        plain = Parquet(saved(tmp_path, ids=[[n] for n in range(40)]), filesystem=filesystem)
        assert plain[0] == {"ids": [0]}
        filesystem.ranges.clear()
        arrays = plain.with_arrays()
        assert [type(source[0]["ids"]) for source in (arrays, plain)] == [np.ndarray, list]
        assert not filesystem.ranges

        assert Loader(arrays, 4).state_dict() == Loader(plain, 4).state_dict()
        assert arrays.listing_name == plain.listing_name
        assert arrays.samples_by_file() != plain.samples_by_file()
        portion = Portion(0, 0, plain.listed[0].size)
        assert arrays.open_scanned(portion, 0).name != plain.open_scanned(portion, 0).name


class TestColumn:
    @pytest.mark.parametrize("suffix", ["parquet", "jsonl", "jsonl.zst"])
    def test_it_is_mapped_and_only_a_new_file_is_read_again(self, tmp_path, suffix):
        filesystem = counting_filesystem()
        folder = write_corpus(tmp_path, suffix, 3, 200)
        paths = sorted(folder.iterdir())
        open_corpus(paths[:2], suffix, filesystem=filesystem).column("id")
        filesystem.ranges.clear()
        column = open_corpus(paths, suffix, filesystem=filesystem).column("id")
        np.testing.assert_array_equal(column, np.arange(600), strict=True)
        assert not column.flags.writeable
        assert {path for path, _, _ in filesystem.ranges} == {str(paths[2])}

    def test_parquet_reads_that_column_alone_even_if_samples_lack_it(self, tmp_path):
        rows = [{"n": n, "text": np.random.default_rng(n).bytes(2000)} for n in range(2000)]
        write_parquet(tmp_path / "a.parquet", rows, row_group_size=500)
        filesystem = counting_filesystem()
        source = Parquet(tmp_path, columns=["text"], filesystem=filesystem)
        assert source.column("n").tolist() == list(range(2000))
        assert filesystem.bytes_read < source.listed[0].size / 10

    @pytest.mark.filterwarnings("ignore:.*are empty")
    def test_fields_partitions_and_files_of_several_types(self, tmp_path):
        for year, value in ((1, 7), (2, 0.5)):
            (tmp_path / f"year={year}").mkdir()
            rows = [{"meta": {"n": value, "other": "x"}}] * year
            write_parquet(tmp_path / f"year={year}/a.parquet", rows)
        (tmp_path / "year=1/b.parquet").touch()
        source = Parquet(tmp_path)
        assert source.column("meta.n").tolist() == [7, 0.5, 0.5]
        assert source.column("year").tolist() == [1, 2, 2]

    @pytest.mark.parametrize(
        ("write", "kind"), [(write_parquet, Parquet), (write_json_lines, JsonLines)]
    )
    @pytest.mark.parametrize("name", ["text", "ids", "some", "flag", "meta", "absent"])
    def test_what_is_not_one_number_is_refused_by_name(self, tmp_path, write, kind, name):
        row = {"text": "1", "ids": [1], "some": 1, "flag": True, "meta": {"a": 1, "b": 2}}
        write(tmp_path / "part", [row, {**row, "some": None}])
        with pytest.raises(FileError, match=f"'{name}'") as raised:
            kind(tmp_path / "part").column(name)
        assert str(tmp_path / "part") in str(raised.value)

    @pytest.mark.parametrize(("suffix", "name"), [("tar", "__key__"), ("npy", "id")])
    def test_what_is_no_number_is_refused(self, corpus, suffix, name):
        with pytest.raises(FileError, match=f"column '{name}'"):
            open_corpus(corpus(suffix), suffix).column(name)

    def test_a_bad_line_is_named(self, tmp_path):
        (tmp_path / "a.jsonl").write_text('{"n": 1}\n{oh\n')
        with pytest.raises(FileError, match=r"'n' cannot be read: .*a\.jsonl, line 2"):
            JsonLines(tmp_path).column("n")


class TestMostLanes:
    def write(self, tmp_path, groups):
        """A group is 8,000 bytes once it is decoded, and far less in its file."""
        rows = [{"ids": [0] * 1000}] * groups
        write_parquet(tmp_path / "a.parquet", rows, row_group_size=1)
        return tmp_path / "a.parquet"

    @pytest.mark.parametrize(("groups", "most"), [(3, 32), (263, 32), (807, 100)])
    def test_it_is_an_eighth_of_the_blocks_and_at_least_32(self, tmp_path, groups, most):
        blocks = Parquet(self.write(tmp_path, groups)).blocks
        assert (blocks.lanes, blocks.most_lanes) == (32, most)

    @pytest.mark.parametrize("lanes", [32, 4, None])
    def test_a_count_that_is_given_holds(self, tmp_path, lanes):
        blocks = Parquet(self.write(tmp_path, 800), lanes=lanes).blocks
        assert (blocks.lanes, blocks.most_lanes) == (lanes, 0)

    @pytest.mark.parametrize(("fitting", "most"), [(50, 50), (5, 32)])
    @pytest.mark.parametrize("is_index_older", [False, True])
    def test_decoded_blocks_must_fit(self, tmp_path, monkeypatch, fitting, most, is_index_older):
        path = self.write(tmp_path, 800)
        if is_index_older:
            with monkeypatch.context() as older:
                index_of = ParquetFormat.index

                def without_bytes(self, file):
                    found = index_of(self, file)
                    return found._replace(facts={"names": found.facts["names"]})

                older.setattr(ParquetFormat, "index", without_bytes)
                len(Parquet(path, lanes=32))
        monkeypatch.setattr(index, "MOST_BYTES_IN_LANES", fitting * 8000)
        assert Parquet(path).blocks.most_lanes == most
