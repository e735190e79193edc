"""Streams in one process. Those on several ranks are in distributed/."""

import os
import random
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from evenfeed import (
    ConfigError,
    EvenfeedWarning,
    Loader,
    SampleError,
    StateError,
    Stream,
    WorkerError,
)
from evenfeed.torch import DataLoader
from tests import streams
from tests.support import Counter, flat, lists, take, through_json, updates

THREADS = {"num_workers": 2, "worker_type": "thread"}
KINDS = {
    "stateful": lambda n, reads=None: Stream(streams.Stateful(n, reads), shuffle_buffer=10),
    "iterator": lambda n, reads=None: Stream(streams.StatefulIterator(n, reads), shuffle_buffer=10),
    "hugging face": lambda n, reads=None: Stream(
        streams.hugging_face(n, 3, reads), shuffle_buffer=10
    ),
}


def number(sample, _):
    return sample["x"] if isinstance(sample, dict) else sample


def make(stream, batch_size=4, **options):
    return DataLoader(stream, batch_size, **{"seed": 0, "transform": number} | options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("num_workers", "micro_batches"), [(0, 1), (0, 3), (2, 2)])
def test_every_epoch_has_every_sample_once_in_a_new_order(kind, num_workers, micro_batches):
    loader = make(
        KINDS[kind](53), shuffle=True, num_workers=num_workers, micro_batches=micro_batches
    )
    first, second = flat(updates([loader])), flat(updates([loader]))
    assert sorted(first) == sorted(second) == list(range(53))
    assert first != second
    assert loader.epoch == 2


@pytest.mark.parametrize(
    "stream",
    [
        Stream(streams.SplitsWorkers(30)),
        Stream(streams.SplitsWorkers(30), splits_workers=True),
        Stream(streams.ShufflesItself(30)),
        Stream(streams.hugging_face(30, 1)),
    ],
)
def test_workers_split_a_stream_once_whatever_it_does_itself(stream):
    assert sorted(flat(lists(make(stream, num_workers=2)))) == list(range(30))


def test_take_and_skip_select_the_same_samples_with_workers():
    rows = streams.hugging_face(40, 4)
    assert flat(lists(make(Stream(rows.take(8)), num_workers=2))) == list(range(8))
    assert flat(lists(make(Stream(rows.skip(8)), num_workers=2))) == list(range(8, 40))


def test_steps_describe_the_batches():
    loader = make(Stream(streams.Plain(9)), 2, micro_batches=2)
    steps = [(batch[step.mask].tolist(), step) for batch, step in loader.steps(2)]
    assert [rows for rows, _ in steps[:6]] == [[0, 1], [2, 3], [4, 5], [6, 7], [8], []]
    assert all(step.ids[step.mask].tolist() == rows for rows, step in steps)
    assert [step.update for _, step in steps] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert [step.is_last for _, step in steps[:6]] == [False] * 5 + [True]
    assert steps[4][1].weights.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("last_batch", "last"), [("short", [8]), ("pad", [8, 8, 8, 8]), ("drop", [4, 5, 6, 7])]
)
def test_the_last_batch(last_batch, last):
    loader = make(Stream(streams.Plain(9)), last_batch=last_batch)
    assert [batch.tolist() for batch, step in loader.steps() if step.mask.any()][-1] == last


def noisy(sample, context):
    return np.array([number(sample, None), context.rng.random(), random.random()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("num_workers", "shuffle"), [(0, False), (0, True), (2, True)])
def test_a_resume_from_any_step_is_exact(kind, num_workers, shuffle):
    def build():
        return make(KINDS[kind](45), num_workers=num_workers, shuffle=shuffle, transform=noisy)

    loader = build()
    run = [(batch.tolist(), step) for batch, step in loader.steps(2)]
    for done in range(1, len(run) // 2 + 2, 1 + num_workers):
        resumed = build()
        resumed.load_state_dict(through_json(loader.state_dict(after=run[done - 1][1])))
        rest = [(b.tolist(), step.update) for b, step in resumed.steps(2 - resumed.epoch)]
        assert rest == [(batch, step.update) for batch, step in run[done:]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shuffle", "most"), [(False, 8), (True, 24)])
def test_a_resume_does_not_replay_the_stream(kind, shuffle, most):
    if kind == "hugging face":
        pytest.importorskip("datasets", minversion="5.1")
    reads = Counter()
    loader, resumed = (
        make(KINDS[kind](900), shuffle=shuffle),
        make(KINDS[kind](900, reads), shuffle=shuffle),
    )
    batches = iter(loader)
    take(batches, 200)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == next(batches).tolist()
    assert reads.value <= most


@pytest.mark.filterwarnings("ignore:Before datasets 5.1")
@pytest.mark.parametrize("version", [datasets.__version__, "5.0.0"], ids=["installed", "faulty"])
def test_a_filtered_stream_of_files_resumes_exactly(tmp_path, monkeypatch, version):
    monkeypatch.setattr(datasets, "__version__", version)
    for file in range(4):
        rows = {"x": range(file * 50, file * 50 + 50)}
        datasets.Dataset.from_dict(rows).to_parquet(tmp_path / f"{file}.parquet", batch_size=20)

    def build():
        files = datasets.load_dataset(
            "parquet",
            data_dir=str(tmp_path),
            split="train",
            streaming=True,
            cache_dir=tmp_path / ".c",
        )
        kept = files.filter(lambda row: row["x"] % 7).map(lambda b: b, batched=True, batch_size=9)
        return make(Stream(kept, shuffle_buffer=16), shuffle=True)

    loader = build()
    run = [(batch.tolist(), loader.state_dict()) for batch in loader]
    assert sorted(flat(batch for batch, _ in run)) == [x for x in range(200) if x % 7]
    for done in (1, 14, 31):
        resumed = build()
        resumed.load_state_dict(run[done - 1][1])
        assert lists(resumed) == [batch for batch, _ in run[done:]]


@pytest.mark.parametrize(("version", "fixed_in"), [("4.8.1.dev0", "5.1"), ("3.5.0", "3.6")])
def test_the_states_that_old_datasets_gave_are_replayed_instead(monkeypatch, version, fixed_in):
    reads = Counter()
    loader = make(Stream(streams.hugging_face(99, 3)))
    batches = iter(loader)
    take(batches, 9)
    state, rest = loader.state_dict(), lists(batches)
    monkeypatch.setattr(datasets, "__version__", version)
    resumed = make(Stream(streams.hugging_face(99, 3, reads)))
    resumed.load_state_dict(state)
    with pytest.warns(EvenfeedWarning, match=f"{fixed_in}.* 9 steps are replayed. Upgrade"):
        assert lists(resumed) == rest
    assert reads.value == 99


def test_a_stream_with_no_state_is_replayed_with_a_warning_and_a_bar(capsys):
    loader, resumed = (make(Stream(streams.ShufflesItself(99))) for _ in range(2))
    batches = iter(loader)
    take(batches, 9)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(EvenfeedWarning, match="9 steps are replayed"):
        assert lists(resumed) == lists(batches)
    assert "100%" in capsys.readouterr().err


def test_a_stream_with_a_shuffle_buffer_of_its_own_is_replayed_and_loses_nothing():
    def build():
        rows = streams.hugging_face(60, 2).shuffle(seed=0, buffer_size=20)
        return make(Stream(rows.map(lambda row: row)))

    loader, resumed = build(), build()
    seen = flat(lists(take(loader, 5)))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(EvenfeedWarning, match=r"own \.shuffle\(\), so .* 5 steps are replayed"):
        seen += flat(lists(resumed))
    assert sorted(seen) == list(range(60))


def test_the_rules_of_position_hold():
    loader = make(KINDS["stateful"](20))
    assert loader.peek().tolist() == next(iter(loader)).tolist() == [0, 1, 2, 3]
    assert lists(take(loader, 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert loader.peek().tolist() == [8, 9, 10, 11]
    assert {step.epoch for _, step in loader.steps()} == {1}
    loader.set_epoch(7)
    assert flat(lists(loader)) == list(range(20))


def test_a_resumed_pass_that_is_left_can_be_repeated():
    source, loader = (make(KINDS["stateful"](24)) for _ in range(2))
    take(source, 2)
    loader.load_state_dict(source.state_dict())
    take(loader, 3)
    loader.set_epoch(0)
    assert flat(lists(take(loader, 9))) == list(range(8, 24))


def test_a_dataset_is_left_at_its_start_for_the_next_loader():
    dataset = streams.Stateful(9)
    take(make(Stream(dataset)), 2)
    assert [flat(lists(make(Stream(dataset)))) for _ in range(2)] == [list(range(9))] * 2


def test_a_batch_that_cannot_leave_its_worker_is_an_error_not_a_hang():
    with pytest.raises(WorkerError, match="cannot leave its worker process"):
        list(make(Stream([1]), collate_fn=lambda _: threading.Lock(), num_workers=1))


def test_the_callers_generators_are_left_alone():
    before = random.getstate(), torch.get_rng_state().tolist()
    for num_workers in (0, 1):
        list(make(Stream(streams.ShufflesItself(9)), transform=noisy, num_workers=num_workers))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.filterwarnings("ignore:Worker 0")
@pytest.mark.parametrize(
    ("num_workers", "error"), [(0, SampleError), (1, SampleError), (1, WorkerError)]
)
def test_the_position_survives_a_failure(num_workers, error, tmp_path):
    class Fails(streams.Stateful):
        def sample(self, number):
            if number == 13 and not (tmp_path / "fixed").exists():
                os._exit(1) if error is WorkerError else 1 / 0
            return number

    loader, seen = make(Stream(Fails(20)), num_workers=num_workers), []
    with pytest.raises(error, match="ZeroDivisionError" if error is SampleError else "exited"):
        seen.extend(loader)
    (tmp_path / "fixed").touch()
    assert flat(lists([*seen, *loader])) == list(range(20))


def test_other_workers_go_on_within_an_epoch_and_between_two():
    loader, other = make(KINDS["stateful"](20)), make(KINDS["stateful"](20), num_workers=2)
    states = [loader.state_dict() for _ in loader]
    other.load_state_dict(states[1])
    assert sorted(flat(lists(other))) == list(range(8, 20))
    with pytest.raises(StateError, match="source was 'stream'"):
        Loader(range(20), 4).load_state_dict(states[1])
    other.load_state_dict(states[-1])
    assert other.epoch == 1


def test_a_state_may_hold_arrays_but_nothing_that_could_run_code():
    class Holds(streams.Stateful):
        def state_dict(self):
            return {"at": self.at, "more": self.more}

    Holds.more = np.random.RandomState(0).get_state(), np.float32(1)
    loader = make(Stream(Holds(20)))
    take(loader, 2)
    make(Stream(Holds(20))).load_state_dict(loader.state_dict())
    Holds.more = Path("file")
    take(loader, 2)
    with pytest.raises(StateError, match="loaded safely"):
        loader.state_dict()


@pytest.mark.parametrize(
    ("use", "match"),
    [
        (lambda: Stream(x for x in range(3)), "only once"),
        (lambda: Stream({"train": []}), "one split"),
        (lambda: make(Stream([])).peek(), "stream is empty"),
        (lambda: list(make(Stream([1]), drop_last=True)), "leaves nothing"),
        (lambda: make(Stream([1], splits_workers=True), **THREADS), "get_worker_info"),
        (lambda: make(Stream([threading.Lock()]), **THREADS).peek(), "its own copy"),
        (lambda: make(Stream([1]), num_workers="auto"), "Give a number"),
        (lambda: make(Stream([1]), sampler=[0]), "no sampler"),
        (lambda: make(Stream([1])).seek(3), "no plan"),
        (lambda: list(make(Stream([1]), rank=0, world_size=2)), "needs a process group"),
    ],
)
def test_what_cannot_hold_is_refused(use, match):
    with pytest.raises(ConfigError, match=match):
        use()


def test_it_has_no_length():
    with pytest.raises(TypeError, match="no length"):
        len(make(Stream([1])))
