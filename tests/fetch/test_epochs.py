"""Every copy of a dataset is in the same epoch, by way of the same calls."""

import multiprocessing
import random

import numpy as np
import pytest

from evenfeed import EvenfeedWarning, Loader, Ranges, StateError, Weighted
from evenfeed.torch import DataLoader
from tests.support import Calls, flat, lists, take, through_json, workers

ENGINES = [
    {},
    {"num_workers": 3},
    {"num_workers": 3, "persistent_workers": False},
    {"num_workers": 2, "worker_type": "thread"},
]


class Reshuffled:
    """Its order depends on every call that it has had."""

    def __init__(self, length):
        self.items = list(range(length))
        self.own = np.random.default_rng(0)

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.items)
        np.random.shuffle(self.items)
        self.own.shuffle(self.items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, id):
        return self.items[id]


class Curriculum:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 100

    def __getitem__(self, id):
        return self.epoch


def epochs_of(loader, numbers):
    epochs = []
    for number in numbers:
        loader.set_epoch(number)
        epochs.append(flat(lists(loader)))
    loader.close()
    return epochs


@pytest.mark.parametrize("options", ENGINES[1:])
@pytest.mark.parametrize("length", [20, 600])
def test_workers_agree_on_a_dataset_that_shuffles_itself_in_place(options, length):
    # With 20 samples, some workers get no batch of an epoch.
    numbers = [0, 1, 2, 3, 7, 8]
    epochs = epochs_of(Loader(Reshuffled(length), 10, **options), numbers)
    assert all(sorted(epoch) == list(range(length)) for epoch in epochs)

    def alone(*calls):
        return epochs_of(Loader(Reshuffled(length), 10), calls)

    # New worker processes begin again with the trainer's dataset.
    if not options.get("persistent_workers", True):
        assert epochs == flat(map(alone, numbers))
    elif "worker_type" not in options:
        assert epochs == alone(0, 1, 2, 3) + alone(7, 8)
    else:
        assert epochs == alone(*numbers)


@pytest.mark.parametrize("persistent", [True, False])
def test_worker_processes_repeat_an_epoch_and_leave_the_trainers_dataset_alone(persistent):
    dataset = Reshuffled(60)
    loader = Loader(dataset, 10, num_workers=2, persistent_workers=persistent)
    epochs = epochs_of(loader, [0, 1, 2, 3, 1, 2])
    assert epochs[4:] == epochs[1:3]
    assert dataset.items == list(range(60))


def roll_back(loader):
    list(loader)
    take(loader, 2)
    state = loader.state_dict()
    rest = lists(resumed_from(loader, state))
    list(loader)
    return rest, lists(resumed_from(loader, state))


def resumed_from(loader, state):
    loader.load_state_dict(state)
    return loader


def test_an_epoch_that_cannot_be_repeated_is_an_error_and_both_remedies_work():
    class FromOriginal(Reshuffled):
        def set_epoch(self, epoch):
            self.items.sort()
            random.shuffle(self.items)

    with pytest.raises(StateError, match=r"set_epoch\(1\) has put `items` in another order"):
        roll_back(Loader(Reshuffled(60), 10))
    for loader in (Loader(FromOriginal(60), 10), Loader(Reshuffled(60), 10, num_workers=2)):
        with loader:
            first, second = roll_back(loader)
        assert first == second
        assert len(first) == 4


def test_a_replacement_gets_the_calls_that_the_dead_worker_had():
    expected = epochs_of(Loader(Reshuffled(4000), 10), range(4))
    loader = Loader(Reshuffled(4000), 10, num_workers=2)
    others = set(workers())
    batches = loader.forever()
    got = take(batches, 805)
    victim = (set(workers()) - others).pop()
    victim.kill()
    victim.join()
    with pytest.warns(EvenfeedWarning, match="replaced"):
        got += take(batches, 795)
    assert flat(lists(got)) == flat(expected)


@pytest.mark.parametrize("options", ENGINES)
@pytest.mark.parametrize("batches", [12, 15])
def test_a_resumed_dataset_is_told_its_earlier_epochs(options, batches):
    first, resumed = (Loader(Reshuffled(60), 10, **options) for _ in range(2))
    with first, resumed:
        stream = first.forever()
        take(stream, batches)
        resumed.load_state_dict(through_json(first.state_dict()))
        assert lists(take(resumed.forever(), 12)) == lists(take(stream, 12))


@pytest.mark.parametrize("before", ENGINES[:3])
@pytest.mark.parametrize("after", ENGINES[:3])
def test_its_epoch_is_finished_under_any_other_workers(before, after):
    with (
        Loader(Reshuffled(60), 10, **before) as first,
        Loader(Reshuffled(60), 10, **after) as resumed,
    ):
        stream = first.forever()
        take(stream, 15)
        resumed.load_state_dict(through_json(first.state_dict()))
        assert lists(resumed) == lists(take(stream, 3))


class Forwards(Calls):
    def __init__(self, inner):
        super().__init__(len(inner), inner.__getitem__)
        self.inner = inner

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


@pytest.mark.parametrize("options", ENGINES)
@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("wrap", [lambda data: data, Forwards], ids=["shared", "wrapped"])
def test_validation_in_mid_epoch_does_not_move_the_trainings_epoch(kind, wrap, options):
    data = Curriculum()
    train = kind(Ranges(wrap(data), [0], [80]), 10, **options)
    validation = kind(Ranges(wrap(data), [80], [100]), 10, calls_set_epoch=True, **options)
    with train, validation:
        for batch, step in train.steps(epochs=3):
            assert set(batch.tolist()) == {step.epoch}
            if step.update % 3 == 2:
                for batch, step in validation.steps():
                    assert set(batch.tolist()) == {step.epoch}


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_an_edit_that_workers_can_see_arrives_within_the_next_epoch(worker_type):
    level = multiprocessing.RawValue("i", 0)
    dataset = Calls(800, lambda _: level.value)
    with Loader(dataset, 8, num_workers=2, worker_type=worker_type) as loader:
        for epoch in range(12):
            level.value = epoch
            assert min(batch.min() for batch in loader) >= epoch - 1


@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, lambda x: Weighted(x, np.ones(len(x)), len(x), replacement=False)],
)
def test_a_state_from_between_epochs_loads_on_a_grown_dataset(wrap):
    old = Loader(wrap(range(100)), 10, shuffle=True)
    list(old)
    between = old.state_dict()
    take(old, 2)
    grown = Loader(wrap(range(120)), 10, shuffle=True)
    with pytest.raises(StateError, match="resize=True"):
        grown.load_state_dict(between)
    with pytest.raises(StateError, match="another loader"):
        grown.load_state_dict(old.state_dict(), resize=True)
    grown.load_state_dict(between, resize=True)
    steps = list(grown.steps())
    assert (steps[0][1].epoch, steps[0][1].update) == (1, 10)
    assert sorted(flat(batch.tolist() for batch, _ in steps)) == list(range(120))


@pytest.mark.parametrize("options", ENGINES)
def test_running_workers_can_repeat_an_epoch(options):
    with Loader(Curriculum(), 10, **options) as loader:
        for epoch in (0, 0, 1, 1, 1, 2):
            loader.set_epoch(epoch)
            assert set(flat(lists(loader))) == {epoch}
        take(loader, 8)
        loader.seek(31)
        assert set(flat(lists(loader))) == {3}
