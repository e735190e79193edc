"""Trainer runs that work on any number of ranks, so that tests can compare them."""

import random

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from evenfeed import Buckets, Pad, Partitioned, Presplit, Schedule, TokenBudget
from evenfeed.transformers import Trainer, TrainerMixin
from tests import streams
from tests.distributed.launch import error_of, shared_folder
from tests.support import Calls

VOCABULARY = 128
HAS_STRATEGIES = hasattr(transformers.TrainingArguments, "train_sampling_strategy")

# On several CPU ranks, older Trainers load an optimizer to "cpu:0", which PyTorch does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, location: storage if location == "cpu:0" else None
)


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def text(id):
    """Of uneven length; the first token tells which sample it is."""
    tokens = [id + 2, *random.Random(id).choices(range(2, VOCABULARY), k=2 + id % 5)]
    return {"input_ids": tokens, "labels": tokens}


def language_model(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        attention_dropout=dropout,
        initializer_range=0.5,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


class Regression(torch.nn.Module):
    """Returns the mean loss of its batch, as a model that knows nothing of tokens does."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5]))
        self.trained_on = []

    def forward(self, x, labels):
        self.trained_on += x.tolist() if self.training else []
        guess = self.weight[0] * x.sin() + self.weight[1]
        return {"loss": ((guess - labels) ** 2).mean(), "logits": torch.stack([x, guess], 1)}


def point(id):
    return {"x": float(id), "labels": id % 3 / 2, "unused": "text"}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "num_train_epochs": 2,
        "per_device_eval_batch_size": 4,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **defaults | options)


def sized(update, world_size, accumulate=2):
    rows = update // world_size // accumulate
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulate}


def outcome(trainer, **options):
    trainer.train(**options)
    trainer.accelerator.wait_for_everyone()
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"weights": weights, "losses": losses}


def language_trainer(folder, dataset, dropout=0.0, kind=Trainer, **options):
    return kind(
        language_model(dropout),
        arguments(folder, **options),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        train_dataset=dataset,
    )


def resumes_from_every_trainer_checkpoint():
    def run(stream, checkpoint=None):
        reads = []

        def read(id):
            reads.append(id)
            return text(id)

        class Texts(streams.Stateful):
            def sample(self, number):
                return read(number)

        folder = shared_folder() / f"trainer-{stream}"
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 1}
        dataset = Texts(21) if stream else Calls(21, read)
        options = {"max_steps": 7, "optim": "adamw_torch", **sized(8, 2), **saving}
        trainer = language_trainer(folder, dataset, dropout=0.3, **options)
        resume = checkpoint and str(folder / f"checkpoint-{checkpoint}")
        return outcome(trainer, resume_from_checkpoint=resume) | {"reads": reads}

    return [[run(stream, at) for at in (None, *range(1, 7))] for stream in (False, True)]


def with_sampler(make, kind=Trainer):
    return type("Sampled", (kind,), {"_get_train_sampler": lambda _, dataset: make(dataset)})


def with_filler(folder, world_size, accumulate=2, kind=Trainer):
    """17 samples in updates of 8: the last has one sample, so most of its batches are filler."""
    options = sized(8, world_size, accumulate)
    kind = with_sampler(torch.utils.data.SequentialSampler, kind)
    plain = kind(Regression(), arguments(folder, **options), train_dataset=Calls(19, point))
    language = language_trainer(folder, Calls(17, text), kind=kind, **options)
    return {"mean": outcome(plain), "tokens": outcome(language)}


def trains_with_filler():
    return with_filler(shared_folder() / "filler", 2)


def predictions(folder, kind=Trainer):
    def count(prediction):
        return {"rows": len(prediction.label_ids)}

    plain = kind(Regression(), arguments(folder), compute_metrics=count).predict(Calls(37, point))
    language = language_trainer(folder, None, kind=kind).predict(Calls(37, text))
    return {
        "order": plain.predictions[:, 0].tolist(),
        "rows": plain.metrics["test_rows"],
        "loss": plain.metrics["test_loss"],
        "first tokens": language.label_ids[:, 0].tolist(),
        "token loss": language.metrics["test_loss"],
    }


def predicts():
    return predictions(shared_folder() / "predict")


def uses_shares_and_streams():
    args = arguments(shared_folder() / "shares", **sized(4, 2), num_train_epochs=1)
    share = [range(30), range(30, 37)][args.process_index]

    def presplit():
        return Presplit([point(id) for id in share])

    trainer = Trainer(Regression(), args, train_dataset=presplit())
    result = outcome(trainer) | {
        "trained on": trainer.model.trained_on,
        "size": trainer.num_examples(trainer.get_train_dataloader()),
    }
    trainer = Trainer(Regression(), args)
    rows = datasets.Dataset.from_list([point(id) for id in range(37)])
    for name, dataset in {"presplit": presplit(), "stream": rows.to_iterable_dataset(3)}.items():
        output = trainer.predict(dataset)
        result[name] = [output.predictions[:, 0].tolist(), output.metrics["test_loss"]]
    return result


def partitioned(folder, world_size):
    def dataset():
        groups = [range(5), range(5, 21), range(0), range(21, 30), range(30, 37)]
        return Partitioned(lambda gs: [point(i) for g in gs for i in groups[g]], map(len, groups))

    trainer = Trainer(
        Regression(), arguments(folder, **sized(8, world_size)), train_dataset=dataset()
    )
    result, output = outcome(trainer), trainer.predict(dataset())
    return result | {
        "rows": sorted(output.predictions[:, 0].tolist()),
        "loss": output.metrics["test_loss"],
    }


def trains_on_groups():
    return partitioned(shared_folder() / "groups", 2)


def variable_batches(folder, accumulate, resume=None):
    lengths = [len(text(id)["input_ids"]) for id in range(29)]
    batchings = {
        "budget": TokenBudget(lengths, 48, num_buckets=2, rows_multiple_of=4, length_multiple_of=1),
        "schedule": Schedule({8: 8, 12: 4}),
        "buckets": Buckets(lengths, 4),
    }
    results = {}
    for name, batching in batchings.items():
        saving = {"save_strategy": "steps", "save_steps": 3}
        trainer = Trainer(
            language_model(),
            arguments(folder / name, gradient_accumulation_steps=accumulate, **saving),
            Pad(),
            train_dataset=Calls(29, text),
            loader_options={"batching": batching},
        )
        saved = resume and str(resume / name / "checkpoint-3")
        results[name] = outcome(trainer, resume_from_checkpoint=saved)
        results[name]["loss"] = trainer.evaluate(Calls(9, text))["eval_loss"]
    return results


def trains_on_variable_batches():
    folder = shared_folder() / "variable"
    return variable_batches(folder, 2), str(folder)


def seq2seq(folder, world_size):
    """T5 returns each batch's own mean over tokens, so all world sizes keep the same batches."""
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=8,
        d_kv=8,
        d_ff=8,
        num_layers=1,
        num_heads=1,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config)
    options = {"predict_with_generate": True, "generation_max_length": 4, "num_train_epochs": 1}
    args = arguments(
        folder,
        transformers.Seq2SeqTrainingArguments,
        **sized(4, world_size, 2 // world_size),
        **options,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    trainer = Seq2SeqTrainer(model, args, collator, train_dataset=Calls(9, text))
    result, output = outcome(trainer), trainer.predict(Calls(11, text))
    return result | {"order": output.label_ids[:, 0].tolist(), "loss": output.metrics["test_loss"]}


def runs_seq2seq():
    return seq2seq(shared_folder() / "seq2seq", 2)


def sft(folder, world_size, resume=None):
    import trl

    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    texts = [" ".join(map(str, text(id)["input_ids"])) for id in range(17)]
    rows = datasets.Dataset.from_dict({"text": texts})
    options = {"padding_free": True, "max_length": None, "bf16": False, **sized(8, world_size)}
    args = arguments(folder, trl.SFTConfig, save_strategy="steps", save_steps=2, **options)
    trainer = SFTTrainer(
        language_model(), args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer()
    )
    result = outcome(trainer, resume_from_checkpoint=resume)
    return result | {"loss": trainer.evaluate()["eval_loss"]}


def runs_sft():
    return sft(shared_folder() / "sft", 2)


def halfway(folder, rows, resume=None):
    options = {"per_device_train_batch_size": rows, "save_strategy": "steps", "save_steps": 6}
    args = arguments(folder, num_train_epochs=1, **options)
    trainer = Trainer(Regression(), args, train_dataset=Calls(96, point))
    return outcome(trainer, resume_from_checkpoint=resume) | {"seen": trainer.model.trained_on}


def saves_halfway():
    return halfway(shared_folder() / "halfway", 4)


def resumes_on_more_ranks():
    folder, saved = shared_folder() / "grown", str(shared_folder() / "checkpoint-6")
    return error_of(lambda: halfway(folder, 4, saved)), halfway(folder, 2, saved)


def stock_trainer_takes_a_loader():
    from evenfeed.torch import DataLoader

    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, 4, distributed=True)
            return self.accelerator.prepare(loader)

    args = arguments(shared_folder() / "stock", num_train_epochs=1, per_device_train_batch_size=4)
    trainer = Stock(
        Regression(), args, train_dataset=Calls(64, lambda i: {"x": float(i), "labels": 0.0})
    )
    trainer.train()
    return trainer.state.global_step, trainer.model.trained_on
