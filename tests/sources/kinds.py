"""Every kind of source, for the suite of the promises. A new source joins it with a line in KINDS.

A builder gets a `Place`, and returns that rank's source. Each sample must be made from its own id.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from evenfeed import Chunked, Mix, Partitioned, Presplit, Ranges, Weighted
from tests.sources import stored
from tests.sources.outside import Rotated
from tests.support import Calls

LEFT_OUT = -1


class Place(NamedTuple):
    length: int  # An epoch has this many samples.
    sample: Callable
    rank: int
    world_size: int

    def cut(self, length, parts):
        """Sizes that sum to `length`, and are the same on every rank. Some may be 0."""
        rng = np.random.default_rng(self.length)
        return rng.multinomial(length, rng.dirichlet(np.full(parts, 0.5)))


def plain(place, ids=None):
    ids = range(place.length) if ids is None else ids
    return Calls(len(ids), lambda index: place.sample(int(ids[index])))


def partitioned(place, ids=None):
    ids = np.arange(place.length) if ids is None else ids
    sizes = place.cut(len(ids), 1 + place.length % 12)
    groups = np.split(ids, np.cumsum(sizes)[:-1])
    return Partitioned(lambda chosen: plain(place, np.hstack([groups[g] for g in chosen])), sizes)


def ranges(inner):
    def build(place, ids=None):
        ids = np.arange(place.length) if ids is None else ids
        first, second = np.array_split(ids, 2)
        whole = np.hstack([[LEFT_OUT], second, [LEFT_OUT] * 3, first, [LEFT_OUT]])
        start = len(second) + 4
        return Ranges(inner(place, whole), [start, 0, 1], [start + len(first), 0, 1 + len(second)])

    return build


def weighted(inner, **options):
    """Only the first of every three samples has no weight."""

    def build(place, ids=None):
        ids = np.arange(2 * place.length + 1) if ids is None else ids
        weights = np.arange(len(ids)) % 3
        samples = np.where(weights > 0, ids, LEFT_OUT)
        return Weighted(inner(place, samples), weights, place.length, **options)

    return build


def chunked(place, ids=None):
    return Chunked(plain(place, ids), 1 + place.length % 9, lanes=1 + place.length % 7)


def share_sizes(place):
    return 1 + place.cut(place.length - place.world_size, place.world_size)


def presplit(inner):
    def build(place):
        sizes = share_sizes(place)
        shares = np.split(np.arange(place.length), np.cumsum(sizes)[:-1])
        return Presplit(inner(place, shares[place.rank]), sizes)

    return build


def presplit_weighted(place):
    sizes = share_sizes(place)
    ids = np.arange(4 + place.rank) * place.world_size + place.rank
    return Presplit(weighted(plain)(place._replace(length=sizes[place.rank]), ids), sizes)


def subset(inner):
    def build(place, ids=None):
        from torch.utils.data import Subset

        ids = np.arange(place.length) if ids is None else ids
        indices = np.random.default_rng(0).permutation(len(ids) + 3)[: len(ids)]
        whole = np.full(len(ids) + 3, LEFT_OUT)
        whole[indices] = ids
        return Subset(inner(place, whole), indices.tolist())

    return build


def mix(*inners):
    """The weights are the sources' lengths, so that an epoch has each of their samples once."""

    def build(place):
        parts = [ids for ids in np.array_split(np.arange(place.length), len(inners)) if len(ids)]
        sources = {f"s{9 - n}": inners[n](place, ids) for n, ids in enumerate(parts)}
        return Mix(sources, [len(ids) for ids in parts], place.length)

    return build


class Kind(NamedTuple):
    build: Callable
    draws: bool = False  # An epoch is drawn at random, so it need not hold every id.
    repeats: bool = False  # An id may come twice in an epoch.
    lanes: bool = False  # Every step has its full shape, and filler may be on any rank.
    shares: bool = False  # The steps depend on the ranks, which must divide them.
    by_source: bool = False  # A batch is read one source after another.
    by_chunk: bool = False  # A sample is read along with the rest of its chunk.


KINDS = {
    "plain": Kind(plain),
    "Ranges": Kind(ranges(plain)),
    "Partitioned": Kind(partitioned, lanes=True),
    "Ranges(Partitioned)": Kind(ranges(partitioned), lanes=True),
    "Ranges(Ranges(Partitioned))": Kind(ranges(ranges(partitioned)), lanes=True),
    "Weighted": Kind(weighted(plain), draws=True, repeats=True),
    "Weighted without replacement": Kind(weighted(plain, replacement=False), draws=True),
    "Weighted(Ranges)": Kind(weighted(ranges(plain)), draws=True, repeats=True),
    "Weighted(Partitioned)": Kind(weighted(partitioned), draws=True, repeats=True, lanes=True),
    "Weighted(Ranges(Partitioned))": Kind(
        weighted(ranges(partitioned)), draws=True, repeats=True, lanes=True
    ),
    "Presplit": Kind(presplit(plain), shares=True),
    "Presplit(Ranges)": Kind(presplit(ranges(plain)), shares=True),
    "Presplit(Weighted)": Kind(presplit_weighted, draws=True, repeats=True, shares=True),
    "Parquet": Kind(stored.parquet),
    "Ranges(JsonLines)": Kind(ranges(stored.json_lines)),
    "Tar": Kind(stored.tar),
    "Tokens": Kind(stored.tokens),
    "Megatron": Kind(stored.megatron),
    "Mds": Kind(stored.mds),
    "Files": Kind(stored.text),
    "Tokens without lanes": Kind(partial(stored.tokens, lanes=None)),
    "Subset(Ranges(Ranges(Tokens)))": Kind(subset(ranges(ranges(stored.tokens)))),
    "Mix(files)": Kind(mix(stored.parquet, stored.tar), by_source=True),
    "Chunked": Kind(chunked, by_chunk=True),
    "Mix": Kind(mix(plain, partitioned, ranges(plain)), by_source=True),
    "Mix(Packed(files))": Kind(mix(stored.packed, stored.packed), by_source=True),
    "Mix(Packed(files, concat))": Kind(
        mix(partial(stored.packed, strategy="concat"), stored.packed), by_source=True
    ),
    "from outside": Kind(lambda place: Rotated(plain(place))),
}
