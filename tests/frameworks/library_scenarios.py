"""The trainers of TRL and sentence-transformers, each with the mixin and nothing else."""

import datasets
import torch
import transformers
from accelerate import PartialState

from evenfeed.transformers import TrainerMixin
from tests.distributed.launch import shared_folder
from tests.frameworks.trainer_scenarios import arguments, language_model, outcome, tokenizer
from tests.support import flat

SAMPLES = 13
GENERATIONS = 4
SAVED_AT = 5


class Recorder:
    """Notes which samples each update has on this rank, filler included."""

    def __init__(self, trainer):
        self.updates = []
        self._batches = []
        self._collator = trainer.data_collator
        self._get_samples = trainer.get_batch_samples
        trainer.data_collator = self
        trainer.get_batch_samples = self._get_batch_samples

    def __call__(self, rows):
        ids = [int(row["id"] if "id" in row else row["anchor"].split()[0]) for row in rows]
        self._batches.append(ids)
        return self._collator(rows)

    def __getattr__(self, name):
        return getattr(self._collator, name)

    def _get_batch_samples(self, *args):
        samples, count = self._get_samples(*args)
        # A loader may have collated more batches than it has handed out.
        self.updates += [flat(self._batches[: len(samples)])] if samples else []
        del self._batches[: len(samples)]
        return samples, count


def words(id, count):
    return " ".join(str(2 + (id * 7 + place) % 100) for place in range(count))


def row(kind, id):
    prompt = f"{id + 2} {words(id, 1 + id % 3)} "
    pair = {"prompt": prompt, "chosen": words(id, 2), "rejected": words(id + 1, 3)}
    if kind.startswith("Sentence"):
        return {"anchor": f"{id} {words(id, 2)}", "positive": words(id + 1, 3)}
    columns = {
        "SFT": {"text": prompt},
        "DPO": pair,
        "Reward": pair,
        "KTO": {"prompt": prompt, "completion": words(id, 2), "label": id % 2 == 0},
    }
    return {"id": id, **columns.get(kind, {"prompt": prompt})}


def table(kind, count):
    return datasets.Dataset.from_list([row(kind, id) for id in range(count)])


def on_disk(dataset, folder):
    with PartialState(cpu=True).main_process_first():
        if not folder.exists():
            dataset.save_to_disk(folder)
    return datasets.load_from_disk(folder)


def with_mixin(trainer_class):
    return type(trainer_class.__name__, (TrainerMixin, trainer_class), {})


def as_tensor_parallel_peers(trainer_class):
    """Accelerate refuses tensor parallelism on CPUs, so this sets the sizes that it would."""

    class Peers(TrainerMixin, trainer_class):
        def __init__(self, **options):
            super().__init__(**options)
            self.knows_of_peers = hasattr(self, "_tp_size")
            self._tp_size = 2

        def get_tp_size(self):
            return 2

    return Peers


def length_reward(completions, **_):
    return [float(len(completion)) for completion in completions]


def trl_trainer(kind, folder, mix_in, options):
    import trl

    name = kind.split()[0]
    model = language_model()
    given = {"train_dataset": table(name, SAMPLES), "eval_dataset": table(name, 5)}
    options |= {"bf16": False, "gradient_checkpointing": False, "remove_unused_columns": False}
    if name == "Reward":
        model.config.num_labels = 1
        model = transformers.LlamaForSequenceClassification(model.config)
    elif name in ("DPO", "KTO"):
        given["ref_model"] = language_model()
        options["precompute_ref_log_probs"] = "precomputed" in kind
    elif name in ("GRPO", "RLOO"):
        given["reward_funcs"] = length_reward
        options |= {"num_generations": GENERATIONS, "max_completion_length": 3, "beta": 0.0}
        options["per_device_train_batch_size"] *= 2
    if "precomputed" in kind:
        # The ranks share the reference's results through a file beside the data.
        given |= {
            key: on_disk(given[key], folder / key) for key in ("train_dataset", "eval_dataset")
        }
    if "streamed" in kind:
        given = {**given, "train_dataset": given["train_dataset"].to_iterable_dataset(2)}
    args = arguments(folder, getattr(trl, f"{name}Config"), **options)
    trainer_class = mix_in(getattr(trl, f"{name}Trainer"))
    return trainer_class(model=model, args=args, processing_class=tokenizer(), **given)


def sentence_trainer(kind, folder, mix_in, options):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    torch.manual_seed(0)
    embedding = modules.StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=4)
    model = st.SentenceTransformer(modules=[embedding], device="cpu")
    rows = table(kind, SAMPLES + 4)
    if "several" in kind:
        rows = datasets.DatasetDict(a=rows.select(range(9)), b=rows.select(range(9, 17)))
    options["batch_sampler"] = "no_duplicates" if "no duplicates" in kind else "batch_sampler"
    return mix_in(st.SentenceTransformerTrainer)(
        model,
        arguments(folder, st.SentenceTransformerTrainingArguments, **options),
        train_dataset=rows,
        eval_dataset=table(kind, 9),
        loss=losses.MultipleNegativesRankingLoss(model),
    )


KINDS = ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "GRPO streamed"]
KINDS += ["Sentence", "Sentence, no duplicates", "Sentence, several datasets"]


def logged_tokens(trainer):
    logs = trainer.state.log_history
    return [entry["num_tokens"] for entry in logs if "num_tokens" in entry and "loss" in entry]


def run(kind, folder, *, rows=2, accumulate=1, resume=None, mix_in=with_mixin):
    """Each update has 4 samples, or 2 prompts, so that an epoch ends with a partial one."""
    options = {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": accumulate,
        "max_steps": 8,
        "save_strategy": "no" if resume else "steps",
        "save_steps": SAVED_AT,
    }
    build = sentence_trainer if kind.startswith("Sentence") else trl_trainer
    trainer = build(kind, folder / kind, mix_in, options)
    recorder = Recorder(trainer)
    checkpoint = resume and str(resume / kind / f"checkpoint-{SAVED_AT}")
    result = outcome(trainer, resume_from_checkpoint=checkpoint)
    tokens = logged_tokens(trainer)
    return result | {"updates": recorder.updates, "tokens": tokens, "metrics": trainer.evaluate()}


def runs_every_trainer():
    return {kind: run(kind, shared_folder() / "libraries") for kind in KINDS}


def accumulates_a_partial_update():
    """The last update has one sample, so one micro-batch has none on any rank."""
    folder = shared_folder() / "accumulating"
    return {kind: run(kind, folder, rows=1, accumulate=2) for kind in ("DPO", "Reward")}


def precomputes_the_reference():
    return run("DPO precomputed", shared_folder() / "libraries")


def counts_tokens_among_peers():
    options = {"per_device_train_batch_size": 4, "max_steps": 8}
    trainer = trl_trainer("SFT", shared_folder() / "peers", as_tensor_parallel_peers, options)
    trainer.train()
    return logged_tokens(trainer) if trainer.knows_of_peers else None
