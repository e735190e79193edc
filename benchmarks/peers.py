"""Each loader over a dataset of single samples: shuffled, batched, in order, with lasting workers.

Libraries are imported where they are used, so that a spawned worker holds only its own.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.race import OURS, Setting

Data = Callable[[], Any]  # makes the dataset, in the process that is measured

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def like_pytorch(kind: Any, data: Data, rows: int, workers: Any) -> Iterable[Any]:
    options = {"num_workers": workers, "persistent_workers": workers != 0}
    return kind(data(), rows, shuffle=True, drop_last=True, **options)


def ours(data: Data, rows: int, workers: Any) -> Iterable[Any]:
    from evenfeed.torch import DataLoader

    return like_pytorch(DataLoader, data, rows, workers)


def pytorch(data: Data, rows: int, workers: int) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return like_pytorch(DataLoader, data, rows, workers)


def pytorch_keeping_memory(data: Data, rows: int, workers: int) -> Iterable[Any]:
    """As with MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ set to 1 GiB."""
    for threshold in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
        assert ctypes.CDLL(None).mallopt(threshold, 1 << 30)
    return pytorch(data, rows, workers)


def stateful(data: Data, rows: int, workers: int) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return like_pytorch(StatefulDataLoader, data, rows, workers)


def grain_batches(dataset: Any, workers: int, threads: int = 0) -> Iterable[Any]:
    """Its docs advise no reader threads for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=4 * threads))
    return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))


def with_grain(data: Data, rows: int, workers: int, threads: int = 0) -> Iterable[Any]:
    import grain

    dataset = grain.MapDataset.source(data()).shuffle(seed=0).repeat().batch(rows)
    return grain_batches(dataset, workers, threads)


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


def with_spdl(data: Data, rows: int, concurrency: int, *, processes: bool = False) -> Iterator[Any]:
    """One task a batch, which spares it a trip through the event loop for each sample."""
    import torch
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    executor = ProcessPoolExecutor(concurrency) if processes else None
    pipeline = (
        PipelineBuilder()
        .add_source(shuffled_ids(len(_opened(data)), rows))
        .pipe(
            partial(_load_batch, data),
            concurrency=concurrency,
            executor=executor,
            output_order="input",
        )
        .add_sink(2 * concurrency)
        .build(num_threads=concurrency)
    )
    with pipeline.auto_stop():
        yield from pipeline


def bare_loop(data: Data, rows: int) -> Iterator[Any]:
    """Only reads each sample and copies it into a reused batch: no loader can do less."""
    dataset = data()
    batch = {key: np.stack([value] * rows) for key, value in dataset[0].items()}
    columns = list(batch.items())
    for ids in shuffled_ids(len(dataset), rows):
        for row, id in enumerate(ids.tolist()):
            sample = dataset[id]
            for key, column in columns:
                column[row] = sample[key]
        yield batch


def by_workers(build: Any, *arguments: Any, counts: Iterable[int]) -> dict[str, Setting]:
    return {f"{n} worker{'s' * (n != 1)}": Setting(partial(build, *arguments, n)) for n in counts}


def everyone(data: Data, rows: int, counts: tuple[int, ...]) -> dict[str, dict[str, Setting]]:
    """With each of those worker counts, and for Grain and SPDL as many threads."""
    most = max(counts)
    return {
        OURS: by_workers(ours, data, rows, counts=counts),
        "PyTorch": by_workers(pytorch, data, rows, counts=counts),
        "StatefulDataLoader": by_workers(stateful, data, rows, counts=counts),
        "Grain": by_workers(with_grain, data, rows, counts=counts)
        | {f"{most} threads": Setting(partial(with_grain, data, rows, 0, most))},
        "SPDL": {
            f"{n} thread{'s' * (n != 1)}": Setting(partial(with_spdl, data, rows, n))
            for n in sorted({n or 1 for n in counts})
        }
        | {f"{most} processes": Setting(partial(with_spdl, data, rows, most, processes=True))},
        "Bare loops": {f"{most} processes": Setting(partial(bare_loop, data, rows), most)},
    }
