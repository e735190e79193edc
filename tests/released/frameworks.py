"""Training runs that save in the middle of their second epoch, and runs that resume from there.

A `train` gives the stored position and the samples that followed it. A `resume` first puts a given
position in place of the one that `train` left in the folder.
"""

import json
import tempfile
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

from evenfeed import Mix, Stream
from evenfeed.accelerate import prepare
from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests.released.golden import FOLDER
from tests.released.streams import Stateful

LENGTH, UPDATE = 16, 4
SAVED_AFTER = 6  # updates


def listed():
    return [{"x": x} for x in Stateful(LENGTH).numbers]


def stream():
    return Stream(Stateful(LENGTH), shuffle_buffer=12)


def mixture():
    """A sample's hundreds tell its source."""
    sources = {name: [{"x": 100 * name + n} for n in range(50)] for name in range(8)}
    return Mix(sources, [7] + [1] * 7, LENGTH)


def make_loader(data):
    return DataLoader(data(), global_batch_size=UPDATE, micro_batches=2, shuffle=True, seed=7)


def read_files(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("evenfeed*"))}


def replace_files(folder, files):
    for path in list(folder.glob("evenfeed*")):
        path.unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, x):
        self.seen += x.tolist()
        return {"loss": (self.weight * x.sin()).mean()}


class UnderTrainer:
    def __init__(self, data):
        self.data = data

    def train(self, folder):
        seen = self._run(folder, None)
        stored = read_files(folder / f"checkpoint-{SAVED_AFTER}")
        return {"stored": stored, "rest": seen[SAVED_AFTER * UPDATE :]}

    def resume(self, folder, stored):
        checkpoint = folder / f"checkpoint-{SAVED_AFTER}"
        replace_files(checkpoint, stored)
        return self._run(folder, str(checkpoint))

    def _run(self, folder, checkpoint):
        arguments = transformers.TrainingArguments(
            str(folder),
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            optim="sgd",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=10,
            save_steps=SAVED_AFTER,
            data_seed=7,
        )
        model, options = Model(), {"shuffle": True} if self.data is stream else None
        trainer = Trainer(model, arguments, train_dataset=self.data(), loader_options=options)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model.seen


class UnderAccelerate:
    def __init__(self, data):
        self.data = data

    def train(self, folder):
        accelerator, loader = self._prepare()
        seen = []
        for batch, step in loader.steps(2):
            seen += batch["x"].tolist()
            if step.ends_update and step.update + 1 == SAVED_AFTER:
                accelerator.save_state(str(folder))
        return {"stored": read_files(folder), "rest": seen[SAVED_AFTER * UPDATE :]}

    def resume(self, folder, stored):
        replace_files(folder, stored)
        accelerator, loader = self._prepare()
        accelerator.load_state(str(folder))
        return [x for batch in loader for x in batch["x"].tolist()]

    def _prepare(self):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        return accelerator, prepare(accelerator, make_loader(self.data))


class Module(lightning.LightningModule):
    def __init__(self, save):
        super().__init__()
        self.model, self.save = Model(), save

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def on_train_batch_end(self, *_):
        self.save(self.trainer, len(self.model.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class UnderLightning:
    def __init__(self, data, *, samples):
        self.data = data
        self.samples = samples  # that are trained on before the checkpoint

    def train(self, folder):
        def save(trainer, seen):
            if seen == self.samples:
                trainer.save_checkpoint(folder / "saved.ckpt", weights_only=False)

        seen = self._run(folder, save, None)
        stored = torch.load(folder / "saved.ckpt")["callbacks"]
        return {"stored": stored, "rest": seen[self.samples :]}

    def resume(self, folder, stored):
        path = folder / "saved.ckpt"
        torch.save({**torch.load(path), "callbacks": stored}, path)
        return self._run(folder, lambda trainer, seen: None, path)

    def _run(self, folder, save, checkpoint):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            callbacks=[LoaderCheckpoint()],
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=False,
        )
        module = Module(save)
        trainer.fit(module, make_loader(self.data), ckpt_path=checkpoint)
        return module.model.seen


RUNS = {
    "Trainer": UnderTrainer(listed),
    "Trainer, stream": UnderTrainer(stream),
    "Accelerate": UnderAccelerate(listed),
    "Accelerate, stream": UnderAccelerate(stream),
    "Lightning": UnderLightning(listed, samples=SAVED_AFTER * UPDATE),
    "Lightning, within an update": UnderLightning(listed, samples=SAVED_AFTER * UPDATE + 2),
}
MIXTURE_RUNS = {
    "Trainer, mixture": UnderTrainer(mixture),
    "Accelerate, mixture": UnderAccelerate(mixture),
    "Lightning, mixture": UnderLightning(mixture, samples=SAVED_AFTER * UPDATE),
}
FIXTURE_OF_0_2 = FOLDER.parent / "checkpoints-v2.json"

if __name__ == "__main__":
    # Run with version 0.2.0, this writes that version's checkpoints. It never rewrites them.
    with tempfile.TemporaryDirectory() as scratch, FIXTURE_OF_0_2.open("x") as file:
        runs = (RUNS | MIXTURE_RUNS).items()
        json.dump({name: run.train(Path(scratch, name)) for name, run in runs}, file)
