"""Catches hosts whose parts of a global array do not fit together, which JAX does not check."""

import itertools
from typing import Any

import jax

from evenfeed.batchings.base import stable_repr
from evenfeed.errors import ConfigError
from evenfeed.jax.hosts import earliest_value
from evenfeed.step import Step, record_of
from evenfeed.util import tree

# All hosts build the loaders that span them in one order.
_checks_made = itertools.count()


class ShapeCheck:
    """Within an epoch, a batch's shapes may depend on its spec and its rows, and nothing else."""

    def __init__(self, *, pmap: bool) -> None:
        self._row_axes = 2 if pmap else 1
        self._number = next(_checks_made)
        self._epoch = -1
        self._shapes_by_spec: dict[str, str] = {}

    def __call__(self, batch: Any, step: Step) -> Any:
        record = record_of(step)
        split = record.split
        # JAX sorts the keys of dicts, but does not open the dataclasses that it does not know.
        leaves = tree.leaves(jax.tree.leaves(batch))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        rows = record.rows * split.world_size * split.slices // len(split.held)
        if self._row_axes == 1 and any(
            len(a) != rows and not a.is_fully_replicated for a in arrays
        ):
            raise ConfigError(
                f"A batch of {rows} rows has arrays of shapes {[a.shape for a in arrays]}. Across "
                "hosts, each needs one item a row. Replicate the others in a tree of shardings."
            )
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            self._shapes_by_spec = {}
        spec = stable_repr(step.spec)
        own = ", ".join(f"{array.dtype}{list(array.shape[self._row_axes :])}" for array in arrays)
        if spec not in self._shapes_by_spec:
            name = f"shapes/{self._number}/{step.epoch}/{spec}"
            self._shapes_by_spec[spec] = earliest_value(name, own)
        if own != self._shapes_by_spec[spec]:
            raise ConfigError(
                f"Rows here are {own}, but were {self._shapes_by_spec[spec]} on another host or in "
                "an earlier batch. All hosts must make the same shapes, so none can pad to its own "
                "longest row. Use Pad(to=LENGTH), or batching=TokenBudget(...)."
            )
        return batch
