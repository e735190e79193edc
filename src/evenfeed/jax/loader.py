"""`Loader` for JAX: the sharding decides which rows this host reads."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, get_mesh

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.feed import Feed
from evenfeed.jax.hosts import find_hosts
from evenfeed.jax.placing import Devices
from evenfeed.jax.rows import Rows, find_rows, rows_by_host
from evenfeed.jax.shapes import SameShapes
from evenfeed.loader import Loader
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.hashing import derive_key
from evenfeed.ranks import ALONE, Ranks, environment_ranks
from evenfeed.settings import Intent, Settings
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit


class DataLoader(Loader):
    """Yields global JAX arrays, of which each host has read only what its devices hold.

    It takes the arguments of `evenfeed.Loader`. A step's arrays are laid out as its batch is.

    Args:
        batch_size: Rows per host and batch.
        sharding: A `NamedSharding`, or a tree of them shaped like the batch, in which None keeps
            a part on the host. By default, rows are spread over all devices, or over those
            of the mesh that `jax.set_mesh` has set.
        layout: `"jit"` for global arrays, or `"pmap"` for `[local devices, rows, ...]`.
        last_batch: `"pad"` by default, so that nothing is compiled again.
        seed: An integer or a JAX key, equal on all hosts.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        sharding: Any = None,
        layout: Literal["jit", "pmap"] = "jit",
        last_batch: LastBatch = "pad",
        seed: Any = 0,
        **loader_options: Any,
    ) -> None:
        self._pmap = options.one_of("layout", layout, ("jit", "pmap")) == "pmap"
        if self._pmap and sharding is not None:
            raise ConfigError('layout="pmap" has one shard for each device. Remove sharding.')
        self._sharding = None if sharding is None else _check_shardings(sharding)
        super().__init__(
            dataset, batch_size, last_batch=last_batch, seed=_check_seed(seed), **loader_options
        )

    def _open(self, dataset: Any, settings: Settings) -> Feed:
        intent = settings.intent
        recipe, skips = settings.recipe, settings.max_skipped is not None
        by_batch = bool(recipe.collate_fn or recipe.batch_transform or skips)
        sharding, rows = self._lay_out(alone=intent.ranks is not None, alike=by_batch)
        shardings = jax.tree.leaves(sharding)
        if intent.ranks is None:
            _require_initialised()
            intent, settings = _among_hosts(intent, rows, dataset), replace(settings, loss_scale=1)
            on_all = self._pmap or all(s.mesh.size == jax.device_count() for s in shardings)
            if on_all and jax.process_count() > 1:
                intent = replace(intent, find_peers=find_hosts)
                settings = replace(settings, finish=SameShapes(pmap=self._pmap))
        elif all(s.is_fully_addressable for s in shardings):
            intent = replace(intent, shards=rows.shards, held=rows.held)
        else:
            raise ConfigError(
                "The sharding spans several hosts, and so decides what each of them reads. Remove "
                "rank, world_size and distributed=False, or use a mesh of jax.local_devices()."
            )
        devices = Devices(sharding, rows, recipe.mask_key, pmap=self._pmap)
        settings = replace(settings, intent=replace(intent, may_split=True), destination=devices)
        return super()._open(_on_host(dataset), settings)

    def _lay_out(self, *, alone: bool, alike: bool) -> tuple[Any, Rows]:
        sharding = self._sharding
        if sharding is None and not (self._pmap or (mesh := get_mesh()).empty):
            sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        if sharding is not None:
            return sharding, find_rows(jax.tree.leaves(sharding), alike=alike)
        devices = jax.local_devices() if alone or self._pmap else jax.devices()
        sharding = NamedSharding(Mesh(np.array(devices), ("batch",)), PartitionSpec("batch"))
        return sharding, rows_by_host() if self._pmap and not alone else find_rows([sharding])


def _among_hosts(intent: Intent, rows: Rows, dataset: Any) -> Intent:
    """All hosts plan one global batch, unless the dataset gives each samples of its own."""
    source = type(dataset).__name__ if isinstance(dataset, Presplit | Partitioned) else None
    intent = replace(intent, host=jax.process_index())
    if rows.ranks is None and (source or intent.sizes.batch_size):
        raise ConfigError(
            f"{f'A {source}' if source else 'batch_size'} needs hosts that hold equally many rows "
            "and share either all or none, and this sharding does not give them that. Change it, "
            "or pass global_batch_size and a dataset that every host can read by id."
        )
    if source:
        return replace(
            intent, ranks=rows.ranks, shards=len(rows.held), held=(*range(len(rows.held)),)
        )
    return replace(intent, ranks=ALONE, shards=rows.shards, held=rows.held)


def _require_initialised() -> None:
    launched: Ranks = environment_ranks()
    if launched.world_size > 1 and jax.process_count() == 1:
        raise ConfigError(
            f"The environment says that this is rank {launched.rank} of {launched.world_size}, but "
            "JAX sees one host. Call jax.distributed.initialize() first. For processes that JAX "
            "does not join, pass rank and world_size, or distributed=False."
        )


def _on_host(dataset: Any) -> Any:
    """Rows are gathered far faster from NumPy's arrays, which workers can also share."""
    if type(dataset) is dict and any(isinstance(c, jax.Array | dict) for c in dataset.values()):
        return {key: _on_host(column) for key, column in dataset.items()}
    return np.asarray(dataset) if isinstance(dataset, jax.Array) else dataset


def _check_shardings(tree: Any) -> Any:
    def check(sharding: Any) -> Any:
        if is_dataclass(sharding):  # one that JAX does not know
            return _check_shardings({f.name: getattr(sharding, f.name) for f in fields(sharding)})
        if isinstance(sharding, jax.sharding.SingleDeviceSharding):
            mesh = Mesh(np.array(list(sharding.device_set)), ("batch",))
            return NamedSharding(mesh, PartitionSpec())
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding
        raise ConfigError(
            f"sharding must be a NamedSharding over a mesh of devices, or a tree of them, not "
            f'{tree!r:.200}. For example: NamedSharding(mesh, PartitionSpec("data")).'
        )

    return jax.tree.map(check, tree) if jax.tree.leaves(tree) else check(tree)


def _check_seed(seed: Any) -> Any:
    """`jax.random.key(n)` and `PRNGKey(n)` are the seed n."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.ndim:
            raise ConfigError(f"seed must be one key, not {seed.shape} of them. Pass keys[0].")
        seed = jax.random.key_data(seed)
    if not (getattr(seed, "ndim", 0) == 1 and seed.dtype == np.uint32):
        return seed
    words = np.asarray(seed).tolist()
    # 53 bits survive JSON readers that keep numbers as doubles.
    return words[-1] if not any(words[:-1]) else derive_key(*words) >> 11
