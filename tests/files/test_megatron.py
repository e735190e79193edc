"""Documents in token files: Megatron's pairs, and the ends that `Tokens` finds by `eos_id`."""

import json
import shutil

import numpy as np
import pytest

from evenfeed import ConfigError, FileError, Loader, Megatron, Packed, Scan, Tokens
from evenfeed.errors import DamagedError
from tests.files.serving import serving
from tests.files.writing import counting_filesystem, write_megatron
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures/megatron"
READ_BY_MEGATRON = json.loads((FIXTURES / "documents.json").read_text())["documents"]
NARROW = [[[5, 6, 65499, 0]], [[7, 8], [9], [10, 11, 0]], [], [[1]], [[2, 3], [], [4, 0]], []]


@pytest.fixture(params=["local", "remote"])
def filesystem(request):
    return counting_filesystem() if request.param == "remote" else None


@pytest.fixture
def prefix(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(FIXTURES / f"narrow{suffix}", tmp_path / f"web{suffix}")
    return tmp_path / "web"


def tokens_in(source):
    return [sample["input_ids"].tolist() for sample in source.read(np.arange(len(source)))]


def write_many(path, dtype="int32", count=3000):
    """Return the documents, which fill several blocks."""
    rng = np.random.default_rng(0)
    sizes = [rng.choice([0, 1, 90], rng.integers(4)) for _ in range(count)]
    documents = [[rng.integers(np.iinfo(dtype).max, size=n) for n in each] for each in sizes]
    write_megatron(path, documents, dtype)
    return [[int(token) for sequence in each for token in sequence] for each in documents]


@pytest.mark.parametrize("name", READ_BY_MEGATRON)
def test_documents_are_those_of_megatrons_own_reader(name, filesystem):
    source = Megatron(FIXTURES / name, filesystem=filesystem)
    assert tokens_in(source) == READ_BY_MEGATRON[name]
    assert source.column(source.lengths_column).tolist() == list(map(len, READ_BY_MEGATRON[name]))
    assert source[0]["input_ids"].dtype == np.int64


def test_the_tests_write_what_megatron_writes(tmp_path):
    write_megatron(tmp_path / "narrow", NARROW, "uint16")
    for name in ("narrow.bin", "narrow.idx"):
        assert (tmp_path / name).read_bytes() == (FIXTURES / name).read_bytes()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_type_is_read_across_blocks_and_files(prefix, dtype, filesystem, monkeypatch):
    monkeypatch.setattr("evenfeed.sources.files.megatron._DOCUMENTS_AT_ONCE", 700)
    expected = write_many(prefix.with_name("code"), dtype) + READ_BY_MEGATRON["narrow"]
    source = Megatron(prefix.parent, filesystem=filesystem)
    assert len(source.blocks.sizes) > 2
    assert tokens_in(source) == expected
    assert source.column("length").tolist() == list(map(len, expected))


def test_a_pair_has_many_names(prefix, filesystem):
    both = sorted(prefix.parent.iterdir())
    for paths in (prefix, *both, both, prefix.parent, prefix.parent / "*.bin"):
        assert tokens_in(Megatron(paths, filesystem=filesystem)) == READ_BY_MEGATRON["narrow"]


def test_a_url_may_name_a_pair_by_its_prefix():
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")

    def respond(request):
        path = FIXTURES / request.path.lstrip("/")
        return path.read_bytes() if path.is_file() else 404

    with serving(respond) as server:
        source = Megatron(f"http://{server.host}/narrow", filesystem=fsspec.filesystem("http"))
        assert tokens_in(source) == READ_BY_MEGATRON["narrow"]


def test_each_of_fairseqs_sequences_is_a_document(tmp_path):
    write_megatron(tmp_path / "web", [[[1, 2], [3]]])
    index = (tmp_path / "web.idx").read_bytes()
    (tmp_path / "web.idx").write_bytes(index[:26] + index[34:-16])
    assert tokens_in(Megatron(tmp_path)) == [[1, 2], [3]]


@pytest.mark.filterwarnings("ignore:.*are empty")
def test_a_pair_of_only_empty_documents_keeps_lengths_and_ids_together(prefix, filesystem):
    write_megatron(prefix.with_name("blank"), [[], [[]]])
    source = Megatron(prefix.parent, filesystem=filesystem)
    assert tokens_in(source) == [[], [], *READ_BY_MEGATRON["narrow"]]
    assert source.column("length").tolist() == list(map(len, tokens_in(source)))


def test_building_reads_nothing(prefix):
    filesystem = counting_filesystem()
    Megatron(prefix, filesystem=filesystem)
    Tokens(prefix.parent, 4, eos_id=0, filesystem=filesystem)
    assert not filesystem.ranges


def test_lengths_read_no_tokens_and_are_mapped_from_the_cache(tmp_path):
    write_many(tmp_path / "web")
    filesystem = counting_filesystem()
    source = Megatron(tmp_path, filesystem=filesystem)
    len(source)
    filesystem.ranges.clear()
    source.column("length")
    assert {path for path, _, _ in filesystem.ranges} == {str(tmp_path / "web.idx")}
    filesystem.ranges.clear()
    lengths = Megatron(tmp_path, filesystem=filesystem).column("length")
    assert not filesystem.ranges
    assert not lengths.flags.owndata
    with pytest.raises(ConfigError, match=r"no column 'size'.*length"):
        source.column("size")


def test_another_index_for_the_same_tokens_is_noticed_despite_the_cache(tmp_path, filesystem):
    for documents in ([[1, 2], [3]], [[1], [2], [3]]):
        write_megatron(tmp_path / "new", [[document] for document in documents])
        (tmp_path / "new.idx").rename(tmp_path / "web.idx")
        if not (tmp_path / "web.bin").exists():
            (tmp_path / "new.bin").rename(tmp_path / "web.bin")
        source = Megatron(tmp_path / "web", filesystem=filesystem)
        assert tokens_in(source) == documents
        assert source.column("length").tolist() == list(map(len, documents))


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.filterwarnings("ignore:.*are empty")
def test_a_file_that_is_cut_at_any_byte_is_refused(prefix, suffix):
    path = prefix.with_suffix(suffix)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(FileError, match=r"web\.(bin|idx).*[Cc]opy"):
            len(Megatron(prefix))


def test_no_changed_byte_of_a_sequences_place_gives_other_documents(prefix):
    path = prefix.with_suffix(".idx")
    whole = path.read_bytes()
    sequences = sum(map(len, NARROW))
    for place in range(34, 34 + 12 * sequences):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        with pytest.raises(FileError):
            tokens_in(Megatron(prefix, cache_dir=prefix.parent / f"cache {place}"))


def test_pairs_that_hold_something_else_are_refused(prefix):
    with pytest.raises(FileError, match="multimodal"):
        len(Megatron(FIXTURES / "multimodal"))
    shutil.copy(FIXTURES / "wide.bin", prefix.with_suffix(".bin"))
    with pytest.raises(FileError, match=r"goes on after the 15 tokens that .*web.idx gives"):
        len(Megatron(prefix))
    prefix.with_suffix(".idx").write_text("0 512\n512 1024\n")
    with pytest.raises(FileError, match="not Megatron's index"):
        len(Megatron(prefix))
    prefix.with_suffix(".idx").unlink()
    with pytest.raises(FileError, match=r"has no .idx file beside it"):
        Megatron(prefix)


def test_sequences_after_the_last_document_are_not_lost_silently(prefix):
    write_megatron(prefix, [[[1]], [[2], [3]]])
    index = prefix.with_suffix(".idx")
    index.write_bytes(index.read_bytes()[:-8] + (2).to_bytes(8, "little"))
    with pytest.raises(DamagedError, match="end_document"):
        len(Megatron(prefix))


def test_damage_within_an_index_can_be_skipped_with_its_block(tmp_path, filesystem):
    count = len(write_many(tmp_path / "web"))
    with open(tmp_path / "web.idx", "r+b") as index:
        index.seek(34)
        index.write(b"\xff")
    source = Megatron(tmp_path, filesystem=filesystem)
    options = {"transform": lambda sample, context: 0, "on_error": "skip", "max_skipped": 1.0}
    steps = Loader(source, 2000, **options).steps()
    read = np.concatenate([step.ids[step.mask] for _, step in steps])
    assert read.tolist() == list(range(source.blocks.sizes[0], count))


def test_packing_reads_no_tokens_in_advance(tmp_path):
    write_many(tmp_path / "web")
    filesystem = counting_filesystem()
    source = Megatron(tmp_path, filesystem=filesystem)
    len(source)
    filesystem.ranges.clear()
    assert len(Packed(source, 64))
    assert {path for path, _, _ in filesystem.ranges} == {str(tmp_path / "web.idx")}


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_packed_rows_hold_every_token_once(tmp_path, filesystem, strategy):
    documents = write_many(tmp_path / "web", count=500)
    rows = Packed(Megatron(tmp_path, filesystem=filesystem), 64, strategy=strategy)
    batches = Loader(rows, 8, shuffle=True, seed=0, last_batch="short", num_workers=1)
    found = np.concatenate([batch["input_ids"][batch["segment_ids"] > 0] for batch in batches])
    assert sorted(found.tolist()) == sorted(token for each in documents for token in each)


def test_a_scan_gives_each_document_once_before_any_comes_again(tmp_path, filesystem):
    documents = write_many(tmp_path / "web")
    scan = Scan(Megatron(tmp_path, filesystem=filesystem), lanes=1)
    batch = next(iter(Loader(scan, len(documents), shuffle=True, seed=0, collate_fn=list)))
    assert sorted(sample["input_ids"].tolist() for sample in batch) == sorted(documents)


class TestEnds:
    @pytest.fixture
    def path(self, tmp_path):
        np.array([0, 5, 0, 0, 6, 7, 8, 9, 1, 2, 3, 0], "uint16").tofile(tmp_path / "flat.bin")
        return tmp_path / "flat.bin"

    def test_a_batch_has_the_keys_of_packed_rows(self, path, filesystem):
        source = Tokens(path, 4, dtype="uint16", eos_id=0, filesystem=filesystem)
        [(batch, step)] = Loader(source, 3).steps()
        assert {key: rows.tolist() for key, rows in batch.items()} == {
            "input_ids": [[0, 5, 0, 0], [6, 7, 8, 9], [1, 2, 3, 0]],
            "labels": [[-100, -100, 0, -100], [-100, 7, 8, 9], [-100, 2, 3, 0]],
            "position_ids": [[0, 0, 1, 0], [0, 1, 2, 3], [0, 1, 2, 3]],
            "segment_ids": [[1, 2, 2, 3], [1, 1, 1, 1], [1, 1, 1, 1]],
        }
        assert (step.global_tokens, step.global_labels) == (12, None)

    def test_windows_equal_the_same_documents_packed_end_to_end(self, tmp_path):
        documents = [{"input_ids": [7] * length} for length in (2, 11, 1, 5)]
        rows = Packed(documents, 23, strategy="concat", eos_id=1)
        np.save(tmp_path / "flat.npy", rows[0]["input_ids"])
        np.testing.assert_equal(Tokens(tmp_path, 23, eos_id=1)[0], rows[0])

    def test_a_scan_keeps_windows_with_and_without_ends_apart_in_its_cache(self, path):
        for eos_id, keys in [(None, 1), (0, 4)]:
            scan = Scan(Tokens(path, 4, dtype="uint16", eos_id=eos_id), lanes=1)
            assert len(next(iter(Loader(scan, 3)))) == keys

    def test_an_end_that_the_type_cannot_hold_is_refused(self, path):
        with pytest.raises(ConfigError, match="none of its tokens can be eos_id=128001"):
            len(Tokens(path, 4, dtype="uint16", eos_id=128001))
        scan = Scan(Tokens(path, 4, dtype="uint16", eos_id=128001))
        with pytest.raises(ConfigError, match="none of its tokens can be eos_id=128001"):
            Loader(scan, 2, on_error="skip").peek()
