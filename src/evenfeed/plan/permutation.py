"""A keyed permutation of range(size) that is evaluated at any position, with no table."""

import numpy as np

from evenfeed.plan.seeds import Words, derive_key, hash_counters, mix
from evenfeed.util.arrays import Ids, segment_of, starts_of

# A Feistel network on halves of a few bits is far from uniform. Sorting by hash is exactly so.
_LARGEST_SORTED = 4096
_LARGEST_SORTED_EACH = 64  # This limit is lower because each key costs a sort.
_ROUNDS = 8
_HALF_WORD = np.uint64(32)


def permute(positions: Ids, size: int, key: int) -> Ids:
    """Where the permutation chosen by `key` sends each of `positions`."""
    if size <= _LARGEST_SORTED:
        table = np.argsort(hash_counters(key, np.arange(size, dtype=np.int64)))
        return table[positions].astype(np.int64, copy=False)

    return _walk(positions, size, hash_counters(key, np.arange(_ROUNDS, dtype=np.int64))[:, None])


def permute_within(positions: Ids, sizes: Ids, *purpose: int | str) -> Ids:
    """Shuffle each of several segments, which lie end to end, within itself."""
    starts = starts_of(sizes)
    segments = segment_of(starts, positions)
    permuted = np.empty_like(positions)
    for segment in np.unique(segments).tolist():
        start = starts[segment]
        inside = segments == segment
        key = derive_key(*purpose, segment)
        permuted[inside] = start + permute(positions[inside] - start, int(sizes[segment]), key)
    return permuted


def permute_each(positions: Ids, size: int, keys: Words) -> Ids:
    """As `permute`, but each position has a permutation of its own, chosen by its key."""
    if size <= _LARGEST_SORTED_EACH:
        distinct, which = np.unique(keys, return_inverse=True)
        tables = np.argsort(hash_counters(distinct[:, None], np.arange(size, dtype=np.int64)))
        return np.asarray(tables[which, positions], np.int64)
    return _walk(positions, size, hash_counters(keys, np.arange(_ROUNDS, dtype=np.int64)[:, None]))


def permute_ragged(positions: Ids, sizes: Ids, keys: Words) -> Ids:
    """As `permute_each`, but each position has a size of its own too."""
    permuted = np.empty_like(positions)
    is_small = sizes <= _LARGEST_SORTED_EACH
    for chosen, method in ((is_small, _sort_ragged), (~is_small, _walk_ragged)):
        if chosen.any():
            permuted[chosen] = method(positions[chosen], sizes[chosen], keys[chosen])
    return permuted


def _sort_ragged(positions: Ids, sizes: Ids, keys: Words) -> Ids:
    """Equal keys must come with equal sizes."""
    distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
    columns = np.arange(sizes.max())
    hashes = hash_counters(distinct[:, None], columns)
    hashes[columns >= sizes[first, None]] = np.iinfo(np.uint64).max
    return np.asarray(np.argsort(hashes, kind="stable")[which, positions], np.int64)


def _walk_ragged(positions: Ids, sizes: Ids, keys: Words) -> Ids:
    """A Feistel network and cycle walking, as in `_walk`, on a grid for each position."""
    # The exponent of a float is the bit length of the integer.
    low_bits = np.frexp(sizes - 1)[1].astype(np.uint64) // np.uint64(2)
    low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
    radix = ((sizes - 1).astype(np.uint64) >> low_bits) + np.uint64(1)
    high = positions.astype(np.uint64) >> low_bits
    low = positions.astype(np.uint64) & low_mask
    for round_keys in hash_counters(keys, np.arange(_ROUNDS).reshape(-1, 2, 1)):
        high += (mix(low ^ round_keys[0]) >> _HALF_WORD) * radix >> _HALF_WORD
        np.minimum(high, high - radix, out=high)
        low ^= mix(high ^ round_keys[1]) & low_mask
    values: Ids = (high << low_bits | low).view(np.int64)
    outside = values >= sizes
    if outside.any():
        values[outside] = _walk_ragged(values[outside], sizes[outside], keys[outside])
    return values


def _walk(positions: Ids, size: int, round_keys: Words) -> Ids:
    """`round_keys` has a row for each round, and one column or one for each position."""
    values = _feistel(positions.astype(np.uint64), size, round_keys)
    # The network's domain is a little larger than size. Cycle walking permutes a value again
    # until it is in range, which keeps the map a bijection.
    outside = np.flatnonzero(values >= np.uint64(size))
    while outside.size:
        keys = round_keys if round_keys.shape[1] == 1 else round_keys[:, outside]
        values[outside] = _feistel(values[outside], size, keys)
        outside = outside[values[outside] >= np.uint64(size)]
    return values.view(np.int64)


def _feistel(values: Words, size: int, round_keys: Words) -> Words:
    """Permute the smallest grid of (high, low) pairs that holds `size` values.

    The high half has any radix, not only a power of two, so few values fall outside.
    """
    width = (size - 1).bit_length() // 2
    low_bits = np.uint64(width)
    low_mask = np.uint64((1 << width) - 1)
    radix = np.uint64(((size - 1) >> width) + 1)

    def for_high(low: Words, key: Words) -> Words:
        return (mix(low ^ key) >> _HALF_WORD) * radix >> _HALF_WORD

    def for_low(high: Words, key: Words) -> Words:
        return mix(high ^ key) & low_mask

    high = values >> low_bits
    low = values & low_mask
    count = max(int(radix), 1 << width)
    # With fewer halves than values, it is quicker to hash each half once and look it up.
    has_tables = round_keys.shape[1] == 1 and count < len(values) // 2
    rounds = round_keys[::2], round_keys[1::2]
    if has_tables:
        halves = np.arange(count, dtype=np.uint64)
        rounds = for_high(halves, rounds[0]), for_low(halves, rounds[1])
    step_high, step_low = (_look_up, _look_up) if has_tables else (for_high, for_low)
    for of_high, of_low in zip(*rounds, strict=True):
        high += step_high(low, of_high)
        # This is a modulo without division: below the radix, the difference wraps around.
        np.minimum(high, high - radix, out=high)
        low ^= step_low(high, of_low)
    permuted: Words = high << low_bits | low
    return permuted


def _look_up(halves: Words, table: Words) -> Words:
    return table.take(halves.view(np.int64), mode="wrap")
