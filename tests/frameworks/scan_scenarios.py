"""Scans on real ranks. Each function that trains works on any number of them."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

from evenfeed.distributed.group import TorchGroup
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests import scanned
from tests.distributed.launch import shared_folder
from tests.frameworks.accelerate_scenarios import fresh
from tests.frameworks.mesh_scenarios import mesh_of
from tests.frameworks.trainer_scenarios import arguments, language_model, outcome, sized
from tests.scanned import FAR, OPTIONS, ids_of
from tests.support import take


def corpus():
    fresh()  # This starts the process group.
    folder = shared_folder() / "scanned"
    if dist.get_rank() == 0 and not folder.exists():
        scanned.write(folder)
    dist.barrier()
    return folder


def saves_a_scan_on_one_rank():
    """The barriers stand for the training's own collectives, which keep the ranks in step."""
    folder = corpus()
    results = {}
    ways = {"data parallel": {"num_workers": 1}, "with peers": {"mesh": mesh_of("dp", "tp")}}
    for name, options in ways.items():
        loader = DataLoader(scanned.rows(folder), **OPTIONS, **options)
        collectives = TorchGroup().clock()
        steps = loader.steps()
        batches, taken = zip(*take(steps, FAR), strict=True)
        dist.barrier()
        states = {FAR: loader.state_dict()} if dist.get_rank() == 0 else {}
        take(steps, 8)
        dist.barrier()
        if dist.get_rank() == 0:
            states[FAR - 1] = loader.state_dict(after=taken[-2])
        collectives = TorchGroup().clock() - collectives
        results[name] = {"batches": ids_of(batches), "states": states, "collectives": collectives}
    return results


def saves_a_scan_in_a_distributed_checkpoint():
    """The ranks take their states in turn, so that each knows other anchors."""
    folder = corpus()
    loader = DataLoader(scanned.rows(folder), **OPTIONS)
    for rank in range(dist.get_world_size()):
        if rank == dist.get_rank():
            take(loader, FAR)
            state = loader.state_dict()
        dist.barrier()
    dcp.save({"loader": state}, checkpoint_id=folder / "from states")
    dcp.save({"loader": loader}, checkpoint_id=folder / "from loaders")
    return state["source"]


def train(dataset, folder, world_size=1, resume=None, kind=Trainer, given=None, **options):
    """Return the outcome, with the rows of each update and what the first one has tokenised."""
    updates = []
    costs = []

    class Recording(kind):
        def get_batch_samples(self, *args):
            scanned.tokenised.clear()
            batches, count = super().get_batch_samples(*args)
            costs.append(len(scanned.tokenised))
            tokens = torch.cat([batch["input_ids"].flatten() for batch in batches])
            updates.append(tokens.view(-1, scanned.ROW).tolist())
            return batches, count

    defaults = {"max_steps": FAR + 2, "data_seed": 0, **sized(16, world_size)}
    if resume is None:
        defaults |= {"save_strategy": "steps", "save_steps": FAR}
    args = arguments(
        folder, options.pop("config", transformers.TrainingArguments), **defaults | options
    )
    trainer = Recording(language_model(), args, train_dataset=dataset, **given or {})
    result = outcome(trainer, resume_from_checkpoint=resume and str(resume))
    return result, updates, costs[0]


def trains_on_scans():
    folder = corpus()
    return {name: train(kind(folder), folder / name, 2) for name, kind in scanned.KINDS.items()}


def fits_scans():
    from tests.frameworks.lightning_scenarios import fit_rows

    folder = corpus()
    return fit_rows(scanned.rows(folder), 2, save_to=folder / "fitted", max_steps=FAR + 2)


def accelerates_scans():
    folder = corpus()
    accelerator = fresh()
    loader = accelerator.prepare(DataLoader(scanned.rows(folder), 8, shuffle=True, seed=0))
    batches = ids_of(take(loader, FAR))
    accelerator.wait_for_everyone()
    accelerator.save_state(folder / "accelerated")
    return batches
