"""Trainer runs whose order is not evenfeed's plain shuffle, on any number of ranks."""

import datasets
import torch
import transformers

from evenfeed import TokenBudget
from evenfeed.transformers import Trainer
from tests.distributed.launch import shared_folder
from tests.frameworks.trainer_scenarios import (
    HAS_STRATEGIES,
    Regression,
    arguments,
    language_model,
    language_trainer,
    outcome,
    point,
    sized,
    text,
    tokenizer,
    with_sampler,
)
from tests.support import Calls

SAMPLES = 43
CAN_REBALANCE = hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")


def lengths_of(dataset):
    return [len(sample["input_ids"]) for sample in dataset]


def budget_for(dataset):
    return TokenBudget(lengths_of(dataset), 48, rows_multiple_of=4, length_multiple_of=1)


# These are the TrainingArguments and the loader_options of each.
STRATEGIES = {
    "group_by_length": ({"group_by_length": True}, {}),
    "balance": ({}, {"balance": lengths_of}),
    "budget": ({}, {"batching": budget_for}),
}
if HAS_STRATEGIES:
    STRATEGIES["group_by_length"] = ({"train_sampling_strategy": "group_by_length"}, {})
if CAN_REBALANCE:
    STRATEGIES["batch_rebalance"] = ({"train_sampling_strategy": "batch_rebalance"}, {})


def by_strategy(name, folder, world_size, resume=None):
    class Records(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append((inputs["input_ids"][:, 0] - 2).tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    batches = []
    options, loader_options = STRATEGIES[name]
    options = options | sized(8, world_size, 4 // world_size)
    options |= {"save_strategy": "no" if resume else "steps", "save_steps": 8}
    trainer = Records(
        language_model(),
        arguments(folder / name, include_num_input_tokens_seen="non_padding", **options),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        train_dataset=datasets.Dataset.from_list([text(id) for id in range(SAMPLES)]),
        loader_options=loader_options,
    )
    result = outcome(trainer, resume_from_checkpoint=resume and str(resume / name / "checkpoint-8"))
    return result | {"batches": batches, "tokens": trainer.state.num_input_tokens_seen}


def trains_by_every_strategy():
    return {name: by_strategy(name, shared_folder() / "strategies", 2) for name in STRATEGIES}


def points(kind):
    if kind == "indexed":
        return Calls(22, point)
    rows = datasets.Dataset.from_list([point(id) for id in range(24)])
    return rows.remove_columns("unused").to_iterable_dataset(2)


def on_points(kind, folder, world_size, trainer_class=Trainer, resume=None, **options):
    options = {"max_steps": 9, "save_strategy": "steps", "save_steps": 1} | options
    args = arguments(folder, **sized(4, world_size, 2 // world_size), **options)
    trainer = trainer_class(Regression(), args, train_dataset=points(kind))
    result = outcome(trainer, resume_from_checkpoint=resume and str(resume))
    return result | {"seen": [int(x) for x in trainer.model.trained_on]}


def saves_with_and_without_evenfeed():
    folder = shared_folder() / "points"
    return {
        "stock indexed": on_points("indexed", folder / "indexed", 2, transformers.Trainer),
        "stock stream": on_points("stream", folder / "stream", 2, transformers.Trainer),
        "stream": on_points("stream", folder / "ours", 2),
    }


def own_methods(folder, world_size):
    """A subclass that never calls the methods that it overrides. Its last update is partial."""

    class Own(Trainer):
        def get_train_dataloader(self):
            rows = self.args.train_batch_size
            loader = torch.utils.data.DataLoader(
                self.train_dataset, rows, sampler=range(18, -1, -1)
            )
            return self.accelerator.prepare(loader)

        def get_batch_samples(self, batches, count, device):
            taken = [batch for _, batch in zip(range(count), batches, strict=False)]
            return [{"x": b["x"].float(), "labels": 2 * b["labels"].float()} for b in taken], None

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    args = arguments(folder, **sized(8, world_size))
    return outcome(Own(Regression(), args, train_dataset=Calls(19, point)))


def trains_with_its_own_methods():
    return own_methods(shared_folder() / "own", 2)


class MakesLabels:
    def get_batch_samples(self, batches, count, device):
        taken = [dict(batch) for _, batch in zip(range(count), batches, strict=False)]
        for batch in taken:
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return taken, self._get_num_items_in_batch(taken, device)


class Reverses:
    def get_batch_samples(self, *args):
        batches, tokens = super().get_batch_samples(*args)
        return [dict(batch) for batch in reversed(batches)], tokens


class CallsTheModel:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.args.world_size
        self.accelerator.backward(loss)
        return loss.detach()


OVERRIDES = {kind.__name__: kind for kind in (MakesLabels, Reverses, CallsTheModel)}


def with_override(name, folder, world_size, base=Trainer):
    """The last update has one sample, so on two ranks the second has filler alone."""
    in_order = with_sampler(torch.utils.data.SequentialSampler, base)
    kind = type(name, (OVERRIDES[name], in_order), {})
    return outcome(language_trainer(folder, Calls(9, text), kind=kind, **sized(8, world_size)))


def trains_with_overrides():
    return {name: with_override(name, shared_folder() / "overrides", 2) for name in OVERRIDES}
