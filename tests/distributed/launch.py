"""Runs a module's scenarios on real ranks. A launch takes seconds, so it serves many tests."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

from tests.support import ROOT


class Results:
    def __init__(self, folder, world_size):
        self.folder, self.world_size = folder, world_size
        self._ranks = [json.loads((folder / f"{r}.json").read_text()) for r in range(world_size)]

    def __getitem__(self, scenario):
        """What the scenario returned on each rank."""
        outcomes = [rank[scenario] for rank in self._ranks]
        for outcome in outcomes:
            assert "raised" not in outcome, outcome["raised"]
        return [outcome["returned"] for outcome in outcomes]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch(module, world_size, folder):
    """Under torchrun itself, where each rank is a new interpreter with its own hash seed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", module, folder]
    return results_of(command, world_size, folder)


def launch_forked(module, world_size, folder):
    """Several times cheaper, since the ranks share one round of imports. See forking.py."""
    command = [sys.executable, "-m", "tests.distributed.forking"]
    command += [folder, module, str(world_size), str(free_port())]
    return results_of(command, world_size, folder)


def results_of(command, world_size, folder):
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=560)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]
    return Results(folder, world_size)


def shared_folder():
    return Path(sys.argv[1])


def run_scenarios(scenarios, rank=None):
    """The main program of a rank."""
    outcomes = {}
    for scenario in scenarios:
        try:
            outcomes[scenario.__name__] = {"returned": scenario()}
        except BaseException:  # pytest.raises fails with one
            outcomes[scenario.__name__] = {"raised": traceback.format_exc()}
            traceback.print_exc()
    rank = os.environ["RANK"] if rank is None else rank
    (shared_folder() / f"{rank}.json").write_text(json.dumps(outcomes))


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
