"""Keeps a loader's state as a file in a training framework's checkpoint folder."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from evenfeed.distributed.ranks import process_ranks
from evenfeed.errors import StateError
from evenfeed.handle import Handle


def save_state(loader: Any, state: dict[str, Any], folder: str, name: str) -> None:
    """Ranks that have the same state write the same file. Nothing waits."""
    write_json(_path(loader, folder, name), state)


def find_state(loader: Any, folder: str, name: str) -> Any:
    """The saved state, or None if the checkpoint has none.

    For a stream that was saved on another world size, it is a list of the old ranks' states.
    """
    # Loading another rank's state, or another kind of state, lets the loader say what does not fit.
    paths = sorted(Path(folder).glob(f"{name}.*json"))
    if not paths:
        return None
    # An earlier save by more ranks may have left its files, but rank 0's comes first and is new.
    first = read_json(paths[0])
    world_size = first.get("world_size") if isinstance(first, dict) else None
    if isinstance(world_size, int) and world_size != Handle(loader).current.feed.split.world_size:
        of_ranks = [Path(folder, f"{name}.rank{rank}.json") for rank in range(world_size)]
        return [read_json(path) for path in of_ranks if path.exists()]
    own = _path(loader, folder, name)
    if own.exists():
        return read_json(own)
    if world_size is not None and Handle(loader).current.feed.has_state_per_rank and world_size > 1:
        raise StateError(
            f"{own} is missing, so this rank has no saved position. Save on every rank, and give "
            "each node the files of all."
        )
    return first


def first_of(state: Any) -> dict[str, Any]:
    """One rank's state in what `find_state` gave. It is empty if that is no state at all."""
    first = state[0] if isinstance(state, list) and state else state
    return first if isinstance(first, dict) else {}


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Nodes may share the folder, so each writes a file of its own first.
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    unfinished.write_text(json.dumps(value, indent=2) + "\n")
    os.replace(unfinished, path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise StateError(f"{path} is damaged: {error}. Use an earlier checkpoint.") from error


def _path(loader: Any, folder: str, name: str) -> Path:
    feed = Handle(loader).current.feed
    process = process_ranks()
    reads_alone = feed.split.world_size == 1 and not feed.config.peers_share_batches
    if reads_alone and process.world_size > 1:
        # Processes that each read alone may have data of their own.
        return Path(folder, f"{name}.rank{process.rank}.json")
    if feed.has_state_per_rank:
        return Path(folder, f"{name}.rank{feed.split.rank}.json")
    return Path(folder, f"{name}.json")
