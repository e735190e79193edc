"""Trains timm's NaFlexVit on 2 ranks, stops in mid-epoch, and resumes on 1.

    python examples/naflex_vit.py FOLDER

The images are scikit-learn's handwritten digits, saved as JPEGs of many shapes. It runs on the CPU.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the process group from ending.
from PIL import Image
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from evenfeed.vision import ImageFolder, naflex_loader

SHAPES = {"seq_lens": (9, 16, 25), "global_max_tokens": 400, "patch_size": 4}


def write_images(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    for id, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("test" if id % 6 == 0 else "train") / str(label) / f"{id}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 15).astype(np.uint8))
        image.resize(rng.integers(48, 64, 2).tolist()).save(path)


def build_model() -> NaFlexVit:
    torch.manual_seed(0)
    sizes = {"embed_dim": 48, "depth": 1, "num_heads": 2, "pos_embed_grid_size": (4, 4)}
    model = NaFlexVit(NaFlexVitCfg(patch_size=4, global_pool="max", **sizes), num_classes=10)
    torch.nn.init.normal_(model.embeds.pos_embed, std=0.3)  # so that it learns within seconds
    return model


def train(folder: Path, epochs: int, stop_after: int | None = None) -> NaFlexVit:
    """Go on from the checkpoint, if there is one, on however many ranks there are."""
    dataset = ImageFolder(folder / "train")
    loader = naflex_loader(dataset, **SHAPES, scale=(0.8, 1.0), hflip=0, seed=0)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    seen = torch.zeros(len(dataset), dtype=torch.int64)
    if (checkpoint := folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        seen = saved["seen"]
        print(f"Resumed at epoch {loader.epoch}, batch {loader.index} of {len(loader)}")
    forward = DistributedDataParallel(model) if dist.is_initialized() else model

    for (inputs, targets), step in loader.steps(epochs - loader.epoch):
        losses = cross_entropy(forward(inputs), targets, reduction="none")
        loss = (losses * step.weights).sum() * step.loss_scale * loader.loss_factor(step, "sqrt")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen[step.ids[step.mask]] += 1
        if step.update + 1 == stop_after:
            dist.all_reduce(seen)
            if dist.get_rank() == 0:
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "seen": seen}, checkpoint)
            return model
    print(f"Trained on {epochs} times: {int((seen == epochs).sum())} of {len(seen)} images")
    return model


@torch.no_grad()
def evaluate(model: NaFlexVit, folder: Path) -> None:
    loader = naflex_loader(ImageFolder(folder / "test"), **SHAPES, training=False)
    model.eval()
    correct = sum(
        int((model(inputs).argmax(1) == targets)[step.mask].sum())
        for (inputs, targets), step in loader.steps()
    )
    print(f"{correct} of {len(loader.dataset)} test images correct")


def one_of_two(rank: int, args: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    meeting = (args.folder / "rendezvous").absolute().as_uri()
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    train(args.folder, args.epochs, args.stop_after)
    dist.barrier()  # PyTorch 2.5 and 2.6 can hang if the group ends right after a reduction.
    dist.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the images and the checkpoint")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--stop-after", type=int, default=80, help="updates on 2 ranks")
    args = parser.parse_args(argv)
    write_images(args.folder)
    for name in ("checkpoint.pt", "rendezvous"):
        (args.folder / name).unlink(missing_ok=True)
    torch.multiprocessing.spawn(one_of_two, (args,), nprocs=2)
    evaluate(train(args.folder, args.epochs), args.folder)


if __name__ == "__main__":
    main()
