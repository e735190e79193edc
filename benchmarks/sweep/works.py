"""Each source and batching, as it is written for evenfeed and for PyTorch's loader."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import h5py
import numpy as np
import torch
import trl
import webdataset
from transformers.trainer_pt_utils import LengthGroupedSampler

import evenfeed
from benchmarks.sweep import inputs
from benchmarks.sweep.by_hand import Generated, MappedDocuments, Rows, ShuffledChunks, Windows

# It would sleep for 5 seconds at the end of a Parquet stream, which outweighs a short epoch.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0

ROWS = 80
SHUFFLED = {"batch_size": ROWS, "shuffle": True}
AS_IT_COMES = {"batch_size": ROWS}
_SCHEDULED_ROWS = (ROWS // 2, 2 * ROWS)
_PACKED_LENGTH = 2048
_PACKED_ROWS = 8


class Input(NamedTuple):
    """What is in memory before the clock starts, and the folder that `inputs.write` has filled."""

    root: Path
    count: int
    features: np.ndarray
    documents: list[np.ndarray]
    lengths: np.ndarray
    table: datasets.Dataset

    @classmethod
    def of(cls, root: Path, count: int) -> "Input":
        table = datasets.Dataset.from_list(inputs.records(count))
        arrays = inputs.features(count), inputs.documents(count), inputs.lengths(count)
        return cls(root, count, *arrays, table)

    def paths(self, name: str) -> list[str]:
        return sorted(map(str, (self.root / name).iterdir()))

    def source(self, kind: Callable[..., Any], name: str, **options: Any) -> Any:
        return kind(self.root / name, cache_dir=self.root / "cache", **options)

    def stream(self, builder: str, name: str, seed: int = 0) -> Any:
        options = {"split": "train", "streaming": True, "cache_dir": str(self.root / "cache")}
        stream = datasets.load_dataset(builder, data_files=self.paths(name), **options)
        # With the default of 10 files at a time, these would be one shard, for one worker.
        return stream.shuffle(seed=seed, max_buffer_input_shards=inputs.FILES // 2)


Arguments = tuple[Any, dict[str, Any]]


class Work(NamedTuple):
    name: str
    peer: str
    ours: Callable[[Input], Arguments]
    theirs: Callable[[Input], Arguments]
    rows: Callable[[Input], int] = lambda data: data.count


def _rows(data: Input) -> Arguments:
    return Rows(data.features), SHUFFLED


def _table(data: Input) -> Arguments:
    return data.table, SHUFFLED


def _arrays(data: Input) -> Arguments:
    return {"x": data.features, "label": np.arange(data.count) % 7}, SHUFFLED


def _partitioned(data: Input) -> Arguments:
    groups = np.split(data.features, inputs.FILES)

    def open_groups(numbers: list[int]) -> Any:
        return torch.utils.data.ConcatDataset([Rows(groups[number]) for number in numbers])

    return evenfeed.Partitioned(open_groups, list(map(len, groups))), SHUFFLED


def _concatenated(data: Input) -> Arguments:
    groups = np.split(data.features, inputs.FILES)
    return torch.utils.data.ConcatDataset(list(map(Rows, groups))), SHUFFLED


def _presplit(data: Input) -> Arguments:
    return evenfeed.Presplit(Rows(data.features), [data.count]), SHUFFLED


def _ranges(data: Input) -> Arguments:
    starts = np.arange(0, data.count, 100)
    return evenfeed.Ranges(Rows(data.features), starts, starts + 50), SHUFFLED


def _subset(data: Input) -> Arguments:
    ids = np.flatnonzero(np.arange(data.count) % 100 < 50).tolist()
    return torch.utils.data.Subset(Rows(data.features), ids), SHUFFLED


def _schedule(data: Input) -> Arguments:
    schedule = evenfeed.Schedule({size: size for size in _SCHEDULED_ROWS})
    return Rows(data.features), {"batching": schedule, "shuffle": True}


def _batch_sampler(data: Input) -> Arguments:
    ids = iter(torch.randperm(data.count).tolist())
    batches = (list(itertools.islice(ids, size)) for size in itertools.cycle(_SCHEDULED_ROWS))
    return Rows(data.features), {"batch_sampler": list(itertools.takewhile(len, batches))}


def _chunked(data: Input) -> Arguments:
    array = h5py.File(data.root / "features.h5")["x"]
    return evenfeed.Chunked({"x": array}, inputs.CHUNK_ROWS), SHUFFLED


def _shuffled_chunks(data: Input) -> Arguments:
    return ShuffledChunks(data.root / "features.h5"), AS_IT_COMES


def _weights(data: Input) -> np.ndarray:
    return 1.0 + np.arange(data.count) % 5


def _weighted(data: Input) -> Arguments:
    return evenfeed.Weighted(Rows(data.features), _weights(data), data.count), SHUFFLED


def _weighted_sampler(data: Input) -> Arguments:
    sampler = torch.utils.data.WeightedRandomSampler(_weights(data), data.count)
    return Rows(data.features), {**AS_IT_COMES, "sampler": sampler}


def _stream(data: Input) -> Arguments:
    return Generated(data.features), AS_IT_COMES


def _our_stream(data: Input) -> Arguments:
    return evenfeed.Stream(Generated(data.features)), {**AS_IT_COMES, "shuffle": False}


def _files(kind: Callable[..., Any], name: str, data: Input) -> Arguments:
    return data.source(kind, name), SHUFFLED


def _streamed(builder: str, name: str, data: Input) -> Arguments:
    return data.stream(builder, name), AS_IT_COMES


def _scan(data: Input) -> Arguments:
    return evenfeed.Scan(data.source(evenfeed.Parquet, "parquet")), SHUFFLED


def _web_dataset(data: Input) -> Arguments:
    stream = webdataset.WebDataset(data.paths("tar"), shardshuffle=100, seed=0)
    return stream.shuffle(1000), AS_IT_COMES


def _mix(data: Input) -> Arguments:
    sources = {
        "tables": data.source(evenfeed.Parquet, "parquet"),
        "lines": data.source(evenfeed.JsonLines, "lines"),
    }
    return evenfeed.Mix(sources, [0.7, 0.3], data.count), SHUFFLED


def _interleaved(data: Input) -> Arguments:
    streams = [data.stream("parquet", "parquet"), data.stream("json", "lines", seed=1)]
    return datasets.interleave_datasets(streams, [0.7, 0.3], seed=0), AS_IT_COMES


def _documents(data: Input) -> list[dict[str, Any]]:
    return [{"input_ids": tokens} for tokens in data.documents]


def _pad(samples: list[dict[str, Any]]) -> dict[str, Any]:
    rows = [torch.as_tensor(sample["input_ids"]) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long()}


def _megatron(data: Input) -> Arguments:
    return data.source(evenfeed.Megatron, "megatron"), {**SHUFFLED, "collate_fn": evenfeed.Pad(0)}


def _mapped_documents(data: Input) -> Arguments:
    return MappedDocuments(data.paths("megatron"), data.lengths), {**SHUFFLED, "collate_fn": _pad}


def _budget(data: Input) -> Arguments:
    budget = evenfeed.TokenBudget(data.lengths, ROWS * int(data.lengths.mean()))
    return _documents(data), {"batching": budget, "shuffle": True, "collate_fn": evenfeed.Pad(0)}


def _buckets(data: Input) -> Arguments:
    limits = np.array([64, 128, 256, inputs.WINDOW])
    keys = limits[np.searchsorted(limits, data.lengths)]
    buckets = evenfeed.Buckets(keys, ROWS)
    return _documents(data), {"batching": buckets, "shuffle": True, "collate_fn": evenfeed.Pad(0)}


def _grouped_by_length(data: Input) -> Arguments:
    sampler = LengthGroupedSampler(ROWS, lengths=data.lengths.tolist())
    return _documents(data), {**AS_IT_COMES, "sampler": sampler, "collate_fn": _pad}


def _packed(data: Input) -> Arguments:
    packed = evenfeed.Packed(data.source(evenfeed.Parquet, "lists"), _PACKED_LENGTH)
    return packed, {"batch_size": _PACKED_ROWS, "shuffle": True}


def _packed_by_trl(data: Input) -> Arguments:
    table = datasets.Dataset.from_parquet(data.paths("lists"), cache_dir=str(data.root / "cache"))
    packed = trl.pack_dataset(table, _PACKED_LENGTH).with_format("numpy")
    return packed, {"batch_size": _PACKED_ROWS, "shuffle": True, "collate_fn": _pad_packed}


def _pad_packed(samples: list[dict[str, Any]]) -> dict[str, Any]:
    positions = [np.concatenate(list(map(np.arange, row["seq_lengths"]))) for row in samples]
    batch = _pad(samples)
    batch["position_ids"] = _pad([{"input_ids": row} for row in positions])["input_ids"]
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    return batch


def _full_rows(data: Input) -> int:
    return int(data.lengths.sum()) // _PACKED_LENGTH


_PARQUET_STREAM = partial(_streamed, "parquet", "parquet")
_TOKENS = partial(evenfeed.Tokens, length=inputs.WINDOW, dtype="uint16")

WORKS = [
    Work("Arrays", "PyTorch", _arrays, _rows),
    Work("A class with `__getitem__`", "PyTorch", _rows, _rows),
    Work("`datasets.Dataset`", "PyTorch", _table, _table),
    Work("`Partitioned`", "`ConcatDataset`", _partitioned, _concatenated),
    Work("`Presplit`", "PyTorch", _presplit, _rows),
    Work("`Ranges`", "`Subset`", _ranges, _subset, lambda data: data.count // 2),
    Work("`Weighted`", "`WeightedRandomSampler`", _weighted, _weighted_sampler),
    Work("`Stream`", "PyTorch", _our_stream, _stream),
    Work("`Parquet`", "`datasets`", partial(_files, evenfeed.Parquet, "parquet"), _PARQUET_STREAM),
    Work(
        "`JsonLines`",
        "`datasets`",
        partial(_files, evenfeed.JsonLines, "lines"),
        partial(_streamed, "json", "lines"),
    ),
    Work("`Tar`", "webdataset", partial(_files, evenfeed.Tar, "tar"), _web_dataset),
    Work(
        "`Tokens`",
        "`np.memmap`",
        partial(_files, _TOKENS, "tokens"),
        lambda data: (Windows(data.paths("tokens")), SHUFFLED),
    ),
    Work("`Megatron`", "`np.memmap`", _megatron, _mapped_documents),
    Work("`Chunked`", "h5py by chunks", _chunked, _shuffled_chunks),
    Work("`Scan`", "`datasets`", _scan, _PARQUET_STREAM),
    Work("`Mix`", "`interleave_datasets`", _mix, _interleaved),
    Work("`Packed`", "TRL's `pack_dataset`", _packed, _packed_by_trl, _full_rows),
    Work("`Schedule`", "A `batch_sampler`", _schedule, _batch_sampler),
    Work("`TokenBudget`", "`LengthGroupedSampler`", _budget, _grouped_by_length),
    Work("`Buckets`", "`LengthGroupedSampler`", _buckets, _grouped_by_length),
]
