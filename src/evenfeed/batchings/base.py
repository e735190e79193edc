"""What the variable batchings share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from evenfeed import checks
from evenfeed.arrays import Array
from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Bucket, BucketBatches, LastBatch
from evenfeed.plan.order import Order
from evenfeed.plan.seeds import derive_key, digest
from evenfeed.plan.sharding import Split


class VariableBatching(ABC):
    """What a loader takes as `batching=`: a batch size for each spec, and a way to cut buckets."""

    _sizes: dict[Any, int]

    @property
    def step_sizes(self) -> tuple[int, ...]:
        return tuple(self._sizes.values())

    @abstractmethod
    def lay_out(self, order: Order, samples: int, last: LastBatch) -> tuple[Order, BucketBatches]:
        """Buckets for the first `samples` positions, and the order in which they lie."""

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

    def __init__(self, assigned: Array, sizes: Mapping[Any, int], label: str) -> None:
        """`assigned` is each sample's bucket, as an index into `sizes`, which is by spec."""
        # NumPy sorts small integers by radix, which is much faster.
        assigned = assigned.astype(np.min_scalar_type(len(sizes)))
        self._sizes = dict(sizes)
        self._members = np.argsort(assigned, kind="stable").astype(np.int64, copy=False)
        self._counts = np.bincount(assigned, minlength=len(sizes)).astype(np.int64, copy=False)
        table = (part for spec, size in sizes.items() for part in (stable_repr(spec), size))
        self._label = label
        self._key = derive_key(digest(assigned), *table)

    def __repr__(self) -> str:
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
