"""Trains on streamed Parquet files with real ranks, which are killed soon after each checkpoint."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from evenfeed import Stream
from evenfeed.torch import DataLoader
from tests import streams
from tests.distributed.launch import free_port
from tests.support import flat

# Each run has this many ranks and workers, and saves after that update.
RUNS = [(2, 2, 6), (2, 1, 13), (3, 2, 25), (1, 3, None)]
SIZES = [90, 110, 100, 100, 120, 80]


def train(folder, run, rank, port):
    world_size, workers, last_update = RUNS[run]
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    files = sorted(map(str, folder.glob("*.parquet")))
    rows = streams.from_files("parquet", files, folder)
    stream = Stream(rows, shuffle_buffer=20)
    loader = DataLoader(stream, global_batch_size=12, shuffle=True, seed=0, num_workers=workers)
    if run:
        dcp.load({"loader": loader}, checkpoint_id=folder / f"checkpoint-{run - 1}")

    trained = []
    for batch, step in loader.steps():
        trained += batch["id"][step.mask].tolist()
        if step.update == last_update:
            dcp.save({"loader": loader}, checkpoint_id=folder / f"checkpoint-{run}")
        if step.update == last_update or step.is_last:
            (folder / f"{run}-{rank}.json").write_text(json.dumps(trained))
        if last_update and step.update == last_update + 2:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def main(folder):
    for number, size in enumerate(SIZES):
        first = sum(SIZES[:number])
        table = pa.table({"id": range(first, first + size)})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=25)
    fork = multiprocessing.get_context("fork")
    exit_codes, trained = [], []
    for run, (world_size, _, _) in enumerate(RUNS):
        port = free_port()
        ranks = [fork.Process(target=train, args=(folder, run, r, port)) for r in range(world_size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        exit_codes.append([process.exitcode for process in ranks])
        trained.append(flat(json.loads(path.read_text()) for path in folder.glob(f"{run}-*")))
    print(json.dumps([exit_codes, trained]))


if __name__ == "__main__":
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    main(Path(sys.argv[1]))
