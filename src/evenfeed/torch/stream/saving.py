"""The saved form of a place in a stream. The tracks' cursors travel as one string."""

import base64
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from evenfeed.errors import StateError
from evenfeed.state import State, kept_or_dropped, seal, unseal
from evenfeed.torch.stream.blocks import Cursor
from evenfeed.torch.stream.track import Tracks
from evenfeed.torch.stream.turns import Place

_PLACE: dict[str, type] = {"epoch": int, "step": int, "update": int, "turn": int, "cursors": str}


def identity(tracks: Tracks) -> State:
    """What all ranks share."""
    return {
        "source": "stream",
        "seed": tracks.seed,
        "shuffle": tracks.shuffle,
        "shuffle_buffer": tracks.source.stream.shuffle_buffer if tracks.shuffle else 0,
        "global_batch_size": tracks.rows * tracks.split.blocks,
        "last_batch": kept_or_dropped(tracks.last_batch),
        "world_size": tracks.split.world_size,
        "micro_batches": tracks.split.micro_batches,
        "num_workers": tracks.count,  # none reads as one does
    }


def write_place(tracks: Tracks, place: Place) -> State:
    file = io.BytesIO()
    try:
        torch.save([tuple(cursor) for cursor in place.cursors], file)
        cursors = base64.b64encode(file.getvalue()).decode()
        _read_cursors(cursors)  # so that it fails now, not when the job has to resume
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise StateError(
            "The stream's own state_dict() holds objects that cannot be saved and loaded safely. "
            "Return only numbers, strings, containers, arrays and tensors."
        ) from error
    return seal({**_owner(tracks), **place._asdict(), "cursors": cursors})


def read_place(state: object, tracks: Tracks, *, resize: bool, any_seed: bool) -> tuple[Place, int]:
    free = {"seed"} if any_seed else set()
    if isinstance(state, Mapping) and state.get("step") == 0:  # no track has a place yet
        free |= {"rank", "world_size", "micro_batches", "num_workers", "shuffle_buffer"}
        free |= {"global_batch_size", "last_batch"} if resize else set()
    fields = unseal(state, _owner(tracks), _PLACE, free)
    values = {
        **{name: fields[name] for name in _PLACE},
        "cursors": _read_cursors(fields["cursors"]),
    }
    return Place(**values), fields["seed"]


def _owner(tracks: Tracks) -> State:
    return {**identity(tracks), "rank": tracks.split.rank}


def _read_cursors(text: str) -> tuple[Cursor, ...]:
    # Datasets keep NumPy generators' states here. Nothing that could run code is let in.
    examples: list[Any] = [np.zeros(1), np.int64(0)]
    allowed = [np.ndarray, np.dtype, *(example.__reduce__()[0] for example in examples)]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    with torch.serialization.safe_globals(allowed):
        saved = torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
    return tuple(Cursor(*cursor) for cursor in saved)
