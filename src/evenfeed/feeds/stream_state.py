"""The saved form of a place in a stream. The shards' cursors travel as one string.

In version 2 that string is JSON. In version 1 it was a PyTorch archive.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evenfeed.config import Config
from evenfeed.encoding import from_text, to_text
from evenfeed.errors import ConfigError, EvenfeedError, StateError
from evenfeed.fetch.stream_reader import Cursor
from evenfeed.plan.sharding import Split
from evenfeed.sources import hugging_face
from evenfeed.state import Notes, State, kept_or_dropped, seal, unseal

_VERSION = 2
_POSITION: dict[str, type] = {"epoch": int, "step": int, "update": int, "turn": int, "cursors": str}


class StreamPosition(NamedTuple):
    """A place between two updates. At the start of an epoch there are no cursors."""

    epoch: int
    step: int
    update: int
    turn: int = 0  # This shard gives the next batch.
    cursors: tuple[Cursor, ...] = ()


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
    cursors = to_text([list(cursor) for cursor in position.cursors], "stream")
    return seal({**owner, **position._asdict(), "cursors": cursors}, notes, _VERSION)


def read(
    state: object, owner: State, *, resize: bool, any_seed: bool
) -> tuple[StreamPosition, int]:
    """The position and seed in `state`, if it is whole and `owner` can go on from it."""
    free = {"seed"} if any_seed else set()
    if isinstance(state, Mapping) and state.get("step") == 0:
        # No shard has a place yet, so the shards may be others.
        free |= {"rank", "world_size", "micro_batches", "num_workers", "shuffle_buffer"}
        if resize:
            free |= {"global_batch_size", "last_batch"}
    fields = unseal(state, owner, _POSITION, free)
    fields["cursors"] = tuple(Cursor(*cursor) for cursor in from_text(fields["cursors"]))
    return StreamPosition(*(fields[name] for name in _POSITION)), fields["seed"]


def without_faulty_states(position: StreamPosition, dataset: Any) -> StreamPosition:
    """A cursor also counts its blocks, so the stream can be replayed to it."""
    if not hugging_face.state_fault(dataset):
        return position
    return position._replace(cursors=tuple(each._replace(state=None) for each in position.cursors))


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
