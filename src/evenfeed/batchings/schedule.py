"""Steps that each choose a spec, such as a sequence length, whatever their samples are."""

import math
import numbers
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from evenfeed.batchings.base import VariableBatching, check_sizes, stable_repr
from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Batching, Bucket, BucketBatches, LastBatch
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import derive_key


class Schedule(VariableBatching):
    """Each step takes one spec, which transforms see, and that spec's number of samples.

    Every epoch has the same steps in a new order. Only its last step can be partial.

    Args:
        global_batch_sizes: Rows per update over all ranks, by spec.
        probs: Each spec's share of the steps, by spec or in the same order. Equal by default.

    Examples:
        >>> import evenfeed
        >>> loader = evenfeed.Loader(range(12), batching=evenfeed.Schedule({128: 4, 256: 2}))
        >>> sorted((step.spec, len(batch)) for batch, step in loader.steps())
        [(128, 4), (128, 4), (256, 2), (256, 2)]
    """

    def __init__(
        self,
        global_batch_sizes: Mapping[Any, int],
        probs: Mapping[Any, float] | Iterable[float] | None = None,
    ) -> None:
        sizes = check_sizes(global_batch_sizes)
        self._shares = {spec: p for spec, p in _check_probs(probs, list(sizes)).items() if p}
        self._sizes = {spec: sizes[spec] for spec in self._shares}

    def __repr__(self) -> str:
        return f"<Schedule of {self._sizes}>"

    def lay_out(self, layout: Layout, samples: int, last: LastBatch) -> tuple[Layout, Batching]:
        buckets = self._apportion(samples)
        key = derive_key(*(stable_repr(bucket) for bucket in buckets))
        name = f"Schedule of {len(self._sizes)} specs ({key:016x})"
        partial = buckets[-1].samples < buckets[-1].global_size
        return layout, BucketBatches(name, buckets, layout.order, last, keeps_last=partial)

    def _apportion(self, samples: int) -> list[Bucket]:
        """Whole steps for each spec, within one of its share, and then what is left over."""
        sizes = self._sizes
        per_step = sum(share * sizes[spec] for spec, share in self._shares.items())
        due = {spec: samples * share / per_step for spec, share in self._shares.items()}
        steps = {spec: math.floor(count) for spec, count in due.items()}
        left = samples - sum(count * sizes[spec] for spec, count in steps.items())
        too_large = []
        # The specs with the largest remainders each get one more step, if it fits.
        for spec in sorted(due, key=lambda spec: -(due[spec] % 1)):
            if sizes[spec] <= left:
                steps[spec] += 1
                left -= sizes[spec]
            else:
                too_large.append(spec)
        buckets = [Bucket(n * sizes[spec], sizes[spec], spec) for spec, n in steps.items() if n]
        if left:
            buckets.append(Bucket(left, sizes[too_large[0]], too_large[0]))
        return buckets


def _check_probs(probs: Any, specs: list[Any]) -> dict[Any, Fraction]:
    """Returns fractions, so that no machine rounds a count of steps differently."""
    if probs is None:
        return dict.fromkeys(specs, Fraction(1))
    if isinstance(probs, Mapping):
        values = [probs[spec] for spec in specs] if probs.keys() == set(specs) else []
    else:
        listed = probs.tolist() if hasattr(probs, "tolist") else probs
        values = list(listed) if isinstance(listed, Iterable) else []
    if len(values) != len(specs):
        raise ConfigError(f"probs must have one number for each of {specs}, not {probs!r:.100}.")
    valid = all(isinstance(p, numbers.Real) and 0 <= float(p) < math.inf for p in values)
    if not (valid and any(values)):
        raise ConfigError(f"probs must be finite, at least 0 and not all 0, not {probs!r:.100}.")
    return {spec: Fraction(float(p)) for spec, p in zip(specs, values, strict=True)}
