"""`TokenBudget` and `Buckets`."""

import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import Buckets, ConfigError, Loader, StateError, TokenBudget
from tests.support import flat, on_ranks, with_masks

LENGTHS = np.random.default_rng(0).lognormal(4, 0.8, 3000).clip(1, 500).astype(int)


def padded_total(lengths, edges):
    return sum(min(edge for edge in edges if edge >= length) for length in lengths)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=14),
    st.integers(1, 5),
    st.sampled_from([1, 3, 10**6]),
)
def test_no_choice_of_edges_pads_less(lengths, buckets, scale):
    lengths = [length * scale for length in lengths]
    budget = TokenBudget(lengths, 10**9, num_buckets=buckets, length_multiple_of=1)
    steps = [step for _, step in Loader(lengths, batching=budget).steps()]
    *others, longest = sorted(set(lengths))
    choices = itertools.combinations(others, min(buckets - 1, len(others)))
    assert len({step.spec for step in steps}) <= buckets
    assert sum(step.spec * step.global_size for step in steps) == min(
        padded_total(lengths, [*edges, longest]) for edges in choices
    )


@pytest.mark.parametrize("last_batch", ["short", "pad"])
def test_steps_fill_the_budget_and_count_their_tokens(last_batch):
    budget = TokenBudget(LENGTHS, 4096, num_buckets=6)
    loaders = on_ranks(
        LENGTHS, 4, batching=budget, micro_batches=2, shuffle=True, last_batch=last_batch
    )
    steps = with_masks(loaders[3])
    for lengths, step in steps:
        assert lengths.max() <= step.spec
        assert step.spec % 8 == 0
        assert len(step.mask) * step.spec <= 4096 / 8
        assert step.global_tokens == LENGTHS[loaders[0].ids_at(step.update)].sum()
    partial = [s for _, s in steps if s.ends_update and (s.global_size + 8) * s.spec <= 4096]
    assert len(partial) <= 6
    shapes = {(len(batch), step.spec) for batch, step in steps}
    assert len(shapes) == 6 if last_batch == "pad" else 6 < len(shapes) <= 12


def test_each_epoch_has_other_steps_in_another_order():
    loader = Loader(range(3000), batching=TokenBudget(LENGTHS, 4096, num_buckets=4), shuffle=True)
    first, second = ([(s.spec, frozenset(b.tolist())) for b, s in loader.steps()] for _ in range(2))
    assert [spec for spec, _ in first] != [spec for spec, _ in second]
    assert not set(first) & set(second)


def test_only_a_token_budget_counts_tokens():
    assert next(Loader(range(4), 2).steps())[1].global_tokens is None


def test_every_remedy_for_a_long_sample_works():
    lengths = [5, 100, 9]
    with pytest.raises(ConfigError, match="Sample 1 has 100 tokens") as caught:
        TokenBudget(lengths, 200)
    assert str(caught.value).endswith(
        "Pass global_max_tokens=832 or more, or rows_multiple_of=1 or less, or length_multiple_of=1"
        " with rows_multiple_of=2, or cut the 1 sample(s) longer than 24."
    )
    TokenBudget(lengths, 832)
    TokenBudget(lengths, 200, rows_multiple_of=1)
    TokenBudget(lengths, 200, rows_multiple_of=2, length_multiple_of=1)
    TokenBudget([5, 24, 9], 200)


@pytest.mark.parametrize(("world_size", "uneven"), [(3, False), (3, True), (16, True)])
def test_a_world_size_that_overfills_a_rank_names_settings_that_work(world_size, uneven):
    def build(**settings):
        budget = TokenBudget([512] * 40, **{"global_max_tokens": 4096} | settings)
        return Loader(range(40), batching=budget, rank=0, world_size=world_size, uneven=uneven)

    with pytest.raises(ConfigError, match=r"over its share.*one of 1, 2, 4, 8\.") as caught:
        build()
    named = re.findall(r"(\w+)=(\d+)", str(caught.value).partition("Pass")[2])
    assert len(build(**{name: int(value) for name, value in named})) > 0


def test_filler_within_the_budget_needs_uneven():
    options = {"batching": TokenBudget([8] * 20, 80), "rank": 0, "world_size": 3}
    with pytest.raises(ConfigError, match="uneven=True allows"):
        Loader(range(20), **options)
    assert len(Loader(range(20), uneven=True, **options).peek()) == 3


@pytest.mark.parametrize(
    "keys",
    [
        ["tall", "wide", "wide", "tall", "wide"],
        np.array(["tall", "wide", "wide", "tall", "wide"]),
        torch.tensor([7, 2, 2, 7, 2]),
        np.array([[3, 4], [4, 3], [4, 3], [3, 4], [4, 3]]),
        [[3, 4], (4, 3), np.array([4, 3]), (3, 4), [4, 3]],
        [(torch.tensor(n), torch.tensor(1)) for n in (3, 4, 4, 3, 4)],
        np.array([1.5, 0.75, 0.75, 1.5, 0.75]),
    ],
)
def test_keys_of_any_kind_become_plain_specs(keys):
    steps = list(Loader(range(5), batching=Buckets(keys, 2)).steps())
    assert [batch.tolist() for batch, _ in steps] == [[0, 3], [1, 2], [4]]
    assert {type(step.spec) for _, step in steps} <= {str, int, float, tuple}
    assert np.array_equal(steps[0][1].spec, keys[0])


def test_each_key_has_its_size_and_unused_ones_do_not_matter():
    buckets = Buckets(["a", "b", "b", "a", "b", "b", "a"], {"b": 4, "a": 2, "unused": 7})
    loader = Loader(range(7), batching=buckets, rank=0, world_size=2, last_batch="pad")
    assert [(s.spec, s.mask.tolist()) for _, s in loader.steps()] == [
        ("a", [True]),
        ("a", [True]),
        ("b", [True, True]),
    ]


def test_many_buckets_and_many_steps_cover_the_epoch():
    keys = np.random.default_rng(0).integers(700, size=20_000)
    loader = Loader(range(20_000), batching=Buckets(keys, 4), shuffle=True)
    steps = list(loader.steps())
    assert sorted(flat(batch.tolist() for batch, _ in steps)) == list(range(20_000))
    assert all((keys[batch] == step.spec).all() for batch, step in steps)


def test_other_lengths_do_not_fit_a_state():
    loader = Loader(range(4), batching=TokenBudget([8, 8, 16, 16], 128))
    loader.seek(1)
    other = Loader(range(4), batching=TokenBudget([8, 16, 8, 16], 128))
    with pytest.raises(StateError, match="batching was 'TokenBudget of 128 tokens in 2 buckets"):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: TokenBudget([], 64), "lengths is empty"),
        (lambda: TokenBudget([3, -1], 64), r"lengths\[1\] is -1"),
        (lambda: TokenBudget([3], "64"), "must be a number above 0"),
        (lambda: TokenBudget([3], 64, num_buckets=0), "num_buckets"),
        (lambda: Buckets(b"ab", 2), "one key for each sample"),
        (lambda: Loader(range(2), batching=Buckets("ab", 2)), "column.* one for each sample"),
        (lambda: Buckets([{}], 2), "Each key must be"),
        (lambda: Buckets([1, 2], {1: 4}), "Sample 1 has the key 2"),
        (lambda: Buckets(np.array([1, np.nan]), 4), "Sample 1 has the key nan"),
        (lambda: Loader(range(3), batching=Buckets([1, 2], 2)), "2 keys for 3 samples"),
        (
            lambda: Loader(range(2), batching=Buckets([1, 2], 2), last_batch="drop"),
            "leaves nothing",
        ),
    ],
)
def test_bad_arguments(build, match):
    with pytest.raises(ConfigError, match=match):
        build()
