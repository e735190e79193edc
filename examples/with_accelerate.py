"""Train on scikit-learn's digits under Accelerate: accumulation, checkpoints and exact metrics.

    python examples/with_accelerate.py FOLDER --stop-after 50
    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py FOLDER --cpu

The second run goes on from the first one's checkpoint, on another number of ranks.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn

from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader

EPOCHS, MICRO_BATCHES = 4, 2


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-after", type=int, help="save and stop after this many updates")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args(arguments)

    accelerator = Accelerator(
        cpu=args.cpu,
        gradient_accumulation_steps=MICRO_BATCHES,
        step_scheduler_with_optimizer=False,  # else it is stepped once for each process
    )
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    training = DataLoader(
        {"image": images[:1400], "label": labels[:1400]},
        global_batch_size=48,
        micro_batches=MICRO_BATCHES,
        shuffle=True,
        seed=0,
    )
    test = DataLoader({"image": images[1400:], "label": labels[1400:]}, batch_size=32)
    training, test = prepare(accelerator, training), prepare(accelerator, test)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    updates = EPOCHS * len(training) // MICRO_BATCHES
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if any(args.folder.glob("evenfeed_*")):
        accelerator.load_state(args.folder)
        accelerator.print(f"Resumed at epoch {training.epoch}, batch {training.index}")

    for batch, step in training.steps(EPOCHS - training.epoch):
        with accelerator.accumulate(model):
            logits = model(batch["image"])
            losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
            accelerator.backward((losses * step.weights).sum() * step.loss_scale)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            if step.update + 1 == args.stop_after:
                accelerator.save_state(args.folder)
                break

    with torch.no_grad():
        correct = [
            accelerator.gather_for_metrics(model(batch["image"]).argmax(1) == batch["label"])
            for batch in test
        ]
    score = torch.cat(correct)
    accelerator.print(f"{score.sum()} of {len(score)} test samples correct")
    accelerator.end_training()


if __name__ == "__main__":
    main()
