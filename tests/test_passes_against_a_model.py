"""Random uses of a loader give the batches and positions that a small model says."""

from functools import cache

import pytest
from hypothesis import seed, settings, stateful
from hypothesis import strategies as st

from evenfeed import Loader, Stream
from evenfeed.torch import DataLoader
from tests import streams
from tests.model_of_passes import BATCHES, Model, Pass
from tests.support import flat, lists, through_json
from tests.test_copies import COPIERS
from tests.torch.samplers import Shuffles

ROWS = 6  # in a batch, so that no two epochs have an equal one
LENGTH = ROWS * BATCHES
SHUFFLED = {"shuffle": True, "seed": 0}
DATA = {
    "shuffled": lambda: (range(LENGTH), SHUFFLED),
    "sampler": lambda: (range(LENGTH), {"sampler": Shuffles(LENGTH)}),
    "stream": lambda: (Stream(streams.Stateful(LENGTH), shuffle_buffer=8), SHUFFLED),
    "replayed stream": lambda: (Stream(streams.Plain(LENGTH), shuffle_buffer=8), SHUFFLED),
}
CASES = [(Loader, "shuffled"), (Loader, "stream"), *((DataLoader, data) for data in DATA)]
picks = st.integers(0, 5)
counts = st.sampled_from([2, 0, 1, 3, BATCHES, BATCHES + 1])


def build(loader_type, data, micro_batches, batch_size=ROWS):
    dataset, options = DATA[data]()
    return loader_type(dataset, batch_size, micro_batches=micro_batches, **options)


@cache
def order(epoch, *recipe):
    loader = build(*recipe)
    loader.set_epoch(epoch)
    return lists(loader)


class Uses(stateful.RuleBasedStateMachine):
    def __init__(self, loader_type, data):
        super().__init__()
        self.loader_type, self.data, self.states = loader_type, data, []

    @stateful.initialize(micro_batches=st.sampled_from([1, 2]), count=counts)
    def start(self, micro_batches, count):
        self.micro_batches = micro_batches
        self.recipe = (self.loader_type, self.data, micro_batches)
        self.loader, self.model, self.held = build(*self.recipe), Model(), []
        self.save()
        self.new_pass(False, count)

    def rest_from(self, epoch, index):
        return order(epoch, *self.recipe)[index:]

    @stateful.rule(is_endless=st.booleans(), count=counts)
    def new_pass(self, is_endless, count):
        """It is nested if another is running."""
        iterator = self.loader.forever() if is_endless else iter(self.loader)
        self.held.insert(0, (iterator, Pass(self.model.latest, is_endless)))
        self.take(0, count)

    @stateful.rule(pick=picks, count=counts)
    def take(self, pick, count):
        for _ in range(count if self.held else 0):
            iterator, own = self.held[pick % len(self.held)]
            place, batch = self.model.next(own), next(iterator, None)
            assert (batch is None) == (place is None)
            assert place is None or batch.tolist() == self.rest_from(*place)[0]
            self.is_where_the_model_is()

    @stateful.rule(pick=picks)
    def drop(self, pick):
        if self.held:
            self.held.pop(pick % len(self.held))[1].is_gone = True
            self.model.return_to_outer()

    @stateful.rule(count=st.just(1) | counts, times=st.integers(1, 5))
    def loops(self, count, times):
        """These are looks, loops with a `break`, or whole loops."""
        for _ in range(times):
            self.new_pass(False, count)
            self.drop(0)
            self.is_where_the_model_is()

    @stateful.rule()
    def peek(self):
        assert self.loader.peek().tolist() == self.rest_from(*self.model.latest.place)[0]

    @stateful.rule(change=st.sampled_from([0, -1, 1, 3]), then=counts)
    def set_epoch(self, change, then):
        epoch = max(0, self.model.latest.place[0] + change)
        self.loader.set_epoch(epoch)
        self.model.set_epoch(epoch)
        self.take(0, then)

    @stateful.precondition(lambda self: "stream" not in self.data)
    @stateful.rule(update=st.integers(0, 11), then=counts)
    def seek(self, update, then):
        self.loader.seek(update)
        self.model.seek(divmod(update * self.micro_batches, BATCHES))
        self.take(0, then)

    @stateful.rule(copier=st.sampled_from(list(COPIERS)))
    def copy(self, copier):
        twin = COPIERS[copier](self.loader)
        epoch, index = self.model.start_of_copy()
        assert lists(twin) == self.rest_from(epoch, index)
        assert lists(twin) == self.rest_from(epoch + 1, 0)

    @stateful.rule()
    def save(self):
        epoch, index = self.model.latest.place
        start_of_update = (epoch, index - index % self.micro_batches)
        self.states.insert(0, (through_json(self.loader.state_dict()), start_of_update))

    @stateful.rule(pick=picks, is_fresh=st.booleans(), then=counts)
    def load(self, pick, is_fresh, then):
        if is_fresh:
            self.loader, self.model, self.held = build(*self.recipe), Model(), []
        state, place = self.states[pick % len(self.states)]
        self.loader.load_state_dict(state)
        self.model.seek(place)
        self.take(0, then)

    @stateful.rule(batch_size=st.sampled_from([4, 5, 9]))
    def resize(self, batch_size):
        self.save()
        state, place = self.states[0]
        resized = build(self.loader_type, self.data, 1, batch_size)
        resized.load_state_dict(state, resize=True)
        assert sorted(flat(lists(resized))) == sorted(flat(self.rest_from(*place)))

    @stateful.invariant()
    def is_where_the_model_is(self):
        assert (self.loader.epoch, self.loader.index) == self.model.latest.place


@pytest.mark.filterwarnings("ignore::evenfeed.EvenfeedWarning")
@pytest.mark.parametrize(("loader_type", "data"), CASES)
def test_a_loader_follows_the_rules_of_passes_in_any_program(loader_type, data):
    machine = seed(f"{loader_type.__name__} {data}")(lambda: Uses(loader_type, data))
    stateful.run_state_machine_as_test(machine, settings=settings(stateful_step_count=15))
