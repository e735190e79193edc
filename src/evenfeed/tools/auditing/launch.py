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

_SECONDS_AFTER_A_CRASH = 1  # The other ranks get this long to finish what they can.


@dataclass
class RankLog:
    """What one rank has reported. An event either adds a batch or sets the fields that it names."""

    phase: str = "starting"
    length: int | None = None
    batches: dict[str, list[list[int]]] = field(default_factory=dict)  # The keys are phases.
    saved_after: int | None = None  # The state was saved after this many batches of epoch 1.
    end: str | None = None  # A rank ends as "finished", "crashed" or "wrong use".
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
        processes = [_start_rank(stack, folder, rank, ranks, port) for rank in range(ranks)]
        paths = [folder / f"{rank}.jsonl" for rank in range(ranks)]
        files = [stack.enter_context(open(path, "rb")) for path in paths]

        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(log.end is None for log in logs):
            time.sleep(0.05)
            for rank, (log, process, file) in enumerate(zip(logs, processes, files, strict=True)):
                code = process.poll()
                while (line := file.readline()).endswith(b"\n"):
                    log.add(json.loads(line))
                file.seek(-len(line), os.SEEK_CUR)  # The rank may still be writing this line.
                if code is not None and log.end is None:
                    output = (folder / f"{rank}.out").read_text(errors="replace")[-2000:]
                    log.end = "crashed"
                    log.detail = f"{output}\nIt exited with code {code}."
                if log.end not in (None, "finished"):
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_CRASH)
    return logs


def _start_rank(
    stack: contextlib.ExitStack, folder: Path, rank: int, ranks: int, port: int
) -> "subprocess.Popen[bytes]":
    environment = {
        **{name: value for name, value in os.environ.items() if "TORCHELASTIC" not in name},
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # The split does not depend on the device, and there may be fewer GPUs than ranks.
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
    }
    (folder / f"{rank}.jsonl").touch()
    with open(folder / f"{rank}.out", "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "evenfeed.tools.auditing.rank", folder],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # One signal to the process group then kills its workers too.
        )
    stack.enter_context(process)
    stack.callback(_kill_process_group, process.pid)
    return process


def _kill_process_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
