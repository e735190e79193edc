"""Two ranks read a stream, and one of them stops. Prints what the other is told, and when."""

import json
import sys
import time
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing

from evenfeed import Loader, Stream, WorkerError

TIMEOUT = timedelta(seconds=3)


def work(rank, folder, barrier):
    barrier.wait()
    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, world_size=2, rank=rank)
    batches = iter(Loader(Stream(range(80)), global_batch_size=4))
    next(batches)
    if rank == 0:
        began = time.monotonic()
        try:
            next(batches)
        except WorkerError as error:
            print(json.dumps([str(error), time.monotonic() - began]), flush=True)
    barrier.wait(60)


if __name__ == "__main__":
    barrier = torch.multiprocessing.get_context("fork").Barrier(2)
    torch.multiprocessing.start_processes(work, (sys.argv[1], barrier), 2, start_method="fork")
