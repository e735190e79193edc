"""Packed rows with images have the loss of their documents, in real vision-language models."""

import inspect

import numpy as np
import pytest
import torch
import transformers

from evenfeed import ConfigError, Flatten, Mix, Packed, Pad
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from examples import packed_images_and_text
from tests.frameworks.test_packing_trial import SMALL, TEXT
from tests.frameworks.trainer_scenarios import arguments

START, IMAGE = 62, 63
# These are the images of each document, by their height and width in tokens.
IMAGES = [[(2, 2)], [], [(1, 3), (3, 2)], [(2, 1)], [], [(2, 3)], []]
CARRY = ["pixel_values", "image_grid_thw"]
PATCHES = SMALL | {"image_size": 8, "patch_size": 4}
ROPE = {"rope_type": "default", "type": "default", "mrope_section": [2, 3, 3]}
QWEN_TEXT = {"rope_scaling": ROPE, "head_dim": 16}
QWEN = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
QWEN_LATER = QWEN | {"intermediate_size": 32, "out_hidden_size": 32}
MODELS = {
    "llava": ({"model_type": "llama"}, PATCHES | {"model_type": "clip_vision_model"}),
    "gemma3": ({"head_dim": 16, "layer_types": ["full_attention"] * 2}, PATCHES),
    "qwen2_vl": (QWEN_TEXT, QWEN | {"embed_dim": 32}),
    "qwen2_5_vl": (QWEN_TEXT, QWEN_LATER),
    "qwen3_vl": (QWEN_TEXT, QWEN_LATER | {"deepstack_visual_indexes": [0]}),
}


def make_model(name, **options):
    torch.manual_seed(0)
    text, vision = MODELS[name]
    config = transformers.AutoConfig.for_model(
        name, text_config=TEXT | text | options, vision_config=vision
    )
    config.image_token_id = IMAGE
    config.vision_start_token_id = START
    config.mm_tokens_per_image = 4
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        # Gemma's projection of images starts at zero.
        if not weight.any():
            weight.data.normal_(std=0.2)
    return model


def make_documents(name):
    """They have the keys and shapes that the model's processor gives."""
    rng = np.random.default_rng(0)
    is_qwen = name.startswith("qwen")
    documents = []
    for sizes in IMAGES:
        tokens = [3]
        for height, width in sizes:
            tokens += [START, *[IMAGE] * (height * width if is_qwen else 4), 4]
        ids = torch.tensor([[*tokens, *rng.integers(5, 60, 4)]])
        document = {"input_ids": ids, "labels": torch.where(ids == IMAGE, -100, ids)}
        # Older Trainers count a first label, although nothing predicts it.
        document["labels"][0, 0] = -100
        if name != "llava":
            document["mm_token_type_ids" if is_qwen else "token_type_ids"] = (ids == IMAGE).long()
        shape = (len(sizes), 3, 8, 8)
        if is_qwen and sizes:
            document["image_grid_thw"] = torch.tensor([[1, 2 * h, 2 * w] for h, w in sizes])
            shape = (int(document["image_grid_thw"].prod(1).sum()), 24)
        if sizes:
            document["pixel_values"] = torch.from_numpy(rng.normal(size=shape)).float()
        documents.append(document)
    return documents


def summed_loss(model, batch):
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "segment_ids")}
    logits = model(**inputs, use_cache=False).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="sum").item()


def loss_one_by_one(model, documents):
    """Without a processor's mask, an older Qwen3-VL takes an image's tokens for documents."""
    masks = [{"attention_mask": torch.ones_like(each["input_ids"])} for each in documents]
    return sum(summed_loss(model, each | mask) for each, mask in zip(documents, masks, strict=True))


@pytest.mark.parametrize("name", ["llava", "gemma3"])
@pytest.mark.parametrize("collate_fn", [None, Pad(), Pad(concat=CARRY), Flatten()])
def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(name, collate_fn):
    model = make_model(name)
    documents = make_documents(name)
    alone = loss_one_by_one(model, documents)
    rows = Packed(documents, 30, carry=CARRY)
    assert 1 < len(rows) < len(documents) / 2
    batch = DataLoader(rows, len(rows), collate_fn=collate_fn).peek()
    assert summed_loss(model, batch) == pytest.approx(alone, abs=1e-3)
    batch["pixel_values"] = batch["pixel_values"].roll(1, 0)
    assert summed_loss(model, batch) != pytest.approx(alone, abs=0.02)


def test_qwen_needs_the_positions_that_the_manual_gives():
    model = make_model("qwen2_vl")
    documents = make_documents("qwen2_vl")
    alone = loss_one_by_one(model, documents)
    batch = DataLoader(Packed(documents, 30, carry=CARRY), 8).peek()
    text = batch["position_ids"]
    taken = inspect.signature(model.model.get_rope_index).parameters
    keys = {"input_ids", "mm_token_type_ids", "image_grid_thw"} & taken.keys()
    grid, _ = model.model.get_rope_index(**{key: batch.get(key) for key in keys})
    right = summed_loss(model, batch | {"position_ids": torch.cat([text[None], grid])})
    assert right == pytest.approx(alone, abs=1e-3)
    for wrong in (text, text.expand(4, -1, -1)):
        assert summed_loss(model, batch | {"position_ids": wrong}) != pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize(
    ("name", "collator"),
    [*((name, None) for name in MODELS), ("gemma3", Pad()), ("qwen2_vl", Flatten())],
)
def test_the_trainer_has_the_loss_of_the_documents_one_by_one(name, collator, tmp_path):
    model = make_model(name)
    documents = make_documents(name)
    labels = sum(int((document["labels"] != -100).sum()) for document in documents)
    alone = loss_one_by_one(model, documents) / labels
    rows = Packed(documents, 30, carry=CARRY)
    trainer = Trainer(model, arguments(tmp_path, max_steps=1), collator, train_dataset=rows)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(alone, abs=2e-5)
    assert trainer.train().training_loss == pytest.approx(alone, abs=2e-5)


def test_a_model_that_takes_a_neighbours_image_for_its_own_is_refused(tmp_path):
    model = make_model("gemma3", layer_types=["sliding_attention"] * 2)
    documents = make_documents("gemma3")
    rows = Packed(documents, 30, carry=CARRY)
    alone = loss_one_by_one(model, documents)
    if summed_loss(model, DataLoader(rows, 8).peek()) == pytest.approx(alone, abs=1e-3):
        pytest.skip("This version of transformers keeps Gemma's documents apart.")
    with pytest.raises(ConfigError, match="one document changed another"):
        Trainer(model, arguments(tmp_path), train_dataset=rows).train()


@pytest.mark.parametrize(
    ("name", "options"), [("qwen2_vl", {}), ("gemma3", {"layer_types": ["sliding_attention"] * 2})]
)
def test_images_keep_their_places_if_documents_may_see_each_other(name, options, tmp_path):
    model = make_model(name, use_cache=False, **options)
    rows = Packed(make_documents(name), 30, carry=CARRY)
    batch = DataLoader(rows, 8).peek()
    del batch["position_ids"]
    whole = summed_loss(model, batch) / int((batch["labels"] != -100).sum())
    args = arguments(tmp_path, max_steps=1)
    trainer = Trainer(model, args, train_dataset=rows, keep_documents_apart=False)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(whole, abs=2e-5)
    assert trainer.train().training_loss == pytest.approx(whole, abs=2e-5)


def test_the_trainer_numbers_images_although_its_first_batch_has_none(tmp_path):
    model = make_model("qwen2_vl")
    pictured, text = make_documents("qwen2_vl")[:2]
    sources = [Packed([{"input_ids": text["input_ids"]}], 12), Packed([pictured], 12, carry=CARRY)]
    args = arguments(tmp_path, per_device_train_batch_size=1, learning_rate=0.0, max_steps=2)
    expected = [model(**each).loss.item() for each in (text, pictured)]
    for dataset in (torch.utils.data.ConcatDataset(sources), Mix(sources, [1, 1], 2)):
        trainer = Trainer(model, args, train_dataset=dataset, loader_options={"shuffle": False})
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        assert sorted(losses) == pytest.approx(sorted(expected), abs=2e-4)


def test_the_example_learns_the_colours_of_its_images(capsys):
    packed_images_and_text.main()
    answers = capsys.readouterr().out.splitlines()[1:]
    assert answers == [f"A {name} image is {name}" for name in ("red", "green", "blue")]
