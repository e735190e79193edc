"""Lightning runs that work on any number of ranks."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader
from tests.distributed.launch import shared_folder


class Records(lightning.LightningModule):
    def __init__(self, micro_batches):
        super().__init__()
        self.micro_batches = micro_batches
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [], []

    def training_step(self, batch, _):
        self.trained.append(batch.tolist())
        return (self.weight * batch.float().sin() - 1).square().mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.validated += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        options = {"micro_batches": self.micro_batches, "shuffle": True, "seed": 0}
        return DataLoader(range(16), global_batch_size=4, **options)

    def val_dataloader(self):
        return DataLoader(range(12), global_batch_size=4)


def fit(folder, devices=1, *, every=None, resume=None, callback=True, micro_batches=1, **options):
    callbacks = [LoaderCheckpoint()] if callback else []
    if every is not None:
        saving = {"every_n_train_steps": 1} if every == "step" else {}
        callbacks.append(ModelCheckpoint(folder, "{step:02}", save_top_k=-1, **saving))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        callbacks=callbacks,
        enable_checkpointing=every is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **{"max_epochs": 3} | options,
    )
    module = Records(micro_batches)
    trainer.fit(module, ckpt_path=resume)
    trainer.strategy.barrier()
    return {
        "trained": module.trained,
        "validated": module.validated,
        "weight": module.weight.item(),
    }


def with_every_resume(folder, devices=1, *, every, **options):
    """The whole run, and one from each of its checkpoints but the last."""
    whole = fit(folder, devices, every=every, **options)
    paths = sorted(folder.glob("*.ckpt"))[:-1]
    return whole, {int(p.stem[5:]): fit(folder, devices, resume=p, **options) for p in paths}


def lightning_resumes():
    folder = shared_folder() / "lightning"
    return [
        with_every_resume(folder / "step", 2, every="step", max_epochs=2),
        with_every_resume(folder / "epoch", 2, every="epoch", limit_train_batches=3),
    ]
