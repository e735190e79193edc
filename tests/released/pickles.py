"""Objects that users pickle, and the loader that each is then given to."""

from evenfeed import (
    Buckets,
    Loader,
    Pad,
    Partitioned,
    Presplit,
    Ranges,
    Schedule,
    SharedList,
    Stream,
    Weighted,
)
from evenfeed.torch import DataLoader
from tests.released import drawing, map_style
from tests.released.golden import FOLDER, plain
from tests.released.map_style import GROUP_SIZES, KEYS, SAMPLES, SHUFFLED, WEIGHTS

TOKENS = [{"input_ids": [n] * n, "labels": [n] * n, "types": [1] * n} for n in (1, 3, 2)]


def as_dataset(dataset):
    return Loader(dataset, 12, **SHUFFLED)


def as_share(dataset):
    return Loader(dataset, 4, **SHUFFLED, rank=1, world_size=2)


def as_items(dataset):
    return Loader(dataset, 2, **SHUFFLED, collate_fn=repr)


def as_stream(dataset):
    return DataLoader(dataset, 4, **SHUFFLED)


def as_batching(batching):
    return Loader(SAMPLES, batching=batching, **SHUFFLED)


def as_collate_fn(collate_fn):
    return Loader(TOKENS, 2, **SHUFFLED, collate_fn=collate_fn)


OBJECTS = {
    "Partitioned": (lambda: Partitioned(map_style.open_groups, GROUP_SIZES), as_dataset),
    "Presplit": (lambda: Presplit(SAMPLES[:7], [9, 7]), as_share),
    "Presplit-without-sizes": (lambda: Presplit(SAMPLES), as_dataset),
    "Ranges": (lambda: Ranges({"x": SAMPLES}, [2, 20], [9, 28]), as_dataset),
    "SharedList": (lambda: SharedList(["text", "\xe9", b"bytes", (1, None), {"a": 2.5}]), as_items),
    "Stream": (lambda: Stream(range(11), shuffle_buffer=8), as_stream),
    "Weighted": (lambda: Weighted(SAMPLES, WEIGHTS, 17, replacement=False), as_dataset),
    "Buckets": (lambda: Buckets(KEYS, {"tall": 12, "wide": 6}), as_batching),
    "Pad": (lambda: Pad(9, values={"types": 5}, side="left", to=4), as_collate_fn),
    "Schedule": (lambda: Schedule({16: 6, "large": 12}, [2, 1]), as_batching),
    "TokenBudget": (map_style.token_budget, as_batching),
}


def path_of(name):
    return FOLDER / "pickles" / f"{name}.pickle"


def batches(name, value):
    _, make_loader = OBJECTS[name]
    with make_loader(value) as loader:
        return plain(
            [
                drawing.describe(batch, step) | {"spec": step.spec, "tokens": step.global_tokens}
                for batch, step in loader.steps()
            ]
        )
