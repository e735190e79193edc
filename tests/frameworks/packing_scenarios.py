"""A packed mixture of files under the Trainer, on any number of ranks."""

import torch
import transformers
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from evenfeed import JsonLines, Mix, Packed, Parquet
from evenfeed.transformers import Trainer
from evenfeed.transformers.packing import Separation
from tests.distributed.launch import shared_folder
from tests.files.writing import write_json_lines, write_parquet
from tests.frameworks.mesh_scenarios import HAS_FSDP_ON_CPU
from tests.frameworks.trainer_scenarios import (
    arguments,
    language_model,
    outcome,
    sized,
    text,
    tokenizer,
)


def write_documents(folder):
    folder.mkdir(parents=True)
    write_parquet(folder / "a.parquet", [text(id) for id in range(60)], row_group_size=10)
    write_json_lines(folder / "b.jsonl.gz", [text(id) for id in range(60, 100)])


def packed_mixture(documents, folder, world_size, resume=None):
    kinds = {"a.parquet": Parquet, "b.jsonl.gz": JsonLines}
    rows = [Packed(kind(documents / name, cache_dir=folder), 16) for name, kind in kinds.items()]
    options = {"save_strategy": "steps", "save_steps": 3, **sized(8, world_size)}
    trainer = Trainer(
        language_model(),
        arguments(folder, **options),
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=Mix(rows, [3, 1], 32),
    )
    result = outcome(trainer, resume_from_checkpoint=resume)
    return result | {"loss": trainer.evaluate(rows[1])["eval_loss"]}


def trains_on_a_packed_mixture():
    folder = shared_folder() / "packed"
    if torch.distributed.get_rank() == 0:
        write_documents(folder / "documents")
    torch.distributed.barrier()
    return packed_mixture(folder / "documents", folder, 2), str(folder)


def tries_a_sharded_model():
    """The losses of some updates with a trial before each, and with none."""
    if not HAS_FSDP_ON_CPU:
        return None

    def train(is_tried):
        model = language_model(dropout=0.5).train()
        model.config.use_cache = False
        model.lm_head.weight.data.zero_()
        rows = Packed([text(id) for id in range(40)], 16)
        trainer = Trainer(model, arguments(shared_folder() / "tried"), train_dataset=rows)
        loader = trainer.get_train_dataloader()
        # On CPUs, the Trainer does not shard a model by itself.
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = []
        for batch in [next(iter(loader))] * 3:
            inputs = Separation(trainer, loader.loader)(model, batch) if is_tried else batch
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return train(True), train(False)
