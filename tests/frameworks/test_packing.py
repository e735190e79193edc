from pathlib import Path

import pytest
import torch
import transformers

from evenfeed import EvenfeedWarning, Packed
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests.frameworks.packing_scenarios import packed_mixture
from tests.frameworks.trainer_scenarios import arguments, language_model, outcome, text, tokenizer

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


@pytest.mark.parametrize("collator", ["none", "from the tokenizer", "seq2seq", "causal"])
def test_the_trainer_learns_from_packed_rows_what_it_does_from_their_documents(tmp_path, collator):
    padding = transformers.DataCollatorForSeq2Seq(tokenizer())
    given = {
        "none": {},
        "from the tokenizer": {"processing_class": tokenizer()},
        "seq2seq": {"data_collator": padding},
        "causal": {
            "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), False)
        },
    }
    args = arguments(tmp_path, per_device_train_batch_size=len(DOCUMENTS))
    stock = transformers.Trainer(language_model(), args, padding, train_dataset=DOCUMENTS)
    ours = Trainer(language_model(), args, train_dataset=Packed(DOCUMENTS, 19), **given[collator])
    assert outcome(ours)["weights"] == pytest.approx(outcome(stock)["weights"], abs=2e-5)


def test_the_trainer_warns_of_what_defeats_the_packing(tmp_path):
    def train(collator=None, **options):
        args = arguments(tmp_path, max_steps=1, **options)
        Trainer(language_model(), args, collator, train_dataset=Packed(DOCUMENTS, 19)).train()

    def masking(samples):
        batch = transformers.default_data_collator(samples)
        return batch | {"attention_mask": batch["input_ids"] != 0}

    with pytest.warns(EvenfeedWarning, match="adds an attention_mask"):
        train(masking)
    with pytest.warns(EvenfeedWarning, match="use_cache=True"):
        train(use_cache=True)


def test_a_packed_mixture_of_files_trains_as_in_one_process_and_resumes_there(two, tmp_path):
    result, folder = two["trains_on_a_packed_mixture"][0]
    documents = Path(folder, "documents")
    for resume in (None, f"{folder}/checkpoint-3"):
        alone = packed_mixture(documents, tmp_path, 1, resume)
        assert len(alone["losses"]) == 8
        for key, value in result.items():
            assert alone[key] == pytest.approx(value, abs=2e-5), key
