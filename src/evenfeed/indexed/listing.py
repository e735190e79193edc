"""One iteration of a sampler: its keys, kept compactly and drawn as far as they are needed."""

import contextlib
import itertools
import pickle
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from evenfeed.errors import StateError
from evenfeed.fetch.fingerprints import describe_value, fingerprint
from evenfeed.fetch.seeding import PrivateGenerators
from evenfeed.fetch.snapshots import Snapshot, snapshot
from evenfeed.indexed.samplers import ALL, Iteration, Sampled, refuses_state
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.util.arrays import Array
from evenfeed.util.encoding import has_state

# This is True while a loader draws from a sampler.
is_listing = ContextVar("is_listing", default=False)

# A chunk of Python integers stays in the processor's cache until it is packed.
_CHUNK = 4096
_KEYS_IN_DIGEST = 1000
_ITEMS_TO_FORGET = 1 << 16
ITEMS_IN_DIGEST = 256
_ITERATORS_OF_LISTS = tuple(type(iter(each)) for each in ([0], (0,), range(1), np.zeros(1)))

# These are the sampler's own state and its iterator's. Each is None if it has none.
State = list[Any]


class Keys:
    """A list of keys. Integers take 8 bytes each, until a key of another type comes."""

    def __init__(self) -> None:
        self._values: array[int] | list[Any] = array("q")
        # A dataset that is given NumPy's integers may rely on their methods.
        self._type: type | None = None

    def __len__(self) -> int:
        return len(self._values)

    def extend(self, keys: list[Any]) -> None:
        if keys and isinstance(self._values, array):
            self._type = self._type or type(keys[0])
            if self._type in (int, np.int64) and type(keys[0]) is type(keys[-1]) is self._type:
                with contextlib.suppress(struct.error, TypeError):
                    self._values.frombytes(struct.Struct(f"{len(keys)}q").pack(*keys))
                    return
            self._values = list(map(self._type, self._values))
        self._values.extend(keys)

    def remove_first(self, count: int) -> None:
        del self._values[:count]

    def take(self, places: Array) -> Array:
        """An array of int64 if the keys are Python's integers, and else of objects."""
        if isinstance(self._values, list):
            keys = map(self._values.__getitem__, places.tolist())
            return np.fromiter(keys, object, len(places))
        numbers = np.frombuffer(self._values, np.int64)[places]
        return np.fromiter(numbers, object, len(places)) if self._type is np.int64 else numbers

    def digest(self, start: int, stop: int) -> int:
        if isinstance(self._values, array):
            with memoryview(self._values) as view:
                return zlib.crc32(view[start:stop])
        some = self._values[start : stop : max((stop - start) // _KEYS_IN_DIGEST, 1)]
        return derive_key(stop - start, *map(describe_value, some)) >> 32


class Listing:
    """Items are numbered from the start of the iteration, and `count` of them have been drawn.

    An error of the sampler's waits in `error` until the loader comes to that place.
    """

    def __init__(
        self, sampled: Sampled, epoch: int, seeds: Mapping[str, int], state: State | None = None
    ) -> None:
        """The sampler is given `state`, if there is one. It must have been told the epoch."""
        self.epoch = epoch
        self.seeds = seeds
        self.count = 0
        self.ended = False
        self.error: Exception | None = None
        # A batch has been handed out, so the next pass iterates the sampler anew, as in PyTorch.
        self.was_read = False
        # These are the items of each rank, if each has a sampler of its own and they are evened.
        self.lengths: list[int] | None = None
        # If one iteration spans epochs, these are the counts at which the script set each.
        self.epoch_changes: list[tuple[int, int]] = []
        self._sampled = sampled
        self._generators = PrivateGenerators(seeds, epoch, Label.SAMPLER, first_calls=2)
        self._keys = Keys()
        # Items before `first` are forgotten. A batch's keys lie between two of the bounds.
        self.first = 0
        self._bounds = array("q", [0])
        # These are the sampler's own states, by the count at which they were taken.
        self._states: dict[int, bytes] = {}

        # This is the listing's place in the sampler's history.
        self.number = len(sampled.history)
        sampled.history.append(Iteration(epoch, 0))
        # Some samplers find their length by iterating, and others know it only once begun.
        is_own_iterator = isinstance(sampled.sampler, Iterator)
        self.claimed_length = sampled.length() if is_own_iterator else None
        self._iterator: Any = self._run(lambda: _iterate(sampled.sampler, state))
        if not is_own_iterator:
            self.claimed_length = sampled.length()
        self.is_stateful = has_state(sampled.sampler) or has_state(self._iterator)
        self._keeps_place_in_sampler = is_own_iterator or has_state(sampled.sampler)
        # The sampler has made its list already, so drawing from that early changes nothing.
        self.is_made = type(self._iterator) in _ITERATORS_OF_LISTS and not self.is_stateful
        self._as_drawn: Snapshot | None = None
        try:
            # Some samplers have a state only once they have given an item.
            with contextlib.suppress(AttributeError):
                self.note_state()
        except RuntimeError as error:
            if not refuses_state(error):
                raise
            # Others refuse to give one, so a resume iterates them again.
            self.is_stateful = False

    def __getstate__(self) -> dict[str, Any]:
        """An iterator cannot be copied, so a copy that needs more items opens the sampler again."""
        return {**self.__dict__, "_iterator": None}

    @property
    def has_drawn(self) -> bool:
        return self._generators.have_moved

    @property
    def is_latest(self) -> bool:
        return self.number == len(self._sampled.history) - 1

    # Drawing

    def reach(self, count: int, most_keys: int | None = None) -> int:
        """Draw up to that many items in all, and return how many of them there are."""
        if count <= self.count or self.ended:
            return min(count, self.count)
        self._note_epoch()
        try:
            # A nested pass may have moved the sampler.
            if self._iterator is None or (self._keeps_place_in_sampler and not self.is_latest):
                self._open_again()
            self._run(lambda: self._draw(count, most_keys))
        except Exception as error:
            self.error = error
            self.ended = True
        except BaseException:
            # Ctrl-C ends a generator for good, which would look like the end of the epoch.
            self._iterator = None
            self.ended = False
            raise
        if self.number < len(self._sampled.history):
            drawn = ALL if self.ended else self.count
            self._sampled.history[self.number] = Iteration(self.epoch, drawn)
        self._as_drawn = None
        self.note_state()
        return min(count, self.count)

    def skip_to(self, count: int, epoch_changes: Sequence[Sequence[int]] = ()) -> None:
        """Draw and forget. `epoch_changes` are those of the iteration that is being repeated."""
        for stop, epoch in epoch_changes:
            if stop <= count:
                self.skip_to(stop)
                self._sampled.epochs.tell(epoch)
        while self.count < count and not self.ended:
            self.reach(min(count, self.count + _ITEMS_TO_FORGET))
            self.forget_before(self.count)

    def was_edited(self) -> bool:
        """Whether the script has changed the sampler between two calls, with no draw in between."""
        before = self._as_drawn
        self._as_drawn = snapshot(self._sampled.sampler)
        self._as_drawn.pop("epoch", None)
        return before is not None and before != self._as_drawn

    def _open_again(self) -> None:
        sampled = self._sampled
        if not sampled.spans_epochs:
            sampled.epochs.tell(self.epoch)
        if self.count in self._states:
            state = self.state_at(self.count)
            self._iterator = self._run(lambda: _iterate(sampled.sampler, state))
            self.number = len(sampled.history)
            sampled.history.append(Iteration(self.epoch, self.count))
            return
        again = Listing(sampled, self.epoch, self.seeds)
        again.skip_to(self.count, self.epoch_changes)
        items = (max(self.first, again.first), self.count)
        if again.count < self.count or again.digest(*items) != self.digest(*items):
            raise StateError(
                "The loader was copied or interrupted in the middle of its sampler, or a nested "
                "pass has moved that, and it now gives other keys. Go on from a saved state_dict "
                "or with set_epoch, and give a nested pass a sampler of its own."
            )
        self._iterator = again._iterator
        self._generators = again._generators
        self.number = again.number

    def _run(self, work: Callable[[], Any]) -> Any:
        outer = is_listing.set(True)
        try:
            with self._sampled.epochs.while_sampler_runs():
                return self._generators.run(work)
        finally:
            is_listing.reset(outer)

    def _draw(self, count: int, most_keys: int | None) -> None:
        iterator = self._iterator
        if not self.is_made:
            # `islice` would call `iter`, which rewinds a sampler that is its own iterator.
            iterator = map(next, itertools.repeat(iterator))
        while self.count < count and not self.ended:
            wanted = min(count - self.count, _CHUNK)
            if most_keys is not None and self._sampled.yields_batches:
                if self.key_number(self.count) >= most_keys:
                    return
                wanted = 1
            before = self.count
            items = itertools.islice(iterator, wanted)
            if self._sampled.yields_batches:
                self._add_batches(items)
            else:
                self._add_keys(items)
            self.ended = self.count - before < wanted

    def _add_keys(self, items: Iterator[Any]) -> None:
        keys: list[Any] = []
        try:
            keys.extend(items)
        finally:
            self._keys.extend(keys)
            self.count += len(keys)

    def _add_batches(self, items: Iterator[Any]) -> None:
        # Each batch is copied at once, because a sampler may fill one list again and again.
        for batch in items:
            self._keys.extend(batch if type(batch) is list else list(batch))
            self._bounds.append(self._bounds[0] + len(self._keys))
            self.count += 1

    def _note_epoch(self) -> None:
        epochs = self._sampled.epochs
        if self._sampled.spans_epochs:
            epochs.count_changes()
            if not self.epoch_changes or self.epoch_changes[-1][1] != epochs.epoch:
                self.epoch_changes.append((self.count, epochs.epoch))
        elif not self.is_latest and not self._keeps_place_in_sampler:
            epochs.tell(self.epoch)

    # What has been drawn

    def has_kept(self, item: int) -> bool:
        return item >= self.first

    def key_number(self, item: int) -> int:
        """How many keys come before that item."""
        return self._bounds[item - self.first] if self._sampled.yields_batches else item

    def keys(self, numbers: Array) -> Array:
        return self._keys.take(numbers - self.key_number(self.first))

    def digest(self, start: int, stop: int) -> str:
        """A short text that is equal for equal items in any process."""
        first = self.key_number(self.first)
        keys = self._keys.digest(self.key_number(start) - first, self.key_number(stop) - first)
        bounds = np.diff(self._bounds[start - self.first : stop - self.first + 1])
        return f"{stop - start}-{zlib.crc32(bounds.tobytes(), keys):08x}"

    def contents(self, start: int, stop: int) -> int:
        """Unlike the digest, this looks into keys that are objects, which reading may edit."""
        keys = self.keys(np.arange(self.key_number(start), self.key_number(stop)))
        return fingerprint(keys.tolist()) if keys.dtype.hasobject else 0

    def forget_before(self, item: int) -> None:
        """Keeps the memory of an endless sampler constant."""
        for count in [count for count in self._states if count < item]:
            del self._states[count]
        # A state holds a digest of the last items.
        item -= ITEMS_IN_DIGEST
        count = item - self.first
        if self.ended or count < _ITEMS_TO_FORGET:
            return
        self._keys.remove_first(self.key_number(item) - self.key_number(self.first))
        if self._sampled.yields_batches:
            del self._bounds[:count]
        self.first = item

    # The sampler's own state

    def note_state(self) -> None:
        """Keep the sampler's state as that after the items drawn so far, if it is still there."""
        if self.is_stateful and self.is_latest and self._iterator is not None:
            self._states[self.count] = pickle.dumps(
                _state_of(self._sampled.sampler, self._iterator)
            )

    def state_at(self, count: int) -> State | None:
        state = self._states.get(count)
        return None if state is None else pickle.loads(state)

    def renumber(self, items: int, keys: int) -> None:
        """The sampler has gone on from a state, after that many items and keys."""
        self.count += items
        self.first += items
        self._states = {count + items: state for count, state in self._states.items()}
        # A key's number seeds its augmentation, so it too must go on where it was.
        self._bounds = array("q", (bound + keys for bound in self._bounds))


def _iterate(sampler: Any, state: State | None) -> Any:
    """Return the sampler's iterator, at the place of `state`. Each part is loaded once."""
    of_sampler, of_iterator = state or (None, None)
    loads = of_sampler is not None and has_state(sampler)
    # A sampler that is its own iterator may rewind in __iter__.
    is_own_iterator = isinstance(sampler, Iterator)
    if loads and not is_own_iterator:
        sampler.load_state_dict(of_sampler)
    iterator: Any = iter(sampler)
    if loads and is_own_iterator:
        sampler.load_state_dict(of_sampler)
    if of_iterator is not None:
        iterator.load_state_dict(of_iterator)
    return iterator


def _state_of(sampler: Any, iterator: Any) -> State:
    has_own = has_state(iterator) and iterator is not sampler
    return [
        sampler.state_dict() if has_state(sampler) else None,
        iterator.state_dict() if has_own else None,
    ]
