"""Finds streams that lose samples: readers that differ, replays that differ, and uneven shares."""

from collections.abc import Sequence

from evenfeed.errors import ConfigError, WorkerError, warn
from evenfeed.fetch.stream_fetcher import Report
from evenfeed.fetch.stream_reader import Reading
from evenfeed.plan.seeds import derive_key
from evenfeed.sources.stream_opener import Alike

_EFFECT = "Each keeps only a part of what it reads, so samples would be lost and repeated."
_IF_ONLY_AUGMENTED = "If only its augmentation differs, pass compare=False to Stream."


class StreamCheck:
    """Knows what each of a rank's workers has read in the current epoch."""

    def __init__(self) -> None:
        self._first_samples: dict[int, int] = {}
        self._readings: dict[int, Reading] = {}
        self._replay_differs = False
        self._short_updates = 0
        self._warnings: set[str] = set()

    def begin_epoch(self) -> None:
        self._first_samples = {}
        self._short_updates = 0

    def begin_reading(self) -> None:
        self._readings = {}

    def note(self, worker: int, report: Report) -> WorkerError | None:
        """Returns the error if the worker has begun again, and found other samples."""
        first = report.first_sample
        if first and self._first_samples.setdefault(worker, first) != first:
            return WorkerError(
                f"After a failure, worker {worker} found other samples when it read the stream "
                "again, so some would be lost and others repeated. Make the stream's order depend "
                "on its epoch alone, or give it state_dict and load_state_dict. Go on with "
                "set_epoch."
            )
        if report.reading is not None:
            self._readings[worker] = report.reading
        self._replay_differs |= report.replay_differs
        return None

    def summary(self, alike: Alike) -> list[int]:
        """What the ranks exchange."""
        readings = sorted(self._readings.items()) if alike.ranks else []
        places = derive_key(ascii([(worker, each.place) for worker, each in readings]))
        checksums = derive_key(*(each.checksum for _, each in readings))
        distinct = set(self._readings.values())
        workers_differ = alike.workers and len(distinct) > len({r.place for r in distinct})
        # The counts are exchanged as signed integers.
        return [alike.shards >> 1, places >> 1, checksums >> 1, workers_differ]

    def compare(self, summaries: Sequence[Sequence[int]]) -> None:
        """Every rank has all summaries, so all raise together."""
        shards, places, checksums, workers_differ = zip(*summaries, strict=True)
        if len(set(shards)) > 1:
            raise ConfigError(
                f"The ranks' streams have other shards, or other seeds. {_EFFECT} Give all the "
                "same list of shards in the same order, and pass a seed to interleave_datasets. "
                "If each rank has been given its own share, as by .shard(), pass presplit=True."
            )
        if any(workers_differ):
            raise ConfigError(
                f"The workers read different samples from the stream. {_EFFECT} If it shuffles "
                "itself, seed that, or use the loader's shuffle=True. If it splits itself among "
                f"workers, pass splits_workers=True. {_IF_ONLY_AUGMENTED}"
            )
        if len(set(zip(places, checksums, strict=True))) > len(set(places)):
            raise ConfigError(
                f"The ranks read different samples from the stream. {_EFFECT} If it shuffles "
                "itself, seed that alike everywhere, or use the loader's shuffle=True. If it "
                f"splits itself by rank, pass presplit=True. {_IF_ONLY_AUGMENTED}"
            )
        if self._replay_differs:
            self._warn_once(
                "When the stream was read again up to its saved place, it gave other samples than "
                "before, so the rest of this epoch loses some and repeats others. Keep its data as "
                "it is, and seed its own shuffling or use the loader's shuffle=True."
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

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)
