"""What each of 4 ranks does with a `DeviceMesh`."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of
from tests.frameworks.accelerate_scenarios import fresh
from tests.support import Calls, draws, lists


def mesh_of(*names, shape=(2, 2)):
    return init_device_mesh("cpu", shape, mesh_dim_names=names or None)


def splits_along_the_data_axes():
    fresh()  # which starts the process group
    torch.manual_seed(dist.get_rank())
    meshes = {
        "dp, tp": mesh_of("dp", "tp"),
        "model, data": mesh_of("model", "data"),
        "pp, dp_shard, cp": mesh_of("pp", "dp_shard", "cp", shape=(1, 2, 2)),
        "one axis": mesh_of("a", "b")["b"],
        "dp_replicate, dp_shard": mesh_of("dp_replicate", "dp_shard"),
    }
    batches = {
        name: lists(DataLoader(Calls(32, draws), 4, shuffle=True, seed=1, mesh=mesh))
        for name, mesh in meshes.items()
    }
    batches["tp, with no seed"] = lists(
        DataLoader(Calls(32, draws), 4, mesh=mesh_of("tp", shape=(4,)))
    )
    return batches


def refuses_doubtful_meshes():
    mesh = mesh_of("dp", "tp")
    seeded_by_peer = DataLoader(range(32), 4, seed=dist.get_rank() % 2, mesh=mesh)
    dist.barrier()
    errors = [
        error_of(seeded_by_peer.peek),
        error_of(lambda: DataLoader(range(32), 4, mesh=mesh_of())),
        error_of(lambda: DataLoader(range(32), 4, mesh=mesh_of("dp", "ep"))),
        error_of(lambda: DataLoader(range(32), 4, mesh=mesh, rank=0, world_size=4)),
    ]
    dist.barrier()
    return errors
