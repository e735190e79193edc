"""Catches hosts whose parts of a global array do not fit together, which JAX does not check."""

from typing import Any

import jax

from evenfeed.agreement import Agreement
from evenfeed.batchings.table import spell
from evenfeed.errors import ConfigError
from evenfeed.jax.hosts import find_hosts
from evenfeed.plan.step import Step
from evenfeed.ranks import ALONE


class SameShapes:
    """Within an epoch, a batch's shapes may depend on its spec and its rows, and nothing else."""

    def __init__(self, *, pmap: bool) -> None:
        self._row_axes = 2 if pmap else 1
        self._agreement = Agreement(find_hosts)
        self._agreement.announce(ALONE, {})
        self._epoch, self._agreed = -1, dict[str, str]()

    def __call__(self, batch: Any, step: Step) -> Any:
        split, axes = step._plan.split, self._row_axes
        arrays = _arrays(batch)
        rows = step._rows[0] * split.world_size * split.shards // len(split.held)
        if axes == 1 and any(len(a) != rows and not a.is_fully_replicated for a in arrays):
            raise ConfigError(
                f"A batch of {rows} rows has arrays of shapes {[a.shape for a in arrays]}. Across "
                "hosts, each needs one item a row. Replicate the others in a tree of shardings."
            )
        if step.epoch != self._epoch:
            self._epoch, self._agreed = step.epoch, {}
        spec = spell(step.spec)
        mine = ", ".join(f"{array.dtype}{list(array.shape[axes:])}" for array in arrays)
        if spec not in self._agreed:
            self._agreed[spec] = self._agreement.first(ALONE, f"{step.epoch}/{spec}", mine)
        if mine != self._agreed[spec]:
            raise ConfigError(
                f"Rows here are {mine}, but were {self._agreed[spec]} on another host or in an "
                "earlier batch. All hosts must make the same shapes, so none can pad to its own "
                "longest row. Use Pad(to=LENGTH), or batching=TokenBudget(...)."
            )
        return batch


def _arrays(batch: Any) -> list[jax.Array]:
    found = []
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, jax.Array):
            found.append(leaf)
        elif fields := getattr(leaf, "__dataclass_fields__", None):
            found += _arrays([getattr(leaf, name) for name in fields])
    return found
