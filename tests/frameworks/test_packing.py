from pathlib import Path

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import _is_packed_sequence
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

from evenfeed import ConfigError, Flatten, Mix, Packed, Pad, StateError
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer, TrainerMixin
from tests.frameworks.packing_scenarios import packed_mixture
from tests.frameworks.test_trainer import assert_close
from tests.frameworks.trainer_scenarios import arguments, language_model, outcome, text, tokenizer
from tests.support import on_ranks

DOCUMENTS = [text(id) for id in range(20)]


def token_losses(model, input_ids, labels, **inputs):
    logits = model(input_ids, use_cache=False, **inputs).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_each_token_has_the_loss_that_it_has_in_its_document_alone(attention):
    model = language_model()
    model.set_attn_implementation(attention)
    rows = Packed(DOCUMENTS, 19)
    batch = DataLoader(rows, len(rows)).peek()
    segments = batch.pop("segment_ids")
    assert (segments == 0).any()
    packed = token_losses(model, **batch)

    expected = torch.zeros_like(packed)
    for row in range(len(rows)):
        for segment, (id, _, _) in enumerate(rows.documents_in(row), 1):
            tokens = torch.tensor([DOCUMENTS[id]["input_ids"]])
            places = (segments[row] == segment).nonzero()[:-1, 0]
            expected[row, places] = token_losses(model, tokens, tokens)[0]
    assert torch.allclose(packed, expected, atol=1e-5)
    del batch["position_ids"]
    assert not torch.allclose(token_losses(model, **batch), expected, atol=0.1)


def test_flatten_gives_what_transformers_makes_of_the_same_documents():
    rows = Packed(DOCUMENTS, 19, strategy="concat")
    ours = DataLoader(rows, len(rows) - 1, collate_fn=Flatten()).peek()
    pieces = [piece for row in range(len(rows) - 1) for piece in rows.documents_in(row)]
    texts = [{"input_ids": DOCUMENTS[id]["input_ids"][start:stop]} for id, start, stop in pieces]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(texts)
    assert ours.keys() == {*theirs, "segment_ids"}
    for key, value in theirs.items():
        assert type(ours[key]) is type(value)
        torch.testing.assert_close(ours[key], value)


def test_flattened_rows_and_filler_have_the_loss_of_the_documents_one_by_one():
    model = language_model()
    texts = [torch.tensor([[*each["input_ids"], 1]]) for each in DOCUMENTS]
    expected = torch.cat([token_losses(model, each, each)[0] for each in texts]).mean()

    rows = Packed(DOCUMENTS, 20, eos_id=1)
    options = {"global_batch_size": 4 * len(rows) - 4, "micro_batches": 2, "last_batch": "pad"}
    loss = 0
    for loader in on_ranks(rows, 2, DataLoader, collate_fn=Flatten(), **options):
        for batch, step in loader.steps():
            loss += model(**batch, use_cache=False, num_items_in_batch=step.global_labels).loss
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    "collator", ["none", "from the tokenizer", "seq2seq", "causal", "flat", "trl", "Pad", "Flatten"]
)
def test_the_trainer_learns_from_packed_rows_what_it_does_from_their_documents(tmp_path, collator):
    padding = transformers.DataCollatorForSeq2Seq(tokenizer())
    given = {
        "flat": {"data_collator": transformers.DataCollatorWithFlattening()},
        "trl": {"data_collator": TrlCollator(pad_token_id=0, padding_free=True)},
        "none": {},
        "Pad": {"data_collator": Pad()},
        "Flatten": {"data_collator": Flatten()},
        "from the tokenizer": {"processing_class": tokenizer()},
        "seq2seq": {"data_collator": padding},
        "causal": {
            "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), False)
        },
    }
    args = arguments(tmp_path, per_device_train_batch_size=len(DOCUMENTS))
    # A first token is never predicted, but older Trainers count its label.
    documents = [each | {"labels": [-100, *each["labels"][1:]]} for each in DOCUMENTS]
    stock = transformers.Trainer(language_model(), args, padding, train_dataset=documents)
    ours = Trainer(language_model(), args, train_dataset=Packed(DOCUMENTS, 19), **given[collator])
    assert outcome(ours)["weights"] == pytest.approx(outcome(stock)["weights"], abs=2e-5)


def test_a_collator_that_defeats_the_packing_is_an_error(tmp_path):
    def train(collator):
        args = arguments(tmp_path, max_steps=1)
        Trainer(language_model(), args, collator, train_dataset=Packed(DOCUMENTS, 19)).train()

    def masking(samples):
        batch = transformers.default_data_collator(samples)
        return batch | {"attention_mask": batch["input_ids"] != 0}

    def flattening_whole_rows(rows):
        listed = [{key: value.tolist() for key, value in row.items()} for row in rows]
        return transformers.DataCollatorWithFlattening()(listed)

    def without_positions(samples):
        batch = transformers.default_data_collator(samples)
        return {key: batch[key] for key in ("input_ids", "labels")}

    with pytest.raises(ConfigError, match="has an attention_mask"):
        train(masking)
    with pytest.raises(ConfigError, match="one document changed another"):
        train(flattening_whole_rows)
    with pytest.raises(ConfigError, match="not given the rows' position_ids"):
        train(without_positions)


def first_batch(model, dataset, folder, **options):
    trainer = Trainer(model, arguments(folder), train_dataset=dataset, **options)
    return next(iter(trainer.get_train_dataloader()))


def test_flash_attention_is_given_a_batch_in_which_it_finds_the_documents(tmp_path):
    model = language_model()
    # Its kernels need a GPU, so the model is not run.
    vars(model.config)["_attn_implementation_internal"] = "flash_attention_2"
    rows = Packed(DOCUMENTS, 19)
    batch = first_batch(model, rows, tmp_path)
    assert _is_packed_sequence(batch["position_ids"], len(batch["input_ids"]))
    for key, value in first_batch(language_model(), rows, tmp_path).items():
        assert torch.equal(batch[key], value.reshape(1, -1))


def test_rows_inside_a_dataset_of_the_callers_get_no_mask(tmp_path):
    class Own(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = Packed(DOCUMENTS, 19)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    batch = first_batch(language_model(), Own(), tmp_path, processing_class=tokenizer())
    assert set(batch) == {"input_ids", "labels", "position_ids"}


def test_a_longer_mixture_is_refused_with_a_remedy_that_the_trainer_has(tmp_path):
    def train(samples, resume=None, **options):
        args = arguments(tmp_path, save_strategy="steps", save_steps=1, **options)
        mix = Mix([Packed(DOCUMENTS, 19)], [1], samples)
        return Trainer(language_model(), args, train_dataset=mix).train(resume).global_step

    train(16, max_steps=1)
    with pytest.raises(StateError, match=r"epochs of 16 samples.* raise max_steps"):
        train(32, resume=True)
    assert train(16, resume=True, max_steps=4) == 4


def test_a_packed_mixture_of_files_trains_as_in_one_process_and_resumes_there(two, tmp_path):
    result, folder = two["trains_on_a_packed_mixture"][0]
    documents = Path(folder, "documents")
    for resume in (None, f"{folder}/checkpoint-3"):
        alone = packed_mixture(documents, tmp_path, 1, resume)
        assert len(alone["losses"]) == 8
        for key, value in result.items():
            assert alone[key] == pytest.approx(value, abs=2e-5), key


def test_the_trial_leaves_a_sharded_model_as_it_was(two):
    for result in two["tries_a_sharded_model"]:
        if result is None:
            pytest.skip("This version of PyTorch cannot shard a model on CPUs.")
        tried, untried = result
        assert tried == untried
        assert tried[-1] < tried[0]


def test_sft_takes_packed_rows_that_it_need_not_prepare(tmp_path):
    import trl

    def train(kind, **options):
        rows = Packed(DOCUMENTS, 16)
        if kind is Trainer:
            return outcome(Trainer(language_model(), arguments(tmp_path), train_dataset=rows))
        args = arguments(tmp_path, trl.SFTConfig, bf16=False, max_length=None, **options)
        return outcome(
            kind(language_model(), args, train_dataset=rows, processing_class=tokenizer())
        )

    sft = type("SFT", (TrainerMixin, trl.SFTTrainer), {})
    with pytest.raises(ConfigError, match="skip_prepare_dataset"):
        train(sft)
    for flat in (True, False):
        result = train(sft, padding_free=flat, dataset_kwargs={"skip_prepare_dataset": True})
        assert_close(result, train(Trainer))
