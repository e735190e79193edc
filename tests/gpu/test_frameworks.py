"""Accelerate, the Trainer and Lightning train on a CUDA device, and resume in mid-epoch."""

import importlib.util
import tempfile
import unittest

import torch

from evenfeed.torch import DataLoader
from evenfeed.util import versions
from tests.gpu.test_torch import HAS_GPU

ROWS = [{"x": torch.full((4,), id / 100), "id": id} for id in range(50)]


def needs(module):
    """A library that is older than evenfeed declares is as good as missing."""
    try:
        for extra, libraries in versions.OLDEST.items():
            if module in libraries:
                versions.require(extra)
    except ImportError as error:
        return unittest.skip(str(error))
    return unittest.skipUnless(importlib.util.find_spec(module), f"needs {module}")


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.seen = []

    def forward(self, x, id):
        self.seen += id.tolist()
        assert x.is_cuda == HAS_GPU
        return {"loss": super().forward(x).square().mean()}


@unittest.skipUnless(HAS_GPU, "needs a CUDA device")
class Frameworks(unittest.TestCase):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())

    @needs("accelerate")
    def test_accelerate(self):
        from accelerate import Accelerator

        def train(stop):
            accelerator = Accelerator()
            loader = DataLoader(ROWS, 8, shuffle=True, num_workers=2, pin_memory=True)
            model, loader = accelerator.prepare(Recorder(), loader)
            if stop is None:
                accelerator.load_state(self.folder)
                loader = accelerator.skip_first_batches(loader, 3)
            for done, batch in enumerate(loader, 1):
                accelerator.backward(model(**batch)["loss"])
                if done == stop:
                    accelerator.save_state(self.folder)
                    break
            return model.seen

        assert sorted(train(3) + train(None)) == list(range(50))

    @needs("transformers")
    def test_the_trainer(self):
        from transformers import TrainingArguments

        from evenfeed.transformers import Trainer

        def train(checkpoint):
            arguments = TrainingArguments(
                self.folder,
                num_train_epochs=1,
                save_steps=3,
                dataloader_num_workers=2,
                report_to=[],
                disable_tqdm=True,
            )
            trainer = Trainer(Recorder(), arguments, train_dataset=ROWS)
            trainer.train(resume_from_checkpoint=checkpoint)
            seen = list(trainer.model.seen)
            trainer.evaluate(ROWS)
            assert trainer.model.seen[len(seen) :] == list(range(50))
            return seen

        whole = train(None)
        assert sorted(whole) == list(range(50))
        assert train(f"{self.folder}/checkpoint-3") == whole[24:]

    @needs("lightning")
    def test_lightning(self):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.plugins.environments import LightningEnvironment

        from evenfeed.lightning import LoaderCheckpoint

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.recorder = Recorder()

            def training_step(self, batch):
                return self.recorder(**batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        def train(checkpoint):
            saving = ModelCheckpoint(self.folder, "{step}", save_top_k=-1, every_n_train_steps=3)
            trainer = lightning.Trainer(
                devices=1,
                max_epochs=1,
                callbacks=[LoaderCheckpoint(), saving],
                plugins=[LightningEnvironment()],
                logger=False,
                enable_progress_bar=False,
            )
            model = Model()
            loader = DataLoader(ROWS, 8, shuffle=True, num_workers=2, pin_memory=True)
            trainer.fit(model, loader, ckpt_path=checkpoint)
            return model.recorder.seen

        whole = train(None)
        assert sorted(whole) == list(range(50))
        assert train(f"{self.folder}/step=3.ckpt") == whole[24:]
