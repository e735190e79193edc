"""Where a loader's time went, and what to do about it."""

from dataclasses import dataclass, field
from time import perf_counter

from evenfeed.engine.base import NOTICEABLE_WAIT
from evenfeed.engine.progress import Costs, Stage
from evenfeed.engine.resources import cores_of_rank

# It takes about this long to get any batch from a worker.
_HANDOVER_SECONDS = 0.0005
_HINTS = {
    "read": "speed up the dataset's code or storage, and convert images to floats on the device",
    "transform": "vectorise it as a batch_transform, or move it to the device",
    "collate": "return uint8 rather than float32, and arrays rather than lists",
    "transfer": "send smaller types, such as uint8, and arrays rather than Python objects",
}


@dataclass(frozen=True)
class Stats:
    """What `loader.stats()` returns; print it for a report. Times are in seconds, on this rank.

    The four stages are summed over all workers, and include batches that are made ahead.

    Attributes:
        batches: How many have been handed out.
        seconds: The time within passes, from their first batch on.
        waited: The part of that which the trainer spent in the loader.
        startup: The waits for the first batch of each pass, summed.
        read: The time in the dataset.
        transform: The time in `transform` and `batch_transform`.
        collate: The time that stacking the samples took.
        transfer: The time for a batch's way from its worker, and for starting its copy to a device.
        slowest: The longest times to read or to transform one sample, by id. Samples that are read
            in one call are not timed singly.
        skipped: The error of each sample that was skipped or replaced, by id, or by its file and
            row under a `Scan`.
        workers: How many workers there are.
        replaced_workers: How many have died or hung, and were replaced.
        persistent_workers: Whether the workers are kept between epochs.
        scanned: About how often each `Scan` has been gone through, by its name in a `Mix`, or else
            as `"scan"`. It is 0.25 after a quarter of the files' bytes.
        transform_advice: What `advice` says to do about `transform`, if the loader knows a remedy.

    Examples:
        >>> import evenfeed
        >>> loader = evenfeed.Loader(range(8), batch_size=2)
        >>> batches = list(loader)
        >>> loader.stats().batches
        4
    """

    batches: int
    seconds: float
    waited: float
    startup: float
    read: float
    transform: float
    collate: float
    transfer: float
    slowest: dict[int, float]
    skipped: dict[int | str, str]
    workers: int
    replaced_workers: int
    persistent_workers: bool = False
    scanned: dict[str, float] = field(default_factory=dict)
    transform_advice: str | None = None

    @property
    def wait_share(self) -> float:
        """`waited / seconds`."""
        return self.waited / self.seconds if self.seconds else 0.0

    @property
    def advice(self) -> str:
        """What to try next, in one sentence."""
        cores = cores_of_rank()
        stages = {name: getattr(self, name) for name in _HINTS}
        stage = max(stages, key=stages.__getitem__)
        slowest = list(self.slowest.values())
        if not self.seconds:
            return "Take more batches first: nothing has been measured."
        restarts_workers = self.workers and not self.persistent_workers
        if restarts_workers and self.startup > max(2 * self.waited, NOTICEABLE_WAIT * self.seconds):
            return (
                "Most of the wait is for workers to start: keep them with persistent_workers=True, "
                "which is dataloader_persistent_workers in Hugging Face's Trainer."
            )
        if self.wait_share < NOTICEABLE_WAIT:
            return "The loader keeps up with the trainer."
        if slowest and slowest[0] > 5 * slowest[-1] and sum(slowest) > sum(stages.values()) / 2:
            return (
                f"A few samples take most of the time: look at sample {next(iter(self.slowest))}."
            )
        if self.waited / self.batches < _HANDOVER_SECONDS:
            return "Batches come about as fast as they can: only larger ones would help."
        if stage == "transform" and self.transform_advice:
            return f"Most of the time goes to the transform stage: {self.transform_advice}."
        if not stages[stage] or (self.workers < cores and stage != "transfer"):
            return f"Try more workers: there are {self.workers}, and this rank has {cores} core(s)."
        return f"Most of the time goes to the {stage} stage: {_HINTS[stage]}."

    def __str__(self) -> str:
        each = (
            f"{name} {getattr(self, name) / max(self.batches, 1) * 1e3:,.2f}" for name in _HINTS
        )
        lines = [
            f"{self.batches:,} batches in {self.seconds:,.2f} s with {self.workers} worker(s), "
            f"after {self.startup:,.2f} s to start",
            f"The trainer waited {self.wait_share:.0%} of that time",
            f"Milliseconds a batch: {', '.join(each)}",
        ]
        if self.slowest:
            slowest = (f"{id} ({seconds * 1e3:,.2f} ms)" for id, seconds in self.slowest.items())
            lines.append(f"Slowest samples: {', '.join(slowest)}")
        if self.scanned:
            shares = (f"{name} {laps:.1%}" for name, laps in self.scanned.items())
            lines.append(f"Scanned: {', '.join(shares)}")
        if self.replaced_workers:
            lines.append(f"Workers replaced: {self.replaced_workers:,}")
        if self.skipped:
            lines.append(f"Skipped {len(self.skipped):,} sample(s):")
            lines.extend(f"  {error}" for error in list(self.skipped.values())[:5])
        return "\n".join([*lines, self.advice])


class Meter:
    """Gathers what `Stats` reports."""

    def __init__(self) -> None:
        self.costs = Costs()
        self.skipped: dict[int | str, str] = {}
        self._batches = 0
        self._seconds = 0.0
        self._waited = 0.0
        self._startup = 0.0
        self._returned = 0.0

    def note_batch(self, asked: float, *, first: bool) -> None:
        """A batch that was asked for at that time is handed out now."""
        now = perf_counter()
        if first:
            self._startup += now - asked
        else:
            self._waited += now - asked
            self._seconds += now - self._returned
        self._batches += 1
        self._returned = now

    def stats(self, *, persistent_workers: bool, scanned: dict[str, float]) -> Stats:
        costs = self.costs
        stages = Stage.READING, Stage.TRANSFORMING, Stage.COLLATING, Stage.TRANSFERRING
        read, transform, collate, transfer = (costs.seconds[stage] for stage in stages)
        return Stats(
            self._batches,
            self._seconds,
            self._waited,
            self._startup,
            read,
            transform,
            collate,
            transfer,
            dict(sorted(costs.slowest.items(), key=lambda item: -item[1])),
            dict(self.skipped),
            costs.workers,
            costs.replaced,
            persistent_workers,
            scanned,
        )
