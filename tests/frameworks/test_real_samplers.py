import pytest

from evenfeed.torch import DataLoader
from tests.frameworks import sampler_scenarios as scenarios
from tests.support import Calls, draws, flat, lists


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", scenarios.OF_RANK | scenarios.WHOLE)
def test_a_real_sampler_is_followed_and_resumes(two, name, world_size):
    if world_size == 1:
        results = [scenarios.with_a_resume(name)]
    else:
        results = [of_rank[name] for of_rank in two["real_samplers"]]
    [batches] = {len(result["ids"]) for result in results}
    for result in results:
        assert result["resumes"]
        assert result["reads_only_what_follows"]
        assert name in scenarios.WHOLE or result["ids"] == result["theirs"]
    if name in scenarios.WHOLE:
        epochs = [slice(batches // 2), slice(batches // 2, None)]
        first, second = (flat(flat(result["ids"][e] for result in results)) for e in epochs)
        assert sorted(first) == sorted(second) == list(scenarios.ALL)
        assert first != second


def test_timms_loader_with_one_iterator_resumes_on_one_and_two_ranks(two):
    alone = [scenarios.resumes_one_iterator_for_all_epochs()]
    for results in (alone, two["resumes_one_iterator_for_all_epochs"]):
        first, second = (flat(flat(each["epochs"][e] for each in results)) for e in range(2))
        assert sorted(first) == sorted(second) == list(range(48))
        assert first != second
        for unbroken, resumed in (each["rest"] for each in results):
            assert resumed == unbroken


def test_shares_of_unequal_length_are_evened_with_filler(two):
    for result in two["evens_unequal_shares"]:
        rows, sizes = zip(*result["steps"], strict=True)
        assert (result["length"], sizes) == (3, (4, 4, 1))
        assert flat(rows) == result["own"]


def test_a_plain_loop_gets_filler_only_if_the_split_is_asked_for(two):
    counts = [result["counts"] for result in two["evens_unequal_shares"]]
    assert counts == [[[3, 3], [3, 3]], [[2, 2], [3, 3]]]


def test_an_endless_wrapper_follows_the_scripts_epochs(two):
    for theirs, ours in two["repeats_a_share_for_ever"]:
        assert ours == theirs


def test_a_wrapper_that_ends_is_evened_too(two):
    first, second = two["evens_batches_without_a_length"]
    assert (list(map(len, first)), list(map(len, second))) == ([2, 2, 2], [3, 3, 0])
    assert sorted(flat(first + second)) == list(range(12))


def test_a_rank_without_samples_takes_no_batches_and_warns(two):
    assert two["leaves_an_empty_rank_alone"] == [[1, [[0]], []], [0, [], [True]]]


def test_ranks_whose_shared_sampler_differs_are_told(two):
    errors = two["samplers_disagree"][0]
    assert any("samplers give different keys" in (error or "") for error in errors)


def test_ranks_with_different_global_generators_share_one_augmentation_seed(two):
    first, second = two["shares_the_first_ranks_augmentation_seed"]
    assert first["state"] == second["state"]
    alone = DataLoader(Calls(8, draws), 4, shuffle=True)
    alone.load_state_dict(first["state"])
    assert sorted(flat(lists(alone))) == sorted(first["rows"] + second["rows"])


def test_a_sampler_that_would_give_ranks_the_same_samples_warns(two):
    first, second = two["names_doubtful_ranks"]
    for result in (first, second):
        assert "all 2 processes get the same samples" in result["one replica"]
        assert "all 2 processes get the same samples" in result["known, one replica"]
        assert result["silenced"] == result["no split"] == ""
        assert sorted(result["without a rank"]) == list(range(8))
    assert first["always rank 0"] == ""
    assert "this is rank 0, but it is rank 1" in second["always rank 0"]
