import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import ConfigError, Loader, Mix, Partitioned, Presplit, Schedule, Stream, Weighted

pytestmark = pytest.mark.filterwarnings("ignore:A batch held filler")


def quadratic(count, seed=0):
    return np.ceil(np.random.default_rng(seed).lognormal(6, 0.7, count)) ** 2


def batches(make, world_size):
    """The ids and mask of each batch, by step and then by rank."""
    loaders = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
    return [
        [(np.asarray(step.ids), np.asarray(step.mask), np.asarray(batch)) for batch, step in ranks]
        for ranks in zip(*(loader.steps() for loader in loaders), strict=True)
    ]


def real_ids(rows):
    return sorted(id for ids, mask, _ in itertools.chain(*rows) for id in ids[mask].tolist())


SOURCES = {
    "plain": lambda count: np.arange(count),
    "weighted": lambda count: Weighted(np.arange(count), np.arange(count) + 1, 2 * count),
    "mixed": lambda count: Mix({"a": np.arange(count)}, {"a": 1}, count + 3),
}


@given(
    count=st.integers(1, 60),
    world_size=st.integers(1, 4),
    micro_batches=st.integers(1, 3),
    size=st.integers(1, 24),
    last_batch=st.sampled_from(["short", "pad"]),
    source=st.sampled_from(list(SOURCES)),
    is_scheduled=st.booleans(),
)
def test_steps_rows_and_filler_stay_as_they_are(
    count, world_size, micro_batches, size, last_batch, source, is_scheduled
):
    options = {"micro_batches": micro_batches, "last_batch": last_batch, "uneven": True}
    options |= (
        {"batching": Schedule({0: size, 1: 5})} if is_scheduled else {"global_batch_size": size}
    )

    def run(balance):
        data = SOURCES[source](count)
        return batches(
            lambda **ranks: Loader(data, shuffle=True, balance=balance, **options, **ranks),
            world_size,
        )

    plain, balanced = run(None), run(quadratic(count))
    assert len(plain) == len(balanced)
    for first in range(0, len(plain), micro_batches):
        step = slice(first, first + micro_batches)
        assert real_ids(balanced[step]) == real_ids(plain[step])
    for ours, theirs in zip(itertools.chain(*balanced), itertools.chain(*plain), strict=True):
        assert ours[1].tolist() == theirs[1].tolist()
        assert ours[2].tolist() == ours[0].tolist()


def test_the_slowest_rank_is_within_two_percent_of_a_lower_bound():
    costs = quadratic(128 * 30)
    steps = batches(lambda **ranks: Loader(range(len(costs)), 16, balance=costs, **ranks), 8)
    for step in steps:
        ascending = np.sort(costs[real_ids([step])])
        bound = max(ascending.sum() / 8, ascending[-1] + ascending[:15].sum())
        assert max(costs[ids].sum() for ids, _, _ in step) <= 1.02 * bound


def test_ranks_and_micro_batches_are_both_even():
    costs = np.arange(64.0)
    made = batches(lambda **ranks: Loader(costs, 4, micro_batches=4, balance=costs, **ranks), 4)
    assert {batch.sum() for _, _, batch in itertools.chain(*made)} == {126}


def test_states_and_augmentation_do_not_depend_on_it():
    def make(**options):
        def draw(sample, context):
            return [sample, context.rng.integers(1000)]

        return Loader(range(50), global_batch_size=12, shuffle=True, transform=draw, **options)

    plain = make()
    batches = plain.steps()
    next(batches)
    state = plain.state_dict()
    expected = [sorted(zip(*batch, strict=True)) for batch, _ in batches]
    ranks = [make(balance=quadratic(50), rank=r, world_size=2, num_workers=r) for r in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
    rows = [
        [[row for row, real in zip(zip(*batch), step.mask) if real] for batch, step in each.steps()]  # noqa: B905
        for each in ranks
    ]
    assert [sorted(a + b) for a, b in zip(*rows, strict=True)] == expected


@pytest.mark.parametrize("kind", ["listed", "subset", "distributed"])
def test_samplers_are_balanced(kind):
    torch = pytest.importorskip("torch")
    from evenfeed.torch import DataLoader

    costs = np.arange(19.0)

    def make(**ranks):
        sampler = {
            "listed": [*range(16), 18, 17, 16],
            "subset": torch.utils.data.SubsetRandomSampler(range(16)),
            "distributed": torch.utils.data.DistributedSampler(costs, 2, ranks["rank"], False),
        }[kind]
        return DataLoader(costs, 8, sampler=sampler, seed=0, balance=costs, **ranks)

    steps = batches(make, 2)
    assert [batch.sum() for _, _, batch in steps[0]] == [60, 60]
    assert real_ids(steps) == list(range(16 if kind == "subset" else 19))


@pytest.mark.parametrize(
    ("data", "costs", "message"),
    [
        (range(3), [1, 2], "2 costs, and the dataset has 3"),
        (range(2), [1, -2], r"balance\[1\] is -2"),
        (range(2), [np.nan, 2], r"balance\[0\] is nan"),
        (range(2), True, "a number for each sample"),
        (range(2), {0: 1, 1: 2}, "a number for each sample"),
        (range(2), [[1], [1, 2]], "a number for each sample"),
        (Stream([1, 2]), [1, 2], "does not know its samples"),
        (Presplit([1, 2]), [1, 2], "only its own share"),
        (Partitioned(list, [1, 1]), [1, 2], "only its own share"),
    ],
)
def test_what_cannot_be_balanced_is_refused(data, costs, message):
    with pytest.raises(ConfigError, match=message):
        len(Loader(data, 2, balance=costs))
