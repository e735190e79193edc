"""What each of 4 ranks does with a `DeviceMesh`."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from evenfeed import Stream
from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of, shared_folder
from tests.frameworks.accelerate_scenarios import fresh
from tests.streams import Stateful
from tests.support import Calls, draws, lists, take

HAS_FSDP_ON_CPU = hasattr(torch.cpu.Stream, "record_event")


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
        "dp, ep": mesh_of("dp", "ep"),
        "ep, tp": mesh_of("ep", "tp"),
        "experts within dp_shard": mesh_of(
            "dp_shard_mod_ep", "dp_shard_in_ep", "cp", shape=(1, 2, 2)
        ),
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
        error_of(lambda: DataLoader(range(32), 4, mesh=mesh_of("dp", "xp"))),
        error_of(lambda: DataLoader(range(32), 4, mesh=mesh, rank=0, world_size=4)),
    ]
    dist.barrier()
    return errors


def refuses_the_second_mesh_of_experts():
    """With tp=2, torchtitan and transformers build these, and neighbours need the same batches."""
    names = "pp", "dp_replicate", "efsdp", "ep"
    meshes = [mesh_of(*names, shape=shape) for shape in [(1, 1, 2, 2), (1, 1, 1, 4)]]
    return [error_of(partial(DataLoader, range(32), 4, mesh=mesh)) for mesh in meshes]


def losses_of_training(mesh=None):
    """Two epochs whose last step is partial. On a mesh, the model is split along both axes."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)]
    model = torch.nn.Sequential(*layers)
    rows = torch.randn(21, 4)
    if mesh is not None and "tp" in mesh.mesh_dim_names:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if mesh is not None:
        fsdp.fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = DataLoader(rows, global_batch_size=8, shuffle=True, seed=0, mesh=mesh)

    shares = []
    for batch, step in loader.steps(2):
        share = ((model(batch) - batch).square().mean(1) * step.weights).sum()
        (share * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        shares.append(share.item())
    losses = torch.tensor(shares)
    if mesh is not None:
        dist.all_reduce(losses, group=mesh["dp"].get_group())
    return losses.tolist()


def trains_a_sharded_model():
    if not HAS_FSDP_ON_CPU:
        return None
    return [losses_of_training(mesh) for mesh in (mesh_of("dp", shape=(4,)), mesh_of("dp", "tp"))]


def saves_a_stream_from_some_processes():
    mesh = mesh_of("dp", "tp")
    loader = DataLoader(Stream(Stateful(40)), global_batch_size=4, seed=0, mesh=mesh)
    take(loader, 3)
    held = {"loader": loader} if mesh["tp"].get_local_rank() == 0 else {}
    dcp.save({"weights": torch.ones(2), **held}, checkpoint_id=shared_folder() / "some")
