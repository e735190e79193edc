"""How JAX's hosts compare their loaders and count together: through `jax.distributed`'s store."""

import contextlib
import itertools
import json
from functools import cache
from typing import Any

import jax
from jax._src import distributed

from evenfeed.distributed.group import Board
from evenfeed.distributed.ranks import Ranks

_GATHER_TIMEOUT_MS = 30 * 60 * 1000

# All hosts gather in the same order, so this count pairs their calls.
_gathers = itertools.count()


class JaxGroup:
    """All hosts. Counting through the store, unlike a collective, never waits for a device."""

    # A batch is one array over all hosts, so each of them must build every loader.
    builds_alike = True

    def board(self, ranks: Ranks) -> Board | None:
        client = distributed.global_state.client
        if client is None:
            return None
        return Board(_store_of(client), Ranks(jax.process_index(), jax.process_count()))

    def clock(self) -> int:
        """JAX's collectives are compiled into its programs, where nothing counts them."""
        return 0

    def can_gather(self) -> bool:
        return distributed.global_state.client is not None

    def gather(self, ranks: Ranks, counts: list[int]) -> list[list[int]]:
        client = distributed.global_state.client
        number = next(_gathers)
        # No host can be two gathers ahead of another, so two folders are enough.
        folder = f"evenfeed/counts/{number % 2}"
        client.key_value_set(
            f"{folder}/{jax.process_index()}",
            json.dumps([ranks.rank, counts]),
            allow_overwrite=True,
        )
        client.wait_at_barrier(folder, _GATHER_TIMEOUT_MS)
        # Hosts that hold the same rows are one rank, and report the same counts.
        by_rank = dict(json.loads(value) for _, value in client.key_value_dir_get(folder))
        return [by_rank[rank] for rank in range(ranks.world_size)]


def earliest_value(key: str, value: str) -> str:
    """Return the value of the host that came first to this key."""
    client = distributed.global_state.client
    if client is None:
        return value
    # This fails if another host was first.
    with contextlib.suppress(RuntimeError):
        client.key_value_set(f"evenfeed/{key}", value)
    return _store_of(client).get(key) or value


class _Store:
    """`KeyValues` in the store of `jax.distributed`, which ends with the job."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(f"evenfeed/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(f"evenfeed/{key}"))
        except RuntimeError:
            return None

    def get_many(self, keys: list[str]) -> list[str | None]:
        return list(map(self.get, keys))


@cache
def _store_of(client: Any) -> _Store:
    return _Store(client)
