"""`gather_for_metrics` that leaves out exactly the filler, wherever in an epoch it is."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from evenfeed.accelerate.private import active_step
from evenfeed.errors import warn
from evenfeed.plan.step import Step

_COLUMNS = (list, np.ndarray, torch.Tensor)


def gather_for_metrics(
    accelerator: Accelerator, input_data: Any, use_gather_object: bool = False
) -> Any:
    step = active_step(accelerator)
    if step is not None:
        step._style.watch.seen = True
        if use_gather_object or not _is_all_tensors(input_data):
            return _gather_objects(step, input_data)
    if step is None or _all_rows_count(accelerator, step):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    return recursively_apply(partial(_gather_tensor, accelerator, step), input_data)


def _all_rows_count(accelerator: Accelerator, step: Step) -> bool:
    """The same answer on every rank, since it decides which collectives follow."""
    split = step._plan.split
    is_full = step.global_size == step._plan.full_rows * split.blocks
    return is_full and not step._style.skips and split.world_size == accelerator.num_processes


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_objects(step: Step, data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _gather_objects(step, column) for key, column in data.items()}
    if isinstance(data, tuple) and all(isinstance(column, _COLUMNS) for column in data):
        return tuple(_gather_objects(step, column) for column in data)
    if isinstance(data, (*_COLUMNS, tuple)):
        data = data[: _rows_to_keep(step, len(data))]
    by_rank = gather_object([(step._plan.split.rank, data)])
    parts = [by_rank[i][1] for i in _senders(step, [rank for rank, _ in by_rank])]
    return parts[0] if len(by_rank) == 1 else [item for part in parts for item in part]


def _gather_tensor(accelerator: Accelerator, step: Step, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0 and accelerator.num_processes == 1 and step._rows[1]:
        return tensor
    tensor = tensor if tensor.ndim else tensor[None]
    mine = [step._plan.split.rank, len(tensor), _rows_to_keep(step, len(tensor))]
    table = accelerator.gather(torch.tensor([mine], device=accelerator.device))
    ranks, lengths, kept = table.T.tolist()
    padding = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
    gathered = accelerator.gather(torch.cat([tensor, padding]))
    parts = gathered.unflatten(0, (len(ranks), max(lengths)))
    return torch.cat([parts[i, : kept[i]] for i in _senders(step, ranks)])


def _rows_to_keep(step: Step, length: int) -> int:
    rows, real = step._rows
    # A loss is often repeated to the full batch size, to weigh it by rows.
    if real == 0 or length in (rows, step._plan.full_rows):
        return real
    if real < rows and length != 1:
        warn(
            f"gather_for_metrics got {length} values for a batch of {rows} rows, so it cannot tell "
            "which come from filler. Gather one value a row, or select by step.mask first."
        )
    return length


def _senders(step: Step, ranks: list[int]) -> list[int]:
    """One process for each data-parallel rank: model-parallel peers hold the same rows."""
    if not step._style.peers_share_batches:
        return list(range(len(ranks)))
    first = {rank: process for process, rank in reversed(list(enumerate(ranks)))}
    return [first[rank] for rank in sorted(first)]
