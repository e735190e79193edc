"""What the variable batchings share."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Bucket, BucketBatches, LastBatch
from evenfeed.plan.order import Order
from evenfeed.plan.seeds import derive_key, digest
from evenfeed.plan.sharding import Split
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, index_type, pieces, starts_of


class VariableBatching(ABC):
    """What a loader takes as `batching=`: a batch size for each spec, and a way to cut buckets."""

    _sizes: dict[Any, int]

    @property
    def step_sizes(self) -> tuple[int, ...]:
        return tuple(self._sizes.values())

    @abstractmethod
    def lay_out(self, order: Order, samples: int, last: LastBatch) -> tuple[Order, BucketBatches]:
        """Buckets for the first `samples` positions, and the order in which they lie."""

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
        self._members = _sort_by_bucket(assigned, self._counts)
        table = (part for spec, size in sizes.items() for part in (stable_repr(spec), size))
        self._label = label
        self._key = derive_key(digest(assigned), *table)

    def __repr__(self) -> str:
        if self._column is not None:
            return f"<{type(self).__name__} by the column {self._column!r}>"
        return f"<{self._label} for {len(self._members):,} samples>"

    def lay_out(self, order: Order, samples: int, last: LastBatch) -> tuple[Order, BucketBatches]:
        kind = type(self).__name__
        order = order.by_bucket(self._members, self._counts)
        if len(self._members) != order.length:
            raise ConfigError(
                f"{kind} has {len(self._members)} {self._given} for {order.length} samples. Give "
                "one for each sample, taken after any filter or split."
            )
        if last == "drop" or samples < order.length:
            raise ConfigError(
                f"Under {kind} every bucket ends in a partial step, so dropping those could lose "
                'most of a small dataset. Remove drop_last, or pass last_batch="pad" for one '
                "shape a bucket."
            )
        buckets = [
            Bucket(count, size, spec)
            for count, (spec, size) in zip(self._counts.tolist(), self._sizes.items(), strict=True)
        ]
        name = f"{self._label} ({self._key:016x})"
        return order, BucketBatches(name, buckets, order, last, lengths=self._lengths)


def bucket_type(buckets: int) -> np.dtype[Any]:
    """A state's name for the batching is a hash of bucket numbers in this type."""
    return np.min_scalar_type(buckets)


def histogram(values: Array, length: int) -> Ids:
    counts = np.zeros(length, np.int64)
    for piece in pieces(len(values)):
        found = np.bincount(values[piece].astype(np.int64))
        counts[: len(found)] += found
    return counts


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
