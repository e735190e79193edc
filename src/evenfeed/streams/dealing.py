"""Deals what is left of a stream's epoch to other ranks and workers than those that began it.

Say that two origins, A and B, are dealt to three readers. Each gets two thirds of an origin:

    reader 0    A, where index % 3 is 0 or 1
    reader 1    A, where it is 2; and B, where it is 0
    reader 2    B, where it is 1 or 2

At the next resume, reader 0 may be at index 90 of A, and reader 1 at 95. Their claims are merged:
reader 0's from 90 to 95, and all of A from 95 on. That is then dealt like any other origin.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction

from evenfeed.streams.parts import Claim, Origin, Part
from evenfeed.streams.reader import ShardPlace


def parts_left(origin: Origin, cursor: ShardPlace, block_batches: int) -> tuple[Part, ...]:
    """What the reader at `origin` has not handed out. It may have been reading parts itself."""
    if cursor.ended:
        return ()
    if cursor.parts is not None:
        return cursor.parts
    start = (cursor.block * block_batches + cursor.batches) * origin.rows
    return (Part(origin, cursor._replace(batches=0), (Claim(start),)),)


def deal(parts: Iterable[Part], readers: int) -> list[ShardPlace]:
    """A cursor for each new reader.

    Nobody knows how long the origins are, so they count as equal. They are laid end to end, and
    that line is cut into equal lengths. A reader then shares at most two origins with others.
    """
    by_origin = defaultdict(list)
    for part in parts:
        by_origin[part.origin].append(part)
    merged = [_merge(by_origin[origin]) for origin in sorted(by_origin)]
    each = sum((_share(part.claims) for part in merged), Fraction()) / readers

    dealt: list[list[Part]] = [[] for _ in range(readers)]
    start = Fraction()
    for part in merged:
        share = _share(part.claims)
        takers = range(math.floor(start / each), math.ceil((start + share) / each))
        if len(takers) == 1:
            dealt[takers[0]].append(part)
        else:
            edges = [(reader * each - start) / share for reader in takers[1:]]
            for reader, piece in zip(takers, _cut(part, edges), strict=True):
                # Shared parts are opened first, so that those who share one stay close together.
                dealt[reader].insert(0, piece)
        start += share
    # Batch 0 always begins an epoch afresh, so these are numbered from 1.
    return [ShardPlace(block=1, ended=not own, parts=tuple(own)) for own in dealt]


def _merge(parts: list[Part]) -> Part:
    claims = [claim for part in parts for claim in part.claims]
    if _share(claims) == 1:
        # From the furthest reader on, every sample is unread. Saying so keeps the state small.
        furthest = max(claim.start for claim in claims if claim.stop is None)
        ended = [each._replace(stop=furthest) if each.stop is None else each for each in claims]
        claims = [each for each in ended if each.start != each.stop] + [Claim(furthest)]
    cursor = min((part.cursor for part in parts), key=lambda cursor: cursor.block)
    return Part(parts[0].origin, cursor, tuple(claims))


def _share(claims: Iterable[Claim]) -> Fraction:
    """How much of the far end of their origin they hold."""
    endless = [claim for claim in claims if claim.stop is None]
    shares = (math.prod(Fraction(high - low, n) for n, low, high in each.cuts) for each in endless)
    return Fraction(sum(shares))


def _cut(part: Part, edges: list[Fraction]) -> Iterator[Part]:
    """The pieces between these points, which lie between 0 and 1."""
    period = math.lcm(*(edge.denominator for edge in edges))
    for low, high in itertools.pairwise([0, *(int(edge * period) for edge in edges), period]):
        claims = (each._replace(cuts=(*each.cuts, (period, low, high))) for each in part.claims)
        yield part._replace(claims=tuple(claims))
