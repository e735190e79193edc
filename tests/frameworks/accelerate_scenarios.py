"""What each rank does under Accelerate."""

import contextlib
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler, TensorDataset

from evenfeed import EvenfeedWarning, Loader, Presplit, Stream, TokenBudget
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from examples import robot_policy
from tests import streams
from tests.distributed.launch import error_of, shared_folder
from tests.support import Calls, flat, lists


def fresh(**options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def gathered(accelerator, loader):
    return flat(accelerator.gather_for_metrics(batch).tolist() for batch in loader)


def passes_through_prepare():
    accelerator = fresh()
    loaders = [DataLoader(range(64), 4, sampler=DistributedSampler(range(64))) for _ in range(2)]
    loaders[1] = prepare(accelerator, loaders[1])
    return [lists(accelerator.prepare(loader)) for loader in loaders]


def takes_any_loader():
    """What `accelerator.prepare` and evenfeed's own make of loaders that have a split."""
    rank = fresh().process_index
    options = {"micro_batches": 2, "shuffle": True, "seed": 0}
    loaders = {
        "global": lambda: DataLoader(range(21), global_batch_size=8, **options),
        "distributed": lambda: DataLoader(range(21), 2, distributed=True, **options),
        "rank": lambda: DataLoader(range(21), 2, rank=rank, world_size=2, **options),
        "batching": lambda: DataLoader(range(21), batching=TokenBudget([8] * 21, 64), **options),
        "NumPy": lambda: Loader(range(21), global_batch_size=8, **options),
        "NumPy, batch_size": lambda: Loader(range(21), 2, **options),
    }

    def run(way, make, folder):
        accelerator, log = fresh(gradient_accumulation_steps=2), []
        loader = way(accelerator, make())
        for batch, step in loader.steps():
            with accelerator.accumulate():
                ids = list(map(int, accelerator.gather_for_metrics(batch)))
            log.append([ids, step.loss_scale, accelerator.sync_gradients])
            if step.index == 1:
                accelerator.save_state(folder)
        accelerator = fresh(gradient_accumulation_steps=2)
        loader = way(accelerator, make())
        accelerator.load_state(folder)
        return {"log": log, "resumed at": loader.index}

    def both(accelerator, loader):
        return prepare(accelerator, accelerator.prepare(loader))

    def both_reversed(accelerator, loader):
        prepare(accelerator, loader)
        return accelerator.prepare(loader)

    ways = [Accelerator.prepare, prepare, both, both_reversed]
    return {
        name: [run(way, make, shared_folder() / f"{name} {n}") for n, way in enumerate(ways)]
        for name, make in loaders.items()
    }


def keeps_loaders_that_read_alone_apart():
    accelerator = fresh()
    length = 8 + 4 * accelerator.process_index
    loader = accelerator.prepare(DataLoader(range(length), 2, distributed=False))
    loader.seek(1 + accelerator.process_index)
    accelerator.save_state(shared_folder() / "alone")
    accelerator.wait_for_everyone()
    loader.seek(0)
    accelerator.load_state(shared_folder() / "alone")
    return flat(lists(loader))


def gathers_exactly():
    accelerator, results = fresh(), {}
    rank, world_size = accelerator.process_index, accelerator.num_processes
    share = torch.arange(22).tensor_split([3 * r for r in range(1, world_size)])[rank]
    for name, loader in {
        "short": DataLoader(range(22), 8),
        "pad": DataLoader(range(22), 8, last_batch="pad"),
        "uneven": DataLoader(range(22), global_batch_size=5, uneven=True),
        "skip": DataLoader(Calls(23, lambda id: id - (id > 3) + 0 // (id - 3)), 4, on_error="skip"),
        "micro": DataLoader(range(22), 2, micro_batches=2),
        "presplit": DataLoader(Presplit(share), 4),
        "stream": DataLoader(Stream(streams.Stateful(22)), 4),
        "balanced": DataLoader(range(22), 4, balance=[id**2 % 7 for id in range(22)]),
        "balanced list": DataLoader(range(22), 4, sampler=list(range(22)), balance=range(22)),
    }.items():
        results[name] = gathered(accelerator, prepare(accelerator, loader))

    texts, losses = [], []
    loaders = [DataLoader(range(22), 8, balance=costs) for costs in (None, range(22))]
    for batch in itertools.chain(*(prepare(accelerator, loader) for loader in loaders)):
        names, numbers = accelerator.gather_for_metrics(
            (list(map(str, batch.tolist())), batch.numpy())
        )
        texts += [f"{name} {number}" for name, number in zip(names, numbers, strict=True)]
        losses += accelerator.gather_for_metrics({"loss": torch.ones(()).repeat(8)})[
            "loss"
        ].tolist()
    return results | {"texts": texts, "losses": losses}


def finds_ranks_with_other_costs():
    loader = DataLoader(range(4), global_batch_size=4, balance=[1, 2, 3, dist.get_rank()])
    dist.barrier()
    return error_of(lambda: list(loader))


def syncs_at_the_end():
    accelerator, syncs = fresh(gradient_accumulation_steps=3), []
    loader = prepare(accelerator, DataLoader(range(10 * accelerator.num_processes), 2))
    validation = prepare(accelerator, DataLoader(range(40), 2))
    for _ in range(2):
        for _ in loader:
            validation.set_epoch(0)
            next(iter(validation))
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
    return syncs


def regression_data():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randn(21, 3, generator=generator), torch.randn(21, generator=generator)
    )


def train(folder, *, accumulate, dropout=0.0, stream=False, resume=None):
    accelerator = fresh(gradient_accumulation_steps=accumulate)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    data = regression_data()
    options = {"global_batch_size": 8, "micro_batches": accumulate, "shuffle": True, "seed": 0}
    if stream:
        source = Stream(streams.Stateful(len(data)), shuffle_buffer=4)
        loader = DataLoader(source, transform=lambda id, _: data[id], **options)
    else:
        loader = DataLoader(data, **options)
    loader = prepare(accelerator, loader)
    if resume is not None:
        accelerator.load_state(folder / str(resume))
    for (x, y), step in loader.steps(2 - loader.epoch):
        with accelerator.accumulate(model):
            losses = (model(x)[:, 0] - y) ** 2
            accelerator.backward((losses * step.weights).sum() * step.loss_scale)
            optimizer.step()
            optimizer.zero_grad()
        if step.ends_update and resume is None:
            accelerator.save_state(folder / str(step.update))
    accelerator.wait_for_everyone()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def resumes_from_every_checkpoint():
    runs = {}
    for stream in (False, True):
        options = {"accumulate": 2, "dropout": 0.3, "stream": stream}
        folder = shared_folder() / f"accelerate-{stream}"
        runs[stream] = [train(folder, resume=at, **options) for at in (None, *range(5))]
    return list(runs.values())


def trains_for_another_world_size():
    return train(shared_folder() / "accelerate-exact", accumulate=2)


def schedules():
    def rates(scheduler_steps_itself):
        accelerator = fresh(step_scheduler_with_optimizer=scheduler_steps_itself)
        loader = DataLoader(range(64), 4, distributed=True)
        before, loader = len(loader), prepare(accelerator, loader)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: max(1 - n / (2 * before), 0))
        optimizer, scheduler = accelerator.prepare(optimizer, decay)
        seen = []
        for _ in loader.steps(epochs=2):
            with accelerator.accumulate():
                optimizer.step()
                if accelerator.sync_gradients:
                    scheduler.step()
            seen.append(scheduler.get_last_lr()[0])
        return [before, len(loader), seen.index(0) + 1]

    recipe = rates(False)
    with pytest.warns(EvenfeedWarning, match="ends after 2 updates"):
        return {"recipe": recipe, "trap": rates(True)}


def shares_batches_among_model_parallel_peers():
    results = {}
    for names in (("dp_shard", "tp"), ("dp_replicate", "cp"), ("tp", "dp_shard")):
        accelerator = fresh()
        # ParallelismConfig refuses CPUs, so this is the mesh that it would have made.
        accelerator.state.device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        loader = prepare(accelerator, DataLoader(range(11), 2))
        stream = prepare(accelerator, DataLoader(Stream(streams.Stateful(11)), 2))
        results["-".join(names)] = {
            "first": loader.peek().tolist(),
            "gathered": gathered(accelerator, loader),
            "stream": gathered(accelerator, stream),
            "loss_scale": loader.step.loss_scale,
        }
    dist.barrier()
    return results


def trains_a_robot_policy(folder=None):
    """The example: it stops and saves on 2 ranks, and goes on from there on any other number."""
    accelerator = fresh()
    stop_after = 100 if accelerator.num_processes == 2 else None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        robot_policy.train(accelerator, folder or shared_folder() / "robot", None, stop_after)
    return output.getvalue()
