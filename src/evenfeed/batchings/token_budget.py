"""Steps of similar lengths that fill a budget of tokens."""

import math
from collections.abc import Iterable

import numpy as np

from evenfeed import options
from evenfeed.batchings.keyed import Keyed
from evenfeed.errors import ConfigError
from evenfeed.plan.edges import best_edges
from evenfeed.plan.hashing import Ids
from evenfeed.plan.split import Split, ceil_div

_LONGEST_TALLIED = 1 << 22  # a table by length is much quicker than a sort, while it is small


class TokenBudget(Keyed):
    """Each step holds as many samples of similar length as fit, once padded to its `spec`.

    Args:
        lengths: Each sample's number of tokens.
        global_max_tokens: The most tokens in an update, over all ranks, padding included.
        num_buckets: The most padded lengths. They are chosen to need the least padding.
        rows_multiple_of: Divides the rows of each full step. Ranks times micro-batches should
            divide it.
        length_multiple_of: Divides each padded length.
    """

    _given = "lengths"

    def __init__(
        self,
        lengths: Iterable[int],
        global_max_tokens: int,
        *,
        num_buckets: int = 32,
        rows_multiple_of: int = 8,
        length_multiple_of: int = 8,
    ) -> None:
        budget = self._budget = options.integer("global_max_tokens", global_max_tokens, 1)
        rows = self._rows = options.integer("rows_multiple_of", rows_multiple_of, 1)
        unit = options.integer("length_multiple_of", length_multiple_of, 1)
        most = options.integer("num_buckets", num_buckets, 1)
        counted = options.counts("lengths", lengths)
        if not counted.size:
            raise ConfigError("lengths is empty. Give one for each sample.")
        _require_fit(counted, budget, rows, unit)
        self._lengths = counted.astype(np.min_scalar_type(counted.max()))

        edges, assigned = _assign(np.maximum(-(-counted // unit), 1), most)
        sizes = {length: budget // length // rows * rows for length in (edges * unit).tolist()}
        super().__init__(assigned, sizes, f"TokenBudget of {budget} tokens in {len(sizes)} buckets")

    def _check_split(self, split: Split, *, uneven: bool) -> None:
        blocks, budget = split.pieces, self._budget
        taken = {length: ceil_div(size, blocks) * length for length, size in self._sizes.items()}
        length = max(taken, key=taken.__getitem__)
        if taken[length] * blocks > budget:
            fault = (
                f"a batch padded to {length} would have {taken[length]} tokens, over its share of "
                f"{budget // blocks}"
            )
        elif not uneven and any(size % blocks for size in self._sizes.values()):
            fault = "full steps would carry filler, which uneven=True allows"
        else:
            return
        needed, common = max(self._sizes) * blocks, math.gcd(*self._sizes.values())
        more = f" and global_max_tokens={needed} or more" if needed > budget else ""
        divisors = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise ConfigError(
            f"With rows_multiple_of={self._rows} on {split.describe()}, {fault}. Pass "
            f"rows_multiple_of={blocks}{more}, which changes the steps. To keep them, have ranks "
            f"(or devices) times micro_batches be one of {divisors}."
        )


def _assign(lengths: Ids, most: int) -> tuple[Ids, Ids]:
    """The buckets' padded lengths, and each sample's bucket."""
    if lengths.max() > _LONGEST_TALLIED:
        edges = best_edges(*np.unique(lengths, return_counts=True), most)
        return edges, np.searchsorted(edges, lengths)
    tally = np.bincount(lengths)
    present = np.flatnonzero(tally)
    edges = best_edges(present, tally[present], most)
    return edges, np.searchsorted(edges, np.arange(len(tally)))[lengths]


def _require_fit(lengths: Ids, budget: int, rows: int, unit: int) -> None:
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
