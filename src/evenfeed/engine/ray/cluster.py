"""The connection to a Ray cluster. No other module imports Ray."""

import gc
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from evenfeed.errors import ConfigError, WorkerError
from evenfeed.util import versions

versions.require("ray")

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise ConfigError(f'worker_type="ray" needs Ray: {error}. Install the ray extra.') from error

_DEFAULT_OPTIONS = {
    "num_cpus": 1,
    # Otherwise the actors would join a placement group that the trainer has filled.
    "scheduling_strategy": "DEFAULT",
    # Otherwise each task would be reported to Ray's dashboard.
    "enable_task_events": False,
}
_SECONDS_TO_READ = 10.0
# A lambda is sent by value, so the process that runs it need not import evenfeed.
_read_files = ray.remote(lambda paths: [(path, Path(path).read_bytes()) for path in paths])

_collecting_thread: int | None = None


def _note_collection(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


gc.callbacks.append(_note_collection)


class NodeFile(NamedTuple):
    node: str
    path: str


class Cluster:
    """The one that the program has connected to. Most of Ray's calls would start one if need be."""

    def __init__(self, actor_options: Mapping[str, Any]) -> None:
        if not ray.is_initialized():
            raise ConfigError(
                'worker_type="ray" needs a cluster, and this process is connected to none. Call '
                "ray.init() before the first batch."
            )
        self._options = _with_one_hash_seed({**_DEFAULT_OPTIONS, **actor_options})
        self._pid = os.getpid()
        self._connection = _connection()

    @property
    def is_connected(self) -> bool:
        """A forked copy of the trainer is not, and neither is one that has connected anew."""
        is_own = os.getpid() == self._pid
        return is_own and ray.is_initialized() and _connection() == self._connection

    def require_connection(self) -> None:
        if not self.is_connected:
            raise WorkerError(
                "Ray was shut down while the loader had workers. The loader stays at this batch, "
                "and starts new workers if you call ray.init() and iterate again."
            )

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def start_actor(self, kind: type, *arguments: Any) -> Any:
        try:
            return _remote(kind).options(**self._options).remote(*arguments)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"Ray refused these worker_options: {error}\nPass what an actor's options() takes."
            ) from error

    def kill(self, actor: Any) -> None:
        """Ray also ends an actor whose handle has gone, but only after the calls that it has."""
        # The collector may have interrupted Ray itself, and a call would then wait for ever.
        if self.is_connected and _collecting_thread != threading.get_ident():
            ray.kill(actor)

    def read(self, files: Iterable[NodeFile]) -> dict[NodeFile, bytes]:
        """Those on a node that is lost or does not answer are left out."""
        paths = defaultdict(list)
        for node, path in files:
            paths[node].append(path)
        calls = {_read_on(node, paths[node]): node for node in paths}
        answered, silent = ray.wait(list(calls), num_returns=len(calls), timeout=_SECONDS_TO_READ)
        for call in silent:
            ray.cancel(call)
        contents: dict[NodeFile, bytes] = {}
        for call in answered:
            if call.future().exception() is None:
                contents |= {NodeFile(calls[call], path): data for path, data in ray.get(call)}
        return contents

    def describe_room(self) -> str:
        options = self._options
        needs = {
            "CPU": options["num_cpus"],
            "GPU": options.get("num_gpus"),
            "memory": options.get("memory"),
            **(options.get("resources") or {}),
        }
        total = ray.cluster_resources()
        free = ray.available_resources()
        return "; ".join(
            f"each needs {amount:g} {name}, and {free.get(name, 0):g} of the cluster's "
            f"{total.get(name, 0):g} are free"
            for name, amount in needs.items()
            if amount
        )


def place_of_actor() -> tuple[str, Path]:
    """This actor's node, and a folder there that goes when Ray's logs of its workers do."""
    context = ray.get_runtime_context()
    return context.get_node_id(), Path(context.get_temp_dir(), context.get_session_name())


def is_reference(value: Any) -> bool:
    """A pickle of one lacks its owner. The receiver knows that only if Ray has sent it one too."""
    return type(value) is ray.ObjectRef


def fetch(reference: Any) -> Any:
    return ray.get(reference)


def _with_one_hash_seed(options: dict[str, Any]) -> dict[str, Any]:
    """Otherwise each actor would have its own order of a set of strings, such as of labels."""
    environment = dict(options.get("runtime_env") or {})
    seed = os.environ.get("PYTHONHASHSEED", "")
    own = {"PYTHONHASHSEED": seed if seed.isdecimal() else "0"}
    environment["env_vars"] = own | (environment.get("env_vars") or {})
    return options | {"runtime_env": environment}


@cache
def _remote(kind: type) -> Any:
    """Ray keeps each class that it is given for as long as the job runs."""
    return ray.remote(kind)


def _connection() -> str:
    return str(ray.get_runtime_context().get_worker_id())


def _read_on(node: str, paths: list[str]) -> Any:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return _read_files.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(paths)
