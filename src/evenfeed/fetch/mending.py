"""Turns the samples of a batch that fail into filler."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenfeed.errors import SampleError
from evenfeed.plan.buckets import BucketOrder
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan

_MOST_STAND_INS_TRIED = 1000


@dataclass(frozen=True)
class Mend:
    """A batch's rows after its failures: the real ones still come first."""

    ids: Ids
    draws: Ids
    real: int
    skipped: dict[int, str]  # each error, by id


@dataclass(frozen=True)
class Mended:
    """What an engine yields in place of a batch that had failures."""

    batch: Any
    mend: Mend


class MendedPlan:
    """The plan as the step of one mended batch sees it."""

    def __init__(self, plan: Plan, mend: Mend) -> None:
        self._plan, self._mend = plan, mend
        self.seed, self.split, self.full_rows = plan.seed, plan.split, plan.full_rows
        self.update, self.size, self.is_last = plan.update, plan.size, plan.is_last
        self.spec, self.tokens = plan.spec, plan.tokens

    def ids(self, epoch: int, index: int) -> Ids:
        return self._mend.ids

    def draws(self, epoch: int, index: int) -> Ids:
        return self._mend.draws

    def rows(self, epoch: int, index: int) -> tuple[int, int]:
        return len(self._mend.ids), self._mend.real


def mend(
    plan: Plan, epoch: int, index: int, read: Callable[[Ids, Ids], Any]
) -> tuple[Mend, list[Any]]:
    """Try the samples one at a time. Returns the rows, and what `read` gave for the good ones."""
    ids, draws = plan.ids_and_draws(epoch, index)
    rows, real = plan.rows(epoch, index)
    good: list[tuple[int, int, Any]] = []
    errors: list[tuple[int, SampleError]] = []

    def attempt(id: int, draw: int) -> None:
        try:
            good.append((id, draw, read(np.array([id]), np.array([draw]))))
        except SampleError as error:
            errors.append((id, error))

    for id, draw in zip(ids[:real].tolist(), draws[:real].tolist(), strict=True):
        attempt(id, draw)
    skipped, real = {id: str(error).partition("\n")[0] for id, error in errors}, len(good)
    for id, draw in itertools.islice(_stand_ins(plan, epoch, index), _MOST_STAND_INS_TRIED):
        if good:
            break
        if id not in skipped:
            attempt(id, draw)
    if not good:
        raise SampleError(
            f"All {len(errors)} samples that were tried failed, so there is none to make filler "
            f"of, and the data is probably out of reach. {errors[0][1]}",
            tuple(skipped),
        ) from errors[0][1].__cause__

    rows = plan.split.rows_kept(rows, real)
    ids, draws = (np.resize([row[part] for row in good], rows) for part in (0, 1))
    return Mend(ids, draws, real, skipped), [sample for _, _, sample in good]


def _stand_ins(plan: Plan, epoch: int, index: int) -> Iterator[tuple[int, int]]:
    """Ids and draws that this rank can read, and that are of the batch's bucket."""
    parts, whole = plan.split.micro_batches, plan.from_start()
    spec, by_bucket = plan.spec(epoch, index // parts), isinstance(plan.order, BucketOrder)
    if by_bucket:
        yield from ((id, id) for id in plan.step_ids(epoch, index // parts).tolist())
    for other in range(index, index - plan.batches, -1):  # those before it have just been read
        other %= plan.batches
        if not by_bucket or whole.spec(epoch, other // parts) == spec:
            yield from zip(*(a.tolist() for a in whole.ids_and_draws(epoch, other)), strict=True)
