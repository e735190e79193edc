"""Fine-tune a language model on a shuffled stream, resume, and count what the resume reads.

    python examples/with_trainer.py FOLDER

The text is Python's own help topics, which come with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import torch
import transformers

from evenfeed import Stream
from evenfeed.transformers import Trainer  # was: from transformers import Trainer

STEPS, SAVED_AT = 24, 20


def train(name: str, folder: Path, checkpoint: Path | None) -> tuple[torch.Tensor, int]:
    """The final weights, and how many rows were read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    reads = []

    def tokenize(row: dict) -> dict:
        reads.append(row)
        return tokenizer(row["text"], truncation=True, max_length=24)

    paragraphs = [
        text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 80
    ]
    rows = datasets.Dataset.from_dict({"text": paragraphs}).to_iterable_dataset(num_shards=8)
    trainer = Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=4,
            optim="sgd",
            learning_rate=0.01,
            save_steps=SAVED_AT,
            report_to=[],
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=Stream(rows.map(tokenize), shuffle_buffer=16),
        loader_options={"shuffle": True},
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()), len(reads)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where checkpoints are kept")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    args = parser.parse_args(arguments)

    weights, reads = train(args.model, args.folder, None)
    resumed, resumed_reads = train(args.model, args.folder, args.folder / f"checkpoint-{SAVED_AT}")
    print(f"All {STEPS} steps read {reads} rows; the last {STEPS - SAVED_AT} read {resumed_reads}")
    print(f"Identical weights: {torch.equal(weights, resumed)}")


if __name__ == "__main__":
    main()
