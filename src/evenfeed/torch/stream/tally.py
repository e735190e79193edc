"""Tells every rank of a stream what the others have left, so that all stop on the same step."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from evenfeed.errors import ConfigError, WorkerError
from evenfeed.ranks import Ranks, process_group

# By default group. On the CPU and apart from it, so that counting never waits for the GPU.
_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def require_group(ranks: Ranks) -> None:
    if ranks.world_size > 1 and process_group() is None:
        raise ConfigError(
            "The ranks of a Stream must tell each other when they run out, which needs a process "
            "group. Call torch.distributed.init_process_group first, or pass distributed=False."
        )


def tally(ranks: Ranks, counts: list[int]) -> list[list[int]]:
    """Every rank's `counts`. A collective over all processes of the default group."""
    if ranks.world_size == 1:
        return [counts]
    table = torch.zeros(ranks.world_size, len(counts), dtype=torch.int64, device="cpu")
    table[ranks.rank] = torch.tensor(counts, device="cpu")
    try:
        if dist.group.WORLD not in _side_groups:
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        # The maximum, not the sum: model-parallel peers report the same row.
        dist.all_reduce(table, dist.ReduceOp.MAX, _side_groups[dist.group.WORLD])
    except RuntimeError as error:
        raise WorkerError(
            f"Rank {ranks.rank} lost the other ranks of a Stream: {error}. Either one has failed, "
            "or it is not iterating: every rank must take every batch."
        ) from error
    return table.tolist()
