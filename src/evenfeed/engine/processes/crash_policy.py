"""Decides what a worker's death means: bad luck, a fatal sample, or a batch that cannot be made."""

from collections import defaultdict

from evenfeed.engine.base import Activity, Producer
from evenfeed.engine.progress import RetryHints, Stage
from evenfeed.errors import WorkerError, warn

# Kills from outside seldom hit one sample this often. A hang counts sooner, as it costs a timeout.
_DEATHS_AT_A_SAMPLE = 3
_HANGS_AT_A_SAMPLE = 2
# A task is given up when it reaches any of these.
_UNEXPLAINED_DEATHS_AT_A_BATCH = 5
_UNEXPLAINED_DEATHS = 12
_FATAL_SAMPLES = 5

_REMEDY = "The loader stays at this batch, and starts new workers if you iterate again."


class CrashPolicy:
    """Counts the deaths in each task. A sample that causes several in a row is marked fatal.

    Replacements do not read a fatal sample, but raise for it, which `on_error` may then skip.
    """

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._deaths_by_serial: defaultdict[int, list[Activity]] = defaultdict(list)
        self._fatal: dict[int, str] = {}

    def after_death(
        self, last: Activity, how: str, *, hung: bool, stack: str = ""
    ) -> RetryHints | WorkerError:
        """What the replacement must know to redo the task, or the error that ends the task."""
        what = f"{self._name(last)} {how} while {last.describe(self._producer)}"
        was_known = last.id in self._fatal
        deaths = self._deaths_by_serial[last.serial]
        deaths.append(last)
        here = sum((death.job, death.id) == (last.job, last.id) for death in deaths)
        is_repeated = here >= (_HANGS_AT_A_SAMPLE if hung else _DEATHS_AT_A_SAMPLE)
        if last.id is not None and is_repeated:
            self._fatal[last.id] = (
                f"{what}, {here} times in a row.\nFix or remove the sample, or pass "
                f'on_error="skip". {_REMEDY}{stack}'
            )

        unexplained = [death for death in deaths if death.id not in self._fatal]
        # A task may hold many batches, and kills that are spread over them blame none.
        at_batch = sum(each.job == last.job and each.stage > Stage.STARTING for each in unexplained)
        if (
            at_batch >= _UNEXPLAINED_DEATHS_AT_A_BATCH
            or len(unexplained) >= _UNEXPLAINED_DEATHS
            or len({death.id for death in deaths} & self._fatal.keys()) >= _FATAL_SAMPLES
            or (hung and last.id is None and is_repeated)
        ):
            return WorkerError(
                f"{what}, and {len(deaths) - 1} before it failed at the same task. Check that the "
                f"data can be reached, or try num_workers=0. {_REMEDY}{stack}"
            )
        if len(deaths) == 1 and not was_known:
            warn(f"{what}. It is replaced and its work redone.{stack}")
        one_by_one = any(death.stage == Stage.READING and death.id is None for death in deaths)
        return RetryHints(dict(self._fatal), one_by_one)

    def after_idle_death(self, last: Activity, how: str) -> RetryHints:
        warn(f"{self._name(last)} {how}. It is replaced.")
        return self.hints()

    def hints(self) -> RetryHints:
        """For a task at which no worker has died."""
        return RetryHints(dict(self._fatal))

    def forget_task(self, serial: int) -> None:
        self._deaths_by_serial.pop(serial, None)

    def _name(self, last: Activity) -> str:
        return f"Worker {last.worker} of {self._producer.owner}"
