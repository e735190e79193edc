"""`gather_for_metrics` that leaves out exactly the filler, wherever in an epoch it is."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from evenfeed.accelerate.private import active_progress
from evenfeed.accelerate.shard import EvenBatches
from evenfeed.config import Config
from evenfeed.errors import warn
from evenfeed.plan.balance import Balance
from evenfeed.plan.plan import BatchRecord, Plan
from evenfeed.step import record_of

_COLUMNS = (list, np.ndarray, torch.Tensor)


def gather_for_metrics(
    accelerator: Accelerator,
    input_data: Any,
    use_gather_object: bool = False,
    *,
    scalars_of_peers: bool = False,
) -> Any:
    """With `scalars_of_peers`, a scalar comes from every process, model-parallel peers included."""
    progress = active_progress(accelerator)
    if progress is not None and progress.step is not None:
        progress.handle.note_filler_handled()
        record = record_of(progress.step)
        full_rows = record.full_rows or progress.handle.current.feed.rows()
        if (batches := progress.even_batches) is not None:
            record = _with_rows_of(batches, record)
        gatherer = _Gatherer(accelerator, progress.handle.config, record, full_rows)
        if use_gather_object or not _is_all_tensors(input_data):
            return gatherer.objects(input_data)
        if not gatherer.all_rows_count():
            gather = partial(gatherer.tensor, scalars_of_peers=scalars_of_peers)
            return recursively_apply(gather, input_data)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _with_rows_of(batches: EvenBatches, record: BatchRecord) -> BatchRecord:
    """To the loader, each of these batches is one sample, whose id is the batch's number."""
    [number], _ = record.ids_and_draws()
    real = record.real * batches.real_rows(int(number))
    return record._replace(rows=batches.batch_size, real=real)


def may_be_uneven(config: Config, record: BatchRecord) -> bool:
    """Whether some batch of the step may have filler or fewer rows. All ranks answer alike."""
    return config.skips or record.global_size != record.full_rows * record.split.batches


def gather_uneven(accelerator: Accelerator, tensors: Any, *, is_filler: bool) -> Any:
    """`accelerator.gather` of any numbers of rows. A batch of filler sends none."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        return torch.cat(_gather_each(accelerator, rows[:0] if is_filler else rows, 0)[1])

    return recursively_apply(gather, tensors, error_on_other_type=True)


def _gather_each(
    accelerator: Accelerator, rows: torch.Tensor, label: int
) -> tuple[list[int], list[torch.Tensor]]:
    """Each process's `label` and `rows`."""
    # The instance's own method may have been replaced by `gather_uneven`.
    gather = partial(type(accelerator).gather, accelerator)
    table = gather(torch.tensor([[label, len(rows)]], device=accelerator.device))
    labels, lengths = table.T.tolist()
    longest = max(*lengths, 1)
    padding = rows.new_zeros(longest - len(rows), *rows.shape[1:])
    parts = gather(torch.cat([rows, padding])).split(longest)
    return labels, [part[:length] for part, length in zip(parts, lengths, strict=True)]


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


@dataclass
class _Gatherer:
    """Gathers values that belong to one batch."""

    accelerator: Accelerator
    config: Config
    record: BatchRecord
    full_rows: int

    def all_rows_count(self) -> bool:
        """The same answer on every rank, since it decides which collectives follow."""
        has_peers = self.record.split.world_size != self.accelerator.num_processes
        # A sample that is a batch by itself may have any number of rows.
        is_irregular = self.config.balance or self.config.unbatched
        return not (may_be_uneven(self.config, self.record) or has_peers or is_irregular)

    def objects(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {key: self.objects(column) for key, column in data.items()}
        if isinstance(data, tuple) and all(isinstance(column, _COLUMNS) for column in data):
            return tuple(self.objects(column) for column in data)
        if isinstance(data, (*_COLUMNS, tuple)):
            data = self._without_filler(data)
        ranks, sent = zip(*gather_object([(self.record.split.rank, data)]), strict=True)
        if len(sent) == 1:
            return sent[0]
        parts = [list(sent[process]) for process in self._senders(ranks)]
        items = [item for part in parts for item in part]
        order = self._order_of_step(list(map(len, parts)))
        return items if order is None else [items[row] for row in order]

    def tensor(self, tensor: torch.Tensor, *, scalars_of_peers: bool) -> torch.Tensor:
        is_scalar = tensor.ndim == 0
        if is_scalar and self.accelerator.num_processes == 1 and self.record.real:
            return tensor
        tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        own = self._without_filler(tensor)
        ranks, sent = _gather_each(self.accelerator, own, self.record.split.rank)
        if is_scalar and scalars_of_peers:
            return torch.cat(sent)
        parts = [sent[process] for process in self._senders(ranks)]
        order = self._order_of_step(list(map(len, parts)))
        return torch.cat(parts) if order is None else torch.cat(parts)[order]

    def _order_of_step(self, counts: list[int]) -> list[int] | None:
        """What undoes `balance`, if the ranks have sent one value for each row of a whole step."""
        record = self.record
        balance = self.config.balance
        if not isinstance(balance, Balance) or record.split.micro_batches > 1:
            return None
        if isinstance(record.bookmark, Plan):
            ids = record.bookmark.step_ids(record.epoch, record.batch_index)
        else:
            ids = record.bookmark.step_ids(record.batch_index)
        return balance.undo(ids, np.array(counts)).tolist() if sum(counts) == len(ids) else None

    def _without_filler(self, values: Any) -> Any:
        record = self.record
        if not record.gaps or len(values) != record.rows:
            return values[: self._rows_to_keep(len(values))]
        if isinstance(values, list | tuple):
            return list(itertools.compress(values, record.mask()))
        return values[record.mask()]

    def _rows_to_keep(self, length: int) -> int:
        record = self.record
        # A loss is often repeated to the full batch size, to weigh it by rows.
        if record.real == 0 or length in (record.rows, self.full_rows):
            return record.real
        if record.real < record.rows and length != 1:
            warn(
                f"gather_for_metrics got {length} values for a batch of {record.rows} rows, so it "
                "cannot tell which come from filler. Gather one value a row, or select by "
                "step.mask first."
            )
        return length

    def _senders(self, ranks: Sequence[int]) -> list[int]:
        """One process for each data-parallel rank: model-parallel peers hold the same rows."""
        if not self.config.peers_share_batches:
            return list(range(len(ranks)))
        return [ranks.index(rank) for rank in sorted(set(ranks))]
