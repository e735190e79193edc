"""Turns this host's rows into JAX arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from evenfeed.engine.buffers import is_lent
from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.joining import Joined, with_plain_keys
from evenfeed.jax.rows import Rows, of_rows
from evenfeed.util import tree
from evenfeed.util.arrays import Array

_MISSING = object()


class Jax(Backend, Transfer):
    """`sharding` is one for all arrays, or a tree with one for each part of a batch."""

    def __init__(self, sharding: Any, rows: Rows, mask_key: str | None, *, pmap: bool) -> None:
        self._rows = rows
        self._pmap = pmap
        # A step's arrays get the finest of the leaves' ways to split rows.
        by_rows = map(of_rows, jax.tree.leaves(sharding))
        self._for_steps = min(by_rows, key=lambda each: each.shard_shape((rows.slices,)))
        if mask_key is not None and isinstance(sharding, Mapping):
            sharding = {mask_key: self._for_steps, **sharding}
        self._sharding = sharding

    def on_host(self) -> Backend:
        return Backend()

    def open_transfer(self) -> Transfer:
        return self

    def start(self, batch: Any) -> Any:
        """JAX copies in the background, and holds on to the source for as long as it needs it."""
        return self._walk(batch, self._sharding, "batch")

    def convert(self, array: Array) -> Any:
        # Of a step's arrays, only the ids can fail to be placed.
        return self._place(array, self._for_steps, "step.ids")

    def _walk(self, value: Any, sharding: Any, path: str) -> Any:
        def walk(item: Any, key: Any) -> Any:
            part = _part(sharding, key)
            if self._pmap and type(key) is Joined and part is not None:
                raise ConfigError(
                    f"{path}[{key!r}] is joined over all rows, so pmap would give a device the "
                    'values of other rows than its own. Use layout="jit", or pad it in each row.'
                )
            return self._walk(item, part, f"{path}[{key!r}]")

        if sharding is None or isinstance(value, str | bytes):
            return value
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.ndim == 0 or array.dtype.kind in "OSUMmT":
                return value
            if not isinstance(sharding, NamedSharding):
                raise ConfigError(
                    f"The tree of shardings has none for {path}. Give it one, or None to keep it "
                    "on the host."
                )
            return self._place(array, sharding, path)
        parts = tree.children(value)
        if parts is not None:
            placed = {key: walk(item, key) for key, item in parts.items()}
            # jit takes a dict, but not every other mapping.
            if isinstance(value, Mapping):
                return with_plain_keys(placed)
            return tree.rebuild(value, placed)

        # What is left may be of a class that is registered with JAX.
        leaves, structure = jax.tree.flatten(value)
        if jax.tree_util.treedef_is_leaf(structure):
            return value
        if not isinstance(sharding, NamedSharding):
            sharding = jax.tree.leaves(sharding, is_leaf=lambda part: part is None)
        return jax.tree.unflatten(structure, [walk(leaf, i) for i, leaf in enumerate(leaves)])

    def _place(self, array: Array, sharding: NamedSharding, path: str) -> jax.Array:
        slices, held, _ = self._rows
        if len(held) == slices and not self._pmap:
            # This host has the whole array, so its first axis need not be rows.
            array = _private(array, path)
            return _assemble(array.shape, sharding, array.__getitem__, path)
        size, remainder = divmod(len(array), len(held))
        if remainder or not size:
            raise ConfigError(
                f"{path} has shape {array.shape}, and this host's {len(held)} shards of rows do "
                "not divide its first axis. Give it one item a row, or keep it on the host with "
                "None in a tree of shardings."
            )
        array = _private(array, path)
        if self._pmap:
            array = array.reshape(len(held), size, *array.shape[1:])
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        def part(index: Any) -> Array:
            rows = range(size * slices)[index[0]]
            start = held.index(rows.start // size) * size
            return array[start : start + len(rows), *index[1:]]

        return _assemble((size * slices, *array.shape[1:]), sharding, part, path)


def _assemble(
    shape: tuple[int, ...], sharding: NamedSharding, part: Callable[[Any], Array], path: str
) -> jax.Array:
    try:
        return jax.make_array_from_callback(shape, of_rows(sharding, len(shape)), part)
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"{path}, of shape {shape}, cannot be placed: {error} Change the array, or pass a tree "
            "of shardings that gives it another, or None."
        ) from error


def _part(sharding: Any, key: Any) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding
    if isinstance(sharding, Mapping):
        return sharding.get(key, _MISSING)
    if isinstance(sharding, tuple | list) and isinstance(key, int):
        return sharding[key] if key < len(sharding) else _MISSING
    return getattr(sharding, str(key), _MISSING)


def _private(array: Array, path: str) -> Array:
    """The array in JAX's dtype, in memory that nobody will write to while JAX has it.

    On the CPU, JAX reads the memory later or never copies it. The engine's own is safe, since it
    is reused only when the last view of it is gone.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array if is_lent(array) else array.copy()
    narrow = array.astype(dtype)
    if dtype.kind in "iu" and (wrong := narrow != array).any():
        raise ConfigError(
            f"{path} holds {array[wrong][0]}, which JAX would turn into {narrow[wrong][0]} as "
            f'{dtype}. Call jax.config.update("jax_enable_x64", True), or keep the number on the '
            "host: as a string, or with None in a tree of shardings."
        )
    return narrow
