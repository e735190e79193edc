"""`num_workers="auto"`: starts with few workers, and adds more for as long as that helps."""

import math
from time import perf_counter

from evenfeed.engine import open_engine
from evenfeed.engine.base import NOTICEABLE_WAIT, Engine, Job, Made, Producer, WorkerOptions
from evenfeed.engine.progress import Costs
from evenfeed.errors import SampleError, WorkerError, warn

_FEWEST_TRIAL_BATCHES = 3
_MOST_TRIAL_BATCHES = 10_000
# A trial must be long beside the start of its workers.
_TRIAL_SECONDS = 0.25
_SPAWNED_TRIAL_SECONDS = 5.0


class Tuner:
    """Chooses the count by trials. It outlives engines, which may be closed after each epoch."""

    def __init__(self, cores: int) -> None:
        self.count = 0
        self.settled = False
        self._cores = cores
        # During a trial, these are the count before it and that count's seconds per batch.
        self._before: tuple[int, float] | None = None
        self.workers_have_worked = False
        self._waited = self._seconds = 0.0
        self._gaps: list[float] = []

    @property
    def is_trying(self) -> bool:
        return self._before is not None

    def note(self, wait: float, gap: float, trial_seconds: float, life: float = math.inf) -> None:
        """`gap` is the caller's own time before it asked. A worker ends after `life` batches."""
        if self.settled:
            return
        self._waited += wait
        self._seconds += wait + gap
        self._gaps.append(gap)
        batches = len(self._gaps)
        is_long_enough = self._seconds >= trial_seconds or batches >= _MOST_TRIAL_BATCHES
        if batches < _FEWEST_TRIAL_BATCHES + self.count or not is_long_enough:
            return
        wait = self._waited / batches
        if self.count or wait * life > trial_seconds:
            # The median leaves out pauses for validation and checkpoints.
            self._decide(wait, sorted(self._gaps)[batches // 2])
        self._waited = self._seconds = 0.0
        self._gaps = []

    def give_up(self) -> None:
        """Keep the count from before this trial, for good."""
        if self._before is not None:
            self.count = self._before[0]
        self.settled = True
        self._before = None

    def do_without_workers(self) -> None:
        self.give_up()
        self.count = 0

    def _decide(self, wait: float, gap: float) -> None:
        if self._before is not None and wait + gap > self._before[1]:
            self.give_up()
        elif wait > NOTICEABLE_WAIT * (wait + gap) and self.count < self._cores:
            self._before = self.count, wait + gap
            seconds_for_one_worker = (wait + gap) * self.count or wait
            enough = math.ceil(seconds_for_one_worker / max(gap, 1e-9)) + 1
            self.count = min(max(enough, 2 * self.count), self._cores)
        else:
            self._before = None


class AutoEngine:
    """An engine that times its batches for a `Tuner`, and has as many workers as that says."""

    def __init__(
        self, producer: Producer, options: WorkerOptions, costs: Costs, tuner: Tuner, life: float
    ) -> None:
        """Workers are started again every `life` batches."""
        from evenfeed.engine.processes.startup import choose_start

        self._producer = producer
        self._options = options
        self._costs = costs
        self._tuner = tuner
        self._life = life
        forks = options.type == "process" and choose_start(options.context).method == "fork"
        if forks and producer.runs_callers_code and not tuner.settled:
            self._choose_first_count()
        starts_quickly = options.type == "thread" or forks
        self._trial_seconds = _TRIAL_SECONDS if starts_quickly else _SPAWNED_TRIAL_SECONDS
        self._startup_per_batch = 0.0
        self._returned: float | None = None
        self._engine = self._open()

    def get(self, job: Job) -> Made:
        tuner = self._tuner
        if self._count != tuner.count:
            self.close()
            self._engine = self._open()
        if tuner.settled:
            return self._engine.get(job)
        try:
            return self._get_timed(job)
        except (WorkerError, SampleError) as error:
            is_first_try = tuner.count and not tuner.workers_have_worked
            if is_first_try and _may_work_in_trainer(error):
                return self._get_without_workers(job, error)
            if isinstance(error, SampleError) or not tuner.is_trying:
                raise
            tuner.give_up()
            warn(f'num_workers="auto" stays at {tuner.count}, since a trial failed: {error}')
        return self.get(job)

    def ready(self, job: Job) -> bool:
        return self._engine.ready(job)

    def start(self, job: Job) -> None:
        self._engine.start(job)

    def close(self) -> None:
        self._returned = None
        self._engine.close()

    def _choose_first_count(self) -> None:
        if pools := self._producer.started_thread_pools():
            self._tuner.do_without_workers()
            warn(
                f'num_workers="auto" stays at 0, since the thread pool {pools[0]} has started, '
                "and a forked worker would wait for it for ever. Read no sample before the loader "
                'does, or pass worker_type="thread".'
            )
        else:
            # Reading here could start threads or open connections, which a later fork would break.
            self._tuner.count = max(self._tuner.count, 1)

    def _open(self) -> Engine:
        self._count = self._tuner.count
        options = self._options._replace(ids=range(self._count))
        return open_engine(self._producer, options, self._costs)

    def _get_timed(self, job: Job) -> Made:
        returned = self._returned
        asked = perf_counter()
        made = self._engine.get(job)
        self._returned = perf_counter()
        self._tuner.workers_have_worked |= self._count > 0
        wait = self._returned - asked
        if returned is not None:
            wait += self._startup_per_batch
            self._tuner.note(wait, asked - returned, self._trial_seconds, self._life)
        elif self._count:
            self._startup_per_batch = wait / self._life
        return made

    def _get_without_workers(self, job: Job, error: Exception) -> Made:
        self._tuner.do_without_workers()
        warn(f'num_workers="auto" stays at 0, since its first trial failed: {_first_line(error)}')
        return self.get(job)


def _may_work_in_trainer(error: Exception) -> bool:
    """A bad sample would fail there too. A dataset that is on a GPU works nowhere else."""
    if isinstance(error, SampleError):
        return "CUDA" in _first_line(error) or "fork" in _first_line(error)
    return True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
