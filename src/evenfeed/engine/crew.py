"""Starts, replaces and ends the worker processes of a pool."""

import contextlib
import signal
import time
from multiprocessing.process import BaseProcess
from typing import Any

from evenfeed.engine import heirs
from evenfeed.engine.base import Workers
from evenfeed.engine.forking import note_inheritance
from evenfeed.engine.slots import Descriptor
from evenfeed.engine.starting import NAME, choose_start, spawning
from evenfeed.engine.worker import Cautions, Wiring, work
from evenfeed.errors import WorkerError
from evenfeed.fetch.fetcher import Fetcher

SECONDS_TO_EXIT = 1.0


class Crew:
    def __init__(
        self, fetcher: Fetcher, workers: Workers, wiring: Wiring, parcel: Descriptor
    ) -> None:
        self._fetcher, self._workers, self._wiring = fetcher, workers, wiring
        self._parcel_file = parcel
        self._parcel: Any = None
        self.processes: dict[int, BaseProcess] = {}
        self.needs_main_guard = False

    def start(self, id: int, cautions: Cautions) -> BaseProcess:
        how = choose_start(self._workers.context)  # each time, since JAX may have started since
        job: Any = self._fetcher
        if how.method != "fork":
            from evenfeed.engine.parcel import Parcel  # only this needs cloudpickle

            self._parcel = self._parcel or Parcel(job, self._parcel_file, runs_main=how.runs_main)
            job, self.needs_main_guard = self._parcel, how.runs_main
        process: BaseProcess = how.context.Process(
            target=work,
            args=(
                id,
                self._workers.count,
                job,
                self._wiring,
                note_inheritance(how.method),
                cautions,
            ),
            name=f"{NAME}-{id}",
            daemon=True,
        )
        try:
            with heirs.starting_worker(), spawning(how):
                process.start()
        except Exception as error:
            raise cannot_start(error) from error
        self.processes[id] = process
        return process

    def end(self, id: int, patience: float = 0) -> int:
        """Returns the worker's exit code, or minus the signal that ended it."""
        process = self.processes.pop(id)
        process.join(patience)
        process.kill()
        process.join()
        code = process.exitcode or 0
        with contextlib.suppress(ValueError):  # reaped by someone else
            process.close()
        return code

    def end_all(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for process in self.processes.values():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        for id in list(self.processes):
            self.end(id)
        self._parcel = None


def cannot_start(error: Exception) -> WorkerError:
    remedy = (
        "Use fewer workers, or raise the limit (see ulimit -a)."
        if isinstance(error, OSError)
        else "Workers that are not forked need a dataset that can be pickled, with the script's "
        'globals that it uses unless the script has `if __name__ == "__main__":`. A daemon process '
        'can have no workers. Otherwise use worker_type="thread".'
    )
    return WorkerError(f"Could not start worker processes: {error}. {remedy}")


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (which often means that memory ran out)"
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
