"""Lightning runs that work on any number of ranks."""

from functools import partial

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DistributedSampler

from evenfeed import Stream
from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader
from tests import scanned, streams
from tests.distributed.launch import shared_folder
from tests.support import lists
from tests.torch import samplers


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


def trainer_on(devices, package=lightning, **options):
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger")
    defaults = {"strategy": "ddp" if devices > 1 else "auto", "max_epochs": 1}
    return package.Trainer(
        accelerator="cpu", devices=devices, **dict.fromkeys(quiet, False) | defaults | options
    )


class Predicts(Records):
    def predict_step(self, batch):
        return batch

    def configure_model(self):
        """ModelParallelStrategy insists on this hook."""


def trained(devices, loader, **options):
    module = Predicts(1)
    module.train_dataloader = lambda: loader
    trainer_on(devices, limit_val_batches=0, **options).fit(module)
    return module.trained


def lightning_splits_once():
    rank = dist.get_rank()
    loaders = {
        "shuffled": DataLoader(range(24), 4, shuffle=True, num_workers=1),
        "DistributedSampler": DataLoader(range(24), 4, sampler=DistributedSampler(range(24))),
        "shared sampler": DataLoader(range(24), 4, sampler=samplers.Shuffles(24)),
        "own sampler": DataLoader(range(24), 4, sampler=samplers.OfRank(24, rank, 2)),
        "global_batch_size": DataLoader(range(24), global_batch_size=8, shuffle=True, seed=0),
    }
    results = {name: trained(2, loader, max_epochs=2) for name, loader in loaders.items()}
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    for name, size in {"batch_size": 4, "global_batch_size": 8}.items():
        loader = DataLoader(range(24), shuffle=True, seed=0, **{name: size})
        loader = fabric.setup_dataloaders(loader)
        results[f"Fabric with {name}"] = lists(loader) + lists(loader)
    return results


def lightning_predicts(devices=2):
    def predictions(kind):
        module = Predicts(1)
        # Lightning records how a loader is built, if that happens inside this hook.
        module.predict_dataloader = lambda: kind(range(9), batch_size=2)
        given = trainer_on(devices).predict(Predicts(1), kind(range(9), 2))
        return lists(given), lists(trainer_on(devices).predict(module))

    return predictions(torch.utils.data.DataLoader), predictions(DataLoader)


def lightning_tensor_parallel():
    strategy = partial(ModelParallelStrategy, data_parallel_size=1, tensor_parallel_size=2)
    return [
        trained(2, loader, strategy=strategy(), callbacks=[LoaderCheckpoint()])
        for loader in (DataLoader(range(8), global_batch_size=4), DataLoader(range(8), 4))
    ]


class Slope(lightning.LightningModule):
    """One update moves the weight by the mean of the samples."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        step = self.trainer.train_dataloader.step
        return (-self.weight * batch * step.weights).sum() * step.loss_scale

    def validation_step(self, batch):
        step = self.trainer.val_dataloaders.step
        share = (batch * step.weights).sum() * step.loss_scale
        self.log("mean", share, batch_size=step.global_size, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def lightning_is_exact(devices=2):
    moved = []
    for parts in (1, 4):
        module = Slope()
        loader = DataLoader(torch.arange(7.0), global_batch_size=8, micro_batches=parts)
        trainer_on(devices, accumulate_grad_batches=parts, limit_val_batches=0).fit(module, loader)
        moved.append(module.weight.item())
    validation = DataLoader(torch.arange(9.0) ** 2, global_batch_size=4)
    [metrics] = trainer_on(devices).validate(Slope(), validation, verbose=False)
    return {"moved": moved, "mean": metrics["mean"]}


def fit_a_stream(devices, save_to, resume=None):
    module = Predicts(1)
    stream = Stream(streams.Stateful(20), shuffle_buffer=4)
    module.train_dataloader = lambda: DataLoader(stream, global_batch_size=4, shuffle=True, seed=0)
    callbacks = [LoaderCheckpoint()]
    if save_to:
        callbacks += [ModelCheckpoint(save_to, "{step:02}", save_top_k=-1, every_n_train_steps=1)]
    trainer = trainer_on(
        devices,
        callbacks=callbacks,
        enable_checkpointing=bool(save_to),
        limit_val_batches=0,
        max_epochs=2,
    )
    trainer.fit(module, ckpt_path=resume)
    trainer.strategy.barrier()
    return module.trained


def lightning_resumes_a_stream(devices=2, folder=None):
    folder = folder or shared_folder() / "lightning/stream"
    whole = fit_a_stream(devices, folder)
    saved = {step: folder / f"step={step:02}.ckpt" for step in (1, 4, 5, 7)}
    return whole, [[step, fit_a_stream(devices, None, path)] for step, path in saved.items()]


class Rows(Predicts):
    """Notes each batch, and the update that the loader says it belongs to."""

    def training_step(self, batch, _):
        self.trained.append(
            [self.trainer.train_dataloader.step.update, batch["input_ids"].tolist()]
        )
        return self.weight.square()

    def validation_step(self, batch, _):
        self.validated.append(batch["input_ids"].tolist())


def fit_rows(dataset, devices=1, *, save_to=None, resume=None, callback=True, **options):
    module = Rows(1)
    parts = options.get("accumulate_grad_batches", 1)
    module.train_dataloader = lambda: DataLoader(dataset, **scanned.OPTIONS, micro_batches=parts)
    callbacks = [LoaderCheckpoint()] if callback else []
    if save_to:
        every = options.pop("every", {"every_n_train_steps": scanned.FAR})
        callbacks += [ModelCheckpoint(save_to, "{step:02}", save_top_k=-1, **every)]
    options = {"max_epochs": None, "limit_val_batches": 0, **options}
    trainer = trainer_on(
        devices, callbacks=callbacks, enable_checkpointing=bool(save_to), **options
    )
    trainer.fit(module, ckpt_path=resume)
    trainer.strategy.barrier()
    return module.trained
