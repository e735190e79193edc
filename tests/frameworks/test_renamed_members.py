"""A private member that another library has renamed is an error, never a silent difference."""

import datasets
import pytest
import transformers
from accelerate import Accelerator, data_loader
from lightning import Fabric
from lightning.fabric import wrappers
from lightning.fabric.utilities import data as lightning_data
from torch.utils.data._utils import worker

from evenfeed import ConfigError, EvenfeedError, Loader, Stream
from evenfeed.torch import DataLoader, frameworks
from evenfeed.transformers import Trainer
from evenfeed.transformers.older import hooks_of_this_version
from tests import streams


@pytest.fixture(autouse=True)
def check_anew():
    for name in ("_check_accelerate", "_check_lightning"):
        getattr(frameworks, name).cache_clear()


def rename_in(monkeypatch, function, name):
    """The library's own code then uses another name, as after an upgrade."""
    code = function.__code__

    def renamed(names):
        assert name in code.co_names + code.co_consts
        return tuple("_renamed" if each == name else each for each in names)

    new = code.replace(co_names=renamed(code.co_names), co_consts=renamed(code.co_consts))
    monkeypatch.setattr(function, "__code__", new)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Accelerator.prepare_data_loader, "_is_accelerate_prepared"),
        (data_loader.skip_first_batches, "SkipBatchSampler"),
    ],
)
def test_accelerate(monkeypatch, function, name):
    rename_in(monkeypatch, function, name)
    with pytest.raises(ConfigError, match=f"Accelerate has no {name}"):
        Accelerator(cpu=True).prepare(DataLoader(range(8), 2))


@pytest.mark.parametrize("name", ["_FabricDataLoader", "__pl_saved_kwargs", "__pl_attrs_record"])
def test_lightning(monkeypatch, name):
    if hasattr(wrappers, name):
        monkeypatch.delattr(wrappers, name)
    for function in vars(lightning_data).values():
        code = getattr(function, "__code__", None)
        if code and name in code.co_names + code.co_consts:
            rename_in(monkeypatch, function, name)
    with pytest.raises(ConfigError, match=f"Lightning has no {name}"):
        len(Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(8), 2)))


@pytest.mark.parametrize("name", ["_get_dataloader", "_save_checkpoint", *hooks_of_this_version()])
def test_the_trainer(monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ConfigError, match=f"transformers has no {name}"):
        Trainer()


@pytest.mark.parametrize("stage", ["BufferShuffled", "Take", "Skip"])
def test_datasets(monkeypatch, stage):
    stream = Stream(streams.hugging_face(8, 2))
    monkeypatch.delattr(datasets.iterable_dataset, f"{stage}ExamplesIterable")
    with pytest.raises(ConfigError, match=f"datasets has no {stage}"):
        Loader(stream, 2)


def test_pytorch(monkeypatch):
    monkeypatch.delattr(worker, "_worker_info")
    with pytest.raises(EvenfeedError, match="PyTorch has no _worker_info"):
        DataLoader(range(8), 2, num_workers=1).peek()
