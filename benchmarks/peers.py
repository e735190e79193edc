"""Each loader over a dataset of single samples: shuffled, batched, in order, with lasting workers.

Libraries are imported where they are used, so that a spawned worker holds only its own.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.race import OURS, Setting

Data = Callable[[], Any]  # makes the dataset, in the process that is measured

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def like_pytorch(kind: Any, data: Data, rows: int, workers: Any, depth: int = 0) -> Iterable[Any]:
    """`depth` is the batches that a worker may be ahead; 0 leaves the loader's default."""
    options = {"num_workers": workers, "persistent_workers": workers != 0}
    options["prefetch_factor"] = depth or None
    return kind(data(), rows, shuffle=True, drop_last=True, **options)


def ours(data: Data, rows: int, workers: Any) -> Iterable[Any]:
    from evenfeed.torch import DataLoader

    return like_pytorch(DataLoader, data, rows, workers)


def pytorch(data: Data, rows: int, workers: int, depth: int = 0) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return like_pytorch(DataLoader, data, rows, workers, depth)


def stateful(data: Data, rows: int, workers: int, depth: int = 0) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return like_pytorch(StatefulDataLoader, data, rows, workers, depth)


def keeping_memory(build: Callable[[], Iterable[Any]]) -> Iterable[Any]:
    """As with MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ set to 1 GiB."""
    for threshold in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
        assert ctypes.CDLL(None).mallopt(threshold, 1 << 30)
    return build()


def grain_batches(dataset: Any, workers: int, threads: int = 0, depth: int = 0) -> Iterable[Any]:
    """Its docs advise no reader threads for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    # Its default buffer, of 500, is sized for samples. These are batches.
    batches = dataset.to_iter_dataset(grain.ReadOptions(threads, (depth or 4) * threads))
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers, depth or 1))


def with_grain(
    data: Data, rows: int, workers: int, threads: int = 0, depth: int = 0
) -> Iterable[Any]:
    import grain

    dataset = grain.MapDataset.source(data()).shuffle(seed=0).repeat().batch(rows)
    return grain_batches(dataset, workers, threads, depth)


def shuffled_ids(samples: int, rows: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng()
    while True:
        yield from rng.permutation(samples)[: samples - samples % rows].reshape(-1, rows)


@cache
def _opened(data: Data) -> Any:
    return data()


def _load_batch(data: Data, ids: np.ndarray) -> Any:
    from torch.utils.data import default_collate

    dataset = _opened(data)
    return default_collate([dataset[id] for id in ids.tolist()])


def with_spdl(
    data: Data, rows: int, workers: int, depth: int = 0, *, processes: bool = False
) -> Iterator[Any]:
    """One task a batch, which spares it a trip through the event loop for each sample."""
    import torch
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    executor = ProcessPoolExecutor(workers) if processes else None
    pipeline = (
        PipelineBuilder()
        .add_source(shuffled_ids(len(_opened(data)), rows))
        .pipe(
            partial(_load_batch, data),
            concurrency=workers * (depth or 1),
            executor=executor,
            output_order="input",
        )
        .add_sink(2 * workers)
        .build(num_threads=workers)
    )
    with pipeline.auto_stop():
        yield from pipeline


def bare_loop(data: Data, rows: int) -> Iterator[Any]:
    """Only reads each sample and copies it into one of two batches, which take turns."""
    dataset = data()
    first = dataset[0]
    batches = [{key: np.stack([first[key]] * rows) for key in first} for _ in range(2)]
    for batch, ids in zip(itertools.cycle(batches), shuffled_ids(len(dataset), rows)):
        columns = list(batch.items())
        for row, id in enumerate(ids.tolist()):
            sample = dataset[id]
            for key, column in columns:
                column[row] = sample[key]
        yield batch


def by_workers(
    build: Any, *arguments: Any, counts: Iterable[int], unit: str = "worker", **more: Any
) -> dict[str, Setting]:
    return {
        f"{n} {unit}{'s' * (n != 1)}": Setting(partial(build, *arguments, n, **more))
        for n in counts
    }


def everyone(
    data: Data, rows: int, counts: Sequence[int], depth: int = 0
) -> dict[str, dict[str, Setting]]:
    """With each of those worker counts, and for Grain and SPDL as many threads."""
    most, some = max(counts), [count for count in counts if count]
    spdl_processes = partial(with_spdl, data, rows, most, depth, processes=True)
    return {
        OURS: by_workers(ours, data, rows, counts=counts),
        "PyTorch": by_workers(pytorch, data, rows, counts=counts, depth=depth),
        "StatefulDataLoader": by_workers(stateful, data, rows, counts=counts, depth=depth),
        "Grain": by_workers(with_grain, data, rows, counts=counts, depth=depth)
        | by_workers(with_grain, data, rows, 0, counts=[most], unit="thread", depth=depth),
        "SPDL": by_workers(with_spdl, data, rows, counts=some, unit="thread", depth=depth)
        | {f"{most} processes": Setting(spdl_processes)},
        "Bare loops": {f"{most} processes": Setting(partial(bare_loop, data, rows), most)},
    }
