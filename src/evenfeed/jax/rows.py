"""Which rows of a global batch each host needs. On many meshes, its index does not tell."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError


class Rows(NamedTuple):
    """A global batch is cut into equal slices of rows. This host's devices hold some."""

    slices: int
    held: tuple[int, ...]
    # Hosts can act as ranks if they hold equally many rows, and share either all or none.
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
    slices = math.lcm(*(devices // sharding.shard_shape((devices,))[0] for sharding in by_rows))
    by_host: dict[int, set[int]] = {}
    for sharding in by_rows:
        for device, (rows,) in sharding.devices_indices_map((slices,)).items():
            by_host.setdefault(device.process_index, set()).update(range(slices)[rows])
    if jax.process_index() not in by_host:
        raise ConfigError(
            f"The sharding has no device of host {jax.process_index()}, which therefore needs no "
            "rows. Build the loader only on the hosts of its mesh."
        )
    if alike:
        _merge_overlapping(list(by_host.values()))
    held = tuple(sorted(by_host[jax.process_index()]))
    distinct = sorted({tuple(sorted(own)) for own in by_host.values()})
    is_even = all(len(own) * len(distinct) == slices for own in distinct)
    return Rows(slices, held, Ranks(distinct.index(held), len(distinct)) if is_even else None)


def _merge_overlapping(sets: list[set[int]]) -> None:
    """Each set becomes the union of all that it overlaps, directly or through others."""
    unions: list[set[int]] = []
    for own in sets:
        merged = own.union(*(union for union in unions if union & own))
        unions = [union for union in unions if not union & own] + [merged]
    for own in sets:
        own.update(*(union for union in unions if union & own))


def rows_by_host() -> Rows:
    """For `pmap`, which numbers the devices host by host."""
    hosts = [device.process_index for device in jax.devices()]
    here = jax.process_index()
    held = tuple(number for number, host in enumerate(sorted(hosts)) if host == here)
    is_even = len({hosts.count(host) for host in set(hosts)}) == 1
    return Rows(len(hosts), held, Ranks(here, jax.process_count()) if is_even else None)
