"""Each case meets a common message, and then does what that message says."""

import threading

import numpy as np
import pytest

from evenfeed import (
    ConfigError,
    EvenfeedWarning,
    Loader,
    Pad,
    Presplit,
    SampleError,
    StateError,
    Stream,
    WorkerError,
)
from evenfeed.torch import DataLoader
from tests.support import Calls, flat, lists, on_ranks, take, updates


def fails_at_3(id, _=None):
    return id + 0 // (id - 3)


def real_rows(loader):
    return flat(updates([loader]))


FAILING = {
    "dataset": lambda **options: Loader(Calls(6, fails_at_3), 2, **options),
    "transform": lambda **options: Loader(range(6), 2, transform=fails_at_3, **options),
    "sampler": lambda **options: DataLoader(Calls(6, fails_at_3), 2, sampler=range(6), **options),
    "stream": lambda **options: Loader(Stream(range(6)), 2, transform=fails_at_3, **options),
}


@pytest.mark.parametrize("build", FAILING.values(), ids=FAILING)
def test_a_bad_sample_can_be_skipped_or_left_behind(build):
    loader = build()
    with pytest.raises(SampleError, match=r'move on with set_epoch\. on_error="skip"'):
        list(loader)
    loader.set_epoch(1)
    assert (next(iter(loader)).tolist(), loader.epoch) == ([0, 1], 1)
    assert real_rows(build(on_error="skip")) == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    "options",
    [
        {"collate_fn": lambda rows: 1 / 0},
        {"collate_fn": lambda rows: 1 / 0, "on_error": "skip"},
        {"transform": lambda *_: 1 / 0, "on_error": "skip"},
    ],
)
def test_skipping_is_not_advised_where_it_cannot_help(options):
    with pytest.raises(SampleError) as caught:
        Loader(range(3), 1, **options).peek()
    assert "skip" not in str(caught.value)


def test_too_many_skipped_samples_pass_under_a_higher_limit():
    with pytest.raises(SampleError, match="raise that limit"):
        real_rows(FAILING["dataset"](on_error="skip", max_skipped=0))
    assert len(real_rows(FAILING["dataset"](on_error="skip", max_skipped=1))) == 5


def test_ragged_samples_are_padded_by_pad():
    samples = [{"ids": np.arange(n)} for n in (1, 3)]
    with pytest.raises(SampleError, match=r"evenfeed\.Pad\(\)"):
        Loader(samples, 2).peek()
    assert Loader(samples, 2, collate_fn=Pad()).peek()["ids"].tolist() == [[0, 0, 0], [0, 1, 2]]


def test_the_filler_warning_is_true_and_each_remedy_ends_it():
    def last_rank(**options):
        return on_ranks({"x": np.arange(17)}, 8, global_batch_size=8, **options)[-1]

    with pytest.warns(EvenfeedWarning, match=r"samples again.*steps\(\).*mask_key.*dropped"):
        list(last_rank())
    assert [step.weights.sum() for _, step in last_rank().steps()] == [1 / 8, 1 / 8, 0]
    assert [batch["real"][0] for batch in last_rank(mask_key="real")] == [True, True, False]
    assert len(list(last_rank(last_batch="drop"))) == 2


def test_batch_size_alone_on_several_ranks_has_three_ways_out(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match=r"distributed=True.*distributed=False.*Presplit"):
        list(Loader(range(4), 1))
    assert real_rows(Loader(range(4), 1, distributed=True)) == [1, 3]
    assert real_rows(Loader(range(4), 1, distributed=False)) == [0, 1, 2, 3]
    assert real_rows(Loader(Presplit(range(4), sizes=[4, 4]), 1)) == [0, 1, 2, 3]


def test_an_iterable_becomes_a_stream():
    with pytest.raises(ConfigError, match=r"evenfeed\.Stream\(dataset\)"):
        Loader({1, 2}, 2)
    assert lists(Loader(Stream({1, 2}), 2)) == [[1, 2]]


def test_what_cannot_leave_a_process_comes_from_a_thread():
    locks = Calls(2, lambda _: threading.Lock())
    with pytest.raises(WorkerError, match='worker_type="thread"'):
        Loader(locks, 2, num_workers=1).peek()
    assert len(Loader(locks, 2, num_workers=1, worker_type="thread").peek()) == 2


def test_a_batch_over_prefetch_bytes_has_three_ways_out():
    def first(rows=4, **options):
        options = {"num_workers": 1, "prefetch_bytes": 1 << 20} | options
        return Loader(np.ones((8, 300_000), np.uint8), rows, **options).peek()

    with pytest.raises(WorkerError, match="Raise that, or use smaller batches or num_workers=0"):
        first()
    batches = [first(prefetch_bytes=2 << 20), first(2), first(num_workers=0)]
    assert list(map(len, batches)) == [4, 2, 4]


@pytest.mark.parametrize("data", [range(8), Stream(range(8))], ids=["dataset", "stream"])
def test_a_state_that_is_damaged_or_foreign_is_replaced_by_set_epoch(data):
    loader = Loader(data, 2)
    for state in (loader.state_dict() | {"epoch": 5}, {"step": 3}):
        with pytest.raises(StateError, match=r"loader\.set_epoch\(epoch\) or, unless .* a stream"):
            loader.load_state_dict(state)
    loader.set_epoch(5)
    assert (real_rows(loader), loader.epoch) == (list(range(8)), 6)


def test_another_batch_size_is_taken_with_resize():
    old, new = Loader(range(12), 2), Loader(range(12), 4)
    take(old, 2)
    with pytest.raises(StateError, match="resize=True"):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), resize=True)
    assert real_rows(new) == list(range(4, 12))


def test_a_dataset_that_changed_in_mid_epoch_goes_on_with_set_epoch():
    data = list(range(8))
    loader = Loader(data, 2)
    loader.seek(2)
    data.extend([8, 9])
    with pytest.raises(StateError, match="move on with set_epoch"):
        list(loader)
    loader.set_epoch(1)
    assert real_rows(loader) == list(range(10))


def test_repeated_looks_become_one_iterator():
    loader = Loader(range(80), 2, shuffle=True)
    with pytest.warns(EvenfeedWarning, match=r"loader\.forever\(\)"):
        [next(iter(loader)) for _ in range(12)]
    assert sorted(flat(lists(take(loader.forever(), 40)))) == list(range(80))
