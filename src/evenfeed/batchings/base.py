"""What the variable batchings share."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Batching, Bucket, BucketBatches, LastBatch
from evenfeed.plan.blocks import LaneSharding
from evenfeed.plan.bucket_lanes import BucketLanes, in_buckets
from evenfeed.plan.filling import FilledBatches, ListedSharding
from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.order import BucketOrder
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import derive_key, digest
from evenfeed.plan.sharding import Sharding, Split
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, histogram, index_type, pieces, starts_of
from evenfeed.util.recent import Recent


class VariableBatching(ABC):
    """What a loader takes as `batching=`: a batch size for each spec, and a way to cut buckets."""

    _sizes: dict[Any, int]
    # This ends the error for a state that has other steps.
    resuming_advice = ""

    @property
    def step_sizes(self) -> tuple[int, ...]:
        return tuple(self._sizes.values())

    @abstractmethod
    def lay_out(self, layout: Layout, samples: int, last: LastBatch) -> tuple[Layout, Batching]:
        """Steps for the first `samples` positions, and the layout in which they lie."""

    def with_columns(self, column: Callable[[str], Array]) -> "VariableBatching":
        """Return this batching for data that has these columns."""
        return self

    def check_split(self, split: Split, *, uneven: bool) -> None:
        """Raise unless these ranks and micro-batches can share the steps."""
        if uneven:
            return
        for spec, size in self._sizes.items():
            split.require_divisible(f"global_batch_sizes[{spec!r}]", size)


class Keyed(VariableBatching):
    """A batching in which each sample belongs to one bucket for good."""

    _given: str  # This names the argument that has an entry for each sample.
    _lengths: Array | None = None
    # If that argument names a column, only a copy from `with_columns` has buckets.
    _column: str | None = None

    def __init__(self, values: Any) -> None:
        if isinstance(values, str):
            self._column = values
        else:
            self._sort(values)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle of version 0.2.0 lists each bucket's members in place of each id's bucket."""
        self.__dict__ = {**fields, "_sorted": Recent(1)}
        if "_members" in fields:
            numbers = np.arange(len(self._counts), dtype=bucket_type(len(self._counts)))
            self._assigned = numbers.repeat(self._counts)[self.__dict__.pop("_members").argsort()]

    def with_columns(self, column: Callable[[str], Array]) -> "Keyed":
        if self._column is None:
            return self
        batching = copy.copy(self)
        batching._sort(column(self._column))  # noqa: SLF001
        return batching

    @abstractmethod
    def _sort(self, values: Any) -> None:
        """Check the samples' values, and call `_set_buckets`."""

    def _set_buckets(self, assigned: Array, sizes: Mapping[Any, int], label: str) -> None:
        """`assigned` is each sample's bucket, as an index into `sizes`, which is by spec."""
        assigned = assigned.astype(bucket_type(len(sizes)), copy=False)
        self._sizes = dict(sizes)
        self._counts = histogram(assigned, len(sizes))
        self._assigned = assigned
        self._sorted: Recent[Array] = Recent(1)
        table = (part for spec, size in sizes.items() for part in (stable_repr(spec), size))
        self._label = label
        self._key = derive_key(digest(assigned), *table)

    def __repr__(self) -> str:
        if self._column is not None:
            return f"<{type(self).__name__} by the column {self._column!r}>"
        return f"<{self._label} for {len(self._assigned):,} samples>"

    def require_length(self, ids: int) -> None:
        if len(self._assigned) != ids:
            raise ConfigError(
                f"{type(self).__name__} has {len(self._assigned)} {self._given} for {ids} samples. "
                "Give one for each sample, taken after any filter or split. Under Weighted those "
                "are its dataset's, and under a Mix those of its sources, end to end."
            )

    def lay_out(self, layout: Layout, samples: int, last: LastBatch) -> tuple[Layout, Batching]:
        order = layout.order
        buckets = [
            Bucket(count, size, spec)
            for count, (spec, size) in zip(self._counts.tolist(), self._sizes.items(), strict=True)
        ]
        # Without the partial steps, the others have other numbers.
        name = f"{self._label} ({self._key:016x}){', full steps only' * (last == 'drop')}"
        of_ids: dict[str, Any] = {"assigned": self._assigned, "lengths": self._lengths}
        if order.is_plain:
            members = self._members()
            order = BucketOrder(
                samples, order.seed, order.shuffle, members, self._counts, order.name
            )
        elif isinstance(order, LaneOrder):
            order = in_buckets(order, buckets, self._members(), drops=last == "drop")
            buckets = order.buckets
            layout = layout._replace(sharding=BucketLanes(order))
        elif type(layout.sharding) in (Sharding, LaneSharding):
            filled = FilledBatches(
                name, buckets, order, last, samples=samples, cut=layout.cut, **of_ids
            )
            return layout._replace(sharding=ListedSharding(order)), filled
        else:
            raise ConfigError(
                f"This source ({order.name}) deals its samples to the ranks by itself, which "
                f"{type(self).__name__} cannot follow. Use a Schedule or global_batch_size."
            )
        return layout._replace(order=order), BucketBatches(name, buckets, order, last, **of_ids)

    def _members(self) -> Array:
        """The ids, bucket by bucket."""
        return self._sorted.recall(None, lambda: _sort_by_bucket(self._assigned, self._counts))


def bucket_type(buckets: int) -> np.dtype[Any]:
    """A state's name for the batching is a hash of bucket numbers in this type."""
    return np.min_scalar_type(buckets)


def _sort_by_bucket(assigned: Array, counts: Ids) -> Array:
    """A stable counting sort, which needs no memory for each sample but that of its result."""
    members = np.empty(len(assigned), index_type(len(assigned)))
    ends = starts_of(counts)
    for piece in pieces(len(assigned)):
        order = np.argsort(assigned[piece], kind="stable")
        found = histogram(assigned[piece], len(counts))
        places = np.arange(len(order)) + np.repeat(ends - starts_of(found), found)
        members[places] = order + piece.start
        ends += found
    return members


def check_sizes(sizes: Any) -> dict[Any, int]:
    if not isinstance(sizes, Mapping) or not sizes:
        raise ConfigError(
            "global_batch_sizes must map each spec to its rows per update, such as "
            f"{{128: 256, 512: 64}}, not {sizes!r:.100}."
        )
    return {
        spec: checks.integer(f"global_batch_sizes[{spec!r}]", size, 1)
        for spec, size in sizes.items()
    }


def stable_repr(spec: Any) -> str:
    """A spec as text that is the same in every process and with every version of NumPy."""
    if isinstance(spec, np.generic):
        return repr(spec.item())
    if isinstance(spec, tuple):
        return f"({', '.join(map(stable_repr, spec))})"
    if isinstance(spec, frozenset):
        return f"{{{', '.join(sorted(map(stable_repr, spec)))}}}"
    return re.sub(r" at 0x\w+", "", repr(spec)).replace("__mp_main__", "__main__")
