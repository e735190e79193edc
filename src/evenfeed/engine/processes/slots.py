"""The trainer's side of a pool's slots: which are free, which the caller holds, and their sizes."""

import math
import os
import select
import threading
import weakref
from collections import deque

from evenfeed.engine.base import WorkerOptions
from evenfeed.engine.buffers import lend
from evenfeed.engine.processes.protocol import FIRST_SLOT
from evenfeed.engine.processes.shared_memory import Regions, Slot
from evenfeed.engine.tasks import BYTES_IN_FLIGHT, RECENT_TASKS
from evenfeed.util.arrays import Array

# The caller may hold this many slots. Beyond that it gets copies, so workers never run out.
_MOST_LENT = 4
# Under a lender, this many more may be waiting for a device that is some steps behind.
_MOST_GUARDED = 4
# Under `prefetch_bytes`, slots are lent only while this many are left for the workers.
_FEWEST_FOR_WORKERS = 2
_BYTES_WORTH_CLEARING = 1 << 20


def most_lent(options: WorkerOptions) -> int:
    return _MOST_LENT if options.lender is None else _MOST_LENT + _MOST_GUARDED


class Slots:
    """A slot goes from free to in flight, then to lent, and is free once the caller drops it.

    A slot keeps its pages from task to task, because fresh ones are slow to write. It is cleared
    when it is much larger than recent tasks need, or when `prefetch_bytes` has no room for it.
    """

    def __init__(self, regions: Regions, options: WorkerOptions, most_tasks: int) -> None:
        self._regions = regions
        self._lender = options.lender
        self._on_memory = options.on_memory if self._lender is None else self._lender.lock
        self._most_lent = most_lent(options)
        self._most_tasks = most_tasks
        self._limit = (options.prefetch_bytes or math.inf) / options.pools
        self._budget = BYTES_IN_FLIGHT / options.pools
        has_own_limit = options.prefetch_factor or options.prefetch_bytes
        self._tasks_always_allowed = most_tasks if has_own_limit else len(options.ids) + 1
        # Page-locking makes a mapping's headroom real memory, so a limit allows little of it.
        self._headroom = 1 / 4 if options.prefetch_bytes is None else 1 / 64
        self._slots: dict[int, Slot] = {}
        # This is a stack, so the slots in use stay few.
        self._free: list[int] = []
        self._in_flight: set[int] = set()
        self._lent: dict[int, _Loan] = {}
        # The memory hook has been given the current mapping of each of these.
        self._hooked: set[int] = set()
        self._recent_sizes: deque[int] = deque(maxlen=RECENT_TASKS)
        self._largest_recent = 0
        self._largest = 0

    @property
    def expected(self) -> int:
        """The bytes that `prefetch_bytes` counts for each task, or 0 if there is no such limit."""
        return 0 if self._limit == math.inf else self._largest

    def has_room(self) -> bool:
        in_flight = len(self._in_flight)
        if in_flight >= self._most_tasks:
            return False
        # Any task may turn out as large as the largest recent one.
        is_beyond_budget = (in_flight + 1) * self._largest_recent > self._budget
        if is_beyond_budget and in_flight >= self._tasks_always_allowed:
            return False
        return not in_flight or self._fit(in_flight + self._count_lent() + 1)

    def acquire(self) -> tuple[int, Slot]:
        self._clear_oversized()
        number = self._free.pop() if self._free else FIRST_SLOT + len(self._slots)
        if number not in self._slots:
            self._slots[number] = Slot(self._regions[number])
        self._in_flight.add(number)
        self._clear_to_limit()
        return number, self._slots[number]

    def note_filled(self, number: int, end: int) -> None:
        slot = self._slots[number]
        if end > len(slot.memory):
            slot.unmap()
            self._hooked.discard(number)
            slot.reach(end, self._headroom)
            slot.resident = len(slot.memory)
        self._recent_sizes.append(end)
        self._largest_recent = max(self._recent_sizes)
        self._largest = max(self._largest, slot.resident)

    def release(self, number: int) -> None:
        self._in_flight.remove(number)
        self._free.append(number)

    def open(self, number: int, *, may_lend: bool) -> tuple[Array, bool]:
        """The memory of a filled slot, and whether the caller may keep views of it."""
        _forget_ended_children()
        memory = self._slots[number].memory
        may_keep = may_lend and self._can_spare_slot()
        if may_keep and self._on_memory is not None and number not in self._hooked:
            self._hooked.add(number)
            self._on_memory(memory)
        loan = self._lent[number] = _Loan()
        self._in_flight.remove(number)
        view = lend(memory, _give_back, self._lent, self._free, number)
        if may_keep and self._lender is not None:
            view = self._lender.guard(view)
        if may_keep:
            _loans[loan] = view
        return view, may_keep

    def close(self) -> None:
        """A batch that the caller keeps holds the whole file, so all the rest is cleared."""
        for number in self._slots.keys() - self._lent.copy().keys():
            self._clear(number)
        self._slots.clear()
        _forget_ended_children()

    def _count_lent(self) -> int:
        return sum(not loan.is_inherited for loan in self._lent.copy().values())

    def _fit(self, count: int) -> bool:
        return count * self._largest <= self._limit

    def _can_spare_slot(self) -> bool:
        has_spare_region = FIRST_SLOT + len(self._lent) + self._most_tasks < len(self._regions)
        lent = self._count_lent()
        may_lend_more = has_spare_region and lent < self._most_lent
        return may_lend_more and self._fit(lent + 1 + _FEWEST_FOR_WORKERS)

    def _clear_oversized(self) -> None:
        if self._largest < _BYTES_WORTH_CLEARING:
            return
        sizes = sorted(self._recent_sizes)
        # While memory is ample, only a size that hardly any task needs is given up.
        usual = sizes[len(sizes) * 15 // 16 - 1]
        # The tasks in flight may yet grow, so half of the budget is left for that.
        if sum(slot.resident for slot in self._slots.values()) > self._budget / 2:
            usual = sizes[len(sizes) // 2]
        # The slots at the bottom of the stack are those that the budget leaves no task for.
        usable = max(int(self._budget // self._largest_recent), self._tasks_always_allowed)
        unused = len(self._free) + len(self._in_flight) - usable - self._most_lent
        for place, number in enumerate(list(self._free)):
            # A task of two batches, with its headroom, must fit among tasks of one.
            most = 0 if place < unused else 3 * usual
            if self._slots[number].resident > most + _BYTES_WORTH_CLEARING:
                self._clear(number)

    def _clear_to_limit(self) -> None:
        if self._limit == math.inf:
            return
        room = self._limit - (len(self._in_flight) + self._count_lent()) * self._largest
        for number in self._free[::-1]:
            room -= self._slots[number].resident
            if room < 0 and self._slots[number].resident:
                self._clear(number)

    def _clear(self, number: int) -> None:
        slot = self._slots[number]
        # A page-lock would keep the old pages, so the mapping goes first.
        slot.unmap()
        self._hooked.discard(number)
        slot.region.clear()
        slot.resident = 0


class _Loan:
    # A child process may keep the slot for long, so the pool does without it and makes another.
    is_inherited = False


def _give_back(lent: dict[int, _Loan], free: list[int], number: int) -> None:
    del lent[number]
    free.append(number)


# A process that the trainer forks, such as a checkpoint writer or another loader's worker, inherits
# the trainer's batches in memory that stays shared. Their slots must not be refilled while it may
# read them. So the trainer holds those batches until the child ends, which it learns from a pipe
# that the child keeps open.

_loans: weakref.WeakValueDictionary[_Loan, Array] = weakref.WeakValueDictionary()
_held_by_pipe: dict[int, list[Array]] = {}
_forking = threading.local()


def _forget_ended_children() -> None:
    for pipe in list(_held_by_pipe):
        poll = select.poll()
        poll.register(pipe)
        if poll.poll(0) and _held_by_pipe.pop(pipe, None) is not None:
            os.close(pipe)


def _before_fork() -> None:
    _forget_ended_children()
    inherited = dict(_loans.items())
    for loan in inherited:
        loan.is_inherited = True
    _forking.pending = (*os.pipe(), list(inherited.values())) if inherited else None


def _after_fork_in_parent() -> None:
    pending = vars(_forking).pop("pending", None)
    if pending is not None:
        own_end, childs_end, inherited = pending
        _held_by_pipe[own_end] = inherited
        os.close(childs_end)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
