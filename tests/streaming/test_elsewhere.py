"""Streams that resume on other ranks and workers than those that saved them."""

import json
import subprocess
import sys
import threading
from collections import Counter

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenfeed import Loader, StateError, Stream
from evenfeed.streams import dealing as stream_dealing
from evenfeed.streams.parts import Claim, Origin, Part
from evenfeed.streams.reader import ShardPlace
from evenfeed.torch import DataLoader
from tests import streams
from tests.support import ROOT, flat, lists, take, through_json
from tests.torch.test_stream import number

pytestmark = pytest.mark.filterwarnings("ignore:Some readers|The stream has no state|A batch held")

DATASETS = {
    "plain": streams.Plain,
    "stateful": streams.Stateful,
    "iterator": streams.StatefulIterator,
    "shards": lambda count: streams.hugging_face(count, 3),
}


def real_rows(loader, updates=None):
    """The samples of that many updates, each with its id and a draw."""
    rows = []
    for batch, step in loader.steps():
        rows += zip(*(column[step.mask].tolist() for column in (*batch, step.ids)), strict=True)
        updates = updates and updates - step.ends_update
        if updates == 0:
            break
    return rows


def with_draw(sample, context):
    return number(sample, context), context.rng.integers(2**31)


@settings(max_examples=60)
@given(
    kind=st.sampled_from(list(DATASETS)),
    count=st.integers(3, 70),
    shuffle=st.booleans(),
    runs=st.lists(
        st.tuples(st.integers(0, 11), st.sampled_from([1, 2]), st.integers(1, 4)),
        min_size=2,
        max_size=4,
    ),
)
def test_any_chain_of_resumes_gives_every_sample_once_with_its_own_draws(
    kind, count, shuffle, runs
):
    def make(workers, micro_batches):
        return Loader(
            Stream(DATASETS[kind](count), shuffle_buffer=7),
            global_batch_size=4,
            micro_batches=micro_batches,
            shuffle=shuffle,
            transform=with_draw,
            num_workers=workers,
            worker_type="thread",
        )

    unbroken = real_rows(make(*runs[0][:2]))
    rows, state = [], None
    for place, (workers, micro_batches, updates) in enumerate(runs, 1):
        with make(workers, micro_batches) as loader:
            if state is not None:
                loader.load_state_dict([state])
            if loader.epoch == 0:
                rows += real_rows(loader, updates if place < len(runs) else None)
            state = through_json(loader.state_dict())
    assert sorted(rows) == sorted(unbroken)
    assert sorted(row[0] for row in rows) == list(range(count))


@given(
    origins=st.integers(1, 9),
    rounds=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 40)), min_size=1, max_size=5),
)
def test_dealing_is_even_loses_nothing_and_does_not_grow(origins, rounds):
    def unread(parts):
        held = ((p.origin, i) for p in parts for i in range(300) for c in p.claims if c.holds(i))
        return Counter(held)

    parts = [
        Part(Origin(rank, origins, 0, 1, 1), ShardPlace(), (Claim(0),)) for rank in range(origins)
    ]
    for readers, pace in rounds:
        cursors = stream_dealing.deal(parts, readers)
        assert unread(flat(cursor.parts for cursor in cursors)) == unread(parts)
        for cursor in cursors:
            claims = [claim for part in cursor.parts for claim in part.claims if not claim.stop]
            far = range(5000, 5000 + readers)
            assert sum(claim.holds(index) for claim in claims for index in far) == origins
            assert all(len(claim.cuts) <= 1 for claim in claims)
        # Each reader goes on by another distance.
        parts = [
            part._replace(claims=moved_on(part.claims, (place * pace) % 50))
            for place, cursor in enumerate(cursors)
            for part in cursor.parts
        ]


def moved_on(claims, distance):
    place = min(claim.start for claim in claims) + distance
    left = [claim for claim in claims if claim.stop is None or claim.stop > place]
    return tuple(claim._replace(start=max(claim.start, place)) for claim in left)


def state_after(loader, batches):
    seen = flat(lists(take(loader, batches)))
    return seen, loader.state_dict()


@pytest.mark.parametrize(("before", "after"), [(3, 0), (3, 2), (0, 2)])
def test_a_dataset_that_splits_itself_is_read_as_by_the_old_workers(before, after):
    def make(workers):
        return Loader(
            Stream(streams.SplitsWorkers(50), splits_workers=True), 4, num_workers=workers
        )

    seen, state = state_after(make(before), 4)
    resumed = make(after)
    resumed.load_state_dict(state)
    assert sorted(seen + flat(lists(resumed))) == list(range(50))
    assert lists(resumed) == lists(make(after))


def test_a_dataset_that_cannot_be_copied_is_read_part_by_part():
    def make(workers):
        dataset = streams.Stateful(50)
        dataset.lock = threading.Lock()
        return Loader(Stream(dataset), 4, num_workers=workers)

    seen, state = state_after(make(2), 3)
    resumed = make(0)
    resumed.load_state_dict(state)
    assert sorted(seen + flat(lists(resumed))) == list(range(50))


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1)])
def test_a_lone_worker_and_the_trainer_can_take_over_from_each_other(before, after):
    def make(workers):
        parts = [streams.hugging_face(count, 1) for count in (30, 10)]
        parts[1] = parts[1].map(lambda row: {"x": row["x"] + 30})
        rows = datasets.interleave_datasets(parts, [0.5, 0.5], 0, stopping_strategy="all_exhausted")
        return DataLoader(Stream(rows), 4, True, seed=0, transform=number, num_workers=workers)

    unbroken = flat(lists(make(before)))
    seen, state = state_after(make(before), 3)
    resumed = make(after)
    resumed.load_state_dict(state)
    assert seen + flat(lists(resumed)) == unbroken


def test_dealt_parts_resume_exactly_and_take_another_batch_size():
    def make(size, workers):
        stream = Stream(streams.Stateful(90), shuffle_buffer=9)
        return Loader(stream, size, shuffle=True, num_workers=workers, worker_type="thread")

    seen, state = state_after(make(4, 3), 4)
    dealt, again = make(5, 2), make(5, 2)
    with pytest.raises(StateError, match="resize=True"):
        dealt.load_state_dict(state)
    dealt.load_state_dict(state, resize=True)
    batches = iter(dealt)
    seen += next(batches).tolist()
    again.load_state_dict(through_json(dealt.state_dict()))
    rest = lists(batches)
    assert lists(again) == rest
    assert sorted(seen + flat(rest)) == list(range(90))


def test_states_that_do_not_belong_together_are_refused():
    def make(**options):
        return Loader(Stream(streams.Stateful(50), **options), global_batch_size=4)

    loader = make()
    states = [loader.state_dict() for _ in loader]
    with pytest.raises(StateError, match=r"saved at updates \[1, 2\]"):
        make().load_state_dict(states[:2])
    with pytest.raises(StateError, match="list of states is empty"):
        make().load_state_dict([])
    with pytest.raises(StateError, match="same presplit and splits_workers"):
        make(presplit=True).load_state_dict(states[1])
    by_hand = make(presplit=True)
    state = state_after(by_hand, 2)[1]
    grown = Loader(by_hand.dataset, global_batch_size=4, rank=0, world_size=2)
    with pytest.raises(StateError, match="split by hand among 1 ranks"):
        grown.load_state_dict([state])


@pytest.mark.slow
def test_streamed_parquet_is_killed_and_resumed_on_two_three_and_one_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.streaming.killed", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-6000:]
    exit_codes, trained = json.loads(run.stdout.splitlines()[-1])
    assert exit_codes == [[-9, -9], [-9, -9], [-9, -9, -9], [0]]
    assert all(trained)
    assert sorted(flat(trained)) == list(range(600))


@pytest.mark.slow
def test_a_rank_waits_for_the_others_as_long_as_the_programs_group_does(tmp_path):
    command = [sys.executable, "-m", "tests.streaming.impatient", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr[-6000:]
    message, seconds = json.loads(run.stdout)
    assert "lost the other ranks" in message
    assert 2.5 < seconds < 30
