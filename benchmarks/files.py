"""Files read in place, beside the libraries that stream them: speed, and how well each shuffles."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1")

import datasets
import litdata
import torch.utils.data
import webdataset

import evenfeed.torch
from benchmarks import corpora
from benchmarks.harness import isolated, print_header, print_row, spread
from benchmarks.race import OURS, ROUNDS

# It would sleep for 5 seconds at the end of a Parquet stream, which outweighs a short epoch.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0

ROWS = 64
SAMPLES = 200_000
WORKERS = (0, 2)


def ours(kind: Any, folder: Path, workers: int) -> Iterable[Any]:
    source = kind(folder / "data", cache_dir=folder / "cache")
    return evenfeed.torch.DataLoader(source, shuffle=True, **_options(workers))


def scan(kind: Any, folder: Path, workers: int) -> Iterable[Any]:
    source = evenfeed.Scan(kind(folder / "data", cache_dir=folder / "cache"))
    loader = evenfeed.torch.DataLoader(source, shuffle=True, **_options(workers))
    return itertools.islice(loader, SAMPLES // ROWS)


def hugging_face(builder: str, folder: Path, workers: int) -> Iterable[Any]:
    files = sorted(map(str, (folder / "data").iterdir()))
    options = {"split": "train", "streaming": True, "cache_dir": str(folder / "theirs")}
    stream = datasets.load_dataset(builder, data_files=files, **options)
    # With the default of 10 files at a time, these 16 would be one shard, for one worker.
    at_a_time = min(10, len(files) // max(workers, 1))
    stream = stream.shuffle(seed=0, max_buffer_input_shards=at_a_time)
    return torch.utils.data.DataLoader(stream, **_options(workers))


def web_dataset(folder: Path, workers: int) -> Iterable[Any]:
    files = sorted(map(str, (folder / "data").iterdir()))
    stream = webdataset.WebDataset(files, shardshuffle=100, seed=0).shuffle(1000)
    return torch.utils.data.DataLoader(stream, **_options(workers))


def lit_data(folder: Path, workers: int) -> Iterable[Any]:
    windows = litdata.TokensLoader(block_size=corpora.WINDOW)
    stream = litdata.StreamingDataset(str(folder / "theirs"), item_loader=windows, shuffle=True)
    return litdata.StreamingDataLoader(stream, collate_fn=_as_ids, **_options(workers))


def _as_ids(windows: list[Any]) -> dict[str, Any]:
    return {"input_ids": torch.from_numpy(np.stack(windows).astype(np.int64))}


def _options(workers: int) -> dict[str, Any]:
    return {"batch_size": ROWS, "num_workers": workers, "drop_last": True}


def convert_for_litdata(folder: Path, total: int) -> None:
    """It reads only a format of its own. Chunks have its usual 64 MB."""
    loader = litdata.TokensLoader()
    cache = litdata.streaming.Cache(str(folder), chunk_bytes="64MB", item_loader=loader)
    documents = (corpora.windows(number, total) for number in range(corpora.FILES))
    for index, window in enumerate(itertools.chain(*(np.split(d, 100) for d in documents))):
        cache[index] = window
    cache.done()
    cache.merge()


class Format(NamedTuple):
    name: str
    write: Callable[[Path, int], None]
    source: Any
    peer: str
    theirs: Callable[[Path, int], Iterable[Any]]
    labels: Callable[[Any], Any] = lambda batch: batch["label"]


def _json_lines(name: str, suffix: str) -> Format:
    write = partial(corpora.write_json_lines, suffix=suffix)
    return Format(name, write, evenfeed.JsonLines, "datasets", partial(hugging_face, "json"))


FORMATS = [
    Format(
        "Parquet",
        corpora.write_parquet,
        evenfeed.Parquet,
        "datasets",
        partial(hugging_face, "parquet"),
    ),
    _json_lines("JSON Lines", ".jsonl"),
    _json_lines("JSON Lines, zstd", ".jsonl.zst"),
    Format(
        "tar",
        corpora.write_tar,
        evenfeed.Tar,
        "webdataset",
        web_dataset,
        lambda batch: list(map(int, batch["cls"])),
    ),
    Format(
        "Tokens",
        corpora.write_tokens,
        partial(evenfeed.Tokens, length=corpora.WINDOW, dtype="uint16"),
        "litdata",
        lit_data,
        lambda batch: batch["input_ids"][:, 0],
    ),
]


def _written(total: int, formats: list[Format] = FORMATS) -> Iterator[tuple[Format, Path]]:
    for each in formats:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            isolated(each.write, folder / "data", total)
            if each.peer == "litdata":
                isolated(convert_for_litdata, folder / "theirs", total)
            isolated(_build_index, each.source, folder)
            yield each, folder


def _build_index(kind: Any, folder: Path) -> None:
    len(kind(folder / "data", cache_dir=folder / "cache"))


def _time_an_epoch(build: Callable[[], Iterable[Any]], number: int, folder: Path) -> float:
    """Samples a second, from building the loader to its last batch."""
    # Each run decodes all of the data again. Only the index is kept.
    shutil.rmtree(folder / "cache/blocks", ignore_errors=True)
    start = time.perf_counter()
    samples = sum(len(FORMATS[number].labels(batch)) for batch in build())
    assert samples > 0.99 * SAMPLES
    return samples / (time.perf_counter() - start)


def speed() -> None:
    columns = "Workers", "evenfeed, samples/s", "Peer", "Its samples/s", "Ratio"
    print_header("Files", *columns)
    for each, folder in _written(SAMPLES):
        peer = f"{each.peer} {version(each.peer)}"
        for workers in WORKERS:
            builds = (
                partial(ours, each.source, folder, workers),
                partial(each.theirs, folder, workers),
            )
            rounds = [
                [isolated(_time_an_epoch, build, FORMATS.index(each), folder) for build in builds]
                for _ in range(ROUNDS)
            ]
            own, theirs = (f"{median(rates):,.0f}" for rates in zip(*rounds, strict=True))
            ratios = spread([first / second for first, second in rounds])
            print_row(each.name, str(workers), own, peer, theirs, ratios)


def scanning() -> None:
    columns = "`Scan`, samples/s", "Over the indexed source", "Over `datasets`"
    print_header("Files", "Workers", *columns)
    for each, folder in _written(SAMPLES, [FORMATS[0], FORMATS[2]]):
        builds = partial(scan, each.source), partial(ours, each.source), each.theirs
        for workers in WORKERS:
            rounds = []
            for _ in range(ROUNDS):
                runs = [partial(build, folder, workers) for build in builds]
                rounds.append([isolated(_time_an_epoch, run, 0, folder) for run in runs])
            scanned, *others = np.array(rounds).T
            ratios = [spread((scanned / other).tolist()) for other in others]
            print_row(each.name, str(workers), f"{median(scanned):,.0f}", *ratios)


def _classes_in_a_batch(build: Callable[[], Iterable[Any]], number: int) -> tuple[float, float]:
    """On average, in one batch and in 16 that follow each other."""
    labels = np.array([np.asarray(FORMATS[number].labels(batch)) for batch in build()])
    windows = labels[: len(labels) // 16 * 16].reshape(-1, 16 * ROWS)
    return tuple(float(np.mean([len(set(row)) for row in t.tolist()])) for t in (labels, windows))


def _uniform(total: int) -> Iterable[Any]:
    labels = np.arange(total) * corpora.CLASSES // total
    return evenfeed.Loader({"label": labels}, ROWS, shuffle=True, last_batch="drop")


def shuffling() -> None:
    total = SAMPLES
    print_header("Files", "Loader", "Classes in a batch", "Classes in 16 batches")
    found = isolated(_classes_in_a_batch, partial(_uniform, total), 0)
    print_row("any", "a uniform shuffle", *(f"{count:.1f}" for count in found))
    for each, folder in _written(total):
        builds = {
            OURS: partial(ours, each.source, folder, 2),
            each.peer: partial(each.theirs, folder, 2),
        }
        for loader, build in builds.items():
            found = isolated(_classes_in_a_batch, build, FORMATS.index(each))
            print_row(each.name, loader, *(f"{count:.1f}" for count in found))
