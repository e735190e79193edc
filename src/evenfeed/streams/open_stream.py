"""One iteration of a dataset, which other loaders and passes may be reading too.

Whoever opens a dataset puts it where it needs it. An opening closes the streams that it would
disturb, and their readers open it again at their own places. What this takes to know is kept here,
by the dataset's `id`, so that nothing is stored on the caller's object.
"""

import contextlib
import copy
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evenfeed.fetch.fingerprints import describe_value
from evenfeed.fetch.generators import keeping_global_generators
from evenfeed.fetch.seeding import seed_all
from evenfeed.fetch.threads import is_background
from evenfeed.streams import hugging_face
from evenfeed.streams.traces import Reading
from evenfeed.util.encoding import has_state

# These are the states of a dataset and of its iterator. Either may be None.
StreamState = tuple[Any, Any]


@dataclass
class Moves:
    """The state from which loaders have last taken a dataset, and that in which they left it."""

    start: Any
    # This is None while the dataset is being read, and after it has raised.
    left_at: Any
    # A dataset that takes no weak references is kept, so that no other gets its id.
    kept: Any = None


_moves: dict[int, Moves] = {}
_open: "weakref.WeakValueDictionary[int, weakref.WeakSet[OpenStream]]"
_open = weakref.WeakValueDictionary()
# A forked worker has datasets of its own, and must not end the trainer's iterators.
os.register_at_fork(after_in_child=_open.clear)


class OpenStream:
    """`epoch` is the one that the dataset is going to be told, if any."""

    def __init__(self, dataset: Any, epoch: int | None = None) -> None:
        self.is_open = True
        # A dataset may itself read all ranks' samples and skip most. This tells what it has read.
        self.reading: Callable[[], Reading | None] | None = None
        self.dataset = dataset
        self.epoch = epoch
        self._iterator: Any = None
        self._ahead: list[Any] = []

        keeps_place = has_state(dataset) or isinstance(dataset, Iterator)
        self._streams = _open.setdefault(id(dataset), weakref.WeakSet())
        for other in list(self._streams):
            if keeps_place or epoch not in (None, other.epoch):
                other.close()
        self._streams.add(self)

    def begin(self, state: StreamState | None) -> None:
        dataset_state, iterator_state = state or (None, None)
        # A dataset that is its own iterator may rewind in __iter__, or only there make its cursor.
        is_own_iterator = isinstance(self.dataset, Iterator)
        if not is_own_iterator:
            load(self.dataset, dataset_state)
        self._iterator = iter(self.dataset)
        if is_own_iterator:
            load(self.dataset, dataset_state)
        load(self._iterator, iterator_state)

    def take(self, count: int) -> list[Any]:
        """The next samples, of which there are fewer only at the end."""
        self._note_place(None)
        samples = self._ahead
        self._ahead = []
        # Only __next__ may be called on the iterator, because its __iter__ may rewind.
        samples += map(next, itertools.repeat(self._iterator, count - len(samples)))
        return samples

    def peek(self) -> list[Any]:
        """The next sample, or none at the end."""
        self._ahead = self.take(1)
        return list(self._ahead)

    def state(self, *, with_iterator: bool = True) -> StreamState | None:
        dataset_state = state_of(self.dataset)
        self._note_place(dataset_state)
        iterator_state = None
        if with_iterator and self._iterator is not self.dataset:
            iterator_state = state_of(self._iterator)
        if dataset_state is None and iterator_state is None:
            return None
        return dataset_state, iterator_state

    def put_back(self) -> None:
        """Leaves the dataset at its start, for a caller who goes on to use it."""
        self.close()
        if id(self.dataset) in _moves:
            start = _moves[id(self.dataset)].start
            load(self.dataset, start)
            self._note_place(start)

    def close(self) -> None:
        """Lets go of the iterator. A finaliser may call this, so it leaves the dataset alone."""
        self.is_open = False
        self._iterator = None

    def _note_place(self, state: Any) -> None:
        if id(self.dataset) in _moves:
            _moves[id(self.dataset)].left_at = state


def moves_of(dataset: Any, copied: Moves | None = None) -> Moves:
    """`copied` has come with a copy of the dataset, as to a worker or to a copy of a loader."""
    key = id(dataset)
    if key not in _moves:
        state = unopened_state_of(dataset)
        _moves[key] = copied or Moves(state, state)
        try:
            weakref.finalize(dataset, _moves.pop, key)
        except TypeError:
            _moves[key].kept = dataset
    return _moves[key]


def start_of(dataset: Any, moves: Moves) -> Any:
    """The state in which the caller last left the dataset, whatever loaders have read since."""
    if moves.left_at is None:
        return moves.start
    state = unopened_state_of(dataset)
    if describe_value(state) == describe_value(moves.left_at):
        return moves.start
    # Reading has changed these entries. A script's set_epoch may have changed only others.
    read = _changed_entries(moves.start, moves.left_at)
    if read and isinstance(moves.start, dict) and not read & _changed_entries(moves.left_at, state):
        unread = {key: value for key, value in state.items() if key not in read}
        return moves.start | unread
    # A state that holds a global generator or the time changes although nobody moves the dataset.
    with keeping_global_generators():
        seed_all(describe_value(state))
        changes_by_itself = describe_value(unopened_state_of(dataset)) != describe_value(state)
    return moves.start if changes_by_itself and read else state


def _changed_entries(old: Any, new: Any) -> set[Any]:
    """A state that is not a dict is one entry."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return _changed_entries({None: old}, {None: new})
    keys = old.keys() | new.keys()
    return {key for key in keys if describe_value(old.get(key)) != describe_value(new.get(key))}


def unopened_state_of(dataset: Any) -> Any:
    # Some datasets have a state only once they have been opened.
    with contextlib.suppress(AttributeError):
        return state_of(dataset)
    return None


def state_of(value: Any) -> Any:
    if not has_state(value) or hugging_face.state_fault(value):
        return None
    return copy.deepcopy(value.state_dict())


def load(stateful: Any, state: Any) -> None:
    if state is None:
        return
    # A state may hold the global generators, but the loader seeds those itself.
    with contextlib.nullcontext() if is_background() else keeping_global_generators():
        stateful.load_state_dict(copy.deepcopy(state))
