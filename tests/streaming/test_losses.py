"""Streams that would lose samples in one process, and those that only look so."""

import io
import json
import random
import shutil
import tarfile

import datasets
import numpy as np
import pytest
import torch

from evenfeed import ConfigError, Loader, StateError, Stream
from evenfeed.fetch.fingerprints import add_to_checksum
from evenfeed.handle import Handle
from evenfeed.state import read_notes
from evenfeed.streams import saving as stream_state
from evenfeed.util.encoding import from_text, to_text
from tests import streams
from tests.support import flat, lists, take
from tests.torch.test_stream import THREADS, make

pytestmark = pytest.mark.filterwarnings("ignore:The stream has no state")


class ShufflesLate:
    def __iter__(self):
        return iter([*range(20), *random.Random().sample(range(20, 60), 40)])


def test_workers_that_see_different_streams_fail_unless_told_not_to_compare():
    with pytest.raises(ConfigError, match=r"workers read different samples.*compare=False"):
        list(make(Stream(ShufflesLate()), **THREADS))
    assert len(lists(make(Stream(ShufflesLate(), compare=False), **THREADS))) == 15


def test_a_replay_that_gives_other_samples_is_an_error_unless_it_is_accepted():
    loader, resumed = make(Stream(ShufflesLate())), make(Stream(ShufflesLate()))
    take(loader, 12)
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        with pytest.raises(StateError, match=r"gave other samples than before.*compare=False"):
            next(iter(resumed))
    accepting = make(Stream(ShufflesLate(), compare=False))
    accepting.load_state_dict(loader.state_dict())
    assert len(lists(accepting)) == 3


@pytest.mark.parametrize(
    "of",
    [
        lambda n: {"text": "ab", "tokens": [1, 2, n]},
        lambda n: (np.arange(6).reshape(2, 3).T * n, None),
        lambda n: [{"deep": torch.full((3,), n, dtype=torch.bfloat16)}],
        np.float32,
    ],
)
def test_a_checksum_follows_the_values_of_a_sample(of):
    assert add_to_checksum(0, of(1)) == add_to_checksum(0, of(1)) != add_to_checksum(0, of(2))


@pytest.mark.parametrize("suffix", ["parquet", "json"])
def test_a_state_names_its_shards_but_not_their_folder(tmp_path, suffix):
    def loader_of(folder, numbers):
        files = [str(tmp_path / folder / f"{number}.{suffix}") for number in numbers]
        rows = streams.from_files(suffix, files, tmp_path)
        return make(Stream(rows))

    for number in range(4):
        rows = datasets.Dataset.from_dict({"x": range(10 * number, 10 * number + 10)})
        getattr(rows, f"to_{suffix}")(tmp_path / "here" / f"{number}.{suffix}")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    loader = loader_of("here", [0, 1, 2])
    states = [loader.state_dict() for _ in loader]
    for numbers in ([0, 1, 2, 3], [0, 1, 3], [1, 0, 2]):
        with pytest.raises(StateError, match="had other shards"):
            loader_of("here", numbers).load_state_dict(states[2])

    moved, grown = loader_of("there", [0, 1, 2]), loader_of("here", range(4))
    moved.load_state_dict(states[2])
    assert flat(lists(moved)) == list(range(12, 30))
    grown.load_state_dict(states[-1])
    assert flat(lists(grown)) == list(range(40))


@pytest.fixture
def tar_files(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as tar:
            for id in range(number * 24, number * 24 + 24):
                member = tarfile.TarInfo(f"{id:04}.json")
                text = json.dumps(id).encode()
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text))
    return paths


def web_dataset(paths, shuffle=0):
    import webdataset

    rows = webdataset.WebDataset(paths, shardshuffle=False)
    return Stream((rows.shuffle(shuffle) if shuffle else rows).decode().map(lambda s: s["json"]))


def test_a_web_dataset_that_shuffles_is_left_to_split_itself(tar_files):
    assert sorted(flat(lists(make(web_dataset(tar_files, 20), num_workers=2)))) == list(range(96))
    assert flat(lists(make(web_dataset(tar_files[:1]), num_workers=2))) == list(range(24))
    fewer_shards = make(web_dataset(tar_files[:2], 20), num_workers=3)
    assert sorted(flat(lists(fewer_shards))) == list(range(48))
    with pytest.raises(ConfigError, match="workers read different samples"):
        list(make(web_dataset(tar_files, 20), **THREADS))


def test_a_web_dataset_resumes_on_other_workers_and_only_on_its_own_shards(tar_files):
    loader, resumed = (make(web_dataset(tar_files), num_workers=count) for count in (2, 3))
    seen = flat(lists(take(loader, 5)))
    resumed.load_state_dict(loader.state_dict())
    with streams.uneven():
        assert sorted(seen + flat(lists(resumed))) == list(range(96))
    with pytest.raises(StateError, match="had other shards"):
        make(web_dataset(tar_files[1:]), num_workers=2).load_state_dict(loader.state_dict())


def test_a_web_dataset_keeps_the_order_of_a_state_that_has_no_notes(tar_files):
    loader = Loader(web_dataset(tar_files), 4, **THREADS)
    take(loader, 5)
    state = loader.state_dict()
    assert "splits" in read_notes(state)
    feed = Handle(loader).current.feed
    fields = stream_state.identity(feed.config, feed.split, 0, 0) | {"rank": 0}
    position = stream_state.read(state, fields, set(), resize=False).position
    resumed = Loader(web_dataset(tar_files), 4, num_workers=2)
    resumed.load_state_dict(stream_state.write(fields, position, {}))
    assert flat(lists(resumed)) == list(range(20, 96))


class Dice(streams.Stateful):
    def sample(self, number):
        return int(torch.randint(10**6, ()))

    def state_dict(self):
        return {"at": self.at, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.at = state["at"]
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize("batches", [0, 1, 3])
def test_a_state_that_holds_the_global_generator_neither_decides_nor_rewinds_it(batches):
    loader = make(Stream(Dice(6)), 1)
    running = iter(loader)
    take(running, batches)
    state, rest = loader.state_dict(), lists(running)
    torch.rand(1)
    resumed = make(Stream(Dice(6)), 1)
    resumed.load_state_dict(state)
    assert lists(resumed) == rest
    assert len({float(torch.rand(())) for _ in range(3) for _ in resumed}) == 18


def test_an_archive_is_not_given_to_a_pytorch_that_cannot_load_it_safely(monkeypatch):
    text = to_text([torch.ones(2, dtype=torch.bfloat16)], "stream")
    assert from_text(text)[0].tolist() == [1, 1]
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    monkeypatch.delattr(torch, "load")
    with pytest.raises(StateError, match=r"PyTorch 2\.5\.1.* cannot load safely. Upgrade"):
        from_text(text)
