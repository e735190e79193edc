"""Decides what a worker's end means: bad luck, a fatal sample, or a batch that cannot be made."""

import signal
from collections import Counter

from evenfeed.engine.base import Activity
from evenfeed.engine.worker import Cautions
from evenfeed.errors import WorkerError, warn
from evenfeed.fetch.tracker import Stage
from evenfeed.plan.plan import Plan

# Kills from outside must seldom hit the same place this often. A hang costs a whole timeout.
_DEATHS_OF_A_SAMPLE, _DEATHS_OF_A_BATCH, _HANGS = 3, 5, 2
_REMEDY = "The loader stays at this batch, and starts new workers if you iterate again."


class Inquest:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._at_sample: Counter[tuple[int, int | None]] = Counter()
        self._at_batch: Counter[int] = Counter()
        self._fatal: dict[int, str] = {}

    def judge(self, last: Activity, how: str, *, hung: bool = False) -> Cautions | WorkerError:
        """What the replacement must know to redo the task, or the error that ends it."""
        what = f"{self._name(last)} {how} while {last.describe(self._plan)}"
        place = last.number, last.id
        self._at_sample[place] += 1
        self._at_batch[last.number] += last.id not in self._fatal
        count = self._at_sample[place]
        if last.id in self._fatal:  # this worker started before that was known
            pass
        elif last.id is not None and count >= (_HANGS if hung else _DEATHS_OF_A_SAMPLE):
            self._fatal[last.id] = (
                f"{what}, {count} times in a row.\nMend or remove the sample, or pass "
                f'on_error="skip". {_REMEDY}'
            )
            del self._at_batch[last.number]  # it may hold more such samples
        elif self._at_batch[last.number] >= _DEATHS_OF_A_BATCH or (hung and count >= _HANGS):
            return WorkerError(f"{what}, as others did before it. Try num_workers=0. {_REMEDY}")
        elif self._at_batch[last.number] == 1:
            warn(f"{what}. It is replaced and its work redone.")
        reads_many = last.stage == Stage.READING and last.id is None
        return Cautions(
            dict(self._fatal), careful=reads_many or self._at_sample[last.number, None] > 0
        )

    def judge_idle(self, last: Activity, how: str) -> Cautions:
        warn(f"{self._name(last)} {how}. It is replaced.")
        return Cautions(dict(self._fatal))

    def _name(self, last: Activity) -> str:
        return f"Worker {last.worker} of rank {self._plan.split.rank}"


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (which often means that memory ran out)"
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
