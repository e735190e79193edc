"""`device_transform` gives the same batches however far ahead it has run."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import evenfeed
from evenfeed import ConfigError, SampleError, Stream
from evenfeed.streams.run import StreamRun
from evenfeed.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:The stream has no state", "ignore:A batch held filler"
)


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(22))


KINDS = {
    "dataset": lambda: {"dataset": range(22), "shuffle": True},
    "sampler": lambda: {"dataset": range(22), "sampler": list(range(21, -1, -1))},
    "stream": lambda: {"dataset": Stream(range(22))},
    "iterable": lambda: {"dataset": Counting()},
    "micro-batches": lambda: {"dataset": Stream(range(22)), "micro_batches": 2},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def sample(id, _):
    if id == 9:
        raise ValueError("bad sample")
    return {"x": torch.tensor(float(id))}


def use_everything(batch, step):
    """It edits its batch, so a second run on the same tensors would show."""
    batch["x"] += 100 * step.weights + step.random(1, key="noise")[:, 0]
    draws = torch.rand(1).item(), random.random(), np.random.random()
    facts = step.epoch, step.index, step.update, step.global_size, step.is_last, step.ends_update
    return {**batch, "ids": step.ids, "told": (*facts, *draws)}


def loader_of(kind, device, function=use_everything, **options):
    options = {"num_workers": 1, "transform": sample, "on_error": "skip", **options}
    return DataLoader(
        **KINDS[kind](), batch_size=4, seed=0, device=device, device_transform=function, **options
    )


def plain(batch):
    """The pause lets the worker get ahead."""
    time.sleep(0.02)
    return {key: x.tolist() if torch.is_tensor(x) else x for key, x in batch.items()}


@each_kind
@pytest.mark.parametrize("mask_key", [None, "mask"])
def test_running_ahead_changes_nothing(cuda, kind, mask_key):
    def two_epochs(device):
        with loader_of(kind, device, mask_key=mask_key, persistent_workers=True) as loader:
            return [plain(batch) for batch, _ in loader.steps(epochs=2)]

    assert two_epochs("cuda") == two_epochs("cpu")


@each_kind
def test_it_runs_ahead_on_the_side_stream(cuda, kind):
    calls = {}

    def note(batch, step):
        calls[step.index] = cuda.current_stream()
        return batch

    with loader_of(kind, "cuda", note) as loader:
        were_ahead = [plain(batch) and index + 1 in calls for index, batch in enumerate(loader)]
    assert any(were_ahead)
    assert cuda.default_stream not in calls.values()


@each_kind
def test_peeks_and_resumes_change_nothing(cuda, kind):
    with loader_of(kind, "cpu") as loader:
        expected = [plain(batch) for batch, _ in loader.steps()]
    with loader_of(kind, "cuda") as loader, loader_of(kind, "cuda") as resumed:
        steps = loader.steps()
        found = [plain(next(steps)[0]) for _ in range(2)]
        resumed.load_state_dict(loader.state_dict())
        assert plain(loader.peek()) == expected[2]
        assert found + [plain(batch) for batch, _ in steps] == expected
        assert [plain(batch) for batch, _ in resumed.steps()] == expected[2:]


def test_a_seek_drops_the_batch_that_was_ahead(cuda):
    with loader_of("dataset", "cuda") as loader:
        expected = [plain(batch) for batch, _ in loader.steps()]
        for update in (3, 1, 2, 2):
            loader.seek(update)
            assert plain(next(loader.steps())[0]) == expected[update]


@each_kind
@pytest.mark.parametrize(("device", "error"), [("cuda", ValueError), ("cpu", StopIteration)])
def test_an_error_comes_with_its_own_batch(cuda, kind, device, error):
    failing = {3}

    def fail(batch, step):
        batch["x"] += 100
        if step.index in failing:
            raise error("not this one")
        return batch

    with loader_of(kind, device, fail) as loader:
        steps = loader.steps()
        found = [plain(next(steps)[0]) for _ in range(3)]
        with pytest.raises(SampleError, match=r"device_transform on samples .* not this one"):
            next(steps)
        failing.clear()
        found += [plain(batch) for batch, _ in steps]
    with loader_of(kind, "cpu", fail) as loader:
        assert found == [plain(batch) for batch, _ in loader.steps()]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("index", [0, 2, 3, 5])
def test_a_retry_does_not_count_a_streams_update_again(cuda, monkeypatch, device, index):
    """The other ranks would take a second count for that of the next update."""
    failing = {index}
    counted = []
    assemble = StreamRun._assemble  # noqa: SLF001

    def note(run, where, wants, *, together):
        if together:
            counted.append(where.position.update)
        return assemble(run, where, wants, together=together)

    def fail(batch, step):
        batch = use_everything(batch, step)
        if step.index in failing:
            raise ValueError("not this one")
        return batch

    monkeypatch.setattr(StreamRun, "_assemble", note)
    with loader_of("micro-batches", device, fail, mask_key="mask") as loader:
        steps = loader.steps()
        found = [plain(next(steps)[0]) for _ in range(index)]
        for attempt in (loader.peek, steps.__next__, steps.__next__):
            with pytest.raises(SampleError, match="not this one"):
                attempt()
        failing.clear()
        found += [plain(batch) for batch, _ in steps]
    assert counted == [0, 1, 2]
    with loader_of("micro-batches", "cpu", fail, mask_key="mask") as loader:
        assert found == [plain(batch) for batch, _ in loader.steps()]


def test_the_generator_of_every_device_is_seeded_and_restored(monkeypatch):
    generators = (torch.Generator(), torch.Generator())
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    before = generators[1].get_state()

    def draw(*_):
        return torch.rand(1, generator=generators[1]).item()

    draws = list(DataLoader(range(8), 2, device_transform=draw))
    assert len(set(draws)) == 4
    assert generators[1].get_state().equal(before)


class MovesInPlace:
    """PyTorch Geometric's batches do this."""

    def __init__(self, samples):
        self.x = torch.stack([each["x"] for each in samples])

    def to(self, device):
        self.x = self.x.to(device)
        return self


@each_kind
def test_a_batch_that_moves_in_place_is_transformed_once_on_the_callers_stream(cuda, kind):
    def add(batch, _):
        assert cuda.current_stream() is cuda.default_stream
        batch.x += 100
        return batch

    with loader_of(kind, "cuda", add, collate_fn=MovesInPlace) as loader:
        assert all(plain(vars(batch))["x"][0] // 100 == 1 for batch, _ in loader.steps())


def test_the_side_stream_waits_for_the_caller_once_a_result_hides_tensors(cuda):
    list(loader_of("dataset", "cuda", num_workers=0))
    assert cuda.waits_for_streams == 1
    list(loader_of("dataset", "cuda", lambda batch, _: MovesInPlace([batch]), num_workers=0))
    assert cuda.waits_for_streams == 1 + 6


def test_the_models_draws_are_left_alone():
    loader = loader_of("dataset", None, num_workers=0)
    before = torch.get_rng_state(), random.getstate()
    draws = [batch["told"][-3:] for batch in copy.deepcopy(loader)]
    assert len(set(draws)) == len(draws)
    assert torch.get_rng_state().equal(before[0])
    assert random.getstate() == before[1]


def test_it_must_be_a_function_and_is_for_pytorch_alone():
    with pytest.raises(ConfigError, match="device_transform"):
        DataLoader(range(4), 2, device_transform=3)
    with pytest.raises(TypeError, match="device_transform"):
        evenfeed.Loader(range(4), 2, device_transform=use_everything)
