"""torchrun's agent, with ranks that are forked after their imports instead of each repeating them.

    python -m tests.distributed.forking FOLDER MODULE WORLD_SIZE PORT

The module's `scenarios(world_size)` imports what the ranks need, and each rank runs its `main()`.
"""

import gc
import importlib
import os
import sys


def run_rank(name):
    import numpy as np
    import torch

    # Ranks that began with equal generators would agree on a seed without having to talk.
    np.random.seed()
    torch.seed()
    importlib.import_module(name).main()


def main():
    name, world_size, port = sys.argv[2], int(sys.argv[3]), sys.argv[4]
    gc.disable()  # Imports make millions of objects and little garbage.
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    importlib.import_module("torch._dynamo")  # Each rank's first optimizer would import it.
    importlib.import_module(name).scenarios(world_size)
    gc.freeze()
    gc.enable()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=world_size,
        max_restarts=0,
        start_method="fork",
        run_id=str(os.getpid()),
        local_addr="127.0.0.1",
        rdzv_backend="static",
        rdzv_endpoint=f"127.0.0.1:{port}",
        rdzv_configs={"rank": 0},
    )
    elastic_launch(config, run_rank)(name)


if __name__ == "__main__":
    main()
