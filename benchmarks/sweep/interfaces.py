"""Each way in which users take batches, with a model that costs next to nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import jax
import lightning
import torch
import transformers

import evenfeed.jax
import evenfeed.torch
import evenfeed.transformers

# This is given each batch, and ends the loop by raising.
Consume = Callable[[Any], None]


class Program(NamedTuple):
    """The arguments of a loader, which is evenfeed's or else PyTorch's."""

    is_ours: bool
    dataset: Any
    options: dict[str, Any]
    folder: Path

    def torch_loader(self) -> Any:
        kind = evenfeed.torch.DataLoader if self.is_ours else torch.utils.data.DataLoader
        return kind(self.dataset, **self.options)


def through_numpy(program: Program, consume: Consume) -> None:
    if program.is_ours:
        batches = evenfeed.Loader(program.dataset, **program.options)
    else:
        batches = (_with_leaves(batch, torch.Tensor.numpy) for batch in program.torch_loader())
    for batch in batches:
        consume(batch)


def through_torch(program: Program, consume: Consume) -> None:
    for batch in program.torch_loader():
        consume(batch)


def through_jax(program: Program, consume: Consume) -> None:
    # A program has made its model by now.
    jax.devices()
    if program.is_ours:
        batches = evenfeed.jax.DataLoader(program.dataset, **program.options)
    else:
        batches = (_with_leaves(batch, _to_jax) for batch in program.torch_loader())
    for batch in batches:
        consume(batch)


def _to_jax(tensor: torch.Tensor) -> Any:
    return jax.device_put(tensor.numpy())


def _with_leaves(batch: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(batch, dict):
        return {key: _with_leaves(value, convert) for key, value in batch.items()}
    return convert(batch) if isinstance(batch, torch.Tensor) else batch


# By default Accelerate reads a stream on one rank and sends it on, which it cannot do with text.
_EACH_RANK_READS = {"dispatch_batches": False}


def through_accelerate(program: Program, consume: Consume) -> None:
    config = accelerate.DataLoaderConfiguration(**_EACH_RANK_READS)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    for batch in accelerator.prepare(program.torch_loader()):
        consume(batch)


class _Model(torch.nn.Module):
    def __init__(self, consume: Consume) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self._consume = consume

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        self._consume(batch)
        return {"loss": self.weight * 1}


def through_trainer(program: Program, consume: Consume) -> None:
    options = dict(program.options)
    arguments = transformers.TrainingArguments(
        str(program.folder),
        max_steps=10**6,
        per_device_train_batch_size=options.pop("batch_size", 1),
        dataloader_num_workers=options.pop("num_workers"),
        dataloader_persistent_workers=options.pop("persistent_workers"),
        accelerator_config=_EACH_RANK_READS,
        remove_unused_columns=False,
        optim="sgd",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
    )
    if not program.is_ours:
        stock = transformers.Trainer(_Model(consume), arguments, train_dataset=program.dataset)
        stock.get_train_dataloader = lambda: stock.accelerator.prepare(program.torch_loader())
        stock.train()
        return
    del options["shuffle"]
    evenfeed.transformers.Trainer(
        _Model(consume),
        arguments,
        train_dataset=program.dataset,
        data_collator=options.pop("collate_fn", torch.utils.data.default_collate),
        loader_options=options,
        keep_documents_apart=False,
    ).train()


class _Module(lightning.LightningModule):
    def __init__(self, consume: Consume) -> None:
        super().__init__()
        self.model = _Model(consume)

    def training_step(self, batch: Any) -> Any:
        return self.model(**batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters())


def through_lightning(program: Program, consume: Consume) -> None:
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_steps=10**6)
    trainer.fit(_Module(consume), program.torch_loader())


INTERFACES = {
    "NumPy": through_numpy,
    "PyTorch": through_torch,
    "JAX": through_jax,
    "Accelerate": through_accelerate,
    "Trainer": through_trainer,
    "Lightning": through_lightning,
}
