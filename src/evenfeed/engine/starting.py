"""How worker processes start: forked where that is safe, and otherwise clean."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

NAME = "evenfeed"
_patching = threading.Lock()


class Start(NamedTuple):
    context: Any  # of multiprocessing
    runs_main: bool  # whether a spawned worker imports the main script, as is usual

    @property
    def method(self) -> str:
        return str(self.context.get_start_method())


def choose_start(context: Any) -> Start:
    """A fork starts at once and shares the dataset's memory, but deadlocks a running JAX."""
    if context is not None:
        return Start(context, runs_main=True)
    chosen = multiprocessing.get_start_method(allow_none=True)
    if _jax_has_started():
        # In place of a fork, so the script needs no guard and its set-up does not run again.
        return Start(multiprocessing.get_context("spawn"), runs_main=chosen == "spawn")
    method = (chosen or "fork") if sys.platform == "linux" else "spawn"
    return Start(multiprocessing.get_context(method), runs_main=True)


def _jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(getattr(bridge, "_backends", True))


@contextlib.contextmanager
def spawning(start: Start) -> Iterator[None]:
    """For the moment in which a worker is started."""
    if start.method != "spawn":
        yield
        return
    from multiprocessing import spawn

    def without_main(name: str) -> dict[str, Any]:
        skips = not start.runs_main and name.startswith(NAME)
        return {k: v for k, v in usual(name).items() if not (skips and k.startswith("init_main"))}

    with _patching:
        usual, platforms = spawn.get_preparation_data, os.environ.get("JAX_PLATFORMS")
        spawn.get_preparation_data = without_main
        os.environ["JAX_PLATFORMS"] = "cpu"  # before the worker's first import
        try:
            yield
        finally:
            spawn.get_preparation_data = usual
            del os.environ["JAX_PLATFORMS"]
            os.environ.update({} if platforms is None else {"JAX_PLATFORMS": platforms})


def keep_jax_on_the_cpu() -> None:
    """In a worker. Each that opened an accelerator would take much of its memory."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")
