import pytest
import torch.distributed.checkpoint as dcp

from evenfeed.torch import DataLoader
from tests.support import flat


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


def test_presplit_learns_the_sizes_from_the_group(two):
    assert two["shares_tell_each_other_their_sizes"] == [5, 5]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_on_another_world_size(two):
    assert two["saves_a_distributed_checkpoint"] == [None, None]
    loader = DataLoader(range(50), global_batch_size=4, shuffle=True)
    dcp.load({"loader": loader}, checkpoint_id=two.folder / "dcp")
    expected = DataLoader(range(50), global_batch_size=4, shuffle=True, seed=3).ids_at(5)
    assert next(iter(loader)).tolist() == expected.tolist()
