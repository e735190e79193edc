"""Gets a worker process's Python stack, even while the worker hangs in C code."""

import faulthandler
import os
import select
import signal
from multiprocessing.process import BaseProcess

# A process ignores this signal by default, so it is safe to send to one that is still starting.
_SIGNAL = signal.SIGURG
_MILLISECONDS_TO_BEGIN = 500
_MILLISECONDS_TO_GO_ON = 50


def write_stack_when_asked(pipe: int) -> None:
    faulthandler.register(_SIGNAL, pipe, all_threads=False)


def ask_for_stack(process: BaseProcess, pipe: int) -> str:
    # An answer that came too late must not pass for this one.
    _read(pipe, 0)
    if process.pid and process.is_alive():
        os.kill(process.pid, _SIGNAL)
    _heading, _, frames = _read(pipe, _MILLISECONDS_TO_BEGIN).partition("\n")
    # In a fork, the frames below the worker's own are the trainer's.
    frames, _, _ = frames.partition(f'  File "{os.path.dirname(__file__)}/worker.py"')
    return "\n".join(reversed(frames.splitlines())) or "  It did not answer."


def _read(pipe: int, milliseconds: int) -> str:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    text = b""
    while poll.poll(milliseconds):
        text += os.read(pipe, 1 << 16)
        milliseconds = _MILLISECONDS_TO_GO_ON
    return text.decode()
