"""A stream that gives other samples when it is read again is an error, unless that is accepted."""

import datetime
import io
import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from torch.utils.data import IterableDataset

from evenfeed import ConfigError, Loader, StateError, Stream
from evenfeed.fetch.fingerprints import fingerprint
from evenfeed.torch import DataLoader
from tests import streams
from tests.support import ROOT, flat, lists, take, through_json
from tests.torch.test_stream import THREADS

pytestmark = pytest.mark.filterwarnings("ignore:The stream has no state")


def picture(shade):
    return Image.new("L", (2, 2), shade)


def undecoded_picture(shade):
    file = io.BytesIO()
    picture(shade).save(file, "png")
    return Image.open(file)


class Holder:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Samples(IterableDataset):
    """Makes each sample from its number. With `shuffles`, no seed repeats the order."""

    def __init__(self, make, shuffles=False):
        self.make = make
        self.shuffles = shuffles

    def __iter__(self):
        numbers = random.Random().sample(range(200), 200) if self.shuffles else range(200)
        return map(self.make, numbers)


def noise():
    return random.Random().random()


def resumed(loader, other, batches):
    take(loader, batches)
    other.load_state_dict(through_json(loader.state_dict()))
    return other


@pytest.mark.parametrize("workers", [{}, THREADS], ids=["alone", "threads"])
@pytest.mark.parametrize("kind", [streams.Plain, streams.Stateful])
@pytest.mark.parametrize("batches", [3, 13])
def test_a_change_within_the_current_shuffle_buffer_is_an_error(kind, batches, workers):
    def make(numbers):
        dataset = kind(0)
        dataset.numbers = numbers
        return Loader(Stream(dataset, shuffle_buffer=100), 10, shuffle=True, **workers)

    same = 1 if batches == 3 else 101
    changed = make([*range(same), *range(499, same - 1, -1)])
    with pytest.raises(StateError, match="gave other samples than before"):
        list(resumed(make(range(500)), changed, batches))


def test_a_resume_on_other_workers_finds_such_a_change_too():
    def make(numbers, **workers):
        return Loader(Stream(numbers), 10, shuffle=True, **workers)

    with pytest.raises(StateError, match="gave other samples than before"):
        list(resumed(make(range(500)), make([0, *range(499, 0, -1)], **THREADS), 25))


@pytest.mark.parametrize(
    "of",
    [
        picture,
        undecoded_picture,
        lambda n: Holder(picture(n)),
        lambda n: SimpleNamespace(inner=Holder(n)),
        lambda n: Path(f"{n}/image.png"),
        lambda n: {"a", str(n)},
        lambda n: datetime.date(2020, 1, n),
        lambda n: bytearray([n]),
    ],
)
def test_a_fingerprint_follows_what_an_object_holds(of):
    assert fingerprint(of(1)) == fingerprint(of(1)) != fingerprint(of(2))


def test_a_fingerprint_leaves_an_image_undecoded():
    image = undecoded_picture(5)
    fingerprint(image)
    assert image.tile
    assert image.getpixel((0, 0)) == 5


def test_an_epoch_that_replays_nothing_shows_no_bar(capsys):
    list(Loader(Stream(range(50), shuffle_buffer=20), 4, shuffle=True))
    assert not capsys.readouterr().err


def test_workers_compare_images():
    with pytest.raises(ConfigError, match="workers read different samples"):
        list(Loader(Stream(Samples(picture, shuffles=True)), 10, **THREADS))
    batches = Loader(Stream(Samples(picture)), 10, **THREADS)
    assert flat(batch[:, 0, 0].tolist() for batch in batches) == list(range(200))


@pytest.mark.parametrize("wrap", [Stream, lambda dataset: dataset], ids=["Stream", "unsplit"])
@pytest.mark.parametrize(
    "of", [int, picture, lambda n: {"file": "a.tar", "x": n}, lambda n: (n, noise())]
)
def test_a_shuffle_without_a_seed_cannot_resume(wrap, of):
    loaders = (DataLoader(wrap(Samples(of, shuffles=True)), 4, collate_fn=len) for _ in range(2))
    with pytest.raises(StateError, match=r"gave other samples.*Stream\.unsplit"):
        list(resumed(*loaders, 5))


@pytest.mark.parametrize(("batch_size", "batches"), [(4, 1), (1, 2), (3, 20)])
def test_an_unsplit_dataset_whose_ids_are_the_same_resumes_with_other_draws(batch_size, batches):
    loaders = (DataLoader(Samples(lambda n: (noise(), n)), batch_size) for _ in range(2))
    rest = flat(numbers.tolist() for _, numbers in resumed(*loaders, batches))
    assert rest == list(range(batch_size * batches, 200))


def test_so_does_a_dataset_with_a_state_within_its_shuffle_buffer():
    class Augments(streams.Stateful):
        def sample(self, number):
            return noise(), number

    loaders = (Loader(Stream(Augments(90), shuffle_buffer=30), 5, shuffle=True) for _ in range(2))
    assert len(list(resumed(*loaders, 8))) == 10


@pytest.mark.parametrize("workers", [0, 1])
def test_draws_that_cannot_be_told_from_another_order_are_accepted_by_name(workers, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = Samples(lambda n: n + noise() / 2)
    loader, refusing = (DataLoader(dataset, 4, num_workers=workers) for _ in range(2))
    stream = Stream.unsplit(dataset, compare=False)
    accepting = DataLoader(stream, 4, num_workers=workers, distributed=False)
    with pytest.raises(StateError, match="gave other samples"):
        list(resumed(loader, refusing, 5))
    accepting.load_state_dict(loader.state_dict())
    assert flat(batch.long().tolist() for batch in accepting) == list(range(20, 200))


def test_only_an_iterable_dataset_of_pytorchs_can_be_read_unsplit():
    with pytest.raises(ConfigError, match="needs a torch IterableDataset"):
        Stream.unsplit([1])


@pytest.mark.filterwarnings("ignore:Worker 0")
def test_the_replacement_of_a_worker_does_not_go_on_in_another_order(tmp_path):
    class DiesOnce(Samples):
        def __iter__(self):
            for place, sample in enumerate(super().__iter__()):
                if place == 100 and not (tmp_path / "died").exists():
                    (tmp_path / "died").touch()
                    os._exit(1)
                yield sample

    with pytest.raises(StateError, match="gave other samples"):
        list(DataLoader(DiesOnce(int, shuffles=True), 4, num_workers=1))


def test_a_checksum_that_saw_only_the_type_of_an_image_is_still_checked():
    def make(numbers):
        samples = [{"x": number, "image": picture(number)} for number in numbers]
        loader = Loader(Stream(samples, shuffle_buffer=8), 4, shuffle=True, seed=0)
        loader.load_state_dict(saved["state"])
        return loader

    saved = json.loads((ROOT / "tests/fixtures/stream-of-images-v2.json").read_text())
    rest = flat(lists(batch["x"] for batch in make(range(40))))
    assert sorted(saved["seen"] + rest) == list(range(40))
    with pytest.raises(StateError, match="gave other samples"):
        list(make(range(1, 41)))
