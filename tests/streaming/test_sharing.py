"""Loaders and passes that read one dataset, which is the caller's and stays as it was made."""

import copy
import gc
import weakref

import datasets
import pytest
import torch

from evenfeed import Loader, Stream
from evenfeed.streams.bare import opener_of
from evenfeed.streams.opener import Opening
from evenfeed.torch import DataLoader
from tests import streams
from tests.support import flat, lists, take
from tests.torch.test_iterables import Rewinds, RewindsWithState

pytestmark = pytest.mark.filterwarnings("ignore:The stream has no state")


class HasSlots:
    __slots__ = ("at",)
    numbers = range(11)
    __iter__ = streams.Stateful.__iter__
    state_dict = streams.Stateful.state_dict
    load_state_dict = streams.Stateful.load_state_dict
    sample = staticmethod(int)

    def __init__(self):
        self.at = 0


class HoldsTheGlobalGenerator(streams.Stateful):
    def state_dict(self):
        return {"at": self.at, "generator": torch.get_rng_state()}


class ResetsWhenDropped(streams.Stateful):
    def __iter__(self):
        try:
            yield from super().__iter__()
        finally:
            self.at = 0


class CountsCalls(streams.Stateful):
    def __init__(self, length):
        super().__init__(length)
        self.loaded = []

    def load_state_dict(self, state):
        self.loaded.append(state["at"])
        self.at = state.pop("at")


class TurnsWithTheEpoch(streams.Plain):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((3 * self.epoch + number) % len(self.numbers) for number in self.numbers)


class KeepsTheEpochInItsState(streams.Stateful):
    epoch = 0
    set_epoch = TurnsWithTheEpoch.set_epoch

    def sample(self, number):
        return 100 * self.epoch + number

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


KINDS = {
    "stateful": lambda: streams.Stateful(11),
    "slots": HasSlots,
    "global generator": lambda: HoldsTheGlobalGenerator(11),
    "resets when dropped": lambda: ResetsWhenDropped(11),
    "own iterator": Rewinds,
    "own iterator with a state": RewindsWithState,
    "turns with the epoch": lambda: TurnsWithTheEpoch(11),
}


def make(dataset, **options):
    return Loader(Stream(dataset, shuffle_buffer=4), 2, **options)


@pytest.mark.parametrize("taken", [2, 99])
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_loader_gets_a_whole_epoch_wherever_the_first_has_stopped(kind, taken):
    dataset = KINDS[kind]()
    batches = iter(make(dataset))
    seen = take(batches, taken)
    torch.rand(1)
    assert flat(lists(make(dataset))) == list(range(11))
    assert flat(lists([*seen, *batches])) == list(range(11))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_loaders_that_read_in_turn_give_what_each_gives_alone(kind, shuffle):
    def in_epoch(dataset, epoch):
        loader = make(dataset, shuffle=shuffle)
        loader.set_epoch(epoch)
        return loader

    dataset = KINDS[kind]()
    together = zip(*zip(in_epoch(dataset, 0), in_epoch(dataset, 1), strict=True), strict=True)
    alone = [lists(in_epoch(KINDS[kind](), epoch)) for epoch in (0, 1)]
    assert list(map(lists, together)) == alone


@pytest.mark.parametrize("kind", [Rewinds, RewindsWithState])
def test_loaders_that_read_an_unsplit_dataset_in_turn_each_get_all_of_it(kind):
    dataset = kind()
    pairs = zip(DataLoader(dataset, 2), DataLoader(dataset, 2), strict=True)
    assert [flat(lists(each)) for each in zip(*pairs, strict=True)] == [list(range(11))] * 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_from_within_a_pass_knows_where_the_next_epoch_starts(duplicate):
    loader = make(streams.Stateful(11))
    batches = iter(loader)
    take(batches, 2)
    twin = duplicate(loader)
    assert flat(lists(twin)) == flat(lists(batches)) == list(range(4, 11))
    assert flat(lists(twin)) == list(range(11))


def test_a_loader_begins_where_the_caller_has_put_the_dataset_since_another_read_it():
    dataset = streams.Stateful(11)
    take(make(dataset), 2)
    dataset.load_state_dict({"at": 9})
    assert lists(make(dataset)) == [[9, 10]]


def test_collecting_a_loader_does_nothing_to_its_dataset_and_keeps_nothing_of_it():
    dataset = CountsCalls(11)
    cycle = [iter(make(dataset))]
    cycle.append(cycle)
    take(cycle[0], 2)
    before = copy.deepcopy(vars(dataset))
    del cycle
    gc.collect()
    assert vars(dataset) == before
    assert set(before) == {"numbers", "reads", "loaded", "at"}
    reference = weakref.ref(dataset)
    del dataset
    assert reference() is None


def test_a_resume_loads_one_state_and_may_consume_it():
    loader = make(CountsCalls(11))
    take(loader, 2)
    state = loader.state_dict()
    for _ in range(2):
        dataset = CountsCalls(11)
        resumed = make(dataset)
        resumed.load_state_dict(state)
        assert next(iter(resumed)).tolist() == [4, 5]
        assert dataset.loaded == [4]


def test_any_error_from_len_means_that_there_is_no_length():
    class Unsure(streams.Stateful):
        def __len__(self):
            raise ValueError("It depends.")

    with pytest.raises(TypeError, match="no length"):
        len(DataLoader(Unsure(3)))
    assert lists(DataLoader(Unsure(3), 3)) == [[0, 1, 2]]


def shards():
    return datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(num_shards=6)


def test_a_resumed_hugging_face_dataset_keeps_its_attributes_and_the_saved_epoch():
    saved = shards()
    saved.set_epoch(3)
    loader = DataLoader(saved, 2)
    batches = iter(loader)
    take(batches, 2)
    dataset = shards()
    resumed = DataLoader(dataset, 2)
    before = dict(vars(dataset))
    resumed.load_state_dict(loader.state_dict())
    rest = []
    for batch in resumed:
        rest.append(batch["x"].tolist())
        assert vars(dataset) == before
    assert rest == [batch["x"].tolist() for batch in batches]


def read(opener, epoch):
    stream = opener.open(Opening(epoch=epoch))
    samples = stream.take(99)
    stream.put_back()
    return samples


@pytest.mark.parametrize(
    ("wrap", "calls_set_epoch", "epochs"),
    [
        (Stream, None, [1, 2]),
        (Stream, True, [1, 2]),
        (Stream, False, [7, 8]),
        (Stream.unsplit, None, [7, 8]),
        (Stream.unsplit, True, [1, 2]),
        (Stream.unsplit, False, [7, 8]),
    ],
)
def test_the_epoch_is_the_loaders_or_the_scripts_as_said(wrap, calls_set_epoch, epochs):
    dataset = KeepsTheEpochInItsState(1)
    opener = opener_of(wrap(dataset), calls_set_epoch)
    for epoch, expected in enumerate(epochs, 1):
        dataset.at = 0
        dataset.set_epoch(6 + epoch)
        assert read(opener, epoch) == [100 * expected]


@pytest.mark.parametrize("duplicate", [lambda opener: opener, copy.deepcopy], ids=["own", "copy"])
def test_the_scripts_epoch_begins_at_its_start_after_a_pass_that_was_cut_short(duplicate):
    opener = opener_of(Stream(KeepsTheEpochInItsState(3)), calls_set_epoch=False)
    stream = opener.open(Opening())
    stream.take(2)
    stream.state()
    opener = duplicate(opener)
    opener.dataset.set_epoch(1)
    assert read(opener, 5) == read(opener, 6) == [100, 101, 102]


@pytest.mark.parametrize("wrap", [Stream, Stream.unsplit])
@pytest.mark.parametrize(("calls_set_epoch", "epoch"), [(True, 1), (False, 7)])
def test_so_is_that_of_a_hugging_face_dataset(wrap, calls_set_epoch, epoch):
    dataset = shards()
    dataset.set_epoch(epoch)
    expected = list(dataset)
    dataset.set_epoch(7)
    assert read(opener_of(wrap(dataset), calls_set_epoch), 1) == expected
    assert dataset.epoch == 7


@pytest.mark.parametrize("kind", KINDS)
def test_a_nested_pass_is_whole_and_the_outer_one_goes_on(kind):
    loader = Loader(Stream(KINDS[kind]()), 2)
    outer = iter(loader)
    seen = take(outer, 2)
    assert sorted(flat(lists(loader))) == flat(lists([*seen, *outer])) == list(range(11))
