"""Train with DDP while nodes come and go. Run this on each of one or two nodes:

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes=1:2 --max-restarts=10 \\
        --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --local-addr=127.0.0.1 \\
        examples/elastic.py checkpoint.pt

When a node leaves or joins, torchrun starts all ranks again, and they resume from the checkpoint.
docs/resuming.md explains the command.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the process group from ending.
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from evenfeed.torch import DataLoader

SAMPLES, FEATURES, CLASSES = 997, 16, 4
GLOBAL_BATCH_SIZE = 24  # leaves 13 samples for an epoch's last step, so two ranks need filler
UPDATES_PER_CHECKPOINT = 5


class Points(Dataset):
    """Made-up points, with fresh noise at each reading."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.points = torch.randn(SAMPLES, FEATURES, generator=generator)
        self.labels = self.points[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict:
        point = self.points[index] + 0.3 * torch.randn(FEATURES)
        return {"point": point, "label": self.labels[index], "index": index}


def save_atomically(contents: dict, path: Path) -> None:
    """Whenever the writer dies, `path` is a whole checkpoint: the old one or the new."""
    unfinished = path.with_name(f"{path.name}.tmp")  # a rename is atomic within a file system
    with unfinished.open("wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())  # or the name could reach the disk before the bytes
    os.replace(unfinished, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # so that the rename, too, outlasts a power cut
    finally:
        os.close(folder)


def train(loader: DataLoader, checkpoint: Path, updates: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    uses = torch.zeros(0, SAMPLES, dtype=torch.int32)  # for the proof: by epoch and sample

    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        uses = saved["uses"]

    parallel = DistributedDataParallel(model)  # waits for all ranks, so none loads a newer file
    for batch, step in loader.steps(epochs=None):  # an epoch has at least one update
        if step.update >= updates:
            break
        logits = parallel(batch["point"])
        losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        loss = (losses * step.weights).sum()  # this rank's part of the exact mean
        (loss * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()

        loss, used = loss.detach(), torch.bincount(batch["index"][step.mask], minlength=SAMPLES)
        dist.all_reduce(loss)
        dist.all_reduce(used)
        if step.epoch == len(uses):
            uses = torch.cat([uses, uses.new_zeros(1, SAMPLES)])
        uses[step.epoch] += used

        if dist.get_rank() == 0:
            place = f"update {step.update} epoch {step.epoch} batch {step.index}"
            print(f"{place} ranks {dist.get_world_size()} loss {loss:.7f}", flush=True)
        done = step.update + 1
        if done % UPDATES_PER_CHECKPOINT == 0 or done == updates:
            states = {name: part.state_dict() for name, part in parts.items()}
            if dist.get_rank() == 0:
                # One file, so that the model and the position can never be from different updates.
                save_atomically({**states, "uses": uses}, checkpoint)
    loader.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with DDP while nodes come and go.")
    parser.add_argument("checkpoint", type=Path, help="a file that every node can reach")
    parser.add_argument("--updates", type=int, default=10_000)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    loader = DataLoader(
        Points(),
        global_batch_size=GLOBAL_BATCH_SIZE,  # the same steps on any number of ranks
        shuffle=True,
        seed=0,
        num_workers=2,
        persistent_workers=True,
    )
    train(loader, args.checkpoint, args.updates)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
