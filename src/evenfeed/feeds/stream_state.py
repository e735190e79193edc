"""The saved form of a place in a stream. The shards' cursors travel as one string.

In version 2 that string is JSON. In version 1 it was a PyTorch archive.
"""

import base64
import importlib
import io
import json
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.config import Config
from evenfeed.errors import StateError
from evenfeed.fetch.stream_reader import Cursor
from evenfeed.plan.sharding import Split
from evenfeed.state import State, kept_or_dropped, seal, unseal

_VERSION = 2
_POSITION: dict[str, type] = {"epoch": int, "step": int, "update": int, "turn": int, "cursors": str}
_MAPPINGS = (dict, OrderedDict, Counter)
_COLLECTIONS = (tuple, set, frozenset)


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


def write(owner: State, position: StreamPosition) -> State:
    try:
        cursors = _encode([list(cursor) for cursor in position.cursors])
    except (pickle.PickleError, TypeError, ValueError, AttributeError) as error:
        raise StateError(
            "The stream's own state_dict() holds objects that cannot be saved and loaded safely. "
            "Return only numbers, strings, containers, arrays and tensors."
        ) from error
    text = json.dumps(cursors, separators=(",", ":"))
    return seal({**owner, **position._asdict(), "cursors": text}, _VERSION)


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
    fields = unseal(state, owner, _POSITION, free, _VERSION)
    text = fields["cursors"]
    saved = json.loads(text, object_hook=_decode) if text.startswith("[") else _from_archive(text)
    fields["cursors"] = tuple(Cursor(*cursor) for cursor in saved)
    return StreamPosition(*(fields[name] for name in _POSITION)), fields["seed"]


def _encode(value: Any) -> Any:
    """What JSON would change or refuse becomes `{type name: content}`."""
    kind = type(value)
    torch = sys.modules.get("torch")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(item) for item in value]
    if kind in _COLLECTIONS:
        return {kind.__name__: _encode(list(value))}
    if kind in _MAPPINGS:
        return {kind.__name__: [_encode(list(pair)) for pair in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is np.ndarray or isinstance(value, np.generic):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return {"array" if kind is np.ndarray else "scalar": _encode(file.getvalue())}
    if torch is None:
        raise TypeError(f"{kind.__name__} is not a plain type")
    if kind is torch.Tensor and value.is_cpu and value.dtype is not torch.bfloat16:
        return {"tensor": _encode(value.numpy(force=True))}
    # PyTorch can save some more types safely, and programs can add their own to those.
    return {"archive": _to_archive(value)}


def _decode(tagged: dict[str, Any]) -> Any:
    [(name, content)] = tagged.items()
    return _DECODERS[name](content)


def _to_archive(value: Any) -> str:
    file = io.BytesIO()
    sys.modules["torch"].save(value, file)
    text = base64.b64encode(file.getvalue()).decode()
    # What cannot be loaded must fail now, not when the job has to resume.
    _from_archive(text)
    return text


def _from_archive(text: str) -> Any:
    torch = _import_torch()
    # Datasets keep NumPy generators' states here. Nothing that could run code is let in.
    examples: list[Any] = [np.zeros(1), np.int64(0)]
    allowed = [np.ndarray, np.dtype, *(example.__reduce__()[0] for example in examples)]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def _import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise StateError("This state holds PyTorch's data. Install torch to load it.") from error


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in _COLLECTIONS},
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "array": lambda data: np.load(io.BytesIO(data)),
    "scalar": lambda data: np.load(io.BytesIO(data))[()],
    "tensor": lambda array: _import_torch().from_numpy(array),
    "archive": _from_archive,
}
