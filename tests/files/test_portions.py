"""Reading the portions of files block by block, with no index of them all."""

import gzip
import itertools
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenfeed import FileError, JsonLines, Parquet, Tar, Tokens
from evenfeed.errors import DamagedError, UnreadableError
from evenfeed.sources.files import compression, json_lines, line_blocks, line_streams
from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.files.portions import Portion
from tests.files.test_reading import in_forks
from tests.files.writing import (
    FORMATS,
    counting_filesystem,
    open_corpus,
    write_corpus,
    write_json_lines,
    write_parquet,
)

every_format = pytest.mark.parametrize("suffix", FORMATS)


def set_block_bytes(monkeypatch, count, tail):
    for module in (json_lines, line_blocks, line_streams):
        monkeypatch.setattr(module, "BLOCK_BYTES", count)
    monkeypatch.setattr(line_blocks, "_TAIL_BYTES", tail)


@pytest.fixture
def small_blocks(monkeypatch):
    set_block_bytes(monkeypatch, 10_000, 1000)


def whole(source, file=0):
    return Portion(file, 0, source.listed[file].size)


def blocks_of(source, portion):
    found = (source.open_scanned(portion, number) for number in itertools.count())
    return list(itertools.takewhile(lambda block: block is not None, found))


def samples_of(blocks):
    return [sample for block in blocks for sample in block.samples(list(range(block.rows)))]


def by_place(source, file, cuts):
    """Each sample of the portions between the cuts, in the order of where it says that it is."""
    found = []
    for start, stop in itertools.pairwise([0, *sorted(cuts), source.listed[file].size]):
        portion = Portion(file, start, stop)
        blocks = blocks_of(source, portion)
        assert source.count_blocks(portion) in (None, len(blocks))
        places = [block.locate(row) for block in blocks for row in range(block.rows)]
        found += zip(places, samples_of(blocks), strict=True)
    return sorted(found, key=lambda pair: pair[0])


def noise(count):
    rng = np.random.default_rng(0)
    return [{"id": id, "text": rng.bytes(250).hex()} for id in range(count)]


class TestListing:
    @every_format
    def test_building_a_source_reads_and_caches_nothing(self, corpus, tmp_path, suffix):
        filesystem = counting_filesystem()
        source = open_corpus(corpus(suffix), suffix, filesystem=filesystem, cache_dir=tmp_path)
        assert source.listed.sizes.tolist() == [file.size for file in source.listed]
        assert f"{len(source.files)} file(s)" in repr(source)
        assert source.listing_name
        source.with_arrays()
        assert not filesystem.ranges
        assert not list(tmp_path.iterdir())

    def test_a_listed_file_takes_a_few_bytes(self, tmp_path):
        for number in range(3000):
            (tmp_path / f"part-{number:05}.jsonl").write_text("1\n")
        JsonLines(tmp_path / "part-00000.jsonl")
        tracemalloc.start()
        source = JsonLines(tmp_path)
        before = tracemalloc.get_traced_memory()[0]
        assert source.listed[2999] is source.listed[2999]
        assert source.listed[2999].path.endswith("02999.jsonl")
        del source
        kept = before - tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert 0 < kept < 3000 * 50

    def test_the_name_follows_the_files_and_options_but_not_their_place(self, tmp_path):
        folder = write_corpus(tmp_path / "a", "npy", 2, 4)
        name = Tokens(folder, 8).listing_name
        copy = shutil.copytree(folder, tmp_path / "b")
        assert Tokens(copy, 8, lanes=3, filesystem=counting_filesystem()).listing_name == name
        assert Tokens(copy, 8, stride=4).listing_name != name
        np.save(copy / "part-001.npy", np.arange(8))
        assert Tokens(copy, 8).listing_name != name

    def test_the_name_outlasts_a_raised_limit(self, corpus):
        lines, tars = corpus("jsonl"), corpus("tar")
        assert JsonLines(lines, max_line_bytes=9).listing_name == JsonLines(lines).listing_name
        assert Tar(tars, max_member_bytes=9).listing_name == Tar(tars).listing_name


@every_format
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.usefixtures("small_blocks")
def test_portions_that_tile_a_file_give_each_sample_once(tmp_path, suffix, is_remote):
    folder = write_corpus(tmp_path / "data", suffix, 2, 150)
    indexed = open_corpus(folder, suffix)
    expected = [(indexed.locate(id), indexed[id]) for id in range(150, 300)]
    filesystem = counting_filesystem() if is_remote else None
    source = open_corpus(folder, suffix, filesystem=filesystem, cache_dir=tmp_path / "cache")
    size = source.listed[1].size
    for cuts in ([], [1, size // 3, size // 3, size // 2, size - 1]):
        np.testing.assert_equal(by_place(source, 1, cuts), expected)
    assert not list(tmp_path.glob("cache/indexes/*"))
    if is_remote:
        assert {path for path, _, _ in filesystem.ranges} == {source.listed[1].path}


LINES = st.sampled_from(
    [b"", b" ", b"1", b' "\xc3\xa9\xe2\x80\xa8" ', b'{"a": "%s"}' % (b"x" * 40)]
)


@settings(deadline=None, max_examples=60)
@given(
    lines=st.lists(st.tuples(LINES, st.sampled_from([b"\n", b"\r\n", b"\r"])), max_size=12),
    start=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    end=st.sampled_from([b"", b"2"]),
    compress=st.sampled_from([bytes, gzip.compress]),
    block_bytes=st.integers(1, 30),
    shares=st.lists(st.floats(0, 1), max_size=3),
)
def test_any_cut_of_any_lines_gives_what_python_reads(
    tmp_path_factory, lines, start, end, compress, block_bytes, shares
):
    text = b"0\n" + b"".join(itertools.chain(*lines)) + end
    expected = [json.loads(line) for line in text.splitlines() if line.strip()]
    path = tmp_path_factory.mktemp("lines") / "a.jsonl"
    path.write_bytes(compress(start + text))
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_block_bytes(monkeypatch, block_bytes, 2)
        monkeypatch.setattr(line_blocks, "HEAD_BYTES", 4)
        monkeypatch.setattr(json_lines, "CHUNK_BYTES", block_bytes)
        source = JsonLines(path, cache_dir=path.parent / "cache")
        found = by_place(source, 0, [int(share * path.stat().st_size) for share in shares])
        assert found == [((str(path), row), value) for row, value in enumerate(expected)]
        assert list(source) == expected


@every_format
@pytest.mark.usefixtures("small_blocks")
def test_sizes_are_the_same_anywhere_and_names_differ_with_the_samples(tmp_path, suffix):
    folder = write_corpus(tmp_path / "a", suffix, 2, 150)
    source = open_corpus(folder, suffix)
    copy = shutil.copytree(folder, tmp_path / "b")
    remote = open_corpus(copy, suffix, filesystem=counting_filesystem())
    blocks = blocks_of(source, whole(source))
    assert [b.nbytes for b in blocks_of(remote, whole(remote))] == [b.nbytes for b in blocks]
    assert 500 * 150 < sum(block.nbytes for block in blocks) <= 1024 * 150

    half = source.open_scanned(Portion(0, 0, 3000), 0)
    names = [block.name for block in (*blocks, half, *blocks_of(source, whole(source, 1)))]
    assert len(set(names)) == len(names)
    next(folder.glob("*000*")).chmod(0o600)
    assert open_corpus(folder, suffix).open_scanned(whole(source), 0).name == names[0]


class TestBytesRead:
    def test_a_row_group_costs_itself_and_the_footer(self, tmp_path):
        write_parquet(tmp_path / "a.parquet", noise(4000), row_group_size=200)
        filesystem = counting_filesystem()
        source = Parquet(tmp_path / "a.parquet", filesystem=filesystem)
        assert samples_of([source.open_scanned(whole(source), 7)])[0]["id"] == 1400
        assert filesystem.bytes_read < 1.1 * source.listed[0].size / 20 + (64 << 10)

    @pytest.mark.usefixtures("small_blocks")
    def test_a_range_of_lines_costs_little_more_than_itself(self, corpus):
        filesystem = counting_filesystem()
        source = JsonLines(corpus("jsonl"), filesystem=filesystem)
        source.count_blocks(whole(source))
        assert filesystem.bytes_read <= json_lines.HEAD_BYTES
        filesystem.ranges.clear()
        assert source.open_scanned(whole(source), 30).rows
        assert filesystem.bytes_read < 12_000

    @pytest.mark.parametrize("cache_bytes", [None, 0])
    def test_compressed_blocks_cost_a_prefix_and_then_one_pass(
        self, tmp_path, monkeypatch, cache_bytes
    ):
        for name in "ab":
            write_json_lines(tmp_path / f"{name}.jsonl.zst", noise(20_000))
        passes = []
        begin = compression.Decompressed
        monkeypatch.setattr(line_streams, "Decompressed", lambda *a: passes.append(1) or begin(*a))
        filesystem = counting_filesystem()
        source = JsonLines(tmp_path, filesystem=filesystem, cache_bytes=cache_bytes)
        size = source.listed[0].size
        assert source.count_blocks(whole(source)) is None
        assert source.open_scanned(whole(source), 0).rows
        assert filesystem.bytes_read < size / 2

        # Two lanes take turns.
        found = [source.open_scanned(whole(source, 1), 0)]
        for number, file in itertools.product(range(1, 7), (0, 1)):
            found.append(source.open_scanned(whole(source, file), number))
        assert found[-2:] == [None, None]
        assert [sample["id"] for sample in samples_of(found[:-2:2])] == list(range(20_000))
        assert len(passes) == 2
        assert filesystem.bytes_read <= 2 * (size + json_lines.HEAD_BYTES)

    @pytest.mark.usefixtures("small_blocks")
    def test_compressed_blocks_may_be_asked_for_in_any_order_and_process(self, tmp_path):
        write_json_lines(tmp_path / "a.jsonl.gz", noise(400))
        source = JsonLines(tmp_path / "a.jsonl.gz", cache_dir=tmp_path / "cache")
        source.open_scanned(whole(source), 3)

        def read(seed):
            numbers = np.random.default_rng(seed).permutation(30).tolist()
            found = {number: source.open_scanned(whole(source), number) for number in numbers}
            blocks = [found[number] for number in range(30) if found[number]]
            return [sample["id"] for sample in samples_of(blocks)]

        assert in_forks(read, 3) == [list(range(400))] * 3


@pytest.mark.usefixtures("small_blocks")
class TestFaults:
    @pytest.mark.parametrize("compress", [bytes, gzip.compress])
    def test_a_bad_line_is_an_exception_in_its_place(self, tmp_path, compress):
        (tmp_path / "a.jsonl").write_bytes(compress(b"1\n\n{oh\n3\n"))
        source = JsonLines(tmp_path)
        [block] = blocks_of(source, whole(source))
        last, bad, first = block.samples([2, 1, 0])
        assert (first, last) == (1, 3)
        assert "a.jsonl, the line at byte 3, is not JSON" in str(bad)
        assert block.describe(1) == f"{tmp_path}/a.jsonl, the line at byte 3"

    @pytest.mark.parametrize("ending", ["gz", "zst"])
    def test_a_cut_file_gives_its_sound_blocks_and_then_raises(self, tmp_path, ending):
        path = tmp_path / f"a.jsonl.{ending}"
        write_json_lines(path, noise(2000))
        path.write_bytes(path.read_bytes()[:400_000])
        source = JsonLines(path)
        blocks = []
        with pytest.raises(DamagedError, match=r"a\.jsonl.* is cut short.*any further"):  # noqa: PT012
            for number in itertools.count():
                blocks.append(source.open_scanned(whole(source), number))
        samples = samples_of(blocks)
        assert len(samples) > 1000
        assert samples == noise(len(samples))
        # A process that resumes there must find the same.
        for other in (source, JsonLines(path, cache_dir=tmp_path / "cache")):
            with pytest.raises(DamagedError):
                other.open_scanned(whole(source), len(blocks))
            assert other.open_scanned(whole(source), len(blocks) + 1) is None

    @pytest.mark.parametrize(
        ("fault", "message"), [(bytes(25_000), "zeros begin"), (b"1" * 25_000, "max_line_bytes")]
    )
    def test_a_fault_in_plain_lines_costs_only_its_block(self, tmp_path, fault, message):
        (tmp_path / "a.jsonl").write_bytes(b"1\n" * 7500 + fault + b"\n" + b"2\n" * 4999 + b"2")
        source = JsonLines(tmp_path, max_line_bytes=20_000)
        with pytest.raises(UnreadableError, match=message):
            source.open_scanned(whole(source), 1)
        others = [source.open_scanned(whole(source), number) for number in (0, 2, 3, 4)]
        assert samples_of(others) == [1] * 5000 + [2] * 5000

    def test_a_damaged_row_group_costs_only_itself(self, tmp_path):
        path = tmp_path / "a.parquet"
        write_parquet(path, noise(300), row_group_size=100, write_page_checksum=True)
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        source = Parquet(path)
        with pytest.raises(DamagedError, match="in row group 1"):
            source.open_scanned(whole(source), 1)
        assert samples_of([source.open_scanned(whole(source), 2)]) == noise(300)[200:]

    @pytest.mark.parametrize("compress", [bytes, gzip.compress])
    @pytest.mark.parametrize(
        "text",
        [b'[\n{"a": 1},\n{"a": 2}\n]', b'[{"a": 1}]', b'{"a": {"0": 1}}', "1\n2".encode("utf-16")],
    )
    def test_what_is_not_lines_is_refused_as_by_the_index(self, tmp_path, compress, text):
        (tmp_path / "a.json").write_bytes(compress(text))
        source = JsonLines(tmp_path)
        with pytest.raises(UnreadableError) as by_index:
            len(source)
        for _ in range(2):
            with pytest.raises(UnreadableError) as by_scan:
                source.open_scanned(whole(source), 0)
            assert str(by_scan.value).startswith(str(by_index.value))

    @every_format
    def test_a_failing_store_is_no_damage_and_can_be_asked_again(self, tmp_path, suffix):
        filesystem = counting_filesystem()
        source = open_corpus(write_corpus(tmp_path, suffix, 1, 150), suffix, filesystem=filesystem)
        source.count_blocks(whole(source))
        filesystem.failures = 1
        with pytest.raises(FileError, match="connection was reset") as raised:
            source.open_scanned(whole(source), 0, retries=False)
        assert not isinstance(raised.value, UnreadableError)
        assert len(samples_of(blocks_of(source, whole(source)))) == 150

    @every_format
    @pytest.mark.parametrize("is_remote", [False, True])
    def test_a_file_that_changes_after_the_listing_is_refused(self, tmp_path, suffix, is_remote):
        filesystem = counting_filesystem() if is_remote else None
        source = open_corpus(write_corpus(tmp_path, suffix, 1, 100), suffix, filesystem=filesystem)
        write_corpus(tmp_path, suffix, 1, 150)
        with pytest.raises(FileError, match="has been changed"):
            source.open_scanned(whole(source), 0)

    @pytest.mark.filterwarnings("ignore:.*are empty")
    @every_format
    def test_an_empty_file_has_no_blocks(self, tmp_path, suffix):
        (tmp_path / f"a.{suffix}").touch()
        source = open_corpus(tmp_path, suffix)
        assert source.count_blocks(whole(source)) == 0
        assert source.open_scanned(whole(source), 0) is None


def test_processes_append_to_one_private_log_that_is_never_evicted(tmp_path):
    cache = Cache(str(tmp_path / "cache"), 1000)
    name = name_of("log")
    assert cache.appended(name) == b""
    in_forks(lambda rank: [cache.append(name, b"%d.%d\n" % (rank, n)) for n in range(100)], 3)
    for number in range(10):
        cache.get(name_of(number), lambda sink: sink.write(bytes(400)))
    expected = [b"%d.%d" % pair for pair in itertools.product(range(3), range(100))]
    assert sorted(cache.appended(name).split()) == sorted(expected)
    [path] = tmp_path.glob(f"cache/{name}*")
    assert not path.stat().st_mode & 0o077
