"""A dataset whose order comes from a sampler that evenfeed does not know, and its epochs."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from evenfeed.distributed.ranks import Ranks
from evenfeed.fetch.wrappers import takes_an_epoch


class EpochCalls:
    """Takes the place of one sampler's `set_epoch`, and counts the times that its epoch is set."""

    def __init__(self, sampler: Any) -> None:
        self.takes_epoch_alone = takes_an_epoch(sampler.set_epoch)
        self._method = vars(sampler).get("set_epoch")
        self._sampler = sampler
        self.count = 0
        self._attribute = self._read_attribute()
        self.epoch = self._attribute or 0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._method is None:
            result = type(self._sampler).set_epoch(self._sampler, *arguments, **options)
        else:
            result = self._method(*arguments, **options)
        self.ignore_assignment()
        self._note(_as_epoch(next(iter((*arguments, *options.values())), None)))
        return result

    def note_assignment(self) -> None:
        """A script may write `sampler.epoch = 3` in place of a call."""
        attribute = self._read_attribute()
        if attribute != self._attribute:
            self._attribute = attribute
            self._note(attribute)

    def ignore_assignment(self) -> None:
        self._attribute = self._read_attribute()

    def _read_attribute(self) -> int | None:
        return _as_epoch(getattr(self._sampler, "epoch", None))

    def _note(self, epoch: int | None) -> None:
        if epoch is not None:
            self.count += 1
            self.epoch = epoch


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
        if self._calls and self._calls[0].takes_epoch_alone and epoch != self.current():
            self._calls[0](epoch)
            self._seen = self._counts()
            self.epoch = epoch

    @contextlib.contextmanager
    def while_sampler_runs(self) -> Iterator[None]:
        """A sampler that counts its own epochs does not move the loader by that."""
        self._look()
        try:
            yield
        finally:
            for calls in self._calls:
                calls.ignore_assignment()

    def _look(self) -> bool:
        for calls in self._calls:
            calls.note_assignment()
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
    # If it has no length, this is the sampler inside it that has one and names the rank.
    inner_share: Sized | None = None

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

    def state(self) -> Any:
        sampler: Any = self.sampler
        state = sampler.state_dict()
        # A state that is a copy of the sampler's attributes has evenfeed's among them.
        if isinstance(state, dict) and isinstance(state.get("set_epoch"), EpochCalls):
            return {name: value for name, value in state.items() if name != "set_epoch"}
        return state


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
