"""What a stream needs to know of a WebDataset pipeline: its shards, and how it splits them."""

import sys
from typing import Any

from evenfeed.distributed.ranks import ALONE, process_ranks


def shards(dataset: Any) -> list[Any]:
    return [url for stage in _stages(dataset) for url in getattr(stage, "urls", ())]


def splits_ranks(dataset: Any) -> bool:
    return _has_stage(dataset, "split_by_node") or _is_resampled(dataset)


def splits_workers(dataset: Any) -> bool:
    return _has_stage(dataset, "split_by_worker") or _is_resampled(dataset)


def leaves_idle(dataset: Any, worker: int) -> bool:
    """Whether that worker of this process gets no shard, which the dataset takes for an error."""
    count = len(shards(dataset))
    if not count or not _has_stage(dataset, "split_by_worker") or _is_resampled(dataset):
        return False
    rank, world_size = process_ranks() if _has_stage(dataset, "split_by_node") else ALONE
    return worker > 0 and worker >= len(range(rank, count, world_size))


def _is_resampled(dataset: Any) -> bool:
    """Each reader then draws shards of its own."""
    kind = getattr(sys.modules.get("webdataset"), "ResampledShards", ())
    return any(isinstance(stage, kind) for stage in _stages(dataset))


def _has_stage(dataset: Any, name: str) -> bool:
    return any(stage is getattr(sys.modules["webdataset"], name) for stage in _stages(dataset))


def _stages(dataset: Any) -> list[Any]:
    if not isinstance(dataset, getattr(sys.modules.get("webdataset"), "DataPipeline", ())):
        return []
    return [inner for stage in vars(dataset)["pipeline"] for inner in _stages(stage) or [stage]]
