"""Kills nodes and loader workers under examples/elastic.py, and checks that nothing changed.

    python -m benchmarks.chaos --kills 100 --kind stream

Two torchrun agents meet in a real elastic rendezvous on loopback. Linux only.
"""

import argparse
import contextlib
import ctypes
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from benchmarks import chaos_rank
from benchmarks.chaos_rank import CHECKPOINT, UPDATES
from examples import elastic

PATIENCE = 120  # seconds, for any one thing
TOLERANCE = 1e-4
STEPS_PER_EPOCH = math.ceil(elastic.SAMPLES / elastic.GLOBAL_BATCH_SIZE)
PR_SET_CHILD_SUBREAPER = 36
RENDEZVOUS = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=2"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "always:Worker",  # Python would show the same words only once
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # see docs/resuming.md
}


class Update(NamedTuple):
    number: int
    batch: int
    ranks: int
    loss: float


def parse(output: str) -> list[Update]:
    found = re.findall(r"update (\d+) epoch \d+ batch (\d+) ranks (\d+) loss (\S+)", output)
    return [Update(int(n), int(batch), int(ranks), float(loss)) for n, batch, ranks, loss in found]


def require(holds: object, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


class Tail:
    """Gives the whole lines that a file has gained since the last call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bytes_read = 0
        path.touch()

    def read(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read += len(lines + newline)
        return lines.decode()


class Cluster:
    """The agents, and what their ranks have printed."""

    def __init__(self, kind: str, folder: Path, seed: int) -> None:
        self.kind = kind
        self.folder = folder
        # A stream resumes only on as many ranks as it had.
        self.is_elastic = kind != "stream"
        self.log = Tail(folder / "log.txt")
        self._printed_updates = Tail(folder / UPDATES)
        self.agents: list[psutil.Popen] = []
        self.updates: list[Update] = []
        self.warnings = 0
        self._random = random.Random(seed)
        # The rendezvous is hosted here, so that either agent may die.
        listener = socket.create_server(("127.0.0.1", 0))
        self._port = listener.getsockname()[1]
        # In PyTorch 2.5, the store that uses libuv cannot take a socket.
        options = {"master_listen_fd": listener.detach(), "use_libuv": False}
        self._store = dist.TCPStore("127.0.0.1", self._port, is_master=True, **options)

    def start_agent(self) -> None:
        command = [sys.executable, "-m", "torch.distributed.run"]
        command += ["--nnodes=1:2" if self.is_elastic else "--nnodes=2"]
        command += ["--max-restarts=1000", "--rdzv-backend=c10d", f"--rdzv-conf={RENDEZVOUS}"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self._port}", "--local-addr=127.0.0.1"]
        command += [f"--log-dir={self.folder}", "-m", chaos_rank.__name__]
        command += [self.kind, str(self.folder)]
        with self.log.path.open("ab") as log:
            self.agents.append(psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT))

    def kill_worker(self) -> None:
        ranks = [rank for agent in self.agents for rank in agent.children()]
        victim = self._random.choice([worker for rank in ranks for worker in rank.children()])
        warned = self.warnings
        victim.kill()
        self.wait("the loader's warning", lambda: self.warnings > warned)
        self.await_training()
        if self.kind == "stream":
            # A rank that has replaced a worker starts all anew with its next epoch. One that was
            # killed just before that would rightly give no warning.
            start = (self.updates[-1].number // STEPS_PER_EPOCH + 1) * STEPS_PER_EPOCH
            goal = start + self._random.randrange(STEPS_PER_EPOCH)
            self.wait("the next epoch", lambda: self.updates[-1].number >= goal)
        require(all(rank.is_running() for rank in ranks), "A worker's death restarted a rank.")

    def kill_agent(self, which: int) -> None:
        """Ends a node in mid-epoch. Its loader workers are left to notice that by themselves."""
        agent = self.agents.pop(which)
        (rank,) = agent.children()

        def frozen_in_mid_epoch() -> bool:
            rank.suspend()  # the other rank cannot go on without it
            self.read()
            last = self.updates[-1]
            unsaved = last.number % elastic.UPDATES_PER_CHECKPOINT < 2  # so that work is lost
            if unsaved and 10 <= last.batch < STEPS_PER_EPOCH - 10:
                return True
            rank.resume()
            return False

        self.wait("the middle of an epoch", frozen_in_mid_epoch)
        agent.kill()
        rank.kill()
        agent.wait()

    def stop(self) -> None:
        """As a scheduler does at the time limit."""
        while self.agents:
            self.agents.pop().terminate()
        self.wait("every process to end", lambda: not descendants())

    def await_training(self) -> None:
        """Waits for a random number of new updates in which every agent takes part."""
        self.read()
        start, count = len(self.updates), self._random.randint(10, STEPS_PER_EPOCH)
        ranks = len(self.agents)
        self.wait(
            f"training on {ranks} ranks",
            lambda: sum(update.ranks == ranks for update in self.updates[start:]) >= count,
        )

    def wait(self, what: str, has_happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not has_happened():
            require(time.monotonic() < deadline, f"Waited {PATIENCE} seconds for {what}.")
            require(all(agent.poll() is None for agent in self.agents), "An agent gave up.")
            time.sleep(0.02)
            self.read()

    def read(self) -> None:
        self.updates += parse(self._printed_updates.read())
        self.warnings += len(re.findall("Warning: Worker .* killed by SIGKILL", self.log.read()))


def disturb(cluster: Cluster, worker_kills: int, agent_kills: int) -> None:
    """Loses and regains agents, and spreads the workers' deaths over the stages in between."""
    stages = 2 * agent_kills + 1
    cluster.start_agent()
    for stage in range(stages):
        if stage % 2:
            # torchrun ranks agents by pid, so this takes rank 0, which saves, and rank 1 in turn.
            cluster.agents.sort(key=lambda agent: agent.pid)
            cluster.kill_agent(stage // 2 % 2)
        wanted = 1 if stage % 2 and cluster.is_elastic else 2
        if len(cluster.agents) < wanted:
            cluster.start_agent()
        cluster.await_training()
        for _ in range(stage, worker_kills, stages):
            cluster.kill_worker()
        print(f"World size {len(cluster.agents)}, to update {cluster.updates[-1].number}")
    cluster.await_training()
    cluster.stop()


def train_undisturbed(cluster: Cluster, updates: int) -> Path:
    """In one process, unless the batches depend on the ranks and workers, as a stream's do."""
    ranks, workers = (1, 0) if cluster.is_elastic else (2, 2)
    folder = cluster.folder / "undisturbed"
    folder.mkdir()
    if cluster.kind == "scans":
        chaos_rank.write_texts(folder)

    def train(rank: int) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        chaos_rank.train(cluster.kind, folder, updates, workers)

    torch.multiprocessing.start_processes(train, nprocs=ranks, start_method="fork")
    return folder


def check(cluster: Cluster, worker_kills: int, agent_kills: int) -> None:
    print(f"Killed {agent_kills} agents and {worker_kills} workers; {cluster.warnings} warnings")
    require(cluster.warnings == worker_kills, "Each killed worker must give one warning.")

    saved = torch.load(cluster.folder / CHECKPOINT)
    updates = saved["loader"]["update"]
    epochs = updates // STEPS_PER_EPOCH
    whole, begun = saved["uses"][:epochs], saved["uses"][epochs:]
    if cluster.kind == "scans":
        # Its rows are counted by their hashes, which only the undisturbed run can judge.
        require(epochs and (whole.sum(1) == elastic.SAMPLES).all(), "An epoch missed a row.")
        print(f"{elastic.SAMPLES} rows were trained on in each of {epochs} epochs")
    else:
        require(epochs and (whole == 1).all(), "An epoch missed or repeated a sample.")
        require((begun <= 1).all(), "The last epoch repeated a sample.")
        print(f"Each of {elastic.SAMPLES} samples was trained on once in each of {epochs} epochs")

    trained = [update for update in cluster.updates if update.number < updates]
    surviving = {update.number: update for update in trained}  # a repeat replaces what was lost
    require(len(surviving) == updates, "An update was never trained.")
    sizes = Counter(update.ranks for update in surviving.values())
    require(len(sizes) == 1 + cluster.is_elastic, "Updates of each world size must survive.")
    print(f"{updates} updates survive, {sizes[1]} on one rank and {sizes[2]} on two")
    require(len(trained) - updates >= agent_kills, "Each killed agent must cost an update.")
    print(f"{len(trained) - updates} updates were lost and done again")

    # Training forgets an early wrong batch, so the weights alone would prove too little.
    folder = train_undisturbed(cluster, updates)
    undisturbed = parse((folder / UPDATES).read_text())
    reference = torch.load(folder / CHECKPOINT)
    require(saved["uses"].equal(reference["uses"]), "An epoch had other samples.")
    gaps = torch.tensor([update.loss - undisturbed[update.number].loss for update in trained])
    weights, expected = (
        torch.nn.utils.parameters_to_vector(run["model"].values()) for run in (saved, reference)
    )
    gap, distance = gaps.abs().max(), (weights - expected).norm() / expected.norm()
    print(f"Largest difference from the undisturbed run's losses: {gap:.1e}")
    print(f"Relative distance from the undisturbed run's weights: {distance:.1e}")
    require(gap < TOLERANCE and distance < TOLERANCE, "The run differs from an undisturbed one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="of agents and workers together")
    parser.add_argument("--agent-kills", type=int, help="by default, one kill in 25")
    parser.add_argument("--kind", choices=chaos_rank.KINDS, default="dataset", help="of loader")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    agent_kills = math.ceil(args.kills / 25) if args.agent_kills is None else args.agent_kills
    if not 1 <= agent_kills <= args.kills:
        parser.error("--agent-kills must be between 1 and --kills")

    os.environ.update(ENVIRONMENT)
    # Orphans become this process's children, so none can be left behind unseen.
    require(ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0, "prctl failed.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as after Ctrl-C
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(args.kind, Path(folder), args.seed)
        if args.kind == "scans":
            chaos_rank.write_texts(cluster.folder)
        try:
            disturb(cluster, args.kills - agent_kills, agent_kills)
            check(cluster, args.kills - agent_kills, agent_kills)
        except BaseException:
            print(*cluster.log.path.read_text().splitlines()[-80:], sep="\n", file=sys.stderr)
            raise
        finally:
            while left := descendants():
                for process in left:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
    print(f"No process was left. It took {time.monotonic() - began:.0f} seconds.")


if __name__ == "__main__":
    main()
