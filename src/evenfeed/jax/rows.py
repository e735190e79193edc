"""Which rows of a global batch each host needs. On many meshes, its index does not tell."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from evenfeed.errors import ConfigError
from evenfeed.ranks import Ranks


class Rows(NamedTuple):
    """A global batch is cut into equal shards of rows. This host's devices hold some."""

    shards: int
    held: tuple[int, ...]
    # This host's place among those that hold other rows, if they hold equally many and share none.
    ranks: Ranks | None


def of_rows(sharding: NamedSharding, ndim: int = 1) -> NamedSharding:
    """`sharding` for an array that may have fewer axes than it names, such as the labels."""
    if len(sharding.spec) <= ndim:
        return sharding
    spec = PartitionSpec(*tuple(sharding.spec)[:ndim])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def find_rows(shardings: Sequence[NamedSharding], *, alike: bool = False) -> Rows:
    """A host needs every row that any of its devices holds of any array.

    With `alike`, hosts that share a row read the very same rows, so that what depends on the whole
    batch comes out the same on both.
    """
    by_rows = [of_rows(sharding) for sharding in shardings]
    devices = math.lcm(*(sharding.mesh.size for sharding in by_rows))
    shards = math.lcm(*(devices // sharding.shard_shape((devices,))[0] for sharding in by_rows))
    by_host: dict[int, set[int]] = {}
    for sharding in by_rows:
        for device, (rows,) in sharding.devices_indices_map((shards,)).items():
            by_host.setdefault(device.process_index, set()).update(range(shards)[rows])
    if jax.process_index() not in by_host:
        raise ConfigError(
            f"The sharding has no device of host {jax.process_index()}, which therefore needs no "
            "rows. Build the loader only on the hosts of its mesh."
        )
    groups: list[set[int]] = []
    for own in by_host.values() if alike else ():
        merged = own.union(*(group for group in groups if group & own))
        groups = [*(group for group in groups if not group & own), merged]
    for own in by_host.values():
        own.update(*(group for group in groups if group & own))
    held = tuple(sorted(by_host[jax.process_index()]))
    distinct = sorted({tuple(sorted(own)) for own in by_host.values()})
    even = all(len(own) * len(distinct) == shards for own in distinct)
    return Rows(shards, held, Ranks(distinct.index(held), len(distinct)) if even else None)


def rows_by_host() -> Rows:
    """For `pmap`, which numbers the devices host by host."""
    hosts, here = [device.process_index for device in jax.devices()], jax.process_index()
    held = tuple(shard for shard, host in enumerate(sorted(hosts)) if host == here)
    even = len({hosts.count(host) for host in set(hosts)}) == 1
    return Rows(len(hosts), held, Ranks(here, jax.process_count()) if even else None)
