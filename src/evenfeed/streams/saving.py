"""The saved form of a place in a stream. The shards' cursors travel as one string.

In version 2 that string is JSON. In version 1 it was a PyTorch archive.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evenfeed.config import Config
from evenfeed.errors import ConfigError, EvenfeedError, StateError
from evenfeed.plan.sharding import Split
from evenfeed.state import Notes, State, kept_or_dropped, read_notes, seal, unseal
from evenfeed.streams import hugging_face
from evenfeed.streams.parts import Claim, Origin, Part
from evenfeed.streams.reader import ShardPlace
from evenfeed.util.encoding import from_text, to_text

_VERSION = 2
_POSITION: dict[str, type] = {"epoch": int, "step": int, "update": int, "turn": int, "cursors": str}
HARDWARE = ("world_size", "micro_batches", "num_workers")
SIZES = ("global_batch_size", "last_batch")


class StreamPosition(NamedTuple):
    """A place between two updates. At the start of an epoch there are no cursors."""

    epoch: int
    step: int
    update: int
    turn: int = 0  # This shard gives the next batch.
    cursors: tuple[ShardPlace, ...] = ()


class Saved(NamedTuple):
    """One rank's state, as it was read."""

    fields: dict[str, Any]
    position: StreamPosition
    notes: Notes


def identity(config: Config, split: Split, seed: int, shuffle_buffer: int) -> State:
    """What decides a stream's batches, and must be equal on all ranks."""
    return {
        "source": "stream",
        "seed": seed,
        "shuffle": config.shuffle,
        "shuffle_buffer": shuffle_buffer if config.shuffle else 0,
        "global_batch_size": config.step_sizes(split)[0],
        "last_batch": kept_or_dropped(config.last_batch),
        "world_size": split.world_size,
        "micro_batches": split.micro_batches,
        # The trainer alone reads the same batches as one worker does.
        "num_workers": max(config.most_workers, 1),
    }


def write(owner: State, position: StreamPosition, notes: Notes) -> State:
    cursors = to_text([_as_list(cursor) for cursor in position.cursors], "stream")
    return seal({**owner, **position._asdict(), "cursors": cursors}, notes, _VERSION)


def write_for_all(owner: State, states: Sequence[State]) -> State:
    """A state that is the same on every rank, and holds those of all."""
    return write({**owner, "rank": 0}, StreamPosition(0, 0, 0), {"ranks": states})


def states_in(state: object) -> list[Any]:
    """Those of one or all ranks."""
    states = state if isinstance(state, list | tuple) else [state]
    if not states:
        raise StateError("The list of states is empty. Pass one state for each rank that saved.")
    return [inner for each in states for inner in read_notes(each).get("ranks", [each])]


def is_of_split_stream(state: object) -> bool:
    first = states_in(state)[0]
    return isinstance(first, Mapping) and str(first.get("source")).split(" | ")[0] == "stream"


def read(state: object, owner: State, free: set[str], *, resize: bool) -> Saved:
    """It must be whole, and equal to `owner` in the fields that are not `free`."""
    if isinstance(state, Mapping) and state.get("step") == 0:
        # No shard has a place yet, so the shards may be others.
        free = free | {"rank", "shuffle_buffer", *HARDWARE, *(SIZES if resize else ())}
    fields = unseal(state, owner, _POSITION, free)
    cursors = tuple(map(_as_cursor, from_text(fields["cursors"])))
    epoch, step, update, turn, _ = (fields[name] for name in _POSITION)
    return Saved(fields, StreamPosition(epoch, step, update, turn, cursors), read_notes(state))


def _as_list(cursor: ShardPlace) -> list[Any]:
    if cursor.parts is None:
        return list(cursor)
    parts = [
        [list(part.origin), _as_list(part.cursor), list(map(list, part.claims)), part.passed]
        for part in cursor.parts
    ]
    return list(cursor._replace(parts=tuple(parts)))


def _as_cursor(values: list[Any]) -> ShardPlace:
    cursor = ShardPlace(*values)
    if cursor.parts is None:
        return cursor
    parts = (
        Part(Origin(*origin), _as_cursor(place), tuple(Claim(*each) for each in claims), passed)
        for origin, place, claims, passed in cursor.parts
    )
    return cursor._replace(parts=tuple(parts))


def without_faulty_states(position: StreamPosition, dataset: Any) -> StreamPosition:
    """A cursor also counts its blocks, so the stream can be replayed to it."""
    if not hugging_face.state_fault(dataset):
        return position
    return position._replace(cursors=tuple(map(_without_state, position.cursors)))


def _without_state(cursor: ShardPlace) -> ShardPlace:
    if cursor.parts is None:
        return cursor._replace(state=None)
    parts = (part._replace(cursor=_without_state(part.cursor)) for part in cursor.parts)
    return cursor._replace(parts=tuple(parts))


def describe_replay(position: StreamPosition, dataset: Any) -> str:
    has_no_state = "The stream has no state", "Give it state_dict and load_state_dict"
    cause, remedy = hugging_face.state_fault(dataset) or has_no_state
    return (
        f"{cause}, so this epoch's first {position.step:,} steps are replayed. {remedy} to resume "
        "at once."
    )


def ran_dry(position: StreamPosition, drops: bool) -> EvenfeedError:
    """The error for a stream that has no batch at a position where one is due."""
    if position.step:
        return StateError(
            "The stream ended at a place where more samples followed when the state was saved. "
            "Resume with the same data, or go on with set_epoch."
        )
    if drops:
        return ConfigError(
            "Dropping the last batch leaves nothing: some rank's stream does not fill one update. "
            "Keep the last batch, or use a smaller one."
        )
    return ConfigError(
        f"The stream is empty in epoch {position.epoch}. Check its path and filters, and that its "
        "__iter__ starts from the beginning each time."
    )
