"""Finds the faults in the ranks' logs, and gives each its likely cause."""

import itertools
from collections import Counter
from collections.abc import Iterator

from evenfeed.tools.auditing.launch import RankLog
from evenfeed.tools.auditing.report import Fault, Report

_PHASES = ("starting", "building the loader", "epoch 0", "epoch 1", "resuming")
_EVENFEED = "evenfeed.torch.DataLoader"


class Epoch:
    """What all ranks received in one epoch. Each list has one entry per rank."""

    def __init__(self, logs: list[RankLog], phase: str, samples: int) -> None:
        self.samples = samples
        self.batches = [log.batches.get(phase, []) for log in logs]
        self.orders = [[id for batch in batches for id in batch] for batches in self.batches]
        self.steps = [len(batches) for batches in self.batches]
        self.seen = Counter(id for order in self.orders for id in order)
        self.missed = samples - len(self.seen)
        self.repeated = self.seen.total() - len(self.seen)
        rows = max((len(batch) for batches in self.batches for batch in batches), default=0)
        self.global_batch = rows * len(logs)


def diagnose(logs: list[RankLog], samples: int, timeout: float) -> Report:
    def finished(phase: str) -> bool:
        later = _PHASES[_PHASES.index(phase) + 1 :]
        return all(log.end == "finished" or log.phase in later for log in logs)

    first = Epoch(logs, "epoch 0", samples)
    second = Epoch(logs, "epoch 1", samples)
    epochs = [first] if finished("epoch 0") else []
    if finished("epoch 1"):
        epochs.append(second)
    faults = list(_check_crash_or_hang(logs, timeout))
    notes = []
    if epochs:
        faults += _check_missed(max(epochs, key=lambda epoch: epoch.missed))
        faults += _check_repeated(max(epochs, key=lambda epoch: epoch.repeated))
        faults += _check_steps(epochs, [log.length for log in logs])
    if len(epochs) == 2 and first.orders == second.orders:
        if all(_is_unshuffled(order) for order in first.orders):
            notes.append("The loader does not shuffle, which is right for evaluation only.")
        else:
            faults.append(_same_order_fault(samples))
    if finished("resuming") and any(log.saved_after is not None for log in logs):
        inexact = list(_check_resume(logs))
        faults += inexact
        if not inexact:
            notes.append("A state saved in mid-epoch resumed exactly.")
    elif finished("resuming"):
        notes.append("Resuming was not checked: the loader has no state, or too few batches.")
    missed = max((epoch.missed for epoch in epochs), default=None)
    repeated = max((epoch.repeated for epoch in epochs), default=None)
    return Report(samples, len(logs), first.steps, missed, repeated, faults, notes)


def _is_unshuffled(order: list[int]) -> bool:
    # Workers and padding cause a few decreases. In a shuffled order, half of the pairs decrease.
    decreases = sum(left > right for left, right in itertools.pairwise(order))
    return decreases <= max(1, len(order) // 3)


def _check_crash_or_hang(logs: list[RankLog], timeout: float) -> Iterator[Fault]:
    def describe(rank: int) -> str:
        log = logs[rank]
        return f"rank {rank} ({log.phase}, after {len(log.batches.get(log.phase, []))} batches)"

    if crashed := [rank for rank, log in enumerate(logs) if log.end == "crashed"]:
        # A connection error usually means that another rank crashed first.
        first_rank = min(crashed, key=lambda rank: "Connection" in logs[rank].detail)
        yield Fault(
            "crash",
            len(crashed),
            f"The loader crashed on {', '.join(map(describe, crashed))}.",
            logs[first_rank].detail.strip(),
            "Fix that error. The function gets a dataset whose sample i is the integer i.",
        )
    elif stuck := [rank for rank, log in enumerate(logs) if log.end is None]:
        yield Fault(
            "hang",
            len(stuck),
            f"The loader hung: {', '.join(map(describe, stuck))} took over {timeout:g} s.",
            "A rank waits for another that has taken fewer steps, or a worker is stuck.",
            "Give all ranks the same number of batches. If it is merely slow, raise the timeout.",
        )


def _check_missed(epoch: Epoch) -> Iterator[Fault]:
    if not epoch.missed:
        return
    ranks = len(epoch.steps)
    tolerance = min(epoch.global_batch, epoch.missed / 2)
    saw_one_share = ranks > 1 and abs(len(epoch.seen) - epoch.samples / ranks) <= tolerance
    if saw_one_share and any(order != epoch.orders[0] for order in epoch.orders):
        cause = (
            "The data is split twice, as when a DistributedSampler or a dataset sharded by hand "
            "goes through accelerator.prepare."
        )
        remedy = (
            "Split once: remove the sampler, or keep the loader out of prepare. For a share made "
            "by hand, use evenfeed.Presplit with evenfeed.accelerate.prepare."
        )
    elif saw_one_share:
        cause = "Every rank takes the same share."
        remedy = "Pass each process its own rank."
    elif epoch.missed < epoch.global_batch + ranks and not epoch.repeated:
        cause = "The last, partial batch is dropped."
        remedy = f"If that is not intended, remove drop_last; {_EVENFEED} keeps ranks in step."
    elif epoch.repeated:
        cause = "The ranks shuffle with different seeds, or samples are drawn with replacement."
        remedy = "Give every rank the same seed, and draw without replacement."
    else:
        cause = "The shares of the ranks and workers do not cover the dataset."
        remedy = f"Check the arithmetic of the split, or leave it to {_EVENFEED}."
    problem = f"{epoch.missed:,} of {epoch.samples:,} samples are missed in an epoch."
    yield Fault("missed", epoch.missed, problem, cause, remedy)


def _check_repeated(epoch: Epoch) -> Iterator[Fault]:
    if not epoch.repeated:
        return
    if epoch.repeated < epoch.global_batch:
        cause = "Padding evens the ranks out with copies, as DistributedSampler and Accelerate do."
        remedy = f"Mask the copies out of losses and metrics; {_EVENFEED} marks them in step.mask."
    elif any(len(order) >= 2 * len(set(order)) > 0 for order in epoch.orders):
        cause = "Every worker reads the whole of an iterable dataset."
        remedy = "Split it by get_worker_info(), or wrap it in evenfeed.Stream."
    elif all(len(set(order)) == epoch.samples for order in epoch.orders):
        cause = "The data is not split: every rank reads all of it."
        remedy = f"Split it once, for example with {_EVENFEED}(global_batch_size=...)."
    else:
        cause = "The ranks' shares overlap, or samples are drawn with replacement."
        remedy = "Give every rank the same seed and its own rank, and draw without replacement."
    problem = f"{epoch.repeated:,} row(s) an epoch repeat a sample and are not marked as filler."
    yield Fault("repeated", epoch.repeated, problem, cause, remedy)


def _check_steps(epochs: list[Epoch], lengths: list[int | None]) -> Iterator[Fault]:
    steps = max((epoch.steps for epoch in epochs), key=lambda steps: max(steps) - min(steps))
    if max(steps) > min(steps):
        yield Fault(
            "unequal_steps",
            max(steps) - min(steps),
            f"The ranks take unequal numbers of steps: {steps}. Training would hang.",
            "Their shares, or their batch sizes, differ.",
            "Even them out with masked filler, as evenfeed.Presplit and evenfeed.Stream do.",
        )
    pairs = [pair for epoch in epochs for pair in zip(lengths, epoch.steps, strict=True)]
    if wrong := [(length, taken) for length, taken in pairs if length not in (None, taken)]:
        length, taken = wrong[0]
        yield Fault(
            "wrong_len",
            abs((length or 0) - taken),
            f"len(loader) is {length}, but an epoch has {taken} batches.",
            "The length is not that of this rank's batches, or the loader does not start again.",
            "Correct __len__: learning-rate schedules and trainers' epochs are sized from it.",
        )


def _same_order_fault(samples: int) -> Fault:
    return Fault(
        "same_order",
        samples,
        "Two epochs came in the same shuffled order, even with set_epoch where it exists.",
        "The shuffle's seed does not depend on the epoch, or set_epoch does not reach the workers.",
        f"Seed the shuffle with the epoch. {_EVENFEED} advances by itself.",
    )


def _check_resume(logs: list[RankLog]) -> Iterator[Fault]:
    lost = extra = 0
    exact = True
    for log in (log for log in logs if log.saved_after is not None):
        expected = log.batches["epoch 1"][log.saved_after :]
        resumed = log.batches.get("resuming", [])
        difference = Counter(id for batch in expected for id in batch)
        difference.subtract(id for batch in resumed for id in batch)
        lost += sum(count for count in difference.values() if count > 0)
        extra += sum(-count for count in difference.values() if count < 0)
        exact &= expected == resumed
    if not exact:
        yield Fault(
            "inexact_resume",
            lost + extra,
            f"A resume in mid-epoch is inexact: {lost:,} samples were lost and {extra:,} came again"
            + ("." if lost + extra else ", but the order changed."),
            "The state counts prefetched batches, or forgets the shuffle's seed or buffer.",
            f"Save what was handed out and all that decides the order, as {_EVENFEED} does.",
        )
