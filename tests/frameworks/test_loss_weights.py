"""An update is that of one batch, however a model reduces its loss. Ranks run this module too."""

import pytest
import torch
import transformers
from torch.nn import functional

from evenfeed import Pad
from evenfeed.transformers import Trainer, TrainerMixin
from tests.distributed.launch import launch_forked, run_scenarios, shared_folder
from tests.frameworks.trainer_scenarios import (
    VOCABULARY,
    arguments,
    language_model,
    outcome,
    sized,
    text,
    with_sampler,
)

# The last update has three samples, so that some batches are short and some are filler.
SAMPLES = 11
TINY = {"vocab_size": VOCABULARY, "hidden_size": 8, "intermediate_size": 8}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 1}


def speech(key, *shape):
    return [{key: torch.randn(shape), "labels": text(id)["labels"]} for id in range(SAMPLES)]


def texts():
    return [text(id) for id in range(SAMPLES)]


def whisper():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=4,
        d_model=8,
        max_source_positions=4,
        init_std=0.5,
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    )
    rows = speech("input_features", 4, 8)
    for row in rows:
        # Label smoothing keeps the labels from the model.
        row["decoder_input_ids"] = [1, *row["labels"][:-1]]
    return transformers.WhisperForConditionalGeneration(config), rows


def wav2vec2(reduction):
    config = transformers.Wav2Vec2Config(
        **TINY,
        **{f"{name}_dropout": 0.0 for name in ("hidden", "attention", "activation", "final")},
        conv_dim=[4],
        conv_stride=[2],
        conv_kernel=[2],
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=1,
        layerdrop=0.0,
        mask_time_prob=0.0,
        ctc_loss_reduction=reduction,
    )
    return transformers.Wav2Vec2ForCTC(config), speech("input_values", 32)


class Bigrams(torch.nn.Module):
    """Takes any keyword, and leaves the loss to a function."""

    def __init__(self, reduce):
        super().__init__()
        self.table = torch.nn.Embedding(VOCABULARY, VOCABULARY)
        self.reduce = reduce
        self.calls = 0

    def forward(self, input_ids, labels, **kwargs):
        self.calls += 1
        logits = self.table(input_ids[:, :-1]).transpose(1, 2)
        losses = functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        own = (labels[:, 1:] != -100).sum()
        return {"loss": self.reduce(losses, own, kwargs.get("num_items_in_batch"))}


def bigrams(reduce):
    # The Trainer counts the first label of a model that it does not know.
    rows = [row | {"labels": [-100, *row["labels"][1:]]} for row in texts()]
    return Bigrams(reduce), rows


def by_own_labels(losses, own, count):
    return losses.sum() / own


def mostly_unlabelled():
    model, rows = whisper()
    for row in rows[:2]:
        row["labels"] = [-100] * len(row["labels"])
    return model, rows


def unlabelled_at_first(reduce, rows, labels):
    """The first batches do not show what is counted."""
    samples = texts()
    for row in samples[:rows]:
        row["labels"] = [-100] * len(row["labels"][:labels]) + row["labels"][labels:]
    return Bigrams(reduce), samples


def by_at_least_one(losses, own, count):
    return losses.sum() / own.clamp(min=1)


def by_count_if_labelled(losses, own, count):
    return losses.sum() / count if own else losses.mean()


class MeanOfRows(Bigrams):
    def forward(self, input_ids, labels, **kwargs):
        logits = self.table(input_ids).transpose(1, 2)
        return {"loss": functional.cross_entropy(logits, labels, reduction="sum") / len(labels)}


CASES = {
    "no first labels at first": lambda: unlabelled_at_first(by_own_labels, 8, 1),
    "no labels at first": lambda: unlabelled_at_first(by_at_least_one, 2, 99),
    "a branch for no labels": lambda: unlabelled_at_first(by_count_if_labelled, 4, 99),
    "a sum divided by rows": lambda: (MeanOfRows(None), texts()),
    "whisper": whisper,
    "a batch without labels": mostly_unlabelled,
    "ctc mean": lambda: wav2vec2("mean"),
    "ctc sum": lambda: wav2vec2("sum"),
    "llama": lambda: (language_model(), texts()),
    "next labels": lambda: (Bigrams(by_own_labels), texts()),
    "chosen labels": lambda: bigrams(lambda losses, own, count: losses[losses > 0].mean()),
    "sum of rows": lambda: bigrams(lambda losses, own, count: losses.mean(0).sum() * len(losses)),
    "mean of rows": lambda: bigrams(lambda losses, own, count: losses.sum(1).mean()),
    "weighs its mean": lambda: bigrams(lambda losses, own, count: losses.sum() / own * own / count),
    "reads the count": lambda: bigrams(lambda losses, own, count: losses.sum() / count.item()),
}


def train(case, folder, world_size, accumulate, kind=Trainer, own=None, resume=None, **options):
    torch.manual_seed(0)
    model, rows = CASES[case]()
    # Clipping would hide a gradient that is too large.
    options |= {"max_grad_norm": 0, "learning_rate": 0.01, "num_train_epochs": 1}
    args = arguments(folder, **sized(8, world_size, accumulate), **options)
    pad = Pad(values={"input_features": None, "attention_mask": None})
    in_order = with_sampler(torch.utils.data.SequentialSampler, kind)
    trainer = in_order(model, args, lambda rows: tensors(pad(rows)), rows, **own or {})
    result = outcome(trainer, resume_from_checkpoint=resume)
    return result | {"calls": getattr(model, "calls", None)}


def tensors(batch):
    return {key: torch.as_tensor(value) for key, value in batch.items()}


def assert_same_updates(result, expected):
    assert result["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert result["weights"] == pytest.approx(expected["weights"], abs=1e-5)


def trains_every_case():
    return {case: train(case, shared_folder() / "means", 2, 2) for case in CASES}


def trains_on_each_ranks_count():
    options = {"average_tokens_across_devices": False}
    return {case: train(case, shared_folder(), 2, 2, **options) for case in ("whisper", "ctc sum")}


def trains_with_labels_on_one_rank():
    class Guesses(torch.nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": super().forward(x).square().mean()}

    def collate(rows):
        batch = {"x": torch.tensor([[float(row)] for row in rows])}
        return batch | {"labels": torch.tensor(rows)} if 0 in rows else batch

    args = arguments(shared_folder(), **sized(8, 2), remove_unused_columns=False)
    return outcome(Trainer(Guesses(1, 1), args, collate, range(8)))


def scenarios(world_size):
    return [trains_every_case, trains_on_each_ranks_count, trains_with_labels_on_one_rank]


def main():
    run_scenarios(scenarios(2))
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch_forked(__name__, 2, tmp_path_factory.mktemp("means"))


@pytest.mark.parametrize("case", CASES)
def test_ranks_and_accumulation_give_the_update_of_one_batch(case, ranks, tmp_path):
    expected = train(case, tmp_path, 1, 1, transformers.Trainer)
    for of_rank in ranks["trains_every_case"]:
        assert_same_updates(of_rank[case], expected)
    assert_same_updates(train(case, tmp_path, 1, 4), expected)


def test_a_loss_is_weighed_even_if_the_trainer_counts_each_rank_alone(ranks, tmp_path):
    for case, result in ranks["trains_on_each_ranks_count"][0].items():
        assert_same_updates(result, train(case, tmp_path, 1, 1, transformers.Trainer))


def test_ranks_stay_in_step_if_only_some_have_labels(ranks):
    first, second = ranks["trains_with_labels_on_one_rank"]
    assert first == second


def test_a_mean_of_one_row_is_not_taken_for_a_sum(tmp_path):
    case = "a sum divided by rows"
    assert_same_updates(train(case, tmp_path, 1, 8), train(case, tmp_path, 1, 1))


def test_a_compiled_run_resumes_bit_for_bit(tmp_path, monkeypatch):
    def rounds_otherwise(losses, own, count):
        return losses.sum() / own * (1.001 if torch.compiler.is_compiling() else 1)

    monkeypatch.setitem(CASES, "compiled", lambda: bigrams(rounds_otherwise))
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    whole = train("compiled", tmp_path, 1, 2, save_strategy="steps", save_steps=1, **options)
    assert train("compiled", tmp_path, 1, 2, resume=tmp_path / "checkpoint-1", **options) == (
        whole | {"calls": 2}
    )


def test_a_resumed_run_sees_that_the_loss_has_changed(tmp_path):
    train("ctc mean", tmp_path, 1, 2, save_strategy="steps", save_steps=1)
    results = [train("ctc sum", tmp_path, 1, n, resume=tmp_path / "checkpoint-1") for n in (4, 1)]
    assert_same_updates(*results)


def test_a_loss_outside_a_training_step_is_not_weighed(tmp_path):
    model, rows = bigrams(by_own_labels)
    trainer = Trainer(model, arguments(tmp_path, **sized(8, 1)), lambda rows: tensors(Pad()(rows)))
    trainer.train_dataset = rows[:8]
    trainer.train()
    batch = trainer.data_collator(rows)
    assert trainer.compute_loss(model, batch) == model(**batch)["loss"]


def test_the_model_runs_once_for_each_batch(tmp_path):
    assert train("next labels", tmp_path, 1, 2)["calls"] == 4


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("whisper", {"label_smoothing_factor": 0.1}),
        ("whisper", {"gradient_checkpointing": True}),
        ("next labels", {"torch_compile": True, "torch_compile_backend": "eager"}),
    ],
)
def test_a_mean_is_found_under_these_options(case, options, tmp_path):
    smoothing = options.get("label_smoothing_factor", 0)
    expected = train(case, tmp_path, 1, 1, label_smoothing_factor=smoothing)
    assert_same_updates(train(case, tmp_path, 1, 2, **options), expected)


def test_a_subclass_that_takes_the_stock_loss_has_it_weighed(tmp_path):
    class Logs(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (loss, outputs) if return_outputs else loss

    assert_same_updates(train("whisper", tmp_path, 1, 4, Logs), train("whisper", tmp_path, 1, 1))


@pytest.mark.parametrize("method", ["training_step", "compute_loss"])
def test_a_subclass_that_withholds_the_count_has_the_stock_update(method, tmp_path):
    def withholding(base):
        class InTrainingStep(base):
            def training_step(self, model, inputs, num_items_in_batch=None):
                return super().training_step(model, inputs)

        class InComputeLoss(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return super().compute_loss(model, inputs) / 8

        return InTrainingStep if method == "training_step" else InComputeLoss

    # With one row in each batch, both trainers deal the partial update alike.
    own, stock = (
        train("llama", tmp_path, 1, 8, withholding(base))
        for base in (Trainer, transformers.Trainer)
    )
    assert_same_updates(own, stock)


@pytest.mark.skipif(
    not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"), reason="needs a newer transformers"
)
def test_a_loss_that_is_said_to_be_a_mean_has_the_partial_update_of_one_batch(tmp_path):
    class SaysSo(Trainer):
        loss_is_scaled_for_ga = False

    case = "a sum divided by rows"
    assert_same_updates(train(case, tmp_path, 1, 8, SaysSo), train(case, tmp_path, 1, 1))


@pytest.mark.parametrize("accumulate", [4, 8])
def test_a_sum_that_is_scaled_in_place_is_not_taken_for_a_sum(accumulate, tmp_path, monkeypatch):
    class ScalesInPlace(Bigrams):
        def forward(self, input_ids, labels):
            logits = self.table(input_ids).transpose(1, 2)
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            loss *= 1 / len(labels)
            return {"loss": loss}

    monkeypatch.setitem(CASES, "in place", lambda: (ScalesInPlace(None), texts()))
    expected = train("in place", tmp_path, 1, 1)
    assert_same_updates(train("in place", tmp_path, 1, accumulate), expected)


def test_a_loss_that_the_caller_has_scaled_is_left_alone(tmp_path):
    class Scales(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss / 2

    class Mixed(TrainerMixin, Scales):
        pass

    def half(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean() / 2

    # The updates are whole, since the stock Trainer has no filler.
    options = {"max_steps": 1}
    expected = train("llama", tmp_path, 1, 2, Scales, **options)
    assert_same_updates(train("llama", tmp_path, 1, 2, Mixed, **options), expected)
    options["own"] = {"compute_loss_func": half}
    expected = train("llama", tmp_path, 1, 2, transformers.Trainer, **options)
    assert_same_updates(train("llama", tmp_path, 1, 2, **options), expected)
