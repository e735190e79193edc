"""`Loader` for JAX: the sharding decides which rows this host reads."""

import inspect
from dataclasses import is_dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, get_mesh

from evenfeed.config import Config
from evenfeed.distributed.ranks import ALONE, environment_ranks, scheduler_ranks
from evenfeed.errors import ConfigError
from evenfeed.jax.backend import Jax
from evenfeed.jax.hosts import JaxGroup
from evenfeed.jax.rows import Rows, find_rows, rows_by_host
from evenfeed.jax.shapes import ShapeCheck
from evenfeed.loader import Loader
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.seeds import derive_key
from evenfeed.sources.base import as_source
from evenfeed.sources.stream import as_stream
from evenfeed.util import checks, tree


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

    Examples:
        >>> from evenfeed.jax import DataLoader
        >>> [batch.shape for batch in DataLoader(range(24), global_batch_size=8)]
        [(8,), (8,), (8,)]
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
        pmap = checks.one_of("layout", layout, ("jit", "pmap")) == "pmap"
        if pmap and sharding is not None:
            raise ConfigError('layout="pmap" has one shard for each device. Remove sharding.')
        # This raises TypeError for a name that is in a Config but is not an argument of Loader.
        inspect.signature(Loader).bind(dataset, **loader_options)
        config = Config(
            batch_size=batch_size, last_batch=last_batch, seed=_check_seed(seed), **loader_options
        ).checked()
        data = _on_host(dataset)
        sharding, rows = _lay_out(sharding, config, pmap=pmap)
        shardings = jax.tree.leaves(sharding)
        backend = Jax(sharding, rows, config.mask_key, pmap=pmap)

        if config.ranks is None:
            _require_initialised(config)
            config = _among_hosts(config, rows, data)
            on_all_hosts = pmap or all(each.mesh.size == jax.device_count() for each in shardings)
            if on_all_hosts and jax.process_count() > 1:
                backend.group = JaxGroup()
                config = replace(config, device_transform=ShapeCheck(pmap=pmap))
        elif all(each.is_fully_addressable for each in shardings):
            config = replace(config, slices=rows.slices, held=rows.held)
        else:
            raise ConfigError(
                "The sharding spans several hosts, and so decides what each of them reads. Remove "
                "rank, world_size and distributed=False, or use a mesh of jax.local_devices()."
            )
        self._set_up(dataset, replace(config, backend=backend), data)


def _lay_out(sharding: Any, config: Config, *, pmap: bool) -> tuple[Any, Rows]:
    """The sharding, given or by default, and the rows of it that this host reads."""
    if sharding is not None:
        sharding = _check_shardings(sharding)
    elif not (pmap or get_mesh().empty):
        sharding = NamedSharding(get_mesh(), PartitionSpec(get_mesh().axis_names))
    if sharding is not None:
        depends_on_batch = bool(config.collate_fn or config.batch_transform or config.skips)
        return sharding, find_rows(jax.tree.leaves(sharding), alike=depends_on_batch)

    spans_hosts = config.ranks is None
    devices = jax.devices() if spans_hosts and not pmap else jax.local_devices()
    sharding = NamedSharding(Mesh(np.array(devices), ("batch",)), PartitionSpec("batch"))
    if spans_hosts and pmap:
        return sharding, rows_by_host()
    return sharding, find_rows([sharding])


def _among_hosts(config: Config, rows: Rows, data: Any) -> Config:
    """All hosts plan one global batch, unless the dataset gives each samples of its own."""
    has_own_samples = as_stream(data) is not None or as_source(data).splits_ranks
    if rows.ranks is None and (has_own_samples or config.batch_size):
        cause = f"A {type(data).__name__}" if has_own_samples else "batch_size"
        raise ConfigError(
            f"{cause} needs hosts that hold equally many rows and share either all or none, and "
            "this sharding does not give them that. Change it, or pass global_batch_size and a "
            "dataset that every host can read by id."
        )
    config = replace(config, host=jax.process_index(), averages_ranks=False)
    if has_own_samples:
        slices = len(rows.held)
        return replace(config.split_among(rows.ranks), slices=slices, held=tuple(range(slices)))
    return replace(config.split_among(ALONE), slices=rows.slices, held=rows.held)


def _require_initialised(config: Config) -> None:
    launched = environment_ranks()
    # With batch_size alone, the tasks of Slurm or MPI may be separate runs.
    if launched == ALONE and config.may_split:
        launched = scheduler_ranks()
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


def _check_shardings(given: Any) -> Any:
    def check(sharding: Any) -> Any:
        if is_dataclass(sharding):
            # JAX takes a dataclass that is not registered with it for a leaf.
            return _check_shardings(tree.children(sharding))
        if isinstance(sharding, jax.sharding.SingleDeviceSharding):
            mesh = Mesh(np.array(list(sharding.device_set)), ("batch",))
            return NamedSharding(mesh, PartitionSpec())
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding
        raise ConfigError(
            f"sharding must be a NamedSharding over a mesh of devices, or a tree of them, not "
            f'{given!r:.200}. For example: NamedSharding(mesh, PartitionSpec("data")).'
        )

    return jax.tree.map(check, given) if jax.tree.leaves(given) else check(given)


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
