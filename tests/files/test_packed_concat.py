"""Packing as pretraining does it: documents end to end, their ends, and batch calls."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenfeed import ConfigError, JsonLines, Loader, Mix, Packed, Ranges, SampleError, StateError
from evenfeed.sources import groups
from tests.files.test_packed import CHAT, SHORT, documents, rows_of, segments
from tests.files.writing import write_json_lines
from tests.support import flat, on_ranks, take, updates

END = 10**6
STRATEGIES = ("best_fit", "concat")


def cut_by_hand(texts, row_length):
    """For each row, its segments."""
    numbered = [(number, token) for number, text in enumerate(texts) for token in text]
    rows = [numbered[start : start + row_length] for start in range(0, len(numbered), row_length)]
    return [
        [[token for _, token in part] for _, part in itertools.groupby(row, lambda pair: pair[0])]
        for row in rows
    ]


def test_a_row_restarts_its_positions_and_has_no_label_at_each_start():
    rows = Packed(documents([3, 2]), 3, strategy="concat", eos_id=9, pad_id=7)
    assert [{key: value.tolist() for key, value in row.items()} for row in rows] == [
        {"input_ids": ids, "labels": labels, "position_ids": positions, "segment_ids": numbers}
        for ids, labels, positions, numbers in [
            ([1, 2, 3], [-100, 2, 3], [0, 1, 2], [1, 1, 1]),
            ([9, 4, 5], [-100, -100, 5], [0, 0, 1], [1, 2, 2]),
            ([9, 7, 7], [-100, -100, -100], [0, 0, 1], [1, 0, 0]),
        ]
    ]
    assert rows.documents_in(1) == [(0, 3, 4), (1, 0, 2)]


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(0, 45), min_size=1, max_size=40).filter(any),
    st.integers(1, 20),
    st.sampled_from([None, END]),
    st.sampled_from([None, "truncate", "drop"]),
    st.booleans(),
)
def test_rows_are_the_documents_end_to_end(lengths, row_length, eos_id, overflow, are_given):
    data = documents(lengths)
    end = [] if eos_id is None else [eos_id]
    texts = [each["input_ids"] + end for each in data if each["input_ids"]]
    if overflow is not None:
        texts = [t[:row_length] for t in texts if overflow != "drop" or len(t) <= row_length]
    if not texts:
        return
    options = {"eos_id": eos_id, "overflow": overflow, "lengths": lengths if are_given else None}
    rows = Packed(data, row_length, strategy="concat", **options)
    expected = cut_by_hand(texts, row_length)
    assert list(map(segments, rows)) == expected
    ids = np.arange(len(rows))
    assert rows.tokens_of(ids).tolist() == [len(flat(row)) for row in expected]
    assert rows.labels_of(ids).tolist() == [(row["labels"] != -100).sum() for row in rows]
    loader = Loader(rows, 7, shuffle=True)
    for _ in range(2):
        assert sorted(map(segments, rows_of(loader))) == sorted(expected)


@pytest.fixture
def small_groups(tmp_path, monkeypatch):
    """Files of many groups, and their documents."""
    monkeypatch.setattr(groups, "_FEWEST_DOCUMENTS", 20)
    monkeypatch.setattr(groups, "_FEWEST_ROWS", 5)
    lengths = np.random.default_rng(0).lognormal(2, 1.3, 400).astype(int)
    data = documents(lengths)
    for number in range(16):
        write_json_lines(tmp_path / f"{number:02}.jsonl", data[number * 25 : number * 25 + 25])
    return tmp_path, [each["input_ids"] for each in data]


@pytest.mark.parametrize("lanes", [None, 1, 4])
def test_rows_of_files_run_on_from_one_group_into_the_next(small_groups, lanes):
    folder, texts = small_groups
    files = JsonLines(folder, lanes=lanes)
    for dataset, kept in ((files, texts), (Ranges(files, [30], [370]), texts[30:370])):
        rows = Packed(dataset, 16, strategy="concat", eos_id=END)
        assert len(rows.blocks.sizes) > 8
        expected = cut_by_hand([[*text, END] for text in kept if text], 16)
        assert list(map(segments, pickle.loads(pickle.dumps(rows)))) == expected
        loaders = on_ranks(rows, 3, global_batch_size=12, shuffle=True)
        assert sorted(map(segments, flat(map(rows_of, loaders)))) == sorted(expected)


def test_a_state_resumes_on_other_ranks_and_belongs_to_its_strategy_and_end(small_groups):
    def loaders(world_size, **options):
        rows = Packed(JsonLines(small_groups[0], lanes=4), 16, **options)
        return on_ranks(rows, world_size, global_batch_size=12, shuffle=True, collate_fn=text_of)

    def text_of(rows):
        return np.array([row["input_ids"] for row in rows])

    options = {"strategy": "concat", "eos_id": END}
    whole = updates(loaders(1, **options))
    first = loaders(2, **options)[0]
    take(first, 5)
    later = loaders(3, **options)
    for loader in later:
        loader.load_state_dict(first.state_dict())
    assert updates(later) == whole[5:]
    for other in ({"eos_id": END}, {"strategy": "concat"}, {**options, "eos_id": 0}):
        with pytest.raises(StateError, match="concat, eos_id"):
            loaders(1, **other)[0].load_state_dict(first.state_dict())


def test_a_document_that_fails_costs_no_other_its_place(small_groups):
    folder, texts = small_groups
    bad = [texts[n] for n in (0, 24, 25, 399) if texts[n]]

    def tokens(sample):
        return 1 / 0 if sample["input_ids"] in bad else sample["input_ids"]

    rows = Packed(JsonLines(folder), 16, tokens=tokens, strategy="concat")
    with pytest.raises(SampleError, match="ZeroDivisionError"):
        list(Loader(rows, 8))
    loader = Loader(rows, 8, on_error="skip")
    good = [text for text in texts if text not in bad]
    assert list(map(segments, rows_of(loader))) == cut_by_hand(good, 16)
    assert next(loader.steps())[1].global_labels is None


@pytest.mark.parametrize("lengths", [None, [2, 11]])
def test_a_conversation_is_not_cut_where_a_row_ends_unless_packed_is_told_to(lengths):
    data = [SHORT | {"assistant_masks": [0, 0]}, CHAT]
    with pytest.raises(ConfigError, match='has a loss mask, and strategy="concat"'):
        list(Loader(Packed(data, 16, strategy="concat", lengths=lengths), 1, on_error="skip"))
    [row] = Packed(data, 13, strategy="concat", lengths=lengths, overflow="split")
    assert row["labels"].tolist() == [-100] * 10 + [2] * 3


# The end of a document


def test_the_end_takes_room_and_is_learned_only_after_a_token_that_is():
    data = [SHORT, {"input_ids": []}, {"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}]
    [row] = Packed(data, 7, eos_id=9)
    assert row["input_ids"].tolist() == [5, 6, 7, 9, 3, 4, 9]
    assert row["labels"].tolist() == [-100, 6, -100, -100, -100, 4, 9]
    with pytest.raises(ConfigError, match="loss mask and 12 tokens"):
        Packed([CHAT], 11, eos_id=9)
    with pytest.raises(ConfigError, match="loss mask and 12 tokens"):
        list(Loader(Packed([CHAT], 11, eos_id=9, lengths=[11]), 1))


def test_an_end_need_not_fit_the_type_of_the_tokens():
    [row] = Packed([{"input_ids": np.array([4, 5], np.uint8)}], 3, eos_id=END)
    assert row["input_ids"].tolist() == [4, 5, END]


def test_named_lengths_serve_with_and_without_an_end(small_groups):
    folder, texts = small_groups
    for eos_id in (END, None):
        rows = Packed(JsonLines(folder), 16, tokens=dict, tokens_version="1", eos_id=eos_id)
        ends = [END] * sum(map(bool, texts)) if eos_id else []
        assert sorted(flat(flat(map(segments, rows)))) == flat(texts) + ends


# A tokenizer's batch call


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("form", [list, lambda ids: {"input_ids": ids}])
def test_a_batch_call_gives_the_rows_of_single_calls(small_groups, strategy, form):
    folder, texts = small_groups
    sizes = []

    def tokens(batch):
        sizes.append(len(batch["input_ids"]))
        return form(batch["input_ids"])

    for dataset in ([{"input_ids": text} for text in texts], JsonLines(folder)):
        sizes.clear()
        options = {"strategy": strategy, "eos_id": END}
        rows = Packed(dataset, 64, tokens=tokens, batched=True, **options)
        assert max(sizes) >= 25
        sizes.clear()
        assert list(map(segments, rows)) == list(map(segments, Packed(dataset, 64, **options)))
        assert max(sizes) > 1


def test_a_batch_call_that_fails_loses_only_the_document_at_fault():
    rows = Packed(range(20), 8, tokens=lambda ids: [[20 // id] for id in ids], batched=True)
    found = flat(flat(map(segments, rows_of(Loader(rows, 2, on_error="skip")))))
    assert sorted(found) == sorted(20 // id for id in range(1, 20))


def test_a_batch_call_must_give_a_result_for_each_sample():
    with pytest.raises(ConfigError, match=r"got 5 sample\(s\) and gave 1 result"):
        Packed(range(5), 8, tokens=lambda ids: [list(ids)], batched=True)
    with pytest.raises(ConfigError, match="needs a function"):
        Packed(documents([1]), 8, batched=True)


# The labels of an update


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_global_labels_counts_the_labels_of_all_ranks(small_groups, library):
    from evenfeed.torch import DataLoader

    folder, texts = small_groups
    files = JsonLines(folder, lanes=4)
    rows = [Packed(files, 16, strategy=strategy, eos_id=END) for strategy in STRATEGIES]
    rows.append(Packed(files, 16, strategy="concat", lengths=list(map(len, texts))))
    options = {"global_batch_size": 60, "micro_batches": 2, "shuffle": True, "seed": 0}
    for dataset in (*rows, Ranges(rows[0], [7], [100]), Mix(rows, [1, 3, 2], 101)):
        loaders = on_ranks(dataset, 3, DataLoader if library == "torch" else Loader, **options)
        real, told = {}, {}
        for batch, step in itertools.chain(*(loader.steps(2) for loader in loaders)):
            count = int((batch["labels"][step.mask] != -100).sum())
            real[step.update] = real.get(step.update, 0) + count
            told[step.update] = step.global_labels
        assert real == told


def test_global_labels_is_none_where_only_reading_could_tell():
    plain = Packed(documents([2, 3]), 16)
    masked = Packed([CHAT], 16)
    unread = Packed(documents([2, 3]), 16, lengths=[2, 3])
    for dataset in (masked, unread, Mix([plain, masked], [1, 1], 2), range(3)):
        assert next(Loader(dataset, 1).steps())[1].global_labels is None


def test_a_mask_that_was_not_there_when_the_labels_were_counted_is_refused():
    data = documents([3])
    rows = Packed(data, 4)
    data[0]["completion_mask"] = [0, 0, 1]
    with pytest.raises(ConfigError, match="global_labels would be wrong"):
        list(Loader(rows, 1, on_error="skip"))
