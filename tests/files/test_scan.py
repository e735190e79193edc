"""`Scan`: its order, its anchors, and what it does with faults."""

import gzip
import json
import logging
import random
from collections import Counter

import numpy as np
import pytest

import evenfeed
from evenfeed import ConfigError, JsonLines, Loader, Mix, Packed, SampleError, Scan, StateError
from evenfeed.distributed.ranks import Ranks
from evenfeed.handle import Handle
from evenfeed.sources.scan.anchors import Anchor, followed_by, latest_before
from tests.files.writing import (
    FORMATS,
    counting_filesystem,
    open_corpus,
    stored_ids,
    write_json_lines,
    write_parquet,
)
from tests.support import flat, on_ranks, take, through_json

DOCUMENTS = 6000
ROW = 64


def length_of(id):
    return 1 + id * 37 % 150


def tokens_of(sample):
    """Each token tells its document and its place there."""
    id = int(sample["id"])
    return id * 1000 + np.arange(length_of(id))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Six files of 1,000 documents, in blocks of 100. A chunk of `concat` is a block."""
    folder = tmp_path_factory.mktemp("texts")
    for first in range(0, DOCUMENTS, 1000):
        rows = [{"id": id, "text": f"{id:0500}"} for id in range(first, first + 1000)]
        write_parquet(folder / f"{first:04}.parquet", rows, row_group_size=100)
    return folder


def rows_of(texts, cache, *, lanes=3, where=None, tokens=tokens_of, strategy="concat", **options):
    scan = Scan(evenfeed.Parquet(texts, cache_dir=cache), where=where, lanes=lanes)
    return Packed(scan, ROW, tokens=tokens, strategy=strategy, **options)


def input_ids(loader, count):
    return [batch["input_ids"].tolist() for batch in take(loader, count)]


class Counted:
    """A tokenizer whose calls are not part of its recipe."""

    def __init__(self):
        self.ids = []

    def tokens(self, sample):
        self.ids.append(sample["id"])
        return tokens_of(sample)


def lanes_of(loader, count, read):
    """What each lane gives, in its order."""
    lanes = json.loads(loader.state_dict()["source"].partition(" | ")[2])["settled"]["lanes"]
    rows = flat(
        zip(step.ids.tolist(), read(b), strict=True) for b, step in take(loader.steps(), count)
    )
    return [[row for id, row in sorted(rows) if id % lanes == lane] for lane in range(lanes)]


# The order


@pytest.mark.parametrize("lanes", [1, 8, 11])
@pytest.mark.parametrize("suffix", FORMATS)
def test_each_sample_is_in_one_lane_and_comes_once_a_lap(corpus, suffix, lanes):
    files = open_corpus(corpus(suffix), suffix)
    loader = Loader(Scan(files, lanes=lanes), 264, shuffle=True)
    seen = []
    for ids in lanes_of(loader, len(files) // 110, stored_ids):
        size = len(set(ids))
        assert sorted(ids[:size]) == sorted(ids[size : 2 * size]) == sorted(set(ids))
        assert ids[:size] != ids[size : 2 * size]
        assert size == pytest.approx(len(files) / lanes, rel=0.1)
        seen += ids[:size]
    assert sorted(seen) == list(range(len(files)))


def test_one_lane_without_shuffle_gives_the_files_as_they_are_stored(corpus):
    scan = Scan(JsonLines(corpus("jsonl.zst")), where=lambda row: row["id"] % 2, lanes=1)
    ids = flat(map(stored_ids, take(Loader(scan, 64), 62)))
    assert ids == list(range(1, 64 * 62, 2)) * 2


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_lap_has_every_token_once_and_keeps_documents_apart(texts, tmp_path, strategy):
    rows = rows_of(texts, tmp_path, strategy=strategy, where=lambda row: row["id"] % 5, eos_id=7)
    loader = Loader(rows, 300, shuffle=True, collate_fn=list)
    kept = [id for id in range(DOCUMENTS) if id % 5]
    seen = []
    padding = []
    for lane in lanes_of(loader, 22, list):
        for row in lane:
            is_real = row["segment_ids"] > 0
            starts = row["position_ids"] == 0
            assert (row["labels"] == np.where(starts | ~is_real, -100, row["input_ids"])).all()
            goes_on = np.diff(row["input_ids"]) == 1
            assert (goes_on | (row["input_ids"][1:] == 7) | starts[1:] | ~is_real[1:]).all()
            padding.append(1 - is_real.mean())
        tokens = flat(row["input_ids"][row["segment_ids"] > 0].tolist() for row in lane)
        tokens = [token for token in tokens if token != 7]
        lap = tokens[: len(set(tokens))]
        assert len(lap) < len(tokens)
        seen += lap
    assert sorted(seen) == flat(tokens_of({"id": id}).tolist() for id in kept)
    assert np.mean(padding) <= (0 if strategy == "concat" else 0.02)
    assert loader.step.global_tokens == (300 * ROW if strategy == "concat" else None)


@pytest.mark.parametrize(("overflow", "longest"), [("truncate", ROW), ("drop", 0)])
def test_long_documents_are_truncated_or_dropped(texts, tmp_path, overflow, longest):
    rows = rows_of(texts, tmp_path, strategy="best_fit", overflow=overflow)
    batch = Loader(rows, 300).peek()
    counts = Counter((batch["input_ids"][batch["segment_ids"] > 0] // 1000).tolist())
    assert {count for id, count in counts.items() if length_of(id) > ROW} == {longest} - {0}
    assert all(count == length_of(id) for id, count in counts.items() if length_of(id) <= ROW)


def test_a_loss_mask_is_applied_or_its_cut_is_refused(texts, tmp_path):
    def chat(sample):
        return {"input_ids": [1, 2, 3, 4], "completion_mask": [0, 0, 1, 1]}

    batch = Loader(rows_of(texts, tmp_path, tokens=chat, strategy="best_fit"), 1).peek()
    assert batch["labels"][0].tolist() == [-100, -100, 3, 4] * (ROW // 4)
    with pytest.raises(ConfigError, match=r"parquet, row 0\) has a loss mask"):
        Loader(rows_of(texts, tmp_path, tokens=chat), 1, on_error="skip").peek()


def test_a_batch_call_and_a_column_of_tokens_give_the_same_rows(tmp_path):
    documents = [{"input_ids": tokens_of({"id": id}).tolist()} for id in range(500)]
    write_parquet(tmp_path / "0.parquet", documents)
    scan = Scan(evenfeed.Parquet(tmp_path / "0.parquet"))
    ways = [{}, {"tokens": lambda batch: batch["input_ids"], "batched": True}]
    first, second = (input_ids(Loader(Packed(scan, ROW, **way), 8), 9) for way in ways)
    assert first == second


def test_random_tokens_are_the_same_on_any_workers_and_leave_the_callers_draws(texts, tmp_path):
    def noisy(sample):
        return [random.randrange(1000) for _ in range(random.randrange(50))]

    random.seed(0)
    alone = input_ids(Loader(rows_of(texts, tmp_path / "a", tokens=noisy), 12), 60)
    assert random.random() == random.Random(0).random()
    with Loader(rows_of(texts, tmp_path / "b", tokens=noisy), 12, num_workers=2) as loader:
        assert input_ids(loader, 60) == alone


def test_auto_lanes_follow_the_batch_and_a_state_keeps_its_count(tmp_path):
    for number in range(300):
        write_json_lines(tmp_path / f"{number}.jsonl", [{"id": 20 * number + n} for n in range(20)])
    scan = Scan(JsonLines(tmp_path))
    small, large = (Loader(scan, size, shuffle=True) for size in (64, 1024))
    assert "in 32 lanes" in small.state_dict()["source"]
    assert "in 128 lanes" in large.state_dict()["source"]
    assert len({id // 20 for id in stored_ids(large.peek())}) >= 128

    seen = flat(map(stored_ids, take(small, 3)))
    large.load_state_dict(small.state_dict(), resize=True)
    seen += stored_ids(large.peek())
    assert "in 32 lanes" in large.state_dict()["source"]
    assert len(set(seen)) == len(seen)


@pytest.mark.filterwarnings("ignore:.*are empty")
@pytest.mark.parametrize("empty", [0, 60])
def test_auto_lanes_all_have_samples_if_files_are_tiny_and_uneven(tmp_path, empty):
    for id in range(64):
        write_json_lines(tmp_path / f"{id}.jsonl", [{"id": id, "text": "x" * id**2}][: id >= empty])
    ids = stored_ids(Loader(Scan(JsonLines(tmp_path)), 1024, shuffle=True).peek())
    assert set(ids) == set(range(empty, 64))


def test_indexed_files_get_more_lanes_for_a_large_batch_unless_a_state_had_fewer(corpus, tmp_path):
    with open(tmp_path / "0.bin", "wb") as file:
        file.truncate(1 << 30)
    tokens = evenfeed.Tokens(tmp_path / "0.bin", 64, dtype="uint16")
    for data in (tokens, Mix({"a": tokens}, [1], 10**6)):
        small, large, fresh = (Loader(data, size, shuffle=True) for size in (64, 1024, 1024))
        assert len(set(fresh.ids_at(0) // 16384)) == 2 * len(set(small.ids_at(0) // 16384))
        small.seek(16)
        large.load_state_dict(small.state_dict(), resize=True)
        assert set(large.ids_at(16)) == set(flat(small.ids_at(n) for n in range(16, 32)))
        small.load_state_dict(fresh.state_dict(), resize=True)
        assert set(small.ids_at(0)) < set(fresh.ids_at(0))


# Passes


def test_a_new_pass_goes_on_where_the_last_was_left(texts, tmp_path):
    whole = input_ids(Loader(rows_of(texts, tmp_path), 6, shuffle=True), 15)
    loader = Loader(rows_of(texts, tmp_path), 6, shuffle=True)
    next(iter(loader))
    seen = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        seen += input_ids(loader, 5)
    assert seen == whole
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    with pytest.warns(evenfeed.EvenfeedWarning, match="no epochs"):
        Loader(rows_of(texts, tmp_path), 6).set_epoch(3)


def test_a_mixture_that_is_left_early_goes_on_from_there(texts, tmp_path):
    def build():
        sources = {name: rows_of(texts, tmp_path) for name in "ab"}
        return Loader(Mix(sources, [3, 1], 10**9), 8, shuffle=True)

    whole = input_ids(build(), 15)
    loader = build()
    assert input_ids(loader, 5) + input_ids(loader, 5) == whole[:10]
    resumed = build()
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert input_ids(resumed, 5) == whole[10:]


def test_an_epoch_that_was_left_early_shows_in_the_place_and_cannot_be_sought(texts):
    places = []
    for count in (50, 60):
        loader = Loader(Mix([Scan(evenfeed.Parquet(texts), lanes=1)], [1], 200), 2)
        take(loader, count)
        loader.set_epoch(1)
        own = Handle(loader).current
        places.append(own.feed.place(own.cursor))
    assert places[0] != places[1]
    assert loader.ids_at(100).tolist() == [120, 121]
    with pytest.raises(ConfigError, match="left unfinished"):
        loader.origins_at(50)


def test_passes_inside_a_mixtures_do_not_read_on_to_a_far_epoch(texts):
    loader = Loader(Mix([Scan(evenfeed.Parquet(texts), lanes=1)], [1], 10**9), 2)
    outer = iter(loader)
    for first in (4, 8):
        take(outer, 2)
        assert flat(map(stored_ids, take(loader, 2))) == list(range(first, first + 4))


def test_a_scan_that_loses_its_place_to_another_global_batch_says_so(texts):
    loader = Loader(Scan(evenfeed.Parquet(texts)), 4)
    loader.seek(9)
    Handle(loader).split_among(Ranks(0, 2))
    with pytest.warns(evenfeed.EvenfeedWarning, match="loses its place"):
        loader.peek()


class Shifted(Packed):
    def __getitem__(self, index):
        return super().__getitem__(index)["input_ids"][1:]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda scan: Scan([1, 2]), "takes a file source"),
        (lambda scan: Scan(scan.files, lanes=0), "lanes"),
        (lambda scan: Packed(scan, 8, lengths=[1]), "Remove lengths="),
        (lambda scan: Shifted(scan, 8), "cannot call Shifted.__getitem__"),
        (lambda scan: evenfeed.Ranges(scan, [0], [1]), "where="),
        (lambda scan: Loader(evenfeed.Weighted(scan, [1], 1), 4), "where="),
        (lambda scan: Loader(evenfeed.Presplit(scan), 4).peek(), "no length"),
        (lambda scan: Loader(scan, 4, balance=[1]), "not known ahead"),
        (lambda scan: Loader(scan, batching=evenfeed.Schedule({1: 4})), "has no end"),
        (lambda scan: Loader(Scan(scan.files, where=lambda row: 0), 4).peek(), "keeps nothing"),
        (lambda scan: Loader(Packed(scan, 8), 4).peek().keys(), "has no 'input_ids'"),
        (lambda scan: Loader(Packed(scan, 8), 4, on_error="skip").peek(), "has no 'input_ids'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(texts, build, message):
    with pytest.raises((ConfigError, SampleError), match=message):
        build(Scan(evenfeed.Parquet(texts)))


# Anchors


def test_nothing_is_read_before_the_first_batch_and_then_a_block_for_each_lane(texts):
    filesystem = counting_filesystem()
    counted = Counted()
    scan = Scan(evenfeed.Parquet(str(texts), filesystem=filesystem), lanes=6)
    rows = Packed(scan, ROW, tokens=counted.tokens, strategy="concat")
    loader = Loader(rows, global_batch_size=6, shuffle=True, rank=1, world_size=3)
    assert not filesystem.ranges
    loader.peek()
    assert len({path for path, _, _ in filesystem.ranges}) == 2
    assert len(counted.ids) == 200


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_the_states_of_all_ranks_resume_at_once_and_one_alone_is_right(texts, tmp_path, strategy):
    options = {"global_batch_size": 12, "shuffle": True}
    whole = input_ids(Loader(rows_of(texts, tmp_path, lanes=6, strategy=strategy), **options), 310)
    first = on_ranks(rows_of(texts, tmp_path, lanes=6, strategy=strategy), 3, **options)
    for loader in first:
        take(loader, 300)
    states = through_json([loader.state_dict() for loader in first])

    tokenized = []
    for number, state in enumerate([states, states[0]]):
        counted = Counted()
        rows = rows_of(
            texts, tmp_path / str(number), lanes=6, strategy=strategy, tokens=counted.tokens
        )
        second = on_ranks(rows, 2, **options)
        for loader in second:
            loader.load_state_dict(state)
        assert (
            list(map(flat, zip(*(input_ids(each, 10) for each in second), strict=True)))
            == whole[300:]
        )
        tokenized.append(len(counted.ids))
    assert tokenized[0] <= 2 * 6 * 200 < tokenized[1]


def test_workers_tokenize_each_document_once_between_them(texts, tmp_path):
    def logged(sample):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{sample['id']}\n")
        return tokens_of(sample)

    with Loader(
        rows_of(texts, tmp_path, tokens=logged), 300, shuffle=True, num_workers=3
    ) as loader:
        take(loader, 6)
    calls = (tmp_path / "calls").read_text().split()
    assert len(set(calls)) >= 1400
    assert len(calls) == len(set(calls))


def test_seek_goes_by_the_anchors_in_the_cache(texts, tmp_path):
    counted = Counted()
    rows = rows_of(texts, tmp_path, lanes=1, tokens=counted.tokens)
    whole = input_ids(Loader(rows, 50, shuffle=True), 100)
    for entry in (tmp_path / "blocks").iterdir():
        entry.unlink()
    counted.ids.clear()
    loader = Loader(rows, 50, shuffle=True)
    loader.seek(90)
    assert input_ids(loader, 1) == whole[90:91]
    assert 0 < len(counted.ids) <= 500


def test_chunks_leave_the_cache_once_their_lane_is_far_beyond_them(texts, tmp_path):
    take(Loader(rows_of(texts, tmp_path, lanes=1), 1000), 40)
    # These are the 60 decoded blocks, 6 indexes, the count of bytes and the latest chunks.
    assert len(list((tmp_path / "blocks").iterdir())) <= 60 + 6 + 1 + 128


def test_anchors_in_the_cache_do_not_outlast_a_limit_that_left_out_samples(tmp_path):
    rows = [{"id": id, "text": "x" * (5000 if id == 3 else 900)} for id in range(9000)]
    write_json_lines(tmp_path / "0.jsonl", rows)

    def build(limit):
        files = JsonLines(tmp_path / "0.jsonl", max_line_bytes=limit)
        return Loader(Scan(files, lanes=1), 100, on_error="skip")

    take(build(2000), 60)
    loader = build(9000)
    loader.seek(50)
    assert stored_ids(loader.peek())[0] == 5000


def test_a_history_of_anchors_stays_short_and_has_one_near_any_recent_row():
    history = []
    for start in range(10_000):
        history = followed_by(history, Anchor(start, check=0))
    assert len(history) < 40
    for age in (1, 2, 10, 100, 1000):
        assert 10_000 - latest_before(10_000 - age, history).start <= 2 * age + 1


@pytest.mark.parametrize(
    "change", [{"where": lambda row: row["id"] % 7}, {"tokens": lambda row: tokens_of(row) + 1}]
)
def test_another_filter_or_tokenizer_does_not_fit_a_state(texts, tmp_path, change):
    loader = Loader(rows_of(texts, tmp_path), 6)
    take(loader, 100)
    changed = Loader(rows_of(texts, tmp_path, **change), 6, on_error="skip")
    changed.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="other rows than when it was read before"):
        changed.peek()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_state_fits_a_copy_of_the_files_and_not_other_contents_of_their_size(tmp_path, is_remote):
    def build(name, first_token, is_remote):
        (tmp_path / name).mkdir()
        tokens = np.arange(first_token, first_token + 400_000, dtype=np.uint32)
        for number, shard in enumerate(np.split(tokens, 4)):
            shard.tofile(tmp_path / name / f"{number}.bin")
        filesystem = counting_filesystem() if is_remote else None
        files = evenfeed.Tokens(str(tmp_path / name), 100, dtype="uint32", filesystem=filesystem)
        return Loader(Scan(files, lanes=2), 8, shuffle=True, on_error="skip")

    first = build("first", 0, False)
    take(first, 30)
    state = through_json(first.state_dict())
    copied = build("copied", 0, is_remote)
    copied.load_state_dict(state)
    assert input_ids(copied, 30) == input_ids(first, 30)
    other = build("other", 1, is_remote)
    other.load_state_dict(state)
    with pytest.raises(StateError, match="other rows than when it was read before"):
        other.peek()


def test_the_files_and_rows_of_an_update_are_found(texts, tmp_path):
    plain = Packed([{"input_ids": [1] * ROW}], ROW)
    sources = {"a": rows_of(texts, tmp_path), "b": rows_of(texts, tmp_path, strategy="best_fit")}
    mix = Mix({**sources, "plain": plain}, [2, 2, 1], 10**9)
    batch, step = take(Loader(mix, 10, shuffle=True).steps(), 200)[-1]
    origins = Loader(mix, global_batch_size=10, shuffle=True, rank=0, world_size=2).origins_at(199)
    files = evenfeed.Parquet(texts)
    expected = {}
    for row, id in enumerate(step.ids.tolist()):
        is_first = (batch["position_ids"][row] == 0) & (batch["segment_ids"][row] > 0)
        if mix.source_of(id) != "plain":
            expected[id] = [
                files.locate(token // 1000) for token in batch["input_ids"][row][is_first]
            ]
    assert origins == expected


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "jsonl.zst"])
def test_stats_and_the_log_tell_how_far_a_source_has_been_read(corpus, suffix, caplog):
    files = open_corpus(corpus(suffix), suffix)
    mix = Mix({"web": Scan(files, lanes=2), "rest": [{"id": 0, "text": ""}] * 50}, [4, 1], 10**5)
    assert mix.epochs() == {"web": None, "rest": 400}
    batches = iter(loader := Loader(mix, len(files) // 16, shuffle=True))
    with caplog.at_level(logging.WARNING, "evenfeed"):
        take(batches, 12)
        assert loader.stats().scanned == {"web": pytest.approx(0.55, abs=0.15)}
        assert "Scanned: web" in str(loader.stats())
        assert not caplog.messages
        take(batches, 12)
    [message] = caplog.messages
    assert "'web' begins to repeat" in message


# Faults


@pytest.fixture
def damaged(tmp_path):
    """Returns the ids that can be read."""
    lines = [json.dumps({"id": id, "text": "x" * 400}) + "\n" for id in range(3000)]
    lines[500] = '{"id": 500, \n'
    (tmp_path / "0.jsonl").write_text("".join(lines[:1000]))
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress("".join(lines[1000:2000]).encode())[:-300])
    (tmp_path / "2.jsonl").write_text("".join(lines[2000:]))
    return set(range(3000)) - {500} - set(range(1000, 2000))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_bad_document_or_block_leaves_no_hole(tmp_path, damaged, num_workers):
    scan = Scan(JsonLines(tmp_path), where=lambda row: 1 / (row["id"] - 2500), lanes=1)
    with Loader(scan, 111, shuffle=True, on_error="skip", num_workers=num_workers) as loader:
        pairs = take(loader.steps(), 36)
    assert all(step.mask.all() for _, step in pairs)
    ids = flat(stored_ids(batch) for batch, _ in pairs)
    assert sorted(ids[:1998]) == sorted(ids[1998:]) == sorted(damaged - {2500})
    errors = "\n".join(loader.stats().skipped.values())
    assert len(loader.stats().skipped) == 3
    assert all(name in errors for name in ("0.jsonl", "1.jsonl.gz", "ZeroDivisionError"))


def test_a_fault_stops_the_run_which_can_go_on_without_it(tmp_path, damaged):
    def build(**options):
        rows = Packed(Scan(JsonLines(tmp_path), lanes=1), ROW, tokens=tokens_of, strategy="concat")
        return Loader(rows, 10, **options)

    whole = input_ids(build(on_error="skip"), 200)
    loader = build()
    seen = []
    with pytest.raises(SampleError, match=r"0\.jsonl, the line at byte \d+"):
        seen.extend(batch["input_ids"].tolist() for batch in loader)
    skipping = build(on_error="skip")
    skipping.load_state_dict(loader.state_dict())
    assert seen + input_ids(skipping, 200 - len(seen)) == whole
    with pytest.raises(SampleError, match="max_skipped=1"):
        take(build(on_error="skip", max_skipped=1), 200)


def test_a_store_that_fails_is_not_skipped(texts, tmp_path):
    def flaky(sample):
        if sample["id"] == 3 and not (tmp_path / "mended").exists():
            raise ConnectionError("the tokenizer's server is down")
        return tokens_of(sample)

    loader = Loader(rows_of(texts, tmp_path, tokens=flaky, lanes=1), 6, on_error="skip")
    with pytest.raises(ConnectionError):
        loader.peek()
    (tmp_path / "mended").touch()
    assert 3000 in loader.peek()["input_ids"]


def test_a_new_run_tries_again_what_failed_in_the_last(texts, tmp_path):
    def build(tokens):
        return Loader(rows_of(texts, tmp_path, tokens=tokens, tokens_version="1"), 6)

    with pytest.raises(SampleError, match="ModuleNotFoundError"):
        build(lambda sample: __import__("not_installed_yet")).peek()
    assert build(tokens_of).peek()["input_ids"].shape == (6, ROW)


def test_a_batch_whose_transforms_all_fail_gets_filler_from_nearby(texts, tmp_path):
    def transform(sample, context):
        return sample if context.id >= 4 else 1 / 0

    mix = Mix([rows_of(texts, tmp_path)], [1], 10**9)
    _, step = next(Loader(mix, 4, transform=transform, on_error="skip").steps())
    assert not step.mask.any()


# A run that gains a source


@pytest.mark.parametrize("kind", ["scan", "files", "plain"])
def test_the_state_of_one_source_loads_into_a_mix_that_holds_it(texts, tmp_path, kind):
    files = evenfeed.Parquet(texts, columns=["id"])
    old = {"scan": Scan(files), "files": files, "plain": [{"id": id} for id in range(700)]}[kind]
    alone = Loader(old, 20, shuffle=True, seed=5)
    take(batches := alone.forever(), 45)
    state = alone.state_dict()
    expected = flat(map(stored_ids, take(batches, 10)))

    seen = []
    for _ in range(2):
        mix = Mix({"new": [{"id": -1}] * 9, "old": old}, [1, 1], 10**6)
        loader = Loader(mix, 20, shuffle=True, seed=5)
        loader.load_state_dict(through_json(state))
        seen += flat(map(stored_ids, take(loader, 10)))
        state = loader.state_dict()
    assert loader.step.update == 64
    assert sorted(seen) == [-1] * 200 + sorted(expected)


def test_a_state_that_two_sources_would_fit_is_refused():
    state = Loader(range(10), 2).state_dict()
    with pytest.raises(StateError, match=r"\['a', 'b'\] all fit it"):
        Loader(Mix({"a": range(10), "b": range(10, 20)}, [1, 1], 100), 2).load_state_dict(state)


def test_a_mixture_that_has_moved_into_another_is_refused():
    old = Mix({"a": range(10), "b": range(20)}, [1, 1], 100)
    loader = Loader(old, 2)
    take(loader, 3)
    nested = Loader(Mix({"old": old, "new": range(5)}, [1, 1], 100), 2)
    with pytest.raises(StateError, match="would begin again"):
        nested.load_state_dict(loader.state_dict())


def test_a_source_that_leaves_a_mixture_keeps_its_lanes_and_anchors(texts, tmp_path):
    counted = Counted()

    def run(names, state, cache):
        sources = {"a": rows_of(texts, cache, lanes="auto", tokens=counted.tokens)}
        sources["b"] = rows_of(texts, cache)
        mix = Mix({name: sources[name] for name in names}, [1] * len(names), 10**9)
        loader = Loader(mix, 200, shuffle=True)
        if state:
            loader.load_state_dict(state)
        return loader

    first = run("a", None, tmp_path)
    take(first, 20)
    without = run("b", first.state_dict(), tmp_path)
    take(without, 2)
    expected = input_ids(first, 1)
    counted.ids.clear()
    assert input_ids(run("a", without.state_dict(), tmp_path / "empty"), 1) == expected
    assert len(counted.ids) < 1000


def test_a_mixtures_lanes_stay_with_their_nodes(tmp_path):
    with open(tmp_path / "0.bin", "wb") as file:
        file.truncate(1 << 35)
    tokens = evenfeed.Tokens(tmp_path / "0.bin", 4096, dtype="uint32")
    mix = Mix([tokens] * 40, [1 / (number + 1) for number in range(40)], 1024 * 100)
    loader = Loader(mix, 1024, shuffle=True)
    blocks = np.hstack([loader.ids_at(update).reshape(32, -1) for update in range(100)]) // 1024
    assert sum(len(set(of_node)) for of_node in blocks.tolist()) < 2 * len(np.unique(blocks))
