"""Workers on a Ray cluster: what a batch costs, how they scale, and a race with Ray Data."""

import contextlib
import io
import itertools
import logging
import random
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import psutil

import evenfeed
from benchmarks.harness import print_header, print_row, spread
from benchmarks.usage import cpu_seconds
from examples.local_ray import add_node, local_cluster

ROUNDS = 3
ROWS = 64
IMAGE = (3, 224, 224)
# Each has a sample's shape and a batch's seconds. Only the first kind shares a call with others.
BATCHES = {
    "1 kB in 20 ms": ((16,), 0.02),
    "1 kB in 60 ms": ((16,), 0.06),
    "9.6 MB in 60 ms": (IMAGE, 0.06),
}
TIMED_BATCHES = 150
IMAGES = 16384

Table = list[tuple[str, ...]]


def on_node(node: Any) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": there, "enable_task_events": False}


def take(batches: Iterator[Any], count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)


# The cost of a batch


def pause(seconds: float, batch: Any, step: Any = None) -> Any:
    time.sleep(seconds)
    return batch


def of_evenfeed(data: np.ndarray, seconds: float, node: Any) -> Iterator[Any]:
    ray = {"num_workers": 2, "worker_type": "ray", "worker_options": on_node(node)}
    slowly = partial(pause, seconds)
    with evenfeed.Loader(data, ROWS, shuffle=True, batch_transform=slowly, **ray) as loader:
        yield from loader.forever()


def of_bare_actors(data: np.ndarray, seconds: float, node: Any, *, copies: bool) -> Iterator[Any]:
    """They gather and pause as evenfeed's do. Unless it is copied, a batch is read-only."""
    import ray

    @ray.remote
    class Gatherer:
        def __init__(self, data: np.ndarray) -> None:
            self.data = data
            self.batch = data[:ROWS].copy()

        def gather(self, ids: list[int]) -> np.ndarray:
            return pause(seconds, self.data.take(ids, 0, self.batch, "clip"))

    actors = [Gatherer.options(**on_node(node)).remote(data) for _ in range(2)]
    buffers = itertools.cycle([data[:ROWS].copy() for _ in range(2)])
    rng = np.random.default_rng(0)
    calls: deque[Any] = deque()
    for actor in itertools.cycle(actors):
        calls.append(actor.gather.remote(rng.integers(len(data), size=ROWS).tolist()))
        if len(calls) == 6:
            batch = ray.get(calls.popleft())
            if copies:
                received, batch = batch, next(buffers)
                batch[:] = received
            yield batch


def cpu_of_a_batch(batches: Any, cluster: Any) -> np.ndarray:
    """Milliseconds in all processes, in the trainer, and in its node's object store."""
    [raylet] = cluster.head_node.all_processes["raylet"]
    store = psutil.Process(raylet.process.pid)

    def used() -> np.ndarray:
        return np.array([cpu_seconds(), time.process_time(), sum(store.cpu_times()[:2])])

    def during(work: Callable[[], None]) -> tuple[np.ndarray, float]:
        before = used()
        start = time.perf_counter()
        work()
        return used() - before, time.perf_counter() - start

    take(batches, 80)
    busy, seconds = during(partial(take, batches, TIMED_BATCHES))
    # Ray's own processes work even without a loader, so that share is taken off.
    time.sleep(1)
    idle, idle_seconds = during(partial(time.sleep, 2))
    batches.close()
    return (busy - idle * seconds / idle_seconds) / TIMED_BATCHES * 1e3


def costs(cluster: Any, other: Any) -> Table:
    ways = [of_evenfeed, *(partial(of_bare_actors, copies=copies) for copies in (True, False))]
    columns = "evenfeed", "Bare actors", "The same, read-only", "evenfeed beyond bare actors"
    table: Table = [("CPU ms a batch", *columns, "In the trainer", "In its node's store")]
    nodes = {"same node": cluster.head_node, "other node": other}
    for name, (shape, seconds) in BATCHES.items():
        data = np.ones((4 * ROWS, *shape), np.uint8)
        for where in nodes if shape == IMAGE else ["other node"]:
            runs = [
                [cpu_of_a_batch(way(data, seconds, nodes[where]), cluster) for way in ways]
                for _ in range(ROUNDS)
            ]
            ours, bare, read_only = np.median(runs, axis=0)
            cells = ours[0], bare[0], read_only[0], ours[0] - bare[0], *ours[1:]
            table.append((f"{name}, {where}", *(f"{cell:z.1f}" for cell in cells)))
    return table


# Scaling


class Sleeps:
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, id: int) -> np.ndarray:
        time.sleep(0.02)
        return np.full(512, id)


def scaling(other: Any) -> Table:
    table: Table = [("Actors whose samples sleep 20 ms, batch 16", "Samples/s", "Share of linear")]
    alone = None
    for actors in (1, 2, 4, 8, 16):
        ray = {"num_workers": actors, "worker_type": "ray", "worker_options": on_node(other)}
        with evenfeed.Loader(Sleeps(), 16, **ray) as loader:
            batches = iter(loader)
            take(batches, 20 * actors)
            start = time.perf_counter()
            take(batches, 30 * actors)
            rate = 30 * actors * 16 / (time.perf_counter() - start)
        alone = alone or rate
        table.append((str(actors), f"{rate:,.0f}", f"{rate / (actors * alone):.0%}"))
    return table


# Ray Data


class Crop:
    """A random crop and flip, as bytes. Both loaders run this same code.

    It does without torchvision, whose import Ray Data would pay for in each new process.
    """

    def of(self, jpeg: bytes) -> np.ndarray:
        from PIL import Image

        image = Image.open(io.BytesIO(jpeg))
        share = random.uniform(0.08, 1) ** 0.5
        left, top = (random.uniform(0, 1 - share) * side for side in image.size)
        box = left, top, left + share * image.width, top + share * image.height
        crop = image.resize((224, 224), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(crop)

    def sample(self, sample: dict[str, Any], context: Any) -> dict[str, Any]:
        return {"image": self.of(sample["image"]), "label": sample["label"]}

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"image": np.stack(list(map(self.of, batch["image"]))), "label": batch["label"]}


def write_photographs(folder: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from benchmarks.photographs import jpegs

    encoded = jpegs(500, 90, "4:2:0")
    for first in range(0, IMAGES, 256):
        ids = range(first, first + 256)
        table = pa.table({"image": [encoded[id % len(encoded)] for id in ids], "label": list(ids)})
        pq.write_table(table, f"{folder}/{first:05}.parquet", 64, use_dictionary=False)


def epoch_rate(epoch: Callable[[], Iterable[Any]]) -> float:
    start = time.perf_counter()
    labels = []
    for batch in epoch():
        assert batch["image"].shape == (ROWS, 224, 224, 3)
        labels += batch["label"].tolist()
    assert sorted(labels) == list(range(IMAGES))
    return IMAGES / (time.perf_counter() - start)


def race(folder: str, cores: int) -> Table:
    import ray.data

    from evenfeed.torch import DataLoader

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    crop = Crop()

    def of_ray_data(blocks: int, function: Any, **options: Any) -> Iterable[Any]:
        read = ray.data.read_parquet(folder, override_num_blocks=blocks)
        cropped = read.map_batches(function, batch_size=ROWS, **options)
        return cropped.iter_torch_batches(batch_size=ROWS, prefetch_batches=4)

    settings = {
        f"{blocks} blocks, tasks of {cpus} CPU": partial(
            of_ray_data, blocks, crop.__call__, num_cpus=cpus
        )
        for blocks, cpus in itertools.product((32, 128), (1, 0.5))
    }
    pool = {"compute": ray.data.ActorPoolStrategy(size=cores), "num_cpus": 0.25}
    settings[f"32 blocks, {cores} actors"] = partial(of_ray_data, 32, Crop, **pool)
    # Its first epoch starts the processes that the later ones use.
    epoch_rate(next(iter(settings.values())))
    best = max(settings, key=lambda name: epoch_rate(settings[name]))
    options = {"num_workers": cores, "worker_type": "ray", "worker_options": {"num_cpus": 0}}
    files = evenfeed.Parquet(folder, cache_dir=f"{folder}/.cache")
    with DataLoader(
        files, ROWS, shuffle=True, transform=crop.sample, persistent_workers=True, **options
    ) as loader:
        epoch_rate(loader.__iter__)
        pairs = [(epoch_rate(loader.__iter__), epoch_rate(settings[best])) for _ in range(ROUNDS)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    ratio = spread([ours / theirs for ours, theirs in pairs])
    return [
        ("Ray: JPEGs in Parquet, batch 64", "Setting", "Samples/s", "evenfeed over it"),
        ("evenfeed", f"{cores} actors", f"{ours:,.0f}", ""),
        (f"Ray Data {ray.__version__}", best, f"{theirs:,.0f}", ratio),
    ]


def main() -> None:
    cores = len(psutil.Process().cpu_affinity())
    memory = {"object_store_memory": 2 << 30}
    # Ray prints its own messages, which must not end up among the tables.
    with contextlib.redirect_stdout(sys.stderr):
        with local_cluster(num_cpus=0, **memory) as cluster:
            other = add_node(cluster, num_cpus=0, **memory)
            tables = [costs(cluster, other), scaling(other)]
        with local_cluster(num_cpus=cores, **memory), tempfile.TemporaryDirectory() as folder:
            write_photographs(folder)
            tables.append(race(folder, cores))
    for header, *rows in tables:
        print_header(*header)
        for row in rows:
            print_row(*row)
        print()
