"""A private member that another library renames fails a test, or is an error when it is used."""

import inspect

import datasets
import pytest
import transformers
from accelerate import Accelerator, data_loader
from lightning.fabric import wrappers
from lightning.fabric.utilities import data as lightning_data
from torch.utils.data._utils import worker

from evenfeed import ConfigError, EvenfeedError, Loader, Stream
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from evenfeed.transformers.older import hooks_of_this_version
from tests import streams


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Accelerator.prepare, "isinstance(obj, torch.nn.Module)"),
        (Accelerator.prepare_data_loader, "_is_accelerate_prepared"),
        (data_loader.prepare_data_loader, "dataloader.sampler"),
        (data_loader.skip_first_batches, "SkipBatchSampler"),
        (data_loader.SkipBatchSampler.__iter__, "self.skip_batches"),
        (wrappers._FabricDataLoader.__iter__, "self._device"),  # noqa: SLF001
        (lightning_data, "__pl_saved_kwargs"),
        (lightning_data, "__pl_attrs_record"),
    ],
)
def test_the_frameworks_use_the_names_that_a_loader_answers_to(function, name):
    assert name in inspect.getsource(function)


def test_accelerate_cannot_split_a_loader_that_is_split():
    """This would also happen if `accelerator.prepare` no longer knew a prepared loader."""
    loader = DataLoader(range(8), global_batch_size=4, rank=0, world_size=2)
    with pytest.raises(ConfigError, match="a second time"):
        data_loader.prepare_data_loader(loader, num_processes=2, process_index=0)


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
