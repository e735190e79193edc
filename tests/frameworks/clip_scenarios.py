"""The recipe for CLIP, on two ranks."""

import torch
import torch.distributed as dist

from examples import clip_on_shards as recipe
from tests.distributed.launch import run_scenarios, shared_folder


def model():
    torch.manual_seed(0)
    return recipe.Towers().double()


def gradient(towers):
    return torch.cat([parameter.grad.flatten() for parameter in towers.parameters()])


def takes_an_epoch():
    """The 201 samples leave 9 for the last step of 12, and 1 for that of 20."""
    parallel = torch.nn.parallel.DistributedDataParallel(model())
    found = {}
    for size in (12, 20):
        steps = []
        for batch, step in recipe.open_loader(shared_folder() / "shards", size).steps():
            steps.append(step.ids[step.mask].tolist())
            if step.is_last:
                parallel.zero_grad()
                loss = recipe.contrastive_loss(parallel, batch, step)
                (loss * step.loss_scale).backward()
                torch.save(gradient(parallel), shared_folder() / f"{size}-{dist.get_rank()}.pt")
                found[size] = {"steps": steps, "loss": loss.item(), "mask": step.mask.tolist()}
    return found


def scenarios(world_size):
    return [takes_an_epoch]


def main():
    dist.init_process_group("gloo")
    run_scenarios(scenarios(2))
    dist.destroy_process_group()
