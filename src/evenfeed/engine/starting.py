"""How worker processes start: forked where that is safe, and otherwise clean."""

import contextlib
import linecache
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

NAME = "evenfeed"
# Those that change what a transform computes.
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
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
        # Its author expected a fork, so a script may have no guard. It must then not run again.
        return Start(multiprocessing.get_context("spawn"), runs_main=_main_has_guard())
    method = (chosen or "fork") if sys.platform == "linux" else "spawn"
    return Start(multiprocessing.get_context(method), runs_main=True)


def _main_has_guard() -> bool:
    lines = linecache.getlines(getattr(sys.modules["__main__"], "__file__", ""))
    return any(re.match(r"if .*__name__.*__main__", line) for line in lines)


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

    changes = {"JAX_PLATFORMS": "cpu"}  # before the worker's first import
    if jax := sys.modules.get("jax"):
        changes |= {name.upper(): str(getattr(jax.config, name)) for name in _JAX_SETTINGS}
    with _patching:
        usual, before = spawn.get_preparation_data, {name: os.environ.get(name) for name in changes}
        spawn.get_preparation_data = without_main
        os.environ.update(changes)
        try:
            yield
        finally:
            spawn.get_preparation_data = usual
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def keep_jax_on_the_cpu() -> None:
    """In a worker. Each that opened an accelerator would take much of its memory."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")
