"""Several sources, drawn in given proportions."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from evenfeed.engine.progress import Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.reader import Reader, is_sample_list
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.wrappers import Combination
from evenfeed.plan.blocks import sharding_for
from evenfeed.plan.mixture import MixOrder, Part
from evenfeed.plan.mixture_state import Name
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.sources.base import LayoutRequest, Source, as_source, is_endless
from evenfeed.sources.presplit import Presplit
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of

# Weights are rounded to this many digits, so that 8 and 2 mix exactly as 0.8 and 0.2 do.
_DIGITS = 12


class Mix(Source, Combination):
    """Draws from each source in turn, so that every stretch of training has the given shares.

    Each source goes through its own epochs, and carries on from one epoch of the mixture to the
    next. At a resume, the weights may differ and sources may come and go: no sample is repeated or
    skipped. Ids number the sources end to end.

    Args:
        sources: Datasets by name. A list names them 0, 1 and so on.
        weights: Each source's share of the samples, by name or in the same order. They need not
            sum to 1. Or a list of `(first_sample, weights)` stages, which begins at sample 0.
        num_samples: The samples in an epoch of the mixture, over all ranks.

    Examples:
        >>> import evenfeed
        >>> mix = evenfeed.Mix({"web": ["w"] * 9, "code": ["c"] * 9}, [3, 1], num_samples=8)
        >>> [sorted(batch) for batch in evenfeed.Loader(mix, batch_size=4)]
        [['c', 'w', 'w', 'w'], ['c', 'w', 'w', 'w']]
    """

    wrapping_advice = "Put the Mix outermost, and wrap its sources instead."

    def __init__(
        self, sources: Mapping[Any, Any] | Sequence[Any], weights: Any, num_samples: int
    ) -> None:
        self.sources = _check_sources(sources)
        self._is_listed = not isinstance(sources, Mapping)
        self.datasets = list(self.sources.values())
        self.num_samples = checks.integer("num_samples", num_samples, 1)
        self._schedule = _check_schedule(weights, list(self.sources))
        self._lengths = self._current_lengths()
        self._first_ids = starts_of(np.array(self._lengths, np.int64))

    def __len__(self) -> int:
        return self.num_samples

    def __repr__(self) -> str:
        return f"<Mix: {self.num_samples:,} samples an epoch from {list(self.sources)}>"

    def source_of(self, ids: Any) -> Any:
        """The name of one id's source, or a list of names for a sequence, array or tensor."""
        array = np.array(ids.tolist() if hasattr(ids, "tolist") else ids, np.int64)
        total = sum(self._lengths)
        if array.size and not 0 <= array.min() <= array.max() < total:
            raise ConfigError(f"This mixture's ids are from 0 to {total - 1}. Pass a step's ids.")
        names = np.array(list(self.sources), object)[segment_of(self._first_ids, array)]
        return names.tolist() if array.ndim else names

    def locate(self, id: int) -> tuple[Name, int]:
        """The name of an id's source, and its id there."""
        name = self.source_of(id)
        return name, int(id) - int(self._first_ids[list(self.sources).index(name)])

    def epochs(self) -> dict[Name, float | None]:
        """How often an epoch of the mixture goes through each source, by the weights as given.

        Only reading can tell that of a `Scan`, which has None here. `loader.stats().scanned` has
        how far it has come.
        """
        bounds = [min(start, len(self)) for start, _ in self._schedule] + [len(self)]
        epochs: dict[Name, float | None] = {}
        for name, dataset in self.sources.items():
            stages = zip(np.diff(bounds).tolist(), self._stage_shares[name], strict=True)
            drawn = sum(length * share for length, share in stages)
            source = as_source(dataset)
            epochs[name] = None if source.is_endless else drawn / len(source)
        return epochs

    @cached_property
    def _stage_shares(self) -> dict[Name, list[float]]:
        """Each source's share in each stage."""
        stages = [(weights, sum(weights.values())) for _, weights in self._schedule]
        return {name: [float(w[name] / total) for w, total in stages] for name in self.sources}

    def data_length(self) -> int:
        return sum(self._current_lengths())

    def column(self, name: str) -> Array:
        return np.concatenate([as_source(dataset).column(name) for dataset in self.datasets])

    def layout(self, request: LayoutRequest) -> Layout:
        if self._current_lengths() != self._lengths:
            raise ConfigError(
                "A source of this Mix has changed its length, which would repeat and skip its "
                "samples. Build a new Mix with a new name for that source, and load the state."
            )
        first_ids = dict(zip(self.sources, self._first_ids.tolist(), strict=True))
        # Sorted names make the mixture independent of the order in which its sources are listed.
        names = sorted(self.sources, key=str)
        layouts = [self.layout_of(name, request) for name in names]
        parts = tuple(
            Part(name, layout.order, layout.samples, first_ids[name], layout.contents)
            for name, layout in zip(names, layouts, strict=True)
        )
        schedule = tuple(
            (start, tuple(_rounded(self._stage_shares[name][stage]) for name in names))
            for stage, (start, _) in enumerate(self._schedule)
        )
        order = MixOrder(
            len(self),
            request.seed,
            request.shuffle,
            parts,
            schedule,
            request.history,
            self._is_listed,
            (request.settled or {}).get("sources", {}),
        )

        tokens_of = _counter(parts, [layout.tokens_of for layout in layouts])
        labels_of = _counter(parts, [layout.labels_of for layout in layouts])
        lookahead = min((layout.lookahead for layout in layouts if layout.lookahead), default=0)
        sharding = sharding_for(order)
        return Layout(order, sharding, len(self), tokens_of, lookahead, labels_of=labels_of)

    def open(self, order: MixOrder, backend: Backend) -> Reader:
        readers = [
            as_source(self.sources[part.name]).open(part.order, backend) for part in order.parts
        ]
        return _MixReader(self, order.parts, readers, backend)

    def layout_of(self, name: Name, request: LayoutRequest) -> Layout:
        # A source that the state does not know yet is free to choose.
        settled = (request.settled or {}).get("sources", {}).get(str(name))
        seed = (settled or {}).get("seed", derive_key(request.seed, Label.MIX_SOURCE, name))
        history = request.history.inner.get(name) if request.history else None
        # Any rank may get any sample, so each source is laid out as for one rank.
        alone = request._replace(split=Split(), step_sizes=(1,), drops_last=False)
        share = request.share * max(self._stage_shares[name])
        alone = alone._replace(seed=seed, history=history, share=share, settled=settled)
        return as_source(self.sources[name]).layout(alone)

    def _current_lengths(self) -> list[int]:
        return [as_source(dataset).data_length() for dataset in self.datasets]


class _MixReader(Reader):
    """Gives each source its rows of a batch."""

    def __init__(
        self, mix: Mix, parts: tuple[Part, ...], readers: list[Reader], backend: Backend
    ) -> None:
        # The base class needs something that can be indexed, which a mixture cannot.
        super().__init__(range(0), backend)
        self.dataset = mix
        self._parts = parts
        self._readers = [
            reader.through(partial(np.add, -part.first_id))
            for part, reader in zip(parts, readers, strict=True)
        ]
        self._draws = np.zeros(0, np.int64)
        self.shelves = tuple(shelf for reader in readers for shelf in reader.shelves)

    def for_rows(self, epochs: Ids | int, draws: Ids) -> Reader:
        return self._with(_draws=draws)

    def through(self, renumber: Any) -> Reader:
        readers = [reader.through(renumber) for reader in self._readers]
        return super().through(renumber)._with(_readers=readers)  # noqa: SLF001

    def origins_of(self, ids: Ids) -> dict[int, list[tuple[str, int]]]:
        found: dict[int, list[tuple[str, int]]] = {}
        for number, rows in _rows_by_part(self._parts, self._indices(ids)):
            found |= self._readers[number].with_trail(self.trail).origins_of(ids[rows])
        return {id: found[id] for id in ids.tolist() if id in found}

    def read_ahead(self, ids: Ids) -> None:
        for number, rows in _rows_by_part(self._parts, self._indices(ids)):
            self._readers[number].read_ahead(ids[rows])

    def sources_of(self, ids: Ids) -> list[Any]:
        return list(self.dataset.source_of(self._indices(ids)))

    def read(
        self,
        ids: Ids,
        progress: Progress,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        samples: list[Any] = [None] * len(ids)
        for number, rows in _rows_by_part(self._parts, self._indices(ids)):
            part = self._parts[number]
            reader = self._readers[number].for_rows(*part.own_epochs_and_draws(self._draws[rows]))
            if part.order.has_scans:
                reader = reader.with_trail(self.trail)
            places = rows.tolist()
            own = reader.read(ids[rows], progress, reseed and partial(_reseed_row, reseed, places))
            if not is_sample_list(own, len(places)):
                raise SampleError(
                    f"The __getitems__ of the source {part.name!r} does not return a list with a "
                    "sample for each id, so its samples cannot be mixed. Return one.",
                    tuple(ids[rows].tolist()),
                )
            for place, sample in zip(places, own, strict=True):
                samples[place] = sample
        return samples


def _reseed_row(reseed: Reseed, places: list[int], row: int) -> None:
    reseed(places[row])


def _rows_by_part(parts: tuple[Part, ...], ids: Ids) -> Iterator[tuple[int, Ids]]:
    """The number of each part that has some of these ids, and its rows."""
    first_ids = np.array([part.first_id for part in parts])
    ascending = np.argsort(first_ids)
    numbers = ascending[segment_of(first_ids[ascending], ids)]
    for number in np.flatnonzero(np.bincount(numbers)).tolist():
        yield number, np.flatnonzero(numbers == number)


def _counter(parts: tuple[Part, ...], counters: list[Any]) -> Any:
    """A mixture can count something only if each of its sources can."""
    return partial(_count, parts, counters) if all(counters) else None


def _count(parts: tuple[Part, ...], counters: list[Any], ids: Ids) -> Ids:
    tokens = np.empty_like(ids)
    for number, rows in _rows_by_part(parts, ids):
        tokens[rows] = counters[number](ids[rows] - parts[number].first_id)
    return tokens


def _rounded(share: float) -> float:
    return float(f"{share:.{_DIGITS}g}")


# Checking the arguments


def _check_sources(sources: Any) -> dict[Name, Any]:
    if isinstance(sources, list | tuple):
        sources = dict(enumerate(sources))
    if not isinstance(sources, Mapping) or not sources:
        raise ConfigError(
            'sources must name one or more datasets, as in {"web": web, "code": code}, not '
            f"{sources!r:.100}."
        )
    for name, dataset in sources.items():
        if type(name) not in (str, int):
            raise ConfigError(f"A source's name must be a string or an integer, not {name!r}.")
        if isinstance(dataset, Presplit):
            raise ConfigError(
                f"The source {name!r} is one rank's share, and in a Mix any rank may get any "
                "sample. Give every rank the whole dataset."
            )
        if not (is_endless(dataset) or len(as_source(dataset))):
            raise ConfigError(f"The source {name!r} is empty. Check its path, or leave it out.")
    return dict(sources)


def _check_schedule(weights: Any, names: list[Name]) -> list[tuple[int, dict[Name, Fraction]]]:
    is_list = isinstance(weights, list | tuple) and len(weights) > 0
    if not (is_list and all(isinstance(stage, list | tuple) for stage in weights)):
        return [(0, _check_weights(weights, names))]
    if any(len(stage) != 2 for stage in weights):
        raise ConfigError(f"Each stage must be (first_sample, weights), not {weights!r:.200}.")
    starts = [checks.integer("A stage's first_sample", start, 0) for start, _ in weights]
    if starts[0] != 0 or starts != sorted(set(starts)):
        raise ConfigError(f"The stages begin at {starts}. Begin the first at 0, and then ascend.")
    stages = zip(starts, weights, strict=True)
    return [(start, _check_weights(stage[1], names)) for start, stage in stages]


def _check_weights(weights: Any, names: list[Name]) -> dict[Name, Fraction]:
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    if isinstance(given, list | tuple) and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping) or given.keys() != set(names):
        raise ConfigError(
            f"weights must have one number for each of {names}, not {weights!r:.200}. Give a "
            "source the weight 0 to pause it."
        )
    values = given.values()
    are_valid = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in values)
    if not (are_valid and any(values)):
        raise ConfigError(f"weights must be finite, at least 0 and not all 0, not {given!r:.200}.")
    return {name: Fraction(float(weight)) for name, weight in given.items()}
