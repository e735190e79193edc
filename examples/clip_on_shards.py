"""Train a tiny CLIP on shards in img2dataset's layout, some of whose images are broken.

    python examples/clip_on_shards.py FOLDER
    torchrun --standalone --nproc-per-node 2 examples/clip_on_shards.py FOLDER

The first command fills a FOLDER that does not exist with pictures of coloured shapes. The script
needs the `files`, `vision` and `transformers` extras. `open_loader` and `contrastive_loss` are the
parts to copy.
"""

import argparse
import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
import torch.distributed.nn
from PIL import Image, ImageDraw
from transformers import CLIPConfig, CLIPModel

import evenfeed
from evenfeed.torch import DataLoader
from evenfeed.vision import ResizedCrop

SIDE = 32
END_OF_TEXT = 256  # The other tokens are bytes.
LONGEST_CAPTION = 77
crop = ResizedCrop(SIDE, scale=(0.9, 1.0))


def prepare(sample: dict, context: evenfeed.Context) -> dict:
    tokens = [*sample["txt"][: LONGEST_CAPTION - 1], END_OF_TEXT]
    return {"pixels": crop(sample["jpg"], context), "input_ids": np.array(tokens)}


def open_loader(folder: Path, global_batch_size: int, **options) -> DataLoader:
    # The pattern leaves out the .parquet and _stats.json files that lie beside each shard.
    shards = evenfeed.Tar(folder / "*.tar")
    return DataLoader(
        shards,
        global_batch_size=global_batch_size,
        shuffle=True,
        seed=0,
        transform=prepare,
        collate_fn=evenfeed.Pad(),
        on_error="replace",
        **options,
    )


def gather(rows: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks. Gradients flow back to the rank that each came from."""
    return torch.cat(dist.nn.all_gather(rows)) if dist.is_initialized() else rows


def contrastive_loss(model: torch.nn.Module, batch: dict, step: evenfeed.Step) -> torch.Tensor:
    """This rank's part of CLIP's loss over the step's real rows. The ranks' parts sum to that."""
    pixels = batch["pixels"].permute(0, 3, 1, 2) / 127.5 - 1
    images, texts = model(pixels, batch["input_ids"], batch["attention_mask"])

    # Filler repeats real rows. As a negative it would be the twin of a positive, so it is left out
    # of the columns, and not only given a weight of 0.
    mask = step.mask
    real = gather(mask.to(torch.uint8)).bool()
    rank = dist.get_rank() if dist.is_initialized() else 0
    before = real[: rank * len(mask)].sum()
    positives = before + torch.arange(int(mask.sum()), device=mask.device)
    loss = 0
    for own, others in ((images, texts), (texts, images)):
        logits = own[mask] @ gather(others)[real].T
        loss += torch.nn.functional.cross_entropy(logits, positives, reduction="sum")
    return loss / (2 * real.sum())


class Towers(torch.nn.Module):
    """Gives embeddings whose products are CLIP's logits. DDP must see every parameter's use."""

    def __init__(self) -> None:
        super().__init__()
        size = {"hidden_size": 32, "intermediate_size": 64}
        size |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        tokens = {"vocab_size": END_OF_TEXT + 1, "bos_token_id": None, "eos_token_id": END_OF_TEXT}
        config = CLIPConfig(
            text_config={**size, **tokens},
            vision_config={**size, "image_size": SIDE, "patch_size": 8},
            projection_dim=32,
        )
        self.clip = CLIPModel(config)

    def forward(self, pixels, input_ids, attention_mask):
        output = self.clip(input_ids, pixels, attention_mask)
        return output.image_embeds * self.clip.logit_scale.exp(), output.text_embeds


def train(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    model = Towers()
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = open_loader(folder, global_batch_size=16)
    for epoch in range(epochs):
        losses = []
        for batch, step in loader.steps():
            loss = contrastive_loss(model, batch, step)
            (loss * step.loss_scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        total = gather(torch.stack(losses)).sum()
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total / len(losses):.4f}")
    print(f"{len(loader.stats().skipped)} broken samples were replaced on this rank")


def write_shards(folder: Path, shards: int = 3, samples: int = 67) -> None:
    """Every 13th image is cut short."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for shard in range(shards):
        rows = []
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for number in range(samples):
                colour = rng.choice(["red", "green", "blue", "yellow", "white", "purple"])
                shape = rng.choice(["ellipse", "rectangle"])
                image = Image.new("RGB", (48, 48))
                corners = [*rng.integers(2, 12, 2).tolist(), *rng.integers(36, 46, 2).tolist()]
                getattr(ImageDraw.Draw(image), shape)(corners, fill=colour)
                image.save(encoded := io.BytesIO(), "JPEG")
                jpg = encoded.getvalue()[: -100 if number % 13 == 5 else None]

                key = f"{shard:05}{number:04}"
                caption = f"{colour} {shape}"
                rows.append({"key": key, "caption": caption, "status": "success"})
                meta = json.dumps(rows[-1]).encode()
                for ending, data in (("jpg", jpg), ("json", meta), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{key}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, folder / f"{shard:05}.parquet")
        stats = {"count": samples, "successes": samples}
        (folder / f"{shard:05}_stats.json").write_text(json.dumps(stats))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(arguments)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    elif not args.folder.exists():
        write_shards(args.folder)
    train(args.folder, args.epochs)
    if dist.is_initialized():
        dist.barrier()  # PyTorch 2.5 and 2.6 can hang if the group ends right after a gather.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
