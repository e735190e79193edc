"""What `Packed` costs over long documents, many documents and many ranks. Nothing is timed."""

import pickle
import tracemalloc

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from evenfeed import Loader, Megatron, Mix, Packed, Parquet
from evenfeed.plan.blocks import BlockOrder, Blocks
from evenfeed.sources import groups, long_documents
from evenfeed.sources.documents import Documents
from tests.files.test_packed import rows_of, segments
from tests.files.writing import write_megatron
from tests.support import flat, take


def write_lengths(folder, lengths, row_group_size, **options):
    table = pyarrow.table({"id": np.arange(len(lengths)), "n": lengths})
    parquet.write_table(table, folder / "a.parquet", row_group_size=row_group_size)
    return Parquet(folder / "a.parquet", **options)


def counting_tokenizer():
    made = []

    def tokenize(sample):
        made.append(sample["n"])
        return sample["id"] * 100_000 + np.arange(sample["n"])

    return tokenize, made


# Long documents


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_a_shuffle_of_books_tokenizes_little_more_than_it_hands_out(tmp_path, strategy):
    tokenize, made = counting_tokenizer()
    books = write_lengths(tmp_path, [20_000] * 1000, 10)
    rows = Packed(books, 400, tokens=tokenize, lengths="n", strategy=strategy)
    take(Loader(rows, 32, shuffle=True), 100)
    assert sum(made) < 2 * 100 * 32 * 400


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_books_that_memory_cannot_hold_are_tokenized_once(tmp_path, strategy, monkeypatch):
    monkeypatch.setattr(long_documents, "_TOKENS_IN_MEMORY", 1)
    tokenize, made = counting_tokenizer()
    lengths = [17_000, 30_001, 23_456] * 5
    books = write_lengths(tmp_path, lengths, 10)
    rows = Packed(books, 2048, tokens=tokenize, lengths="n", strategy=strategy)
    found = np.concatenate(flat(map(segments, rows_of(Loader(rows, 8, shuffle=True)))))
    assert sorted(made) == sorted(lengths)
    expected = [id * 100_000 + np.arange(length) for id, length in enumerate(lengths)]
    assert np.array_equal(np.sort(found), np.concatenate(expected))


def test_a_book_keeps_its_mask_and_its_large_ids_in_the_cache(tmp_path):
    def tokenize(sample):
        return {"input_ids": ids, "completion_mask": ids % 3}

    ids = 2**40 + np.arange(5000)
    books = write_lengths(tmp_path, [5000], 10)
    rows = Packed(books, 1000, tokens=tokenize, lengths="n", overflow="split")
    labels = np.where((ids % 3 > 0) & (np.arange(5000) % 1000 > 0), ids, -100)
    assert np.array_equal(np.concatenate([row["labels"] for row in rows]), labels)


@pytest.mark.parametrize("run", [2, 7, 100])
def test_a_shuffle_in_runs_has_every_id_once(run):
    blocks = Blocks("rows", np.array([1, 50, 14, 99, 3]), 1, run=run)
    first, second = (BlockOrder(167, 0, True, blocks).ids(n, np.arange(167)) for n in range(2))
    assert sorted(first) == sorted(second) == list(range(167))
    assert first.tolist() != second.tolist()
    assert np.count_nonzero(np.diff(first) != 1) <= 167 // run + 5


def test_only_books_that_a_function_tokenizes_in_automatic_lanes_come_in_runs(tmp_path):
    def run_of(length, tokens=lambda sample: np.ones(sample["n"], int), **options):
        files = write_lengths(tmp_path, [length] * 3, 10, **options)
        return Packed(files, 2048, tokens=tokens, lengths="n").blocks.run

    assert run_of(20_480) == 40
    assert run_of(20_480, lanes=32) == run_of(20_480, "id") == run_of(10_000) == 1


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("saved_lanes", [32, "auto"])
def test_a_state_of_books_goes_on_with_or_without_runs_as_it_began(tmp_path, saved_lanes, is_mixed):
    """Version 0.2.0 read 32 lanes, and had no runs."""

    def build(lanes):
        books = Parquet(tmp_path / "a.parquet", lanes=lanes)
        rows = Packed(books, 2048, tokens=counting_tokenizer()[0], lengths="n")
        return Loader(Mix({"books": rows}, [1], 600) if is_mixed else rows, 8, shuffle=True)

    write_lengths(tmp_path, [20_480] * 60, 10)
    assert build(32).ids_at(3).tolist() != build("auto").ids_at(3).tolist()
    first = build(saved_lanes)
    first.seek(3)
    state = first.state_dict()
    for _ in range(2):
        later = build("auto")
        later.load_state_dict(state)
        state = later.state_dict()
        assert next(later.steps())[1].ids.tolist() == first.ids_at(3).tolist()


# Many documents


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
@pytest.mark.parametrize("form", ["column", "mapped"])
def test_a_start_keeps_less_than_a_byte_for_each_document(tmp_path, strategy, form):
    count = 500_000
    files = write_lengths(tmp_path, np.full(count, 700), 1000)
    np.save(tmp_path / "lengths.npy", np.full(count, 700, np.uint32))
    lengths = "n" if form == "column" else np.load(tmp_path / "lengths.npy", mmap_mode="r")

    def build():
        return Packed(files, 2048, tokens=len, lengths=lengths, strategy=strategy)

    build()
    tracemalloc.start()
    try:
        rows = build()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < count
    assert len(pickle.dumps(rows)) < count
    assert peak < 2 * count


def test_megatrons_own_lengths_are_taken_unless_a_function_may_change_them(tmp_path, monkeypatch):
    write_megatron(tmp_path / "web", [[np.arange(1, n)] for n in range(1, 30)], "uint16")
    files = Megatron(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Documents, "try_each", lambda *_: pytest.fail("A document was read."))
        rows = Packed(files, 16, eos_id=99)
    [(batch, step)] = Loader(rows, len(rows)).steps()
    assert step.global_tokens == sum(range(2, 30))
    assert step.global_labels == np.count_nonzero(batch["labels"] != -100)
    firsts = Packed(files, 16, tokens=lambda sample: sample["input_ids"][:1])
    assert flat(map(segments, firsts)) == [[1]] * 28


# Many ranks and lanes


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_counting_an_update_plans_no_rows_of_other_ranks(tmp_path, strategy, monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 100, 20_000)
    files = write_lengths(tmp_path, lengths, 1000)
    tokenize, _ = counting_tokenizer()
    rows = Packed(files, 64, tokens=tokenize, strategy=strategy, tokens_version="1")
    mix = Mix([rows], [1], len(rows))
    _, step = next(
        Loader(mix, global_batch_size=1024, shuffle=True, rank=3, world_size=512).steps()
    )
    rows.expect_lanes(1000)  # This forgets the plans that were kept.
    monkeypatch.setattr(groups.Groups, "_plan", lambda *_: pytest.fail("A group was planned."))
    assert 0 < step.global_labels < step.global_tokens <= 1024 * 64


def test_rows_pass_on_what_lanes_their_files_allow_and_must_expect(tmp_path, monkeypatch):
    files = write_lengths(tmp_path, np.full(20_000, 8), 1000)
    files.blocks = files.blocks._replace(most_lanes=1000)
    expected = []
    monkeypatch.setattr(files, "expect_lanes", expected.append)
    rows = Packed(files, 8, tokens=len, lengths="n")
    # Each group has two blocks.
    assert rows.blocks.most_lanes == 500
    rows.expect_lanes(100)
    assert expected == [100]
    fixed = Parquet(tmp_path / "a.parquet", lanes=32)
    assert Packed(fixed, 8, tokens=len, lengths="n").blocks.most_lanes == 0
