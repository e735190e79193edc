"""From raw text to packed rows, beside the tokenizer alone, `datasets` and LitData."""

import itertools
import mmap
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")

import datasets
import litdata
import torch.utils.data
from litdata.streaming.item_loader import ParquetLoader

import evenfeed.torch
from benchmarks import corpora
from benchmarks.harness import isolated, print_header, print_row, spread
from benchmarks.scans import EOS, LENGTH, STRATEGIES, gpt2
from benchmarks.usage import cpu_seconds

FILES = 64
ROWS = 64
TIMED_BATCHES = 64
ROUNDS = 2
SUFFIXES = {"Parquet": ".parquet", "JSON Lines, zstd": ".jsonl.zst"}
TEXTS = corpora.real_documents(16 << 20)
NUMBERS = {text: number for number, text in enumerate(TEXTS)}
# All processes note here the length of each document that they tokenize, so none counts twice.
LENGTHS = np.frombuffer(mmap.mmap(-1, 8 * len(TEXTS)), np.int64)
GPT2 = gpt2()


class Tokenizer:
    """Its methods are those that LitData looks for."""

    def encode(self, text: str, **_: Any) -> Any:
        return self._noted(text, GPT2.encode(text).ids)

    def encode_batch(self, texts: list[str], **_: Any) -> list[Any]:
        found = zip(texts, GPT2.encode_batch_fast(texts), strict=True)
        return [self._noted(text, encoding.ids) for text, encoding in found]

    def _noted(self, text: str, ids: list[int]) -> list[int]:
        LENGTHS[NUMBERS[text]] = len(ids)
        return ids


class Tracer(Tokenizer):
    """Each token tells which document it is of, and cannot be taken for padding or an end."""

    def encode(self, text: str, **_: Any) -> Any:
        return [EOS + 1 + NUMBERS[text]] * int(LENGTHS[NUMBERS[text]])

    def encode_batch(self, texts: list[str], **_: Any) -> list[Any]:
        return list(map(self.encode, texts))


class Job(NamedTuple):
    folder: Path
    files: str = "Parquet"
    workers: int = 2
    batched: bool = True
    tokenizer: Tokenizer = Tokenizer()

    @property
    def data(self) -> Path:
        return self.folder / SUFFIXES[self.files][1:]

    def tokens(self, sample: dict[str, Any]) -> Any:
        encode = self.tokenizer.encode_batch if self.batched else self.tokenizer.encode
        return encode(sample["text"])


def ours(strategy: Any, job: Job) -> Any:
    kind = evenfeed.Parquet if job.files == "Parquet" else evenfeed.JsonLines
    scan = evenfeed.Scan(kind(job.data / "part-*", cache_dir=job.folder / "cache"))
    options = {"strategy": strategy, "eos_id": EOS, "batched": job.batched, "tokens_version": "1"}
    rows = evenfeed.Packed(scan, LENGTH, tokens=job.tokens, **options)
    return evenfeed.torch.DataLoader(rows, ROWS, shuffle=True, num_workers=job.workers)


def hugging_face(job: Job) -> Any:
    def pack(batch: dict[str, Any]) -> dict[str, Any]:
        joined = np.concatenate([[*ids, EOS] for ids in job.tokens(batch)])
        return {"input_ids": list(joined[: len(joined) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    builder = "parquet" if job.files == "Parquet" else "json"
    options = {"split": "train", "streaming": True, "cache_dir": str(job.folder / "cache")}
    stream = datasets.load_dataset(builder, data_files=f"{job.data}/part-*", **options)
    rows = stream.shuffle(seed=0).map(pack, batched=True, batch_size=256, remove_columns="text")
    return torch.utils.data.DataLoader(rows, ROWS, num_workers=job.workers, drop_last=True)


def lit_data(strategy: Any, job: Job) -> Any:
    runtime = {"runner": "thread", "num_workers": job.workers} if job.workers else {}
    options = {"item_loader": ParquetLoader(), "cache_dir": str(job.folder / "cache")}
    texts = litdata.Pipeline.from_path(str(job.data), num_lanes=32, **options, **runtime)
    documents = texts.tokenize(job.tokenizer, eos_token_id=EOS)
    rows = iter(documents.pack(LENGTH, strategy=strategy, truncate_long=True))
    # Its own `batch` would take all rows of a batch from one lane.
    while len(batch := list(itertools.islice(rows, ROWS))) == ROWS:
        yield {"input_ids": np.stack([row["input_ids"] for row in batch])}


def tokenize(job: Job, texts: list[str]) -> None:
    size = 256 if job.batched else 1
    for start in range(0, len(texts), size):
        job.tokens({"text": texts[start : start + size] if job.batched else texts[start]})


def alone(job: Job, every: int = 2) -> list[Any]:
    """The same calls in as many processes, on an even sample of the texts, which are in memory."""
    count = max(job.workers, 1)
    shares = [TEXTS[first * every :: count * every] for first in range(count)]
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=tokenize, args=(job, texts)) for texts in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return []


class Run(NamedTuple):
    rate: float  # This counts the tokens of distinct documents, whether delivered yet or not.
    delivered_rate: float
    cpu: float  # This is in seconds a token.


def measure(build: Callable[[Job], Any], job: Job) -> Run:
    shutil.rmtree(job.folder / "cache", ignore_errors=True)
    LENGTHS[:] = 0
    start = time.perf_counter()
    cpu_before = cpu_seconds()
    batches = iter(build(job))
    delivered = sum(1 for _ in itertools.islice(batches, TIMED_BATCHES)) * ROWS * LENGTH
    tokens = int(LENGTHS.sum())
    seconds = time.perf_counter() - start
    cpu = cpu_seconds() + sum(os.times()[2:4]) - cpu_before
    return Run(tokens / seconds, delivered / seconds, cpu / tokens)


@contextmanager
def written() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as root:
        isolated(_write, Path(root))
        yield Path(root)


def _write(folder: Path) -> None:
    files = _file_of_each()
    for number, suffix in itertools.product(range(FILES), SUFFIXES.values()):
        texts = [TEXTS[index] for index in np.flatnonzero(files == number)]
        corpora.write_documents(folder / suffix[1:] / f"part-{number:02}{suffix}", texts)
    with redirect_stdout(sys.stderr):
        litdata.index_parquet_dataset(str(folder / "parquet"))


def _file_of_each() -> np.ndarray:
    ends = np.cumsum(list(map(len, TEXTS)))
    return (ends - 1) * FILES // ends[-1]


def _peers(job: Job) -> dict[str, Callable[[Job], Any]]:
    """Both are quickest with the batch call. LitData's pipeline reads no JSON Lines."""
    peers = {"datasets": hugging_face} if job.batched else {}
    if job.batched and job.files == "Parquet":
        peers["litdata"] = partial(lit_data, "wrap")
    return peers


def speed() -> None:
    rates = "Tokens/s", "Delivered/s", "Of the tokenizer alone", "By CPU time"
    print_header("Tokenizer's call", "Workers", "Files", "Loader", *rates)
    with written() as folder:
        for batched, workers in itertools.product((False, True), (0, 2)):
            jobs = [Job(folder, files, workers, batched) for files in SUFFIXES]
            # Each strategy meets each format, call and count of workers, in half of the runs.
            strategies = STRATEGIES if batched == bool(workers) else STRATEGIES[::-1]
            entries = [("", "the tokenizer alone", alone, jobs[0])]
            for job, strategy in zip(jobs, strategies, strict=True):
                loaders = {f"evenfeed, {strategy}": partial(ours, strategy), **_peers(job)}
                entries += [(job.files, *each, job) for each in loaders.items()]
            rounds = [[isolated(measure, *entry[2:]) for entry in entries] for _ in range(ROUNDS)]
            rate, delivered, cpu = np.array(rounds).T
            for row, (files, name, _, _) in enumerate(entries):
                names = "Batch" if batched else "Each document", str(workers), files, name
                cells = ["", "", ""]
                if row:
                    cells[0] = f"{median(delivered[row]):,.0f}"
                    cells[1] = spread(rate[row] / rate[0])
                    cells[2] = f"{median(cpu[0] / cpu[row]):.2f}x"
                print_row(*names, f"{median(rate[row]):,.0f}", *cells)


def _judge(build: Callable[[Job], Any], job: Job) -> list[str]:
    """The batches hold half of the corpus, so that hardly any lane has begun again."""
    count = LENGTHS.sum() // 2 // (ROWS * LENGTH)
    batches = np.stack([batch["input_ids"] for batch in itertools.islice(build(job), count)])
    files = _file_of_each()
    numbers = [batch[batch > EOS] - EOS - 1 for batch in batches]
    files_in_a_batch = np.mean([len(np.unique(files[each])) for each in numbers])
    seen, firsts = np.unique(np.concatenate(numbers), return_index=True)
    correlations = []
    for file in np.flatnonzero(np.bincount(files[seen]) >= 20):
        turns = firsts[files[seen] == file].argsort().argsort()
        correlations.append(np.corrcoef(np.arange(len(turns)), turns)[0, 1])
    neighbours = np.mean(np.diff(seen[firsts.argsort()]) == 1)
    # The padding is 0, which the tracer never gives.
    padding = f"{np.mean(batches == 0):.2%}"
    return [padding, f"{files_in_a_batch:.1f}", f"{np.mean(correlations):.2f}", f"{neighbours:.1%}"]


def quality() -> None:
    columns = "Files in a batch", "Correlation with stored order", "Stored neighbours"
    print_header("Loader", "Padding", *columns)
    loaders = {f"evenfeed, {name}": partial(ours, name) for name in STRATEGIES}
    loaders |= {f"litdata, {name}": partial(lit_data, name) for name in ("wrap", "best_fit")}
    loaders["datasets"] = hugging_face
    with written() as folder:
        isolated(alone, Job(folder), 1)
        for name, build in loaders.items():
            print_row(name, *isolated(_judge, build, Job(folder, tokenizer=Tracer())))
