import re

import pytest

from tests.distributed.launch import launch, launch_forked
from tests.support import flat


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    # Forked ranks share a hash seed and skip Python's shutdown, so one launch does without forks.
    start = launch if request.param == 2 else launch_forked
    return start("tests.distributed.gloo_scenarios", request.param, tmp_path_factory.mktemp("gloo"))


def gathered(steps_of_ranks):
    return flat(flat(step) for step in zip(*steps_of_ranks, strict=True))


def test_a_loader_built_before_the_group_does_not_go_on_alone(ranks):
    results = ranks["built_before_the_group"]
    for name in ("untouched", "looked_at"):
        assert gathered(result[name] for result in results) == list(range(12))
    assert flat(result["running"] for result in results) == list(range(6, 12))
    for result in results:
        assert "after init_process_group" in result["measured"]
        assert "distributed=True" in result["unasked"]
        assert flat(result["whole"]) == list(range(12))


def test_an_uneven_epoch_ends_on_all_ranks_at_once(ranks):
    for phase in zip(*ranks["uneven_epoch_then_validation"], strict=True):
        assert {len(steps) for steps in phase} == {{2: 3, 3: 2}[ranks.world_size]}
        assert sorted(gathered(phase)) == list(range(17))


def test_ranks_stay_disjoint_whatever_their_global_generators_do(ranks):
    for epoch in zip(*ranks["global_generators_differ"], strict=True):
        assert sorted(flat(epoch)) == list(range(64))


def test_every_rank_is_told_which_field_differs(ranks):
    for errors in ranks["loaders_disagree"]:
        for field, error in errors.items():
            assert error.startswith(f"ConfigError: The ranks' loaders disagree on {field} ")


def test_ranks_at_different_positions_are_told(ranks):
    errors = [*ranks["only_one_rank_moves"]], flat(ranks["one_rank_seeks_within_a_loop"])
    for told in errors:
        assert any(re.match("ConfigError: .*Load the state", error or "") for error in told)


def test_an_unpickled_loader_is_compared_in_its_new_group(ranks):
    assert any("Load the state" in (e or "") for e in ranks["a_loader_comes_from_an_earlier_run"])


def test_ranks_are_compared_whatever_lines_built_their_loaders(ranks):
    assert any("disagree on seed" in (e or "") for e in ranks["other_lines_build_the_loaders"])


def test_an_extra_pass_on_one_rank_is_told_unless_it_does_no_harm(ranks):
    results = ranks["rank_0_makes_extra_passes"]
    told = flat(result["plain"] for result in results)
    assert told
    assert all(
        "is at batch 0" in text and "call loader.set_epoch(epoch) on all" in text for text in told
    )
    assert flat(result["set_epoch"] + result["in order"] for result in results) == []


def test_a_dataset_that_grows_on_one_rank_stops_all_ranks(ranks):
    for first, _, last in ranks["only_one_rank_grows"]:
        assert first is None
        assert "disagree on length" in last


def test_a_progress_bar_on_one_rank_hides_no_drift(ranks):
    assert all(flat(ranks["only_one_rank_has_a_progress_bar"]))


def test_an_extra_pass_in_a_prefetching_thread_is_no_drift_after_set_epoch(ranks):
    assert flat(ranks["all_passes_run_in_a_thread"]) == []


def test_a_prefetching_thread_that_is_epochs_ahead_is_no_drift(ranks):
    assert flat(ranks["one_ranks_thread_reads_further_ahead"]) == []


def test_one_rank_may_peek_and_evaluate_alone(ranks):
    alone, together = zip(*ranks["one_rank_works_alone"], strict=True)
    assert alone[0] == list(range(5))
    assert sorted(flat(together)) == list(range(12))


def test_a_loader_that_one_rank_once_built_alone_is_not_held_against_it(ranks):
    assert ranks["a_slow_rank_once_had_a_loader_of_its_own"] == [None] * ranks.world_size


def test_one_rank_may_make_a_nested_pass_but_a_joint_one_is_compared(ranks):
    alone, together = zip(*ranks["rank_0_makes_a_nested_pass"], strict=True)
    assert not any(alone)
    assert any("Load the state" in (error or "") for error in together)


def test_a_pass_that_is_nested_on_one_rank_only_is_compared(ranks):
    assert any("Load the state" in error for error in flat(ranks["rank_0_keeps_an_iterator"]))


def test_a_distributed_sampler_splits_once(ranks):
    assert sorted(flat(ranks["sampler_from_the_group"])) == list(range(25))


def test_ddp_with_accumulation_and_filler_equals_one_process_with_a_plain_mean(ranks):
    for row_by_row, from_one_loss, alone in ranks["ddp_with_accumulation"]:
        assert row_by_row == pytest.approx(alone, abs=1e-6)
        assert from_one_loss == pytest.approx(alone, abs=1e-6)
