"""One iteration of a sampler: its keys, kept compactly and drawn as far as they are needed."""

import contextlib
import itertools
import pickle
import struct
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from evenfeed.errors import StateError
from evenfeed.fetch.fingerprints import describe_value
from evenfeed.fetch.seeding import PrivateGenerators
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.sampled import Sampled
from evenfeed.util.arrays import Array
from evenfeed.util.encoding import has_state

# This is True while a loader draws from a sampler.
is_listing = ContextVar("is_listing", default=False)

# A chunk of Python integers stays in the processor's cache until it is packed.
_CHUNK = 4096
_KEYS_IN_DIGEST = 1000
_ITEMS_TO_FORGET = 1 << 16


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

    def __init__(self, sampled: Sampled, epoch: int, seeds: Mapping[str, int]) -> None:
        self.epoch = epoch
        self.count = 0
        self.ended = False
        self.error: Exception | None = None
        # If one iteration spans epochs, these are the counts at which the script set each.
        self.epoch_changes: list[tuple[int, int]] = []
        self._sampled = sampled
        self._seeds = seeds
        self._generators = PrivateGenerators(seeds, epoch, Label.SAMPLER)
        self._keys = Keys()
        # Items before `first` are forgotten. A batch's keys lie between two of the bounds.
        self.first = 0
        self._bounds = array("q", [0])
        self._snapshots: dict[int, bytes] = {}
        self._run(self._set_epoch)
        self._iterator: Iterator[Any] | None = self._run(lambda: iter(sampled.sampler))
        # This is asked for once, because some samplers find their length by iterating.
        self.claimed_length = sampled.length()
        self.is_stateful = has_state(sampled.sampler) or has_state(self._iterator)

    def __getstate__(self) -> dict[str, Any]:
        """An iterator cannot be copied, so a copy that needs more items draws them all again."""
        return {**self.__dict__, "_iterator": None}

    @property
    def has_drawn(self) -> bool:
        return self._generators.have_moved

    # Drawing

    def reach(self, count: int, most_keys: int | None = None) -> int:
        """Draw up to that many items in all, and return how many of them there are."""
        if count > self.count and not self.ended:
            self._note_epoch()
            try:
                if self._iterator is None:
                    self._draw_again()
                self._run(lambda: self._draw(count, most_keys))
            except Exception as error:
                self.error = error
                self.ended = True
            except BaseException:
                # Ctrl-C ends a generator for good, which would look like the end of the epoch.
                self._iterator = None
                self.ended = False
                raise
            if self.is_stateful:
                self._snapshots[self.count] = pickle.dumps(self.state())
        return min(count, self.count)

    def skip_to(self, count: int, epoch_changes: list[tuple[int, int]]) -> None:
        """Draw and forget. `epoch_changes` are those of the iteration that is being repeated."""
        for stop, epoch in (*epoch_changes, (count, None)):
            while self.count < min(stop, count) and not self.ended:
                self.reach(min(stop, count, self.count + _ITEMS_TO_FORGET))
                self.forget_before(self.count)
            if epoch is not None and stop <= count:
                self._sampled.epochs.set(epoch)

    def _set_epoch(self) -> None:
        if not self._sampled.spans_epochs:
            self._sampled.epochs.set(self.epoch)

    def _draw_again(self) -> None:
        again = Listing(self._sampled, self.epoch, self._seeds)
        again.skip_to(self.count, self.epoch_changes)
        start = max(self.first, again.first)
        if again.count < self.count or again.digest(start, self.count) != self.digest(
            start, self.count
        ):
            raise StateError(
                "The loader was copied or interrupted in the middle of its sampler, which now "
                "gives other keys. Go on from a saved state_dict, or with set_epoch."
            )
        vars(self).update(vars(again))

    def _run(self, work: Any) -> Any:
        outer = is_listing.set(True)
        try:
            with self._sampled.epochs.while_sampler_runs():
                return self._generators.run(work)
        finally:
            is_listing.reset(outer)

    def _draw(self, count: int, most_keys: int | None) -> None:
        assert self._iterator is not None
        while self.count < count and not self.ended:
            wanted = min(count - self.count, _CHUNK)
            if most_keys is not None and self._sampled.yields_batches:
                if self.key_number(self.count) >= most_keys:
                    return
                wanted = 1
            before = self.count
            items = itertools.islice(self._iterator, wanted)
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
        if self._sampled.spans_epochs:
            epoch = self._sampled.epochs.current()
            if not self.epoch_changes or self.epoch_changes[-1][1] != epoch:
                self.epoch_changes.append((self.count, epoch))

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

    def forget_before(self, item: int) -> None:
        """Keeps the memory of an endless sampler constant."""
        for count in [count for count in self._snapshots if count < item]:
            del self._snapshots[count]
        count = item - self.first
        if self.ended or count < _ITEMS_TO_FORGET:
            return
        self._keys.remove_first(self.key_number(item) - self.key_number(self.first))
        if self._sampled.yields_batches:
            del self._bounds[:count]
        self.first = item

    # The sampler's own state

    def state(self) -> list[Any]:
        """The sampler's and its iterator's, each None if it has none."""
        sampler: Any = self._sampled.sampler
        iterator: Any = self._iterator
        has_own = has_state(iterator) and iterator is not sampler
        return [
            self._sampled.state() if has_state(sampler) else None,
            iterator.state_dict() if has_own else None,
        ]

    def state_at(self, count: int) -> list[Any] | None:
        snapshot = self._snapshots.get(count)
        return None if snapshot is None else pickle.loads(snapshot)

    def go_on_from(self, count: int, state: list[Any]) -> None:
        """For a new listing whose sampler has loaded its part of `state` already."""
        sampler: Any = self._sampled.sampler
        iterator: Any = self._iterator
        if iterator is sampler and state[0] is not None:
            # Its __iter__ may have rewound it.
            sampler.load_state_dict(state[0])
        elif state[1] is not None:
            iterator.load_state_dict(state[1])
        self.count = self.first = count
        self._snapshots[count] = pickle.dumps(state)

    def number_keys_from(self, number: int) -> None:
        """A key's number seeds its augmentation, so it must go on where it was."""
        self._bounds[0] = number
