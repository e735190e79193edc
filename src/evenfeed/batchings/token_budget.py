"""Steps of similar lengths that fill a budget of tokens."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from evenfeed.batchings.base import Keyed, bucket_type, histogram
from evenfeed.errors import ConfigError
from evenfeed.plan.sharding import Split
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, ceil_div, pieces, starts_of

# A histogram of lengths is much quicker than a sort, as long as it stays small.
_LONGEST_IN_HISTOGRAM = 1 << 22


class TokenBudget(Keyed):
    """Each step holds as many samples of similar length as fit, once padded to its `spec`.

    Args:
        lengths: Each sample's number of tokens, or the name of that column in the loader's files.
        global_max_tokens: The most tokens in an update, over all ranks, padding included.
        num_buckets: The most padded lengths. They are chosen to need the least padding.
        rows_multiple_of: Divides the rows of each full step. Ranks times micro-batches should
            divide it.
        length_multiple_of: Divides each padded length.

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
        lengths: Iterable[int] | str,
        global_max_tokens: int,
        *,
        num_buckets: int = 32,
        rows_multiple_of: int = 8,
        length_multiple_of: int = 8,
    ) -> None:
        self._budget = checks.integer("global_max_tokens", global_max_tokens, 1)
        self._rows = checks.integer("rows_multiple_of", rows_multiple_of, 1)
        self._unit = checks.integer("length_multiple_of", length_multiple_of, 1)
        self._most_buckets = checks.integer("num_buckets", num_buckets, 1)
        super().__init__(lengths)

    def _sort(self, values: Any) -> None:
        budget = self._budget
        rows = self._rows
        unit = self._unit
        counted = checks.uncopied_counts(self._column or "lengths", values)
        if not counted.size:
            raise ConfigError("lengths is empty. Give one for each sample.")
        _require_fit(counted, budget, rows, unit)
        if self._column is None:
            # The caller may change its array later, unlike a mapped column.
            counted = counted.astype(np.min_scalar_type(counted.max()))
        self._lengths = counted

        edges, assigned = _assign(counted, unit, self._most_buckets)
        sizes = {length: budget // length // rows * rows for length in (edges * unit).tolist()}
        label = f"TokenBudget of {budget} tokens in {len(sizes)} buckets"
        self._set_buckets(assigned, sizes, label)

    def check_split(self, split: Split, *, uneven: bool) -> None:
        divisor = split.divisor
        budget = self._budget
        taken = {length: ceil_div(size, divisor) * length for length, size in self._sizes.items()}
        length = max(taken, key=taken.__getitem__)
        if taken[length] * divisor > budget:
            fault = (
                f"a batch padded to {length} would have {taken[length]} tokens, over its share of "
                f"{budget // divisor}"
            )
        elif not uneven and any(size % divisor for size in self._sizes.values()):
            fault = "full steps would carry filler, which uneven=True allows"
        else:
            return
        needed = max(self._sizes) * divisor
        common = math.gcd(*self._sizes.values())
        more = f" and global_max_tokens={needed} or more" if needed > budget else ""
        divisors = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise ConfigError(
            f"With rows_multiple_of={self._rows} on {split.describe()}, {fault}. Pass "
            f"rows_multiple_of={divisor}{more}, which changes the steps. To keep them, have ranks "
            f"(or devices) times micro_batches be one of {divisors}."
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
