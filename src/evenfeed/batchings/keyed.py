"""What `TokenBudget` and `Buckets` share: each sample belongs to one bucket for good."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenfeed.batchings.table import spell
from evenfeed.errors import ConfigError
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.buckets import Bucket, BucketBatches, BucketOrder, VariableBatching
from evenfeed.plan.hashing import derive_key, digest
from evenfeed.plan.order import Order


class Keyed(VariableBatching):
    _given: str  # the argument that has an entry for each sample
    _lengths: NDArray[Any] | None = None

    def __init__(self, assigned: NDArray[Any], sizes: Mapping[Any, int], label: str) -> None:
        """`assigned` is each sample's bucket, as an index into `sizes`, which is by spec."""
        assigned = assigned.astype(np.min_scalar_type(len(sizes)))  # short keys sort by radix
        self._sizes = dict(sizes)
        self._members = np.argsort(assigned, kind="stable").astype(np.int64, copy=False)
        self._counts = np.bincount(assigned, minlength=len(sizes)).astype(np.int64, copy=False)
        table = (part for spec, size in sizes.items() for part in (spell(spec), size))
        self._label, self._key = label, derive_key(digest(assigned), *table)

    def __repr__(self) -> str:
        return f"<{self._label} for {len(self._members):,} samples>"

    def _lay_out(self, order: Order, samples: int, last: LastBatch) -> tuple[Order, BucketBatches]:
        kind = type(self).__name__
        if type(order) is not Order:
            raise ConfigError(
                f"Weighted draws change with each epoch, so {kind} cannot count its steps ahead. "
                "Use a Schedule or global_batch_size, or repeat samples in the dataset itself."
            )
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
        order = BucketOrder(order.length, order.seed, order.shuffle, self._members, self._counts)
        name = f"{self._label} ({self._key:016x})"
        return order, BucketBatches(name, buckets, order, last, lengths=self._lengths)
