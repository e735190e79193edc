"""Checks a stream's options, and finds readers that differ, replays that do, and uneven shares."""

from collections.abc import Iterable
from typing import NamedTuple

from evenfeed.config import Config
from evenfeed.distributed.group import Group
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError, EvenfeedError, StateError, WarnOnce, WorkerError
from evenfeed.plan.seeds import derive_key
from evenfeed.streams.fetcher import Report
from evenfeed.streams.opener import Alike
from evenfeed.streams.traces import Reading

_EFFECT = "Each keeps only a part of what it reads, so samples would be lost and repeated."
_GO_ON = "To give up the rest of this epoch, call loader.set_epoch(loader.epoch + 1)."
_IF_ONLY_AUGMENTED = "If only its augmentation differs, pass compare=False to Stream."


def refuse_what_needs_a_plan(config: Config) -> None:
    if config.num_workers == "auto":
        raise ConfigError(
            'The batches of a Stream depend on its workers, so it takes no num_workers="auto". '
            "Give a number."
        )
    if config.batching is not None:
        raise ConfigError(
            "A Stream does not know its samples ahead, so its steps cannot vary in size. Use "
            "global_batch_size, or a dataset that can be read by id."
        )
    config.refuse_balance("a Stream does not know its samples ahead")
    config.refuse_repeats("a Stream does not know its samples ahead")
    config.refuse_replacing("a Stream has no samples by id", "use a file source such as Tar")


class _Summary(NamedTuple):
    """What one rank tells the others. `place` and `checksum` are those of all its workers."""

    shards: int
    shuffles: int
    place: int
    checksum: int
    workers_differ: int


class StreamCheck:
    """Knows what each of a rank's workers has read in one epoch."""

    def __init__(self, alike: Alike, warn_once: WarnOnce) -> None:
        self.alike = alike
        self._first_samples: dict[int, int] = {}
        self._readings: dict[int, Reading] = {}
        self._short_updates = 0
        self._warn_once = warn_once

    def begin_reading(self) -> None:
        self._readings = {}

    def note(self, worker: int, report: Report) -> EvenfeedError | None:
        """Returns the error if the worker has begun again, and found other samples."""
        first = report.first_sample
        if first and self._first_samples.setdefault(worker, first) != first:
            return WorkerError(
                f"Worker {worker} found other samples when it read the stream again, after a "
                "failure or another loader's turn, so some would be lost and others repeated. Make "
                "the stream's order depend on its epoch alone, or give it state_dict and "
                f"load_state_dict. {_GO_ON}"
            )
        if report.replay_differs:
            return StateError(
                "When the stream was read again up to its saved place, it gave other samples than "
                "before, so the rest of this epoch would lose some and repeat others. Keep its "
                "data as it is. If it shuffles itself, give it a seed and the same epoch as then. "
                f"{_GO_ON} {_IF_ONLY_AUGMENTED} For an IterableDataset that is in no Stream, pass "
                "evenfeed.Stream.unsplit(dataset, compare=False) and distributed=False."
            )
        if report.reading is not None:
            self._readings[worker] = report.reading
        return None

    def exchange(self, group: Group, ranks: Ranks, counts: list[int]) -> list[tuple[int, ...]]:
        """Each of the counts, for every rank. With them, the ranks compare what they have read."""
        if ranks.world_size == 1 and not self._readings:
            return [(count,) for count in counts]
        table = [[*counts, *self._summary()]]
        if ranks.world_size > 1:
            try:
                table = group.gather(ranks, table[0])
            except RuntimeError as error:
                raise WorkerError(
                    f"Rank {ranks.rank} lost the other ranks of a Stream: {error}. Either one has "
                    "failed, or it is not iterating: every rank must take every batch."
                ) from error
        self._compare([_Summary(*row[len(counts) :]) for row in table])
        return list(zip(*table, strict=True))[: len(counts)]

    def _summary(self) -> _Summary:
        workers_differ = self.alike.workers and _differ(self._readings.values())
        readings = sorted(self._readings.items()) if self.alike.ranks else []
        places = ascii([(worker, each.place) for worker, each in readings])
        checksums = ascii([each.checksum for _, each in readings])
        # The counts are exchanged as signed integers.
        keys = (self.alike.shards, self.alike.shuffles, derive_key(places), derive_key(checksums))
        shards, shuffles, place, checksum = (key >> 1 for key in keys)
        return _Summary(shards, shuffles, place, checksum, workers_differ)

    def _compare(self, summaries: list[_Summary]) -> None:
        """Every rank has all summaries, so all raise together."""
        if len({each.shuffles for each in summaries}) > 1:
            raise ConfigError(
                f"The ranks disagree on the seed of the dataset's own .shuffle(). {_EFFECT} Pass "
                "the same seed to it on every rank."
            )
        if len({each.shards for each in summaries}) > 1:
            raise ConfigError(
                f"The ranks' streams have other shards, or other seeds. {_EFFECT} Give all the "
                "same list of shards in the same order, and pass a seed to interleave_datasets. "
                "If each rank has been given its own share, as by .shard(), pass presplit=True."
            )
        if any(each.workers_differ for each in summaries):
            raise ConfigError(
                f"The workers read different samples from the stream. {_EFFECT} If it shuffles "
                "itself, seed that, or use the loader's shuffle=True. If it splits itself among "
                f"workers, pass splits_workers=True. {_IF_ONLY_AUGMENTED}"
            )
        if _differ(Reading(each.place, each.checksum) for each in summaries):
            raise ConfigError(
                f"The ranks read different samples from the stream. {_EFFECT} If it shuffles "
                "itself, seed that alike everywhere, or use the loader's shuffle=True. If it "
                f"splits itself by rank, pass presplit=True. {_IF_ONLY_AUGMENTED}"
            )

    def note_short_update(self, workers: int) -> None:
        """For one that is not the epoch's last. Each worker's last batch may well be short."""
        self._short_updates += 1
        if self._short_updates > workers:
            self._warn_once(
                "Some readers of the stream have run out before the others, so updates are below "
                "the global batch size until the epoch ends. No sample is lost. To keep updates "
                "full, use more shards of equal size, or read the files with evenfeed.Parquet, "
                "JsonLines or Tar."
            )

    def note_dropped_updates(self) -> None:
        self._warn_once(
            "The last batch is dropped, so the epoch ends when the first rank runs out, and this "
            "one has several updates left, which are lost. Keep the last batch, or give the ranks "
            "equal shares."
        )


def _differ(readings: Iterable[Reading]) -> bool:
    """Whether two readers that have come equally far have read different samples."""
    checksums: dict[int, int] = {}
    return any(checksums.setdefault(place, checksum) != checksum for place, checksum in readings)
