"""Train on scikit-learn's digits under Lightning, and resume from a checkpoint in mid-epoch.

python examples/with_lightning.py FOLDER
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn

from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))

    def train_dataloader(self) -> DataLoader:
        images, labels = load_digits(return_X_y=True)
        data = {"image": (images / 16).astype("float32"), "label": labels}
        return DataLoader(data, global_batch_size=48, shuffle=True, seed=0)

    def training_step(self, batch: dict, batch_index: int) -> torch.Tensor:
        step, logits = self.trainer.train_dataloader.step, self.layers(batch["image"])
        losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        return (losses * step.weights.to(self.device)).sum() * step.loss_scale

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(folder: Path, checkpoint: Path | None) -> torch.Tensor:
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=50, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=3, callbacks=[LoaderCheckpoint(), saver], logger=False)
    model = Classifier()
    trainer.fit(model, ckpt_path=checkpoint)
    return nn.utils.parameters_to_vector(model.parameters())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="an empty folder for checkpoints")
    folder = parser.parse_args(arguments).folder
    whole, resumed = fit(folder, None), fit(folder, folder / "step=50.ckpt")
    print(f"Identical weights: {torch.equal(whole, resumed)}")


if __name__ == "__main__":
    main()
