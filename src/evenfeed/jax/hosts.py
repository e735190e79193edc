"""The key-value store of `jax.distributed`, through which hosts compare their loaders."""

import contextlib
from typing import Any

import jax
from jax._src import distributed

from evenfeed.agreement import Peers
from evenfeed.ranks import Ranks


def find_hosts(_: Ranks) -> Peers | None:
    client = distributed.global_state.client
    if not hasattr(client, "key_value_increment"):  # one host, or an older JAX
        return None
    return Peers(_Store(client), Ranks(jax.process_index(), jax.process_count()))


class _Store:
    """As much of PyTorch's store as `Agreement` uses. No call waits for another host."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes:
        return bytes(self._client.key_value_try_get_bytes(key))

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(key, amount))

    def compare_set(self, key: str, _: str, value: str) -> bytes:
        with contextlib.suppress(RuntimeError):  # another host was first
            self._client.key_value_set(key, value)
        return self.get(key)

    def check(self, keys: list[str]) -> bool:
        try:
            return all(map(self.get, keys))
        except RuntimeError:
            return False
