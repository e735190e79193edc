"""Decides what a worker's end means: bad luck, a fatal sample, or a batch that cannot be made."""

from collections import defaultdict

from evenfeed.engine.base import Activity
from evenfeed.engine.worker import Cautions
from evenfeed.errors import WorkerError, warn
from evenfeed.fetch.tracker import Stage
from evenfeed.plan.plan import Plan

# Kills from outside must seldom hit the same place this often. A hang costs a whole timeout.
_DEATHS_AT_A_SAMPLE, _HANGS = 3, 2
_DEATHS_UNEXPLAINED, _DEATHS_BEFORE_WORK, _FATAL_SAMPLES = 5, 12, 4  # in one task
_REMEDY = "The loader stays at this batch, and starts new workers if you iterate again."


class Inquest:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._deaths: defaultdict[int, list[Activity]] = defaultdict(list)  # by serial
        self._fatal: dict[int, str] = {}

    def judge(self, last: Activity, how: str, *, hung: bool = False) -> Cautions | WorkerError:
        """What the replacement must know to redo the task, or the error that ends it."""
        what = f"{self._name(last)} {how} while {last.describe(self._plan)}"
        deaths, known = self._deaths[last.serial], last.id in self._fatal
        deaths.append(last)
        here = sum((death.number, death.id) == (last.number, last.id) for death in deaths)
        if last.id is not None and here >= (_HANGS if hung else _DEATHS_AT_A_SAMPLE):
            self._fatal[last.id] = (
                f"{what}, {here} times in a row.\nMend or remove the sample, or pass "
                f'on_error="skip". {_REMEDY}'
            )
        early = sum(death.stage <= Stage.STARTING for death in deaths)
        unexplained = sum(death.id not in self._fatal for death in deaths) - early
        if (
            unexplained >= _DEATHS_UNEXPLAINED
            or early >= _DEATHS_BEFORE_WORK
            or len({death.id for death in deaths} & self._fatal.keys()) > _FATAL_SAMPLES
            or (hung and last.id is None and here >= _HANGS)
        ):
            return WorkerError(
                f"{what}, and {len(deaths) - 1} before it failed at the same task. Check that the "
                f"data can be reached, or try num_workers=0. {_REMEDY}"
            )
        if len(deaths) == 1 and not known:
            warn(f"{what}. It is replaced and its work redone.")
        careful = any(death.stage == Stage.READING and death.id is None for death in deaths)
        return Cautions(dict(self._fatal), careful)

    def judge_idle(self, last: Activity, how: str) -> Cautions:
        warn(f"{self._name(last)} {how}. It is replaced.")
        return Cautions(dict(self._fatal))

    def close_case(self, serial: int) -> None:
        """That task is over."""
        self._deaths.pop(serial, None)

    def _name(self, last: Activity) -> str:
        return f"Worker {last.worker} of {self._plan.split.name}"
