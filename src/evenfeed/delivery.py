"""The last stage of a batch: its way to the device, and the `device_transform` there."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

from evenfeed.engine.progress import Stage
from evenfeed.engine.transfer import Transfer
from evenfeed.feed import Feed
from evenfeed.plan.plan import BatchRecord


@dataclass(slots=True)
class Started:
    """A batch on its way. If its transform has been started too, that was given `record`."""

    batch: Any
    record: BatchRecord | None

    def fits(self, record: BatchRecord) -> bool:
        """Whether the transform was told the truth. Only these two facts are ever guessed."""
        told = self.record or record
        return told.global_size == record.global_size and told.is_last == record.is_last


class Delivery:
    """A run starts the next batch here while the caller works, and finishes it when it is due.

    A run that starts a batch early must be able to start it again. It does so if the start has
    failed, so that the error comes with its own batch, or if the start no longer `fits`.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._transform = feed.config.device_transform
        transfer = feed.config.backend.open_transfer()
        self.moves_batches = transfer is not None
        self.transfer = transfer or Transfer()

    def start(self, batch: Any, record: BatchRecord) -> Started:
        if not self.moves_batches:
            return Started(batch, None)
        began = perf_counter()
        transform = self._transform
        if transform is not None and self.transfer.can_transform(batch):
            step = self._feed.step(record)
            moving = self.transfer.start_transformed(batch, lambda moved: transform(moved, step))
            started = Started(moving, record)
        else:
            started = Started(self.transfer.start(batch), None)
        self._count_time(began)
        return started

    def finish(self, started: Started, record: BatchRecord) -> Any:
        batch = started.batch
        if self.moves_batches:
            began = perf_counter()
            batch = self.transfer.finish(batch)
            self._count_time(began)
        if self._transform is not None and started.record is None:
            return self._transform(batch, self._feed.step(record))
        return batch

    def _count_time(self, began: float) -> None:
        self._feed.ledger.meter.costs.seconds[Stage.TRANSFERRING] += perf_counter() - began
