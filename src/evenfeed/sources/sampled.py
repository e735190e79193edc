"""A dataset whose order comes from a sampler that evenfeed does not know, and its epochs."""

import numbers
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

from evenfeed.distributed.ranks import Ranks


class EpochCalls:
    """Takes the place of one sampler's `set_epoch`, and notes the calls."""

    def __init__(self, sampler: Any) -> None:
        self._method = vars(sampler).get("set_epoch")
        self._sampler = sampler
        self.count = 0
        self.epoch = _as_epoch(getattr(sampler, "epoch", 0)) or 0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._method is None:
            result = type(self._sampler).set_epoch(self._sampler, *arguments, **options)
        else:
            result = self._method(*arguments, **options)
        epoch = _as_epoch(next(iter((*arguments, *options.values())), None))
        if epoch is not None:
            self.count += 1
            self.epoch = epoch
        return result


class SamplerEpochs:
    """Keeps a loader and the samplers that have a `set_epoch` in the same epoch.

    The script moves the loader by calling theirs, and the loader calls the outermost one's when
    it has gone on to another epoch by itself.
    """

    def __init__(self, samplers: Iterable[Any]) -> None:
        self._calls = [_calls_of(sampler) for sampler in samplers if _has_set_epoch(sampler)]
        self._seen = self._counts()
        self.epoch = max((calls.epoch for calls in self._calls), default=0)
        self._is_new = self.epoch > 0

    def take(self) -> int | None:
        """The epoch that the script has set since the last call, if it has."""
        is_new = self._look()
        self._is_new = False
        return self.epoch if is_new else None

    def current(self) -> int:
        self._look()
        return self.epoch

    def set(self, epoch: int) -> None:
        if self._calls and epoch != self.current():
            self._calls[0](epoch)
            self._seen = self._counts()
            self.epoch = epoch

    def _look(self) -> bool:
        counts = self._counts()
        if counts != self._seen:
            changed = zip(self._calls, counts, self._seen, strict=True)
            self.epoch = next(calls.epoch for calls, now, seen in changed if now != seen)
            self._seen = counts
            self._is_new = True
        return self._is_new

    def _counts(self) -> list[int]:
        return [calls.count for calls in self._calls]


@dataclass(frozen=True, eq=False)
class Sampled:
    """`sampler` yields **items**: keys of `dataset`, or lists of them if it `yields_batches`."""

    dataset: Any
    sampler: Iterable[Any]
    yields_batches: bool
    epochs: SamplerEpochs
    # One pass runs through many epochs of an inner sampler, which only the script sets.
    spans_epochs: bool
    # If the sampler yields only one rank's share, this is that rank.
    own_ranks: Ranks | None
    # Whether ranks with shorter shares get filler.
    evens_ranks: bool
    # These seed the global generators while the sampler runs. None means the loader's seed.
    seeds: dict[str, int] | None

    @property
    def name(self) -> str:
        kind = "batch sampler" if self.yields_batches else "sampler"
        return f"{kind} of {self.own_ranks.world_size} ranks" if self.own_ranks else kind

    def length(self) -> int | None:
        """What the sampler says that it has. An endless one says nothing, or fails to."""
        try:
            return len(self.sampler) if isinstance(self.sampler, Sized) else None
        except (TypeError, OverflowError, NotImplementedError):
            return None


def _has_set_epoch(sampler: Any) -> bool:
    return callable(getattr(sampler, "set_epoch", None)) and hasattr(sampler, "__dict__")


def _calls_of(sampler: Any) -> EpochCalls:
    if not isinstance(sampler.set_epoch, EpochCalls):
        sampler.set_epoch = EpochCalls(sampler)
    calls: EpochCalls = sampler.set_epoch
    return calls


def _as_epoch(value: Any) -> int | None:
    is_epoch = isinstance(value, numbers.Integral) and int(value) >= 0
    return int(value) if is_epoch else None
