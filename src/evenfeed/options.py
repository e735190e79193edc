"""Checks the loader's arguments, so that a mistake is reported before any work starts."""

import numbers
import operator
import os
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from evenfeed.engine.base import Workers
from evenfeed.errors import ConfigError
from evenfeed.fetch.recipe import Recipe
from evenfeed.plan.buckets import VariableBatching
from evenfeed.plan.hashing import Ids
from evenfeed.plan.sizes import Sizes
from evenfeed.ranks import ALONE, Ranks
from evenfeed.resources import cores_of_rank


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise ConfigError(f"{name} must be an integer{bound}, not {value!r}.")
    return number


def counts(name: str, values: Any) -> Ids:
    """A new array of integers of at least 0."""
    array = np.asarray(values if hasattr(values, "__array__") else _listed(name, values))
    if array.dtype.hasobject and hasattr(values, "__array__"):
        array = np.asarray(_listed(name, values))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f"{name} must be a list of integers, not {values!r:.100}.")
    if (negative := np.flatnonzero(array < 0)).size:
        raise ConfigError(f"{name}[{negative[0]}] is {array[negative[0]]}, and must be at least 0.")
    return array.astype(np.int64)


def _listed(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise ConfigError(f"{name} must be a list of integers, not {values!r:.100}.")
    return [integer(f"Each of {name}", value) for value in values]


def seconds(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and float(value) > 0):
        raise ConfigError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (False, True)))


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function or None, not {value!r}.")
    return value


def check_sizes(
    batch_size: Any,
    global_batch_size: Any,
    batching: Any,
    micro_batches: Any,
    last_batch: Any,
    uneven: Any,
) -> Sizes:
    named = {"batch_size": batch_size, "global_batch_size": global_batch_size, "batching": batching}
    given = [name for name, value in named.items() if value is not None]
    if len(given) != 1:
        raise ConfigError(
            "Pass exactly one of batch_size (rows per rank and batch), global_batch_size (rows per "
            f"update over all ranks) and batching; got {' and '.join(given) or 'none'}."
        )
    if not isinstance(batching, VariableBatching | None):
        raise ConfigError(
            f"batching={batching!r:.100} is not an evenfeed.Schedule, TokenBudget or Buckets. Pass "
            "one of those, or global_batch_size."
        )
    return Sizes(
        None if batch_size is None else integer("batch_size", batch_size, 1),
        None if global_batch_size is None else integer("global_batch_size", global_batch_size, 1),
        batching,
        integer("micro_batches", micro_batches, 1),
        one_of("last_batch", last_batch, ("short", "pad", "drop")),
        flag("uneven", uneven),
    )


def check_ranks(distributed: Any, rank: Any, world_size: Any) -> Ranks | None:
    """The ranks that the arguments fix, or None if they are to be detected."""
    one_of("distributed", distributed, (None, False, True))
    alone = distributed is not None and not distributed
    if rank is None and world_size is None:
        return ALONE if alone else None
    if world_size is None or (rank is None and world_size != 1):
        raise ConfigError("Pass rank and world_size together, or neither to have them detected.")
    ranks = Ranks(integer("rank", rank or 0), integer("world_size", world_size, 1))
    if not 0 <= ranks.rank < ranks.world_size:
        raise ConfigError(
            f"rank={rank} is outside world_size={world_size}. Pass this process's place in the "
            f"data-parallel group, from 0 to {ranks.world_size - 1}."
        )
    if alone and ranks != ALONE:
        raise ConfigError(f"distributed=False contradicts world_size={world_size}. Remove one.")
    return ranks


def check_recipe(transform: Any, collate_fn: Any, batch_transform: Any, mask_key: Any) -> Recipe:
    if mask_key is not None and not isinstance(mask_key, str):
        raise ConfigError(f"mask_key must be a string or None, not {mask_key!r}.")
    return Recipe(
        function("transform", transform),
        function("collate_fn", collate_fn),
        function("batch_transform", batch_transform),
        mask_key,
    )


def check_skipping(on_error: Any, most: Any) -> int | float | None:
    """How many samples may be skipped, or None if they are not."""
    is_share = isinstance(most, float) and 0 <= most <= 1
    name = "max_skipped, if not a share from 0 to 1,"
    checked = (most or 0) if is_share else integer(name, most, 0)  # a share of none is a count
    return checked if one_of("on_error", on_error, ("raise", "skip")) == "skip" else None


def check_workers(count: Any, type: Any, persistent: Any, timeout: Any, nbytes: Any) -> Workers:
    auto = isinstance(count, str) and count == "auto"
    workers = Workers(
        cores_of_rank() if auto else integer('num_workers, if not "auto",', count, 0),
        one_of("worker_type", type, ("process", "thread")),
        flag("persistent_workers", persistent),
        None if timeout is None else seconds("timeout", timeout),
        None if nbytes is None else integer("prefetch_bytes", nbytes, 1),
        auto,
    )
    if workers.count and workers.type == "process" and os.name != "posix":
        raise ConfigError(
            'Worker processes need Linux or macOS. Use worker_type="thread" or num_workers=0.'
        )
    return workers
