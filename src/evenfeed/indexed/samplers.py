"""A dataset in the order of a sampler that evenfeed does not know, and a sampler's epochs."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evenfeed.distributed.ranks import Ranks
from evenfeed.fetch.reader import length_of
from evenfeed.fetch.snapshots import Snapshot, epoch_attribute, snapshot
from evenfeed.fetch.wrappers import takes_an_epoch


class SamplerEpochs:
    """Keeps a loader and the samplers that have a `set_epoch` in one epoch.

    The loader calls the outermost sampler's as soon as it comes to another epoch. So any later call
    by the script wins, and if that shows in a sampler's `epoch`, the loader follows it.
    """

    def __init__(
        self, samplers: Iterable[Any], *, may_call: bool = True, moves_loader: bool = True
    ) -> None:
        self.moves_loader = moves_loader
        self._samplers = [each for each in samplers if callable(getattr(each, "set_epoch", None))]
        self._may_call = may_call and any(takes_an_epoch(s.set_epoch) for s in self._samplers[:1])
        self._shown = self._read()
        # This is the epoch that the sampler is in, as far as the loader knows.
        self.epoch = max(filter(None, self._shown), default=0)
        # This is the epoch that the script has set last, and how often it has set one.
        self.scripts_epoch = self.epoch
        self._changes = int(self.epoch > 0)
        # The script calls the sampler's own method, so a call with the same epoch goes unseen.
        self.is_set_by_script = not may_call and any(each is not None for each in self._shown)
        self._as_left = self._snapshot()

    def count_changes(self) -> int:
        shown = self._read()
        if shown != self._shown:
            pairs = zip(shown, self._shown, strict=True)
            self.note_change(next(now or 0 for now, before in pairs if now != before))
            self.is_set_by_script = True
        return self._changes

    def note_change(self, epoch: int) -> None:
        self._shown = self._read()
        self._changes += 1
        self.epoch = self.scripts_epoch = epoch

    def tell(self, epoch: int, *, unless_edited: bool = False) -> None:
        """With `unless_edited`, the script may have called a sampler that shows no epoch."""
        self.count_changes()
        if self._may_call and epoch != self.epoch:
            if not (unless_edited and self.was_edited()):
                with self.while_sampler_runs():
                    self._samplers[0].set_epoch(epoch)
            self.epoch = epoch

    @contextlib.contextmanager
    def while_sampler_runs(self) -> Iterator[None]:
        """A sampler that counts its own epochs does not move the loader by that."""
        self.count_changes()
        try:
            yield
        finally:
            self._shown = self._read()
            self._as_left = self._snapshot()

    def was_edited(self) -> bool:
        """Whether a sampler that shows no epoch has changed since the loader last used it."""
        return self._snapshot() != self._as_left

    def _read(self) -> list[int | None]:
        return [epoch_attribute(sampler) for sampler in self._samplers]

    def _snapshot(self) -> list[Snapshot]:
        if any(epoch is not None for epoch in self._shown):
            return []
        return [snapshot(sampler) for sampler in self._samplers]


def refuses_state(error: RuntimeError) -> bool:
    """Whether an error from `state_dict` says that there is none, and not that something is wrong.

    Lhotse has no class for that, and raises a plain `RuntimeError` unless its data is indexed.
    """
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    is_lhotses = raiser.f_globals.get("__name__", "").startswith("lhotse.")
    return isinstance(error, NotImplementedError) or (is_lhotses and type(error) is RuntimeError)


class Iteration(NamedTuple):
    """One that a sampler has had. `drawn` counts its items, or is `ALL` if it came to its end."""

    epoch: int
    drawn: int


ALL = -1


@dataclass(frozen=True, eq=False)
class Sampled:
    """`sampler` yields **items**: keys of `dataset`, or lists of them if it `yields_batches`."""

    dataset: Any
    sampler: Any
    yields_batches: bool
    epochs: SamplerEpochs
    # One pass runs through many epochs of an inner sampler, which only the script sets.
    spans_epochs: bool
    # If the sampler yields only one rank's share, this is that rank.
    own_ranks: Ranks | None
    # Its shares may differ in length, although its class knows how to pad them.
    is_uneven_on_purpose: bool
    # These seed the global generators while the sampler runs. None means the loader's seed.
    seeds: dict[str, int] | None
    # If it has no length, this is the sampler inside it that has one and names the rank.
    inner_share: Sized | None = None
    # A sampler may carry a generator from one iteration into the next, so a state lists them.
    history: list[Iteration] = field(default_factory=list)

    @property
    def name(self) -> str:
        kind = "batch sampler" if self.yields_batches else "sampler"
        return f"{kind} of {self.own_ranks.world_size} ranks" if self.own_ranks else kind

    def length(self) -> int | None:
        """Return what the sampler says that it has. An endless one says nothing, or fails to."""
        return length_of(self.sampler)
