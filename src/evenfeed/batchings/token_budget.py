"""Steps of similar lengths that fill a budget of tokens."""

import math
import numbers
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from evenfeed.batchings.base import Keyed, bucket_type
from evenfeed.errors import ConfigError
from evenfeed.plan.sharding import Split
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, ceil_div, histogram, pieces, starts_of

# A histogram of lengths is much quicker than a sort, as long as it stays small.
_LONGEST_IN_HISTOGRAM = 1 << 22
# Floats that are not rounded to a multiple are told apart in this many steps up to the longest.
_FLOAT_STEPS = 4096


class _Default(int):
    """Eight suits tokens and not seconds, so the default is told from a caller's own."""


_EIGHT_FOR_INTEGERS = _Default(8)


class TokenBudget(Keyed):
    """Each step holds as many samples of similar length as fit, once padded to its `spec`.

    Args:
        lengths: Each sample's number of tokens, or the name of that column in the loader's files.
            They may be floats, such as seconds. The budget and the specs are then in that unit.
        global_max_tokens: The most tokens in an update, over all ranks, padding included.
        num_buckets: The most padded lengths. They are chosen to need the least padding.
        rows_multiple_of: Divides the rows of each full step. Ranks times micro-batches should
            divide it.
        length_multiple_of: Divides each padded length. Floats are rounded up only if it is given.

    Examples:
        >>> import evenfeed
        >>> batching = evenfeed.TokenBudget([8] * 16 + [16] * 8, global_max_tokens=128)
        >>> loader = evenfeed.Loader(range(24), batching=batching)
        >>> sorted((step.spec, len(batch)) for batch, step in loader.steps())
        [(8, 16), (16, 8)]
    """

    _given = "lengths"

    def __init__(
        self,
        lengths: Iterable[float] | str,
        global_max_tokens: float,
        *,
        num_buckets: int = 32,
        rows_multiple_of: int = 8,
        length_multiple_of: float = _EIGHT_FOR_INTEGERS,
    ) -> None:
        self._budget = _positive("global_max_tokens", global_max_tokens)
        self._rows = checks.integer("rows_multiple_of", rows_multiple_of, 1)
        self._unit = _positive("length_multiple_of", length_multiple_of)
        self._unit_of_floats = None if length_multiple_of is _EIGHT_FOR_INTEGERS else self._unit
        self._most_buckets = checks.integer("num_buckets", num_buckets, 1)
        super().__init__(lengths)

    def _sort(self, values: Any) -> None:
        budget = self._budget
        rows = self._rows
        lengths = _checked(self._column or "lengths", values)
        if lengths.dtype.kind == "f" or isinstance(self._unit, float):
            specs, assigned = _assign_floats(lengths, self._unit_of_floats, self._most_buckets)
            _require_floats_fit(lengths, specs[-1], budget, rows)
        else:
            unit = int(self._unit)
            _require_fit(lengths, int(budget), rows, unit)
            edges, assigned = _assign(lengths, unit, self._most_buckets)
            specs = (edges * unit).tolist()
            if self._column is None:
                # The caller may change its array later, unlike a mapped column.
                lengths = lengths.astype(np.min_scalar_type(lengths.max()))
        self._lengths = lengths

        sizes = {spec: _exact(budget) // _exact(spec) // rows * rows for spec in specs}
        label = f"TokenBudget of {budget} tokens in {len(sizes)} buckets"
        self._set_buckets(assigned, sizes, label)

    def check_split(self, split: Split, *, uneven: bool) -> None:
        divisor = split.divisor
        budget = self._budget
        taken = {spec: ceil_div(size, divisor) * _exact(spec) for spec, size in self._sizes.items()}
        length = max(taken, key=taken.__getitem__)
        if taken[length] * divisor > _exact(budget):
            fault = (
                f"a batch padded to {length} would have {_plain(taken[length])} tokens, over its "
                f"share of {_plain(_exact(budget) / divisor)}"
            )
        elif not uneven and any(size % divisor for size in self._sizes.values()):
            fault = "full steps would carry filler, which uneven=True allows"
        else:
            return
        needed = _plain(_exact(max(self._sizes)) * divisor)
        common = math.gcd(*self._sizes.values())
        more = f" and global_max_tokens={needed} or more" if needed > budget else ""
        divisors = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise ConfigError(
            f"With rows_multiple_of={self._rows} on {split.describe()}, {fault}. Pass "
            f"rows_multiple_of={divisor}{more}, which changes the steps. To keep them, have ranks "
            f"(or devices) times micro_batches be one of {divisors}."
        )


def _positive(name: str, value: Any) -> float:
    """A whole number becomes an integer, so that 600 and 600.0 give the same states."""
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and 0 < float(value) < math.inf
    ):
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
    return _plain(_exact(value))


def _exact(number: Any) -> Fraction:
    """The number as it is written, so that 8 rows of 0.1 seconds fit a budget of 0.8."""
    return Fraction(str(number))


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


def _checked(name: str, values: Any) -> Array:
    """Integers may be the caller's own array. Floats are a new one."""
    if isinstance(values, Iterator):
        values = list(values)
    try:
        lengths = checks.uncopied_counts(name, values)
    except ConfigError:
        lengths = checks.costs(name, values).astype(np.float64, copy=False)
    if not lengths.size:
        raise ConfigError("lengths is empty. Give one for each sample.")
    return lengths


def _assign_floats(lengths: Array, unit: float | None, most: int) -> tuple[list[float], Array]:
    """The buckets' padded lengths, and each sample's bucket."""
    step = unit or float(lengths.max()) / _FLOAT_STEPS or 1
    units = np.empty(len(lengths), np.min_scalar_type(int(lengths.max() / step) + 1))
    for piece in pieces(len(lengths)):
        # Without the margin, 0.14 would be more than 7 times 0.02.
        units[piece] = np.ceil(lengths[piece] / step * (1 - 2.0**-22))
    edges, assigned = _assign(units, 1, most)
    if unit is not None:
        return [float(edge * _exact(unit)) for edge in edges.tolist()], assigned
    longest = np.zeros(len(edges))
    np.maximum.at(longest, assigned, lengths)
    # A bucket of empty samples must have a length too.
    return np.where(longest > 0, longest, step).tolist(), assigned


def _require_floats_fit(lengths: Array, padded: float, budget: float, rows: int) -> None:
    fit = _exact(budget) // _exact(padded)
    if fit >= rows:
        return
    id = int(lengths.argmax())
    fewer = f", or rows_multiple_of={fit} or less" if fit else ""
    raise ConfigError(
        f"Sample {id} has the length {lengths[id]} and is padded to {padded}, so a step of "
        f"rows_multiple_of={rows} such rows exceeds global_max_tokens={budget}. Pass "
        f"global_max_tokens={math.ceil(_exact(padded) * rows)} or more{fewer}, or cut the long "
        "samples."
    )


def _assign(lengths: Array, unit: int, most: int) -> tuple[Ids, Array]:
    """The buckets' padded lengths, counted in units, and each sample's bucket."""

    def in_units(some: Array) -> Ids:
        return np.maximum(-(-some.astype(np.int64) // unit), 1)

    present, counts = _count_distinct(lengths)
    units, firsts = np.unique(in_units(present), return_index=True)
    edges = _best_edges(units, np.add.reduceat(counts, firsts), most)
    assigned = np.empty(len(lengths), bucket_type(len(edges)))
    has_table = present[-1] <= _LONGEST_IN_HISTOGRAM
    table = np.searchsorted(edges, in_units(np.arange(present[-1] + 1 if has_table else 0)))
    for piece in pieces(len(lengths)):
        some = lengths[piece]
        assigned[piece] = table[some] if has_table else np.searchsorted(edges, in_units(some))
    return edges, assigned


def _count_distinct(lengths: Array) -> tuple[Ids, Ids]:
    longest = int(lengths.max())
    if longest > _LONGEST_IN_HISTOGRAM:
        present, counts = np.unique(lengths, return_counts=True)
        return present.astype(np.int64), counts
    counts = histogram(lengths, longest + 1)
    return np.flatnonzero(counts), counts[counts > 0]


def _require_fit(lengths: Array, budget: int, rows: int, unit: int) -> None:
    id = int(lengths.argmax())
    longest = max(int(lengths[id]), 1)
    padded = ceil_div(longest, unit) * unit
    if padded * rows <= budget:
        return
    remedies = [f"Pass global_max_tokens={padded * rows} or more"]
    if padded <= budget:
        remedies.append(f"rows_multiple_of={budget // padded} or less")
    if budget // longest > budget // padded:
        remedies.append(
            f"length_multiple_of=1 with rows_multiple_of={min(budget // longest, rows)}"
        )
    if limit := budget // rows // unit * unit:
        remedies.append(
            f"cut the {np.count_nonzero(lengths > limit)} sample(s) longer than {limit}"
        )
    raise ConfigError(
        f"Sample {id} has {lengths[id]} tokens and is padded to {padded}, so a step of "
        f"rows_multiple_of={rows} such rows exceeds global_max_tokens={budget}. "
        f"{', or '.join(remedies)}."
    )


def _best_edges(lengths: Ids, counts: Ids, most: int) -> Ids:
    """At most `most` of the ascending `lengths`, each of which `counts` samples have.

    Padding every sample to the next of them gives the smallest total that any choice does.
    """
    if len(lengths) <= most:
        return lengths
    # Item i of each array is about the i shortest lengths: their samples, their longest length,
    # and the fewest tokens that they need with the buckets so far.
    below = np.concatenate([[0], np.cumsum(counts)])
    edge = np.concatenate([[0], lengths])
    tokens = edge * below
    choices = []
    for _ in range(most - 1):
        tokens, starts = _with_one_more_bucket(tokens, edge, below)
        choices.append(starts)
    ends = [len(lengths)]
    for starts in reversed(choices):
        ends.append(starts[ends[-1]])
    return edge[np.unique(ends)]


def _with_one_more_bucket(tokens: Ids, edge: Ids, below: Ids) -> tuple[Ids, Ids]:
    """For each end, the least tokens and where the last bucket then starts.

    This is dynamic programming with the divide-and-conquer optimisation. A later end never has an
    earlier best start, so each round solves the ends halfway between those solved already.
    """
    last = len(tokens) - 1
    least = np.zeros_like(tokens)
    best = np.zeros_like(tokens)
    for gap in reversed([1 << bit for bit in range(last.bit_length())]):
        ends = np.arange(gap, last + 1, 2 * gap)
        low = best[ends - gap]
        high = np.where(ends + gap <= last, best[np.minimum(ends + gap, last)], last)
        widths = np.minimum(high, ends - 1) - low + 1
        firsts = starts_of(widths)
        start = np.arange(widths.sum()) + np.repeat(low - firsts, widths)
        end = ends.repeat(widths)
        totals = tokens[start] + edge[end] * (below[end] - below[start])
        least[ends] = np.minimum.reduceat(totals, firsts)
        best[ends] = np.minimum.reduceat(np.where(totals == least[end], start, last), firsts)
    return least, best
