"""What each rank of test_gloo.py does."""

import io
import os
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the process group from ending.
from rich.progress import track
from torch.utils.data import DistributedSampler, TensorDataset
from tqdm import tqdm

from evenfeed import EvenfeedWarning, Loader
from evenfeed.distributed import consistency
from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of, run_scenarios
from tests.support import flat, lists, updates


def built_before_the_group():
    """As under multiprocessing.spawn, where nothing in the environment tells of other ranks."""
    rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    untouched = DataLoader(range(12), 2, distributed=True)
    looked_at = DataLoader(range(12), global_batch_size=6)
    next(iter(looked_at))
    running = iter(DataLoader(range(12), global_batch_size=6))
    next(running)
    measured = DataLoader(range(12), 2, distributed=True)
    len(measured)
    unasked = Loader(range(12), 2)
    whole = DataLoader(range(12), 2)

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    dist.init_process_group("gloo")
    del os.environ["WORLD_SIZE"]  # so that only the group can be the source
    # Each elastic agent counts its own restarts. PyTorch 2.5 needs them equal to make the group.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    return {
        "untouched": updates([untouched]),
        "looked_at": updates([looked_at]),
        "running": next(running).tolist(),
        "measured": error_of(measured.peek),
        "unasked": error_of(unasked.peek),
        "whole": updates([whole]),
    }


def uneven_epoch_then_validation():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=10))
    phases = []
    for shuffle in (True, False):
        loader = DataLoader(range(17), 4, shuffle, seed=0, distributed=True, num_workers=1)
        phases.append([])
        for batch, step in loader.steps():
            dist.all_reduce(torch.ones(1), group=group)
            phases[-1].append(batch[step.mask].tolist())
    return phases


def global_generators_differ():
    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(action="ignore", category=EvenfeedWarning):
        loader = DataLoader(range(64), 4, shuffle=True, distributed=True)
    epochs = []
    for _ in range(2):
        epochs.append(flat(updates([loader])))
        if dist.get_rank() == 0:
            torch.rand(100)
    return epochs


def loaders_disagree():
    rank, errors = dist.get_rank(), {}
    for field, options in {
        "seed": {"seed": rank},
        "length": {"dataset": range(60 + rank)},
        "global_batch_size": {"batch_size": 2 + rank},
    }.items():
        common = {"dataset": range(60), "batch_size": 2, "seed": 0, "distributed": True}
        loader = DataLoader(**common | options)
        dist.barrier()
        errors[field] = error_of(loader.peek)
    return errors


def only_one_rank_moves():
    loader = DataLoader(range(60), global_batch_size=6)
    if dist.get_rank() == 0:
        loader.seek(3)
    return error_of(lambda: list(loader))


def errors_of(run_epoch):
    """Each epoch's error, if any. The ranks meet after each, whether or not it has failed."""
    errors = []
    for epoch in range(3):
        errors.append(error_of(partial(run_epoch, epoch)))
        dist.barrier()
    return [error for error in errors if error]


def rank_0_makes_extra_passes():
    def train(*, shuffle=True, sets_epoch=False):
        loader = DataLoader(range(60), global_batch_size=6, shuffle=shuffle, seed=0)

        def run_epoch(epoch):
            if sets_epoch:
                loader.set_epoch(epoch)
            list(loader)
            if dist.get_rank() == 0 and epoch > 0:
                list(loader)

        return errors_of(run_epoch)

    return {"plain": train(), "set_epoch": train(sets_epoch=True), "in order": train(shuffle=False)}


def other_lines_build_the_loaders():
    if dist.get_rank() == 0:
        loader = Loader(range(16), global_batch_size=6, shuffle=True, seed=0)
    else:
        loader = Loader(range(16), global_batch_size=6, shuffle=True, seed=1)
    error = error_of(lambda: list(loader))
    dist.barrier()
    return error


def one_rank_seeks_within_a_loop():
    loader = DataLoader(range(600), global_batch_size=6)
    batches = iter(loader)

    def step(number):
        if number == 1 and dist.get_rank() == 0:
            loader.seek(20)
        next(batches)

    return errors_of(step)


def only_one_rank_grows():
    data = list(range(60))
    loader = DataLoader(data, global_batch_size=6, shuffle=True, seed=0)
    errors = []
    for _ in range(3):
        errors.append(error_of(lambda: list(loader)))
        data += range(6 * (dist.get_rank() == 0))
        dist.barrier()
    return errors


def only_one_rank_has_a_progress_bar():
    def train(bar):
        loader = DataLoader(range(60), global_batch_size=6, shuffle=True, seed=0)

        def run_epoch(epoch):
            loader.set_epoch(epoch + dist.get_rank() * (epoch > 0))
            list(bar(loader) if dist.get_rank() == 0 else loader)

        return errors_of(run_epoch)

    return [train(partial(tqdm, file=io.StringIO())), train(partial(track, disable=True))]


def all_passes_run_in_a_thread():
    loader = DataLoader(range(60), global_batch_size=6, shuffle=True, seed=0)

    def run_epoch(epoch):
        loader.set_epoch(epoch)
        for _ in range(2 if dist.get_rank() == 0 else 1):
            thread.submit(list, loader).result()

    with ThreadPoolExecutor(1) as thread:
        return errors_of(run_epoch)


def one_ranks_thread_reads_further_ahead():
    """Each epoch is one batch, and rank 0's prefetching thread is two ahead of the others'."""
    batches = DataLoader(range(6), global_batch_size=6, shuffle=True, seed=0).forever()
    with ThreadPoolExecutor(1) as thread:
        if dist.get_rank() == 0:
            list(thread.map(next, [batches] * 2))
        dist.barrier()
        return errors_of(lambda _: thread.submit(next, batches).result())


def one_rank_works_alone():
    alone = None
    if dist.get_rank() == 0:
        DataLoader(range(7), global_batch_size=6).peek()
        alone = flat(lists(DataLoader(range(5), 2, distributed=False)))
    together = DataLoader(range(12), global_batch_size=6)
    dist.barrier()
    return alone, flat(lists(together))


def a_slow_rank_once_had_a_loader_of_its_own():
    def build(length):
        return DataLoader(range(length), global_batch_size=6)

    def evaluate_and_go_on():
        evaluation = build(18)
        if dist.get_rank() == 0:
            list(evaluation)
            time.sleep(consistency.SECONDS_OF_GRACE * 2)
        list(build(30))

    if dist.get_rank() == 0:
        build(18).peek()
    dist.barrier()
    error = error_of(evaluate_and_go_on)
    dist.barrier()
    return error


def rank_0_makes_a_nested_pass():
    loader = DataLoader(range(60), global_batch_size=6, shuffle=True, seed=0)
    batches = iter(loader)

    def alone():
        for number in range(5):
            next(batches)
            dist.barrier()
            if number == 2 and dist.get_rank() == 0:
                for _ in loader:
                    time.sleep(consistency.SECONDS_OF_GRACE / 4)

    errors = [error_of(alone), error_of(lambda: list(loader))]
    dist.barrier()
    return errors


def rank_0_keeps_an_iterator():
    loader = DataLoader(range(60), global_batch_size=6, shuffle=True, seed=0)
    kept = iter(loader)
    if dist.get_rank() == 0:
        next(kept)
        next(kept)
    dist.barrier()
    batches = iter(loader)
    return errors_of(lambda _: next(batches))


def sampler_from_the_group():
    loader = DataLoader(range(25), 4, sampler=DistributedSampler(range(25)))
    return flat(updates([loader]))


def row_by_row(model, x, y, step):
    losses = (model(x)[:, 0] - y) ** 2
    return (losses * step.weights).sum() * step.loss_scale


def plain_mean(model, x, y, step):
    return ((model(x)[:, 0] - y) ** 2).mean()


def from_one_loss(model, x, y, step):
    rows = max(int(step.mask.sum()), 1)
    return plain_mean(model, x[:rows], y[:rows], step) * step.weights.sum() * step.loss_scale


def train(loss, **options):
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(37, 3), torch.randn(37))
    model = torch.nn.Linear(3, 1)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if not options else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = options or {"micro_batches": 2}
    loader = DataLoader(dataset, global_batch_size=12, shuffle=True, seed=1, **options)
    for (x, y), step in loader.steps(epochs=2):
        loss(parallel, x, y, step).backward()
        if step.ends_update:
            optimizer.step()
            optimizer.zero_grad()
    return model.weight[0].tolist()


def ddp_with_accumulation():
    return train(row_by_row), train(from_one_loss), train(plain_mean, distributed=False)


def a_loader_comes_from_an_earlier_run():
    """This comes last, because the ranks forget all other loaders."""
    pickled = pickle.dumps(DataLoader(range(66), global_batch_size=6))
    consistency._records.clear()  # noqa: SLF001
    dist.barrier()
    loader = pickle.loads(pickled)
    loader.seek(dist.get_rank())
    error = error_of(lambda: list(loader))
    dist.barrier()
    return error


def scenarios(world_size):
    return [
        built_before_the_group,
        uneven_epoch_then_validation,
        global_generators_differ,
        loaders_disagree,
        only_one_rank_moves,
        rank_0_makes_extra_passes,
        other_lines_build_the_loaders,
        one_rank_seeks_within_a_loop,
        only_one_rank_grows,
        only_one_rank_has_a_progress_bar,
        all_passes_run_in_a_thread,
        one_ranks_thread_reads_further_ahead,
        one_rank_works_alone,
        a_slow_rank_once_had_a_loader_of_its_own,
        rank_0_makes_a_nested_pass,
        rank_0_keeps_an_iterator,
        sampler_from_the_group,
        ddp_with_accumulation,
        a_loader_comes_from_an_earlier_run,
    ]


def main():
    warnings.simplefilter("error", EvenfeedWarning)
    consistency.SECONDS_OF_GRACE = 0.5
    run_scenarios(scenarios(int(os.environ["WORLD_SIZE"])))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
