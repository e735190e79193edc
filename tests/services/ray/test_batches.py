"""Ray workers make the batches that local workers make, bit for bit."""

import dataclasses
import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import evenfeed
from evenfeed import (
    Loader,
    Mix,
    Packed,
    Partitioned,
    Scan,
    SharedList,
    Stream,
    TokenBudget,
    Weighted,
)
from evenfeed.lerobot import episodes
from evenfeed.torch import DataLoader
from evenfeed.vision import image_loader
from tests import streams
from tests.files.writing import FORMATS, open_corpus, write_corpus
from tests.lerobot.support import copy_of
from tests.support import Calls, draws, lists, take
from tests.vision.images import cat, encoded

pytestmark = pytest.mark.usefixtures("cluster")
RAY = {"worker_type": "ray"}


def described(value):
    """Equal only for the same types, dtypes, shapes and bytes."""
    if isinstance(value, torch.Tensor):
        return type(value), value.stride(), described(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return (type(value), *map(described, value)) if isinstance(value, list | tuple) else value


def two_epochs(loader):
    with loader:
        return [described((batch, step.mask)) for batch, step in loader.steps(epochs=2)]


def assert_same(build, workers=2):
    local = two_epochs(build(num_workers=workers))
    assert len(local) > 2
    assert two_epochs(build(num_workers=workers, **RAY)) == local


def noisy(id):
    return np.array([id, random.random(), np.random.rand()])


def test_datasets_views_and_transforms(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(90.0).reshape(30, 3))
    sources = {
        "drawing": Calls(50, noisy),
        "mapped": np.load(tmp_path / "rows.npy", mmap_mode="r"),
        "shared": SharedList(np.eye(3)),
    }
    options = {
        "transform": lambda sample, context: sample + context.rng.random(),
        "batch_transform": lambda batch, step: {"x": batch, "flip": step.random(1, key="flip")},
    }
    mix = Mix(sources, {"drawing": 3, "mapped": 2, "shared": 1}, 101)
    assert_same(lambda **workers: Loader(mix, 8, shuffle=True, **options, **workers))


@pytest.mark.parametrize(
    "build",
    [
        lambda **workers: Loader(Weighted(np.arange(40), np.arange(40), 50), 8, **workers),
        lambda **workers: Loader(
            Partitioned(lambda groups: np.repeat(groups, 10), [10] * 8),
            global_batch_size=8,
            shuffle=True,
            rank=1,
            world_size=2,
            **workers,
        ),
        lambda **workers: Loader(
            [np.arange(length) for length in range(1, 60)],
            batching=TokenBudget(range(1, 60), 512),
            collate_fn=evenfeed.Pad(),
            **workers,
        ),
    ],
    ids=["weighted", "partitioned", "token budget"],
)
def test_other_orders(build):
    assert_same(build, workers=1)


def test_files_are_read_by_the_workers_without_the_trainers_caches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {kind: write_corpus(Path(kind), kind, files=2, rows=40) for kind in FORMATS}
    sources = [open_corpus(folders[kind], kind, cache_dir="cache") for kind in FORMATS]
    # This indexes the files, in the cache that is then removed.
    assert all(map(len, sources))
    sources.append(Scan(open_corpus(folders["parquet"], "parquet", cache_dir="cache")))

    def build(**workers):
        shutil.rmtree("cache")
        return Loader(Mix(sources, [1] * 6, 400), 16, shuffle=True, collate_fn=list, **workers)

    assert_same(build)


def test_a_packed_corpus_is_not_measured_again(tmp_path):
    def tokens(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return np.full(1 + sample["id"] % 20, sample["id"])

    files = open_corpus(write_corpus(tmp_path / "data", "jsonl"), "jsonl", cache_dir=tmp_path / "c")
    packed = Packed(files, 64, tokens=tokens)
    local = take(Loader(packed, 2, shuffle=True), 2)
    shutil.rmtree(tmp_path / "c")
    (tmp_path / "calls").unlink()
    with Loader(packed, 2, shuffle=True, num_workers=1, prefetch_bytes=1 << 16, **RAY) as loader:
        assert described(take(loader, 2)) == described(local)
    assert len((tmp_path / "calls").read_text()) < len(files) / 2


def test_images():
    images = [(encoded(cat(96 + id)), id % 3) for id in range(24)]
    options = {"size": 32, "mixup_alpha": 1.0, "num_classes": 3, "persistent_workers": True}
    assert_same(
        lambda **workers: image_loader(images, batch_size=8, seed=0, **options, **workers), 1
    )


def test_robot_episodes(tmp_path):
    dataset = episodes(copy_of("v3.0", tmp_path))
    assert_same(lambda **workers: Loader(dataset, 8, shuffle=True, **workers), workers=1)


def test_pytorchs_loader_with_the_scripts_settings(monkeypatch):
    @dataclasses.dataclass
    class Box:
        side: int

    def sample(id):
        worker = torch.utils.data.get_worker_info()
        return torch.from_numpy(draws(id)), torch.ones(1), Box(id), worker.num_workers, Path("a")

    rules = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, Box, lambda boxes, **_: [box.side for box in boxes])
    monkeypatch.setitem(rules, Path, rules[str])
    options = {"sampler": [5, 3, 3, 9, 0, 1, 7], "seed": 1, "persistent_workers": True}
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(lambda **workers: DataLoader(Calls(10, sample), 2, **options, **workers), 1)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:This stream|The stream|Some readers")
@pytest.mark.parametrize("dataset", ["plain", "hugging face"])
def test_a_stream_and_its_resume(dataset):
    def build(**workers):
        data = streams.hugging_face(96, 4) if dataset != "plain" else range(96)
        return Loader(Stream(data, shuffle_buffer=8), 4, shuffle=True, num_workers=2, **workers)

    with build() as local:
        first = take(local, 5)
        state = local.state_dict()
        local.load_state_dict(state)
        rest = two_epochs(local)
    with build(**RAY) as loader:
        if dataset == "plain":
            assert described(take(loader, 5)) == described(first)
            assert loader.state_dict() == state
        loader.load_state_dict(state)
        assert two_epochs(loader) == rest


def test_a_node_has_one_copy_of_the_arrays_and_each_worker_may_write_to_its_own():
    class Shuffled:
        ballast = np.ones(200 << 20, np.uint8)
        order = np.arange(20_000)

        def set_epoch(self, epoch):
            np.random.default_rng(epoch).shuffle(self.order)

        def __len__(self):
            return 40

        def __getitem__(self, id):
            time.sleep(0.02)
            return self.order[id], os.getpid(), self.ballast[::4096].min()

    expected = np.arange(20_000)
    pids = set()
    with Loader(Shuffled(), 2, num_workers=3, **RAY) as loader:
        while len(pids) < 3:
            np.random.default_rng(loader.epoch).shuffle(expected)
            values, workers, _ = map(np.concatenate, zip(*loader, strict=True))
            assert values.tolist() == expected[:40].tolist()
            pids.update(workers.tolist())
        files = [
            {each.path for each in psutil.Process(pid).memory_maps() if each.rss > 190 << 20}
            for pid in pids
        ]
    assert len(set.intersection(*files)) == 1


def test_workers_see_what_the_script_writes_to_shared_values():
    size = multiprocessing.Value("i", 1)
    sides = multiprocessing.RawArray("d", [0, 1])
    scale = torch.ones(1).share_memory_()
    dataset = Calls(4, lambda id: size.value * sides[1] * scale.item())
    with DataLoader(dataset, 4, num_workers=1, persistent_workers=True, **RAY) as loader:
        assert lists(loader) == [[1] * 4]
        size.value = 3
        scale[0] = 5
        sides[1] = 2
        assert lists(loader) == [[30] * 4]


def test_workers_agree_on_hashes_and_have_the_settings_of_the_programs_modules(
    tmp_path, monkeypatch
):
    (tmp_path / "own_settings.py").write_text("SIZE = 1\nCFG = {}")
    monkeypatch.syspath_prepend(tmp_path)
    import own_settings

    def sample(id):
        time.sleep(0.02)
        return own_settings.SIZE, own_settings.CFG["crop"], hash("cat"), os.getpid()

    own_settings.SIZE = 64
    own_settings.CFG["crop"] = 0.5
    rows = set()
    with Loader(Calls(8, sample), 1, num_workers=2, collate_fn=set, **RAY) as loader:
        while len(rows) < 2:
            rows.update(*loader)
    [(size, crop, _)] = {row[:3] for row in rows}
    assert (size, crop) == (64, 0.5)


def test_rays_references_work_in_a_dataset_and_in_a_batch():
    import ray

    table = ray.put(np.arange(100_000))
    dataset = Calls(4, lambda id: ray.put(ray.get(table)[id:]))
    with Loader(dataset, 2, num_workers=1, collate_fn=list, timeout=20, **RAY) as loader:
        assert [each[0] for batch in loader for each in ray.get(batch, timeout=20)] == [0, 1, 2, 3]


def test_many_short_epochs_of_a_stream_replace_no_worker():
    with Loader(Stream(range(40)), 4, num_workers=2, timeout=10, **RAY) as loader:
        assert all(len(list(loader)) == 10 for _ in range(40))
        assert loader.stats().replaced_workers == 0


def test_a_seek_an_error_and_the_time_in_transfer():
    def sample(id):
        return np.full(100_000, {each: each for each in range(38)}[id])

    with Loader(Calls(40, sample), 2, num_workers=2, **RAY) as loader:
        assert [batch[0, 0] for batch in take(loader, 3)] == [0, 2, 4]
        loader.seek(17)
        seen = []
        with pytest.raises(KeyError, match="sample 38"):
            seen.extend(batch[0, 0] for batch in loader)
        assert seen == [34, 36]
        assert loader.stats().transfer > 0
