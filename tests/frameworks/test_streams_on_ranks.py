import re

import pytest
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator

from evenfeed import Stream
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from tests import streams
from tests.frameworks import stream_scenarios as scenarios
from tests.support import flat, lists, take
from tests.torch.test_stream import THREADS, make, number


@pytest.mark.parametrize("name", ["plain", "workers", "shards", "one shard", "unequal"])
def test_a_stream_is_split_once_and_all_ranks_stop_together(two, name):
    first, second = (result[name] for result in two["streams_end_together"])
    assert len(first) == len(second)
    assert {batch["rows"] for batch in first + second} == {2}
    assert sorted(flat(batch["real"] for batch in first + second)) == list(range(27))
    updates = len(first) // (2 if name == "unequal" else 1)
    assert sum(batch["weight"] for batch in first + second) == pytest.approx(updates)


def test_dropping_stops_with_the_first_rank_to_run_out(two):
    dropped = [result["drop"] for result in two["streams_end_together"]]
    assert dropped == [[[0, 1], [2, 3]], [[23, 24], [25, 26]]]


def test_a_stream_that_is_split_already_is_neither_split_nor_read_again(two):
    batches, reads = zip(*two["stream_split_by_node_is_read_once"], strict=True)
    assert sorted(flat(flat(batches))) == list(range(64))
    assert sum(reads) == 64


def test_a_stream_resumes_on_each_rank_from_its_own_state(two):
    for resumed, expected, refusal in two["streams_resume_after_a_rank_has_run_out"]:
        assert resumed == expected
        assert len(resumed) == 5
        assert "each rank needs its own state" in refusal


def test_ranks_that_see_different_streams_are_told(two):
    for unseeded, undeclared in two["ranks_see_different_streams"]:
        assert "disagree on the seed of the dataset's own .shuffle()" in unseeded
        assert "pass presplit=True" in undeclared


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unseeded", "pass a seed to interleave_datasets"),
        ("late", "The ranks read different samples"),
        ("late and skipped by the dataset", "The ranks read different samples"),
        ("longer", "The ranks read different samples"),
        ("sharded by hand", r"as by \.shard\(\), pass presplit=True"),
    ],
)
def test_all_ranks_fail_if_they_would_lose_samples(two, name, message):
    for errors in two["finds_ranks_that_would_lose_samples"]:
        assert re.search(f"ConfigError.*{message}", errors[name])


@pytest.mark.parametrize("name", ["seeded", "unseeded over shards of its own", "not compared"])
def test_ranks_whose_parts_fit_together_do_not_fail(two, name):
    assert [errors[name] for errors in two["finds_ranks_that_would_lose_samples"]] == [None, None]


@pytest.mark.parametrize(
    ("name", "count"), [("generator draws", 30), ("map shuffles", 30), ("own generator", 9)]
)
def test_seeded_randomness_loses_nothing_and_raises_no_alarm(two, name, count):
    for epoch in zip(*(rank[name] for rank in two["reads_right_programs_once"]), strict=True):
        assert sorted(flat(epoch)) == list(range(count))


def test_no_rank_is_left_with_a_worker_that_had_nothing_to_read(two):
    (seen, first), (_, second) = two["takes_over_from_one_rank"]
    assert sorted(seen + first + second) == list(range(60))


def test_a_prepared_iterable_resumes_between_one_rank_and_several(two):
    accelerator = scenarios.stateful_accelerator()
    loader = scenarios.prepared_stream(accelerator)
    accelerator.load_state(two.folder / "prepared stream")
    assert sorted(flat([*two["saves_a_prepared_stream"], *loader])) == list(range(40))

    whole = scenarios.prepared_stream(scenarios.stateful_accelerator())
    seen = flat(take(whole, 3))
    split = make(Stream(streams.hugging_face(40, 4)), seed=None, **THREADS)
    split.load_state_dict(whole.state_dict())
    with streams.uneven():
        assert sorted(seen + flat(lists(split))) == list(range(40))


def test_uneven_shares_warn_once_of_what_they_cost(two):
    short, dropped, even = zip(*two["warns_of_uneven_shares"], strict=True)
    assert [["below the global batch size" in text for text in rank] for rank in short] == [
        [True]
    ] * 2
    assert [["which are lost" in text for text in rank] for rank in dropped] == [[True], []]
    assert even == ([], [])


def test_accelerate_resumes_a_stream_on_another_world_size(two):
    seen, resumes_by_rank = zip(*two["saves_a_stream_for_other_ranks"], strict=True)
    assert resumes_by_rank == (True, True)
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, scenarios.resumable_stream(transform=number))
    accelerator.load_state(two.folder / "stream")
    assert loader.index == 3
    assert sorted(flat([*seen, *lists(loader)])) == list(range(60))


def test_presplit_learns_the_sizes_from_the_group(two):
    assert two["shares_tell_each_other_their_sizes"] == [5, 5]


def test_a_state_of_shares_is_alike_on_all_ranks_and_notices_other_contents(two):
    states, errors = zip(*two["shares_notice_other_contents_on_any_rank"], strict=True)
    assert states[0] == states[1]
    assert all("other contents" in error for error in errors)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_on_another_world_size(two):
    assert two["saves_a_distributed_checkpoint"] == [None, None]
    loader = DataLoader(range(50), global_batch_size=4, shuffle=True)
    dcp.load({"loader": loader}, checkpoint_id=two.folder / "dcp")
    expected = DataLoader(range(50), global_batch_size=4, shuffle=True, seed=3).ids_at(5)
    assert next(iter(loader)).tolist() == expected.tolist()
