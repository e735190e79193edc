"""Programs written for PyTorch's loader under Accelerate. Each runs with that one and with ours."""

import math
from importlib.metadata import version

import torch
from accelerate import DataLoaderConfiguration, skip_first_batches
from torch.utils import data

import evenfeed.accelerate
from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of, shared_folder
from tests.frameworks.accelerate_scenarios import fresh, gathered
from tests.support import lists
from tests.torch import samplers
from tests.torch.test_iterables import ByWorker

ACCELERATE = tuple(map(int, version("accelerate").split(".")[:2]))
EPOCHS = 2
ACCUMULATED = 2


def train_without_a_trainer(kind, folder, *, resume=None, skips_by="method"):
    """Sizes its schedule before `prepare`, saves each update, and resumes by skipping batches."""
    accelerator = fresh(gradient_accumulation_steps=ACCUMULATED)
    loader = kind(torch.arange(28.0), shuffle=True, batch_size=2)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    total = EPOCHS * math.ceil(len(loader) / ACCUMULATED)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / total, 0))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    first_epoch = batches_done = updates = 0
    if resume is not None:
        accelerator.load_state(folder / str(resume))
        updates = resume
        first_epoch, updates_done = divmod(resume, math.ceil(len(loader) / ACCUMULATED))
        batches_done = updates_done * ACCUMULATED
    skip = accelerator.skip_first_batches if skips_by == "method" else skip_first_batches
    log = []
    for epoch in range(first_epoch, EPOCHS):
        is_resumed = resume is not None and epoch == first_epoch
        for batch in skip(loader, batches_done) if is_resumed else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[:, None]).mean() * 0)
                optimizer.step()
                schedule.step()
            [rate] = schedule.get_last_lr()
            log.append([epoch, rate, accelerator.sync_gradients, batch.tolist()])
            updates += accelerator.sync_gradients
            if accelerator.sync_gradients and resume is None:
                accelerator.save_state(folder / str(updates))
    accelerator.wait_for_everyone()
    return log


def trains_without_a_trainer(folder=None):
    folder = folder or shared_folder() / "no-trainer"
    results = {"theirs": train_without_a_trainer(data.DataLoader, folder / "theirs")}
    results["ours"] = train_without_a_trainer(DataLoader, folder)
    results["resumed"] = [
        [update, train_without_a_trainer(DataLoader, folder, resume=update, skips_by=way)]
        for update in (1, 3, 4, 5, 7)
        for way in ("method", "function")
    ]
    return results


BATCHES = [[7, 6], [1, 2], [3, 0], [4, 5]]
PROGRAMS = {
    "plain": ({}, lambda kind: kind(range(21), 4)),
    "dropping": ({}, lambda kind: kind(range(21), 4, drop_last=True)),
    "split_batches": ({"split_batches": True}, lambda kind: kind(range(21), 4)),
    "uneven": ({"even_batches": False}, lambda kind: kind(range(19), 4)),
    "uneven batches": (
        {"even_batches": False},
        lambda kind: kind(range(8), batch_sampler=BATCHES[:3]),
    ),
    "sampler": ({}, lambda kind: kind(range(21), 4, sampler=samplers.Shuffles(21))),
}
# Earlier versions refuse this with PyTorch's loader.
if ACCELERATE >= (1, 14):
    PROGRAMS["batch_sampler"] = ({}, lambda kind: kind(range(8), batch_sampler=BATCHES))


def prepares_as_stock():
    results = {}
    for name, (options, make) in PROGRAMS.items():
        for kind in (data.DataLoader, DataLoader):
            accelerator = fresh(dataloader_config=DataLoaderConfiguration(**options))
            loader = accelerator.prepare(make(kind))
            result = {"length": len(loader)}
            if name not in ("batch_sampler", "uneven batches"):
                result["total_batch_size"] = loader.total_batch_size
            if name.startswith("uneven"):
                result["batches"] = lists(loader)
            else:
                batches = [(len(b), accelerator.gather_for_metrics(b).tolist()) for b in loader]
                result["batches"] = batches
            results.setdefault(name, []).append(result)
    return results


def splits_anything_once():
    accelerator = fresh()
    rank, world_size = accelerator.process_index, accelerator.num_processes
    loaders = {
        "DistributedSampler": DataLoader(range(23), 4, sampler=data.DistributedSampler(range(23))),
        "own sampler": DataLoader(range(23), 4, sampler=samplers.OfRank(23, rank, world_size)),
        "random sampler": DataLoader(range(23), 4, sampler=samplers.FromGlobals(23, "torch")),
        "iterable": DataLoader(ByWorker(), 4),
    }
    return {name: gathered(accelerator, accelerator.prepare(loaders[name])) for name in loaders}


def skips_with_the_function():
    accelerator = fresh()
    loader = accelerator.prepare(DataLoader(range(11), 2))
    theirs = accelerator.prepare(data.DataLoader(range(11), 2))
    stream = accelerator.prepare(DataLoader(ByWorker(), 2))
    return {
        "gathered": gathered(accelerator, skip_first_batches(loader, 1)),
        "by PyTorch's": gathered(accelerator, skip_first_batches(theirs, 1)),
        "error": error_of(lambda: skip_first_batches(stream, 1)),
        "by method": gathered(accelerator, accelerator.skip_first_batches(stream, 4)),
    }


def shares_the_first_ranks_seeds():
    accelerator = fresh()
    torch.manual_seed(accelerator.process_index)
    return accelerator.prepare(DataLoader(range(16), 2, shuffle=True)).state_dict()


def own_prepare_splits_batches():
    accelerator = fresh(dataloader_config=DataLoaderConfiguration(split_batches=True))
    return lists(evenfeed.accelerate.prepare(accelerator, DataLoader(range(16), 8)))


def saves_to_a_folder_for_each_rank():
    accelerator = fresh(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    folder = shared_folder() / f"of rank {accelerator.process_index}"
    loader = accelerator.prepare(DataLoader(range(64), 4))
    for index, _ in enumerate(loader):
        if index == 2:
            accelerator.save_state(folder)
    accelerator.load_state(folder)
    return len(lists(loader))


def loses_one_ranks_position():
    accelerator, folder = fresh(), shared_folder() / "lost"
    accelerator.prepare(DataLoader(ByWorker(), 2))
    accelerator.save_state(folder)
    if accelerator.process_index == 1:
        (folder / "evenfeed_prepared_0.rank1.json").unlink()
    accelerator.wait_for_everyone()
    return error_of(lambda: accelerator.load_state(folder))


def samples_lists_of_keys():
    results = {}
    for length in (22, 18, 3):
        accelerator, rows = fresh(), torch.arange(length)
        sampler = data.BatchSampler(data.SequentialSampler(rows), 4, drop_last=False)
        loader = accelerator.prepare(DataLoader(rows, sampler=sampler, batch_size=None))
        results[length] = {"all": gathered(accelerator, loader), "sizes": list(map(len, loader))}
    return results


def resumes_as_a_stateful_loader():
    def prepared():
        options = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = fresh(dataloader_config=options)
        return accelerator, accelerator.prepare(DataLoader(range(24), 2, shuffle=True))

    accelerator, loader = prepared()
    batches = iter(loader)
    next(batches), next(batches)
    accelerator.save_state(shared_folder() / "stateful")
    rest = lists(batches)
    accelerator.wait_for_everyone()
    accelerator, loader = prepared()
    accelerator.load_state(shared_folder() / "stateful")
    return rest, lists(loader)
