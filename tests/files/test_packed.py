import contextlib
import datetime
import itertools
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenfeed import (
    ConfigError,
    JsonLines,
    Loader,
    Mix,
    Packed,
    Ranges,
    SampleError,
    StateError,
    Weighted,
)
from evenfeed.sources import measuring
from tests.files.conftest import wait_for_read_ahead
from tests.files.writing import counting_filesystem, write_json_lines
from tests.support import Calls, flat, on_ranks, take


def documents(lengths):
    """Every token is another number, above 0."""
    starts = np.cumsum([1, *lengths])
    return [{"input_ids": list(range(s, s + n))} for s, n in zip(starts, lengths, strict=False)]


def segments(row):
    count = row["segment_ids"].max()
    return [row["input_ids"][row["segment_ids"] == n].tolist() for n in range(1, count + 1)]


def rows_of(loader):
    return [
        {key: column[row] for key, column in batch.items()}
        for batch, step in loader.steps()
        for row in np.flatnonzero(step.mask)
    ]


def test_a_row_has_the_form_that_padding_free_attention_takes():
    [row] = Packed([{"input_ids": [7, 8]}, {"input_ids": [4, 5, 6]}], 8, pad_id=9)
    assert {key: value.tolist() for key, value in row.items()} == {
        "input_ids": [4, 5, 6, 7, 8, 9, 9, 9],
        "labels": [-100, 5, 6, -100, 8, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 2],
        "segment_ids": [1, 1, 1, 2, 2, 0, 0, 0],
    }
    assert {value.dtype for value in row.values()} == {np.dtype(np.int64)}


def test_a_documents_own_labels_are_kept():
    sample = {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}
    assert Packed([sample], 4)[0]["labels"].tolist() == [-100, -100, 6, -100]
    assert Packed(["text"], 4, tokens=lambda _: sample)[0]["labels"].tolist() == [
        -100,
        -100,
        6,
        -100,
    ]
    assert Packed([{**sample, "labels": 1}], 4)[0]["labels"].tolist() == [-100, 5, 6, -100]


def count_rows_one_by_one(lengths, row_length):
    rooms = []
    for rest in sorted(filter(None, (n % row_length for n in lengths)), reverse=True):
        fitting = [room for room in rooms if room >= rest]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=row_length) - rest)
    return len(rooms) + sum(n // row_length for n in lengths)


@settings(suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 45), min_size=1, max_size=90).filter(any), st.integers(1, 20))
def test_every_token_comes_once_an_epoch_in_as_few_rows_as_best_fit_takes(lengths, row_length):
    data = documents(lengths)
    packed = Packed(data, row_length)
    assert len(packed) == count_rows_one_by_one(lengths, row_length)
    pieces = [d["input_ids"][i : i + row_length] for d in data for i in range(0, 45, row_length)]
    loader = Loader(packed, 7, shuffle=True)
    for _ in range(2):
        assert sorted(flat(map(segments, rows_of(loader)))) == list(filter(None, pieces))


def test_documents_of_equal_length_trade_places_only_when_shuffling():
    data = documents([3, 5] * 100)
    packed = Packed(data, 8)
    for shuffle in (False, True):
        loader = Loader(packed, 100, shuffle=shuffle)
        first, second = ({str(segments(row)) for row in rows_of(loader)} for _ in range(2))
        assert first == {str(segments(row)) for row in packed}
        assert len(first & second) < 10 if shuffle else first == second
    rows = rows_of(loader)
    for id, row in zip(loader.ids_at(2), rows, strict=True):
        named = packed.documents_in(id, epoch=2)
        assert segments(row) == [data[n]["input_ids"][start:stop] for n, start, stop in named]


def test_global_tokens_counts_the_real_tokens_of_all_ranks():
    rng = np.random.default_rng(0)
    rows = [Packed(documents(rng.integers(7, 40, 50)), 16) for _ in range(2)]
    for dataset in (rows[0], Mix(rows, [1, 3], 101)):
        loaders = on_ranks(dataset, 3, global_batch_size=12, micro_batches=2, shuffle=True)
        real, told = {}, {}
        for batch, step in itertools.chain(*(loader.steps(2) for loader in loaders)):
            count = np.count_nonzero(batch["segment_ids"][step.mask])
            real[step.update] = real.get(step.update, 0) + count
            told[step.update] = step.global_tokens
        assert real == told


def test_given_lengths_save_measuring_and_wrong_ones_are_an_error():
    reads = []
    dataset = Calls(3, lambda id: reads.append(id) or {"input_ids": [1] * (id + 1)})
    assert len(Packed(dataset, 3, lengths=[1, 2, 3])) == 2
    assert not reads
    with pytest.raises(SampleError, match=r"Document 1 has 2 tokens, not 1\. Correct lengths="):
        list(Loader(Packed(dataset, 3, lengths=[1, 1, 3]), 1))
    with pytest.raises(ConfigError, match="2 lengths for 3 documents"):
        Packed(dataset, 3, lengths=[1, 2])


def test_samples_without_tokens_name_the_remedy():
    with pytest.raises(ConfigError, match=r"\(\['text'\]\) has no 'input_ids'. Pass tokens="):
        Packed([{"text": "a"}] * 1000, 8)
    with pytest.raises(ConfigError, match="pass a function that tokenizes"):
        Packed([{"text": "a"}], 8, tokens="text")
    with pytest.raises(ConfigError, match="Put the Mix outermost"):
        Packed(Mix([documents([1])], [1], 1), 8)


def test_a_state_is_refused_if_the_rows_are_others():
    loader = Loader(Packed(documents([3, 5] * 4), 8), 1)
    take(loader, 1)
    with pytest.raises(StateError, match="rows of 8 tokens"):
        Loader(Packed(documents([4, 4] * 4), 8), 1).load_state_dict(loader.state_dict())


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    lengths = np.random.default_rng(0).lognormal(3, 1, 24_000).astype(int) + 1
    for number, ids in enumerate(np.split(np.arange(24_000), 24)):
        rows = [{"id": id, "text": "x" * int(lengths[id])} for id in ids.tolist()]
        write_json_lines(folder / f"{number:02}.jsonl", rows)
    return folder, lengths


def tokenize(sample):
    return np.full(len(sample["text"]), sample["id"] + 1)


def test_files_pack_tightly_and_each_rank_reads_only_its_groups(texts, tmp_path):
    folder, lengths = texts
    tokens = np.zeros(len(lengths) + 1, int)
    read = 0
    for rank in range(2):
        filesystem = counting_filesystem()
        source = JsonLines(folder, lanes=4, filesystem=filesystem, cache_dir=tmp_path / str(rank))
        packed = Packed(source, 128, tokens=tokenize, lengths=lengths)
        filesystem.ranges.clear()
        for row in rows_of(Loader(packed, 64, shuffle=True, rank=rank, world_size=2)):
            np.add.at(tokens, row["input_ids"], 1)
        wait_for_read_ahead()
        read += filesystem.bytes_read
    assert tokens[1:].tolist() == lengths.tolist()
    assert tokens[0] < 0.01 * lengths.sum()
    assert read < 1.25 * sum(path.stat().st_size for path in folder.iterdir())


def test_lengths_of_files_are_measured_once_for_each_tokenizer(texts, monkeypatch):
    folder, lengths = texts
    calls = []

    def build(most):
        calls.clear()
        return Packed(
            JsonLines(folder), 128, tokens=lambda s: calls.append(0) or tokenize(s)[:most]
        )

    monkeypatch.setattr(measuring, "_SECONDS_WORTH_WORKERS", float("inf"))
    whole = build(None)
    assert len(calls) >= len(lengths)
    assert len(build(None)) == len(whole)
    assert not calls

    # This differs only in the longest documents, and is measured by worker processes.
    monkeypatch.setattr(measuring, "_SECONDS_WORTH_WORKERS", 0)
    monkeypatch.setattr(measuring, "cores_of_rank", lambda: 2)
    truncated = build(200)
    assert len(calls) <= 1001
    assert truncated.tokens_of(np.arange(len(truncated))).sum() == lengths.clip(max=200).sum()


def test_a_part_of_the_files_packs_its_own_documents_alone(texts):
    import torch

    folder, lengths = texts
    generator = torch.Generator().manual_seed(0)
    part = torch.utils.data.random_split(JsonLines(folder), [0.9, 0.1], generator)[1]
    for given_lengths in (None, lengths[part.indices]):
        rows = rows_of(Loader(Packed(part, 128, tokens=tokenize, lengths=given_lengths), 64))
        tokens = np.bincount(np.concatenate([row["input_ids"] for row in rows]), minlength=24_001)
        assert tokens[1:].tolist() == (lengths * np.isin(range(24_000), part.indices)).tolist()


def test_skipping_a_bad_line_loses_no_other_document(tmp_path, caplog):
    lines = [json.dumps({"input_ids": [n, n]}) for n in range(1, 20)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:5], "{oops", *lines[5:]]))
    packed = Packed(JsonLines(tmp_path), 8)
    assert "1 document(s) gave no tokens" in caplog.text
    with pytest.raises(SampleError, match=r"a\.jsonl, line 6, is not JSON"):
        list(Loader(packed, 2))
    rows = rows_of(Loader(packed, 2, shuffle=True, on_error="skip"))
    assert sorted(flat(map(segments, rows))) == [[n, n] for n in range(1, 20)]


def test_a_long_document_is_not_tokenized_again_for_each_of_its_rows():
    calls = []
    packed = Packed([800], 8, tokens=lambda n: calls.append(n) or range(n), lengths=[800])
    assert len(rows_of(Loader(packed, 10, shuffle=True))) == 100
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("extra", "labels"),
    [
        ({"labels": [-100, -100, 6]}, [-100, -100, 6, -100]),
        ({"completion_mask": [0, 0, 1], "attention_mask": [1, 1, 1]}, [-100, -100, 6, -100]),
        ({"assistant_masks": [0, 1, 0]}, [-100, 5, -100, -100]),
        ({"attention_mask": [0, 1, 1]}, [-100, 6, -100, -100]),
    ],
)
def test_labels_and_masks_apply_however_the_tokens_are_found(extra, labels):
    sample = {"input_ids": np.array([4, 5, 6], np.uint16), **extra}
    for tokens in ("input_ids", lambda s: s["input_ids"], dict):
        assert Packed([sample], 4, tokens=tokens)[0]["labels"].tolist() == labels
    with pytest.raises(ConfigError, match="4 tokens, and 3 values"):
        Packed([sample], 4, tokens=lambda s: [*s["input_ids"], 1])


def test_held_out_rows_keep_their_documents_in_every_epoch():
    import torch

    from evenfeed.torch import DataLoader

    packed = Packed(documents([2] * 80), 8)
    kept = list(range(10))
    loaders = [
        Loader(Ranges(packed, [0], [10]), 5, shuffle=True),
        Loader(torch.utils.data.Subset(packed, kept), 5, shuffle=True),
        Loader(Weighted(packed, np.arange(20) < 10, 10, replacement=False), 5, shuffle=True),
        DataLoader(packed, 5, sampler=torch.utils.data.SubsetRandomSampler(kept)),
    ]
    for loader in loaders:
        for _ in range(3):
            tokens = flat(batch["input_ids"].flatten().tolist() for batch in loader)
            assert sorted(tokens) == sorted(flat(packed[id]["input_ids"].tolist() for id in kept))


def numbered(folder, count):
    write_json_lines(folder / "a.jsonl", [{"id": id} for id in range(1, count + 1)])
    return JsonLines(folder)


def tokens_in(packed):
    return sorted(flat(flat(map(segments, rows_of(Loader(packed, 64))))))


def test_a_filter_that_has_been_widened_loses_no_document(tmp_path):
    files = numbered(tmp_path, 3000)

    def keeping(ids):
        return Packed(files, 8, tokens=lambda s: [s["id"]] * (s["id"] in ids))

    assert tokens_in(keeping(range(1000))) == list(range(1, 1000))
    assert tokens_in(keeping(range(2000))) == list(range(1, 2000))
    assert tokens_in(keeping({*range(2000), 2999})) == [*range(1, 2000), 2999]


def test_a_document_that_was_thought_empty_is_not_left_out_silently():
    with pytest.raises(SampleError, match=r"Document 1 has 1 tokens, not 0\. Correct lengths="):
        tokens_in(Packed(documents([1, 1]), 8, lengths=[1, 0]))
    assert tokens_in(Packed([*documents([1]), None], 8, lengths=[1, 0])) == [1]


# Documents that are longer than a row

CHAT = {"input_ids": [1] * 8 + [2] * 3, "assistant_masks": [0] * 8 + [1] * 3}
SHORT = {"input_ids": [3, 4], "assistant_masks": [0, 1]}


@pytest.mark.parametrize("mask", ["assistant_masks", "completion_mask", "labels"])
@pytest.mark.parametrize("lengths", [None, [2, 11]])
def test_a_conversation_is_not_cut_unless_packed_is_told_to(mask, lengths, tmp_path):
    values = [-100] * 8 + [2] * 3 if mask == "labels" else CHAT["assistant_masks"]
    data = [SHORT, {"input_ids": CHAT["input_ids"], mask: values}]
    write_json_lines(tmp_path / "a.jsonl", data)
    # The second start over the files has its lengths from the cache.
    for dataset in (data, JsonLines(tmp_path), JsonLines(tmp_path)):
        with pytest.raises(ConfigError, match=r"Document 1 has a loss mask and 11 .* overflow="):
            Packed(dataset, 8, lengths=lengths)
        assert len(Packed(dataset, 11, lengths=lengths)) == 2
    assert len(Packed(Ranges(JsonLines(tmp_path), [0], [1]), 8)) == 1


def test_a_conversation_that_is_found_late_is_refused_rather_than_skipped():
    data = [*documents([11] * 20), CHAT]
    loader = Loader(Packed(data, 8, lengths=[11] * 21), 4, on_error="skip")
    with pytest.raises(ConfigError, match="Document 20 has a loss mask"):
        list(loader)


def test_labels_and_masks_that_hide_nothing_leave_a_text_plain():
    text = list(range(1, 12))
    for extra in ({"labels": text}, {"labels": [-100, *text[1:]]}, {"completion_mask": [1] * 11}):
        assert tokens_in(Packed([{"input_ids": text, **extra}], 8)) == text


@pytest.mark.parametrize(
    ("overflow", "kept"),
    [
        ("split", [[1] * 8, [2] * 3, [3, 4]]),
        ("truncate", [[1] * 8, [3, 4]]),
        ("drop", [[3, 4]]),
    ],
)
def test_overflow_says_what_becomes_of_a_long_document(overflow, kept, tmp_path):
    write_json_lines(tmp_path / "a.jsonl", [CHAT, SHORT])
    Packed(JsonLines(tmp_path), 8, overflow="split")
    for dataset, lengths in itertools.product(
        ([CHAT, SHORT], JsonLines(tmp_path)), (None, [11, 2])
    ):
        packed = Packed(dataset, 8, lengths=lengths, overflow=overflow)
        assert sorted(flat(map(segments, rows_of(Loader(packed, 2))))) == kept
        assert packed.tokens_of(np.arange(len(packed))).sum() == len(flat(kept))


def test_a_state_of_weighted_rows_is_refused_if_as_many_rows_are_others():
    first, other = (
        Loader(Weighted(Packed(documents(lengths * 4), 8), np.ones(4), 8), 1, shuffle=True, seed=0)
        for lengths in ([3, 5], [4, 4])
    )
    take(first, 1)
    with pytest.raises(StateError, match="other contents"):
        other.load_state_dict(first.state_dict())


def test_a_state_belongs_to_its_overflow():
    data = documents([16, 8, 8, 8])
    state = Loader(Packed(data, 8), 1).state_dict()
    Loader(Packed(data, 8, overflow="split"), 1).load_state_dict(state)
    with pytest.raises(StateError, match="truncate"):
        Loader(Packed(data, 8, overflow="truncate"), 1).load_state_dict(state)
    with pytest.raises(ConfigError, match="leaves nothing"):
        Packed(data, 7, overflow="drop")
    with pytest.raises(ConfigError, match="overflow must be"):
        Packed(data, 8, overflow="cut")


# What a row has no place for


def test_images_and_audio_are_not_lost_unless_packed_is_told_to():
    import torch
    from PIL import Image

    inputs = [
        ("pixel_values", np.ones((1, 3), np.float32)),
        ("pixel_values_videos", [[0.5, 0.5]]),
        ("input_features", torch.ones(2, 2, dtype=torch.bfloat16)),
        ("audio", {"array": [0.1, 0.2], "sampling_rate": 16000}),
        ("photo", {"bytes": b"\x89PNG\r\n", "path": None}),
        ("photos", [Image.new("RGB", (2, 2))]),
        ("messages", [{"content": [{"text": "a"}, {"picture": Image.new("L", (2, 2))}]}]),
        ("patches", np.ones((4, 12), np.uint8)),
        ("wave", np.zeros(3, np.float32)),
        ("image", {"codes": [7, 8]}),
        ("pcm", [3, -3]),
        ("clip", {"frames": [[1, 2], [3, 4]]}),
        ("raw", b"\xff\xfb\x90"),
        ("is_trained", [False, True]),
        ("weights", [0.5, 1.0]),
        ("image_token_mask", np.array([0, 1])),
        ("loss_mask", [0, 1]),
    ]
    for key, value in inputs:
        data = [{"input_ids": [1, 2]}] * 20 + [{"input_ids": [1, 2], key: value}]
        for tokens in ("input_ids", dict, lambda sample: sample["input_ids"]):
            with pytest.raises(ConfigError, match=f"Document 20 has '{key}'.* returns a dict"):
                Packed(data, 8, tokens=tokens)
        with pytest.raises(ConfigError, match=key):
            list(Loader(Packed(data, 8, lengths=[2] * 21), 2, on_error="skip"))
        assert len(Packed(data, 8, tokens=lambda sample: {"input_ids": sample["input_ids"]})) == 6


@pytest.mark.parametrize("kind", [list, tuple])
def test_an_image_is_found_in_a_sample_without_keys(kind):
    with pytest.raises(ConfigError, match="no place for"):
        Packed([kind([np.ones((2, 2)), [1, 2]])], 8, tokens=1)


def test_metadata_stops_nobody():
    sample = {
        "input_ids": list(range(1, 6001)),
        "text": "a" * 9000,
        "txt": b"a" * 9000,
        "id": np.int64(3),
        "prompt_ids": np.arange(9),
        "image": "https://example.com/a.jpg",
        "images": [],
        "pixel_values": None,
        "size": [640, 480],
        "headers": [("language", "en"), ("score", 0.5)],
        "word_ids": [None, 0, 1],
        "scores": {"edu": 0.5, "tags": ["a", "b"]},
        "messages": [{"role": "user", "content": "a"}],
        "token_type_ids": np.zeros((1, 6000), int),
        "offset_mapping": [[(0, 1)] * 6000],
        "date": datetime.date(2020, 1, 1),
    }
    assert tokens_in(Packed([sample], 1000)) == sample["input_ids"]


def test_a_document_with_an_image_can_be_filtered_out():
    data = [{"ids": [1], "image": None}, {"ids": [2], "image": np.ones((2, 2))}]
    assert tokens_in(Packed(data, 8, tokens=lambda s: s["ids"] * (s["image"] is None))) == [1]


def test_documents_outside_a_selection_stop_nobody(tmp_path):
    rows = [{"input_ids": [1]}, {"input_ids": [2], "pixel_values": [0.5]}, {}, {}, {}]
    write_json_lines(tmp_path / "a.jsonl", rows)
    assert tokens_in(Packed(Ranges(JsonLines(tmp_path), [0], [1]), 8)) == [1]
    with pytest.raises(ConfigError, match="Document 1 has 'pixel_values'"):
        Packed(JsonLines(tmp_path), 8)


def test_threads_that_meet_slow_documents_together_do_not_fail():
    """They shared a record of the slowest documents, and two could drop the same one from it."""
    stored = documents([2] * 64)
    packed = Packed(
        Calls(64, lambda id: time.sleep(id * 2e-5) or stored[id]), 128, lengths=[2] * 64
    )
    barrier = threading.Barrier(2)

    def pause_where_the_record_is_cut(frame, event, function):
        if event == "c_return" and function is min and frame.f_code.co_name == "note_sample":
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(0.2)

    def read(_):
        sys.setprofile(pause_where_the_record_is_cut)
        return packed[0]

    with ThreadPoolExecutor(2) as threads:
        for row in threads.map(read, range(2)):
            assert sorted(row["input_ids"]) == list(range(1, 129))
