"""Starts the ranks of an audit on loopback, reads their logs, and ends them."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_SECONDS_AFTER_A_CRASH = 1  # for the other ranks to finish what they can


@dataclass
class RankLog:
    phase: str = "starting"
    length: int | None = None
    batches: dict[str, list[list[int]]] = field(default_factory=dict)  # by phase
    saved_after: int | None = None  # batches of epoch 1
    end: str | None = None
    detail: str = ""

    def add(self, event: dict[str, Any]) -> None:
        if "batch" in event:
            self.batches.setdefault(self.phase, []).append(event["batch"])
        else:
            vars(self).update(event)


def run_ranks(target: object, ranks: int, samples: int, timeout: float) -> list[RankLog]:
    logs = [RankLog() for _ in range(ranks)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job").write_bytes(pickle.dumps((sys.path, target, samples)))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        processes = [_start(stack, folder, rank, ranks, port) for rank in range(ranks)]
        files = [stack.enter_context(open(folder / f"{r}.jsonl", "rb")) for r in range(ranks)]

        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(log.end is None for log in logs):
            time.sleep(0.05)
            for rank, (log, process, file) in enumerate(zip(logs, processes, files, strict=True)):
                code = process.poll()
                while (line := file.readline()).endswith(b"\n"):
                    log.add(json.loads(line))
                file.seek(-len(line), os.SEEK_CUR)
                if code is not None and log.end is None:
                    output = (folder / f"{rank}.out").read_text(errors="replace")[-2000:]
                    log.end, log.detail = "crashed", f"{output}\nIt exited with code {code}."
                if log.end not in (None, "finished"):
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_CRASH)
    return logs


def _start(
    stack: contextlib.ExitStack, folder: Path, rank: int, ranks: int, port: int
) -> "subprocess.Popen[bytes]":
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    environment = {
        **{name: value for name, value in os.environ.items() if "TORCHELASTIC" not in name},
        **{name: str(value) for name, value in place.items()},
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # How data is split does not depend on the device, and there may be fewer than ranks.
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
    }
    (folder / f"{rank}.jsonl").touch()
    with open(folder / f"{rank}.out", "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "evenfeed.auditing.rank", folder],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that its workers can be ended with it
        )
    stack.enter_context(process)
    stack.callback(_end, process.pid)
    return process


def _end(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
