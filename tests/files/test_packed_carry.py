"""`Packed(carry=)` keeps each image with its tokens, from the document to the batch."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from evenfeed import (
    ConfigError,
    Flatten,
    JsonLines,
    Loader,
    Mix,
    Packed,
    Pad,
    Parquet,
    SampleError,
    Scan,
)
from evenfeed.torch import DataLoader
from tests.files.writing import write_json_lines
from tests.support import on_ranks

CARRY = ["pixels"]
# An image's token is this or more, and all of its pixels have that value.
FIRST_IMAGE = 1000


def document(number, width=2):
    images = [FIRST_IMAGE + 10 * number + each for each in range(number % 3)]
    tokens = [1, *images, *[2] * (number % 4)]
    found = {"input_ids": tokens, "mm_token_type_ids": [int(id in images) for id in tokens]}
    if images:
        found["pixels"] = np.repeat(np.float32(images)[:, None], width, axis=1)
    return found


def images_in(batch):
    """Check that the batch's pixels are those of its image tokens, and return the tokens."""
    tokens = np.asarray(batch["input_ids"])
    is_image = tokens >= FIRST_IMAGE
    pixels = np.asarray(batch.get("pixels", np.zeros((0, 2))))
    assert pixels.ndim == 2
    assert pixels[:, -1].tolist() == tokens[is_image].tolist()
    assert np.array_equal(batch.get("mm_token_type_ids", 0 * tokens), is_image)
    return tokens[is_image].tolist()


def all_images(count):
    return sorted(id for number in range(count) for id in images_in(document(number)))


def test_a_row_joins_the_values_of_its_documents_and_packs_their_types():
    rows = Packed([document(number) for number in (2, 3, 1)], 16, carry=CARRY, eos_id=9)
    [row] = rows
    assert row["input_ids"].tolist() == [1, 1020, 1021, 2, 2, 9, 1, 2, 2, 2, 9, 1, 1010, 2, 9, 0]
    assert images_in(row) == [1020, 1021, 1010]
    assert (type(row["pixels"]), row["pixels"].dtype) == (np.ndarray, np.float32)
    assert "pixels" not in Packed([document(3)], 16, carry=CARRY)[0]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("collate_fn", [None, Pad(), Pad(concat=CARRY), Flatten()])
@pytest.mark.parametrize("width", [2, 20_000])
def test_batches_keep_images_with_their_tokens_beside_text_and_filler(kind, collate_fn, width):
    rows = Packed(range(14), 8, tokens=lambda number: document(number, width), carry=CARRY)
    text = Packed([{"input_ids": [3] * 8}] * 4, 8)
    mix = Mix([rows, text], [len(rows), 4], len(rows) + 4)
    options = {"collate_fn": collate_fn, "last_batch": "pad", "shuffle": True, "seed": 0}
    for dataset in (rows, mix):
        seen = set()
        for loader in on_ranks(dataset, 2, kind, global_batch_size=6, **options):
            for batch, step in loader.steps(epochs=2):
                assert len(step.mask) == 3
                assert "attention_mask" not in batch
                assert kind is Loader or set(map(type, batch)) == {str}
                seen.update(images_in(batch))
        assert sorted(seen) == all_images(14)


def test_a_transform_may_copy_the_row_and_replace_its_values():
    def transform(row, _):
        return {key: torch.as_tensor(value) for key, value in row.items()} | {"extra": 1}

    rows = Packed(range(9), 8, tokens=document, carry=CARRY)
    assert sorted(images_in(DataLoader(rows, 9, transform=transform).peek())) == all_images(9)


@pytest.mark.parametrize("stored", [False, True])
def test_files_give_each_image_once_through_workers_and_a_copy(tmp_path, stored):
    table = [{"number": number} for number in range(30)]
    if stored:
        table = [{"pixels": None} | document(number) for number in range(30)]
        table = [row | {"pixels": np.asarray(row["pixels"]).tolist()} for row in table]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "a.parquet", 7)
    tokens = "input_ids" if stored else from_number
    rows = pickle.loads(pickle.dumps(Packed(Parquet(tmp_path), 8, tokens=tokens, carry=CARRY)))
    with DataLoader(rows, 3, shuffle=True, num_workers=1) as loader:
        assert sorted(id for batch in loader for id in images_in(batch)) == all_images(30)


def from_number(sample):
    return document(sample["number"])


def test_pixels_are_neither_cached_nor_held_while_measuring(tmp_path):
    write_json_lines(tmp_path / "a.jsonl", list(range(300)))
    files = JsonLines(tmp_path / "a.jsonl", cache_dir=tmp_path / "cache")
    len(files)
    tracemalloc.start()
    try:
        rows = Packed(files, 8, tokens=lambda number: document(number, 50_000), carry=CARRY)
        count = sum(len(batch.get("pixels", ())) for batch in Loader(rows, 2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 300  # These take 60 MB.
    assert peak < 15e6
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) < 200_000


def test_a_function_that_only_tokenizes_keeps_the_samples_images():
    samples = [{"text": [1, 1000], "pixels": [[1000.0]]}, {"text": [1], "pixels": None}]
    for tokens in (lambda sample: sample["text"], lambda sample: {"input_ids": sample["text"]}):
        assert Packed(samples, 4, tokens=tokens, carry=CARRY)[0]["pixels"].tolist() == [[1000]]


def test_types_follow_their_tokens_through_a_mask_and_a_cut():
    padded = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "token_type_ids": [7, 1, 2]}
    assert Packed([padded], 3, carry=CARRY)[0]["token_type_ids"].tolist() == [1, 2, 0]
    long = {"input_ids": range(1, 8), "token_type_ids": list(range(1, 8))}
    rows = Packed([long], 3, carry=["token_type_ids"])
    assert len(rows) == 3
    assert all(np.array_equal(row["token_type_ids"], row["input_ids"]) for row in rows)


@pytest.mark.parametrize("overflow", [None, "split", "truncate"])
def test_a_document_with_images_is_never_cut(overflow, tmp_path):
    text = {"input_ids": [2] * 20}
    data = [text] * 10 + [document(2)]
    refused = pytest.raises(ConfigError, match=r'carried values and 5 tokens.*overflow="drop"')
    write_json_lines(tmp_path / "a.jsonl", list(range(11)))
    files = JsonLines(tmp_path)
    assert len(Packed(files, 5, tokens=data.__getitem__, carry=CARRY, overflow=overflow)) > 10
    with refused:
        Packed(files, 4, tokens=data.__getitem__, carry=CARRY, overflow=overflow)
    with refused:
        Packed([document(2)], 4, carry=CARRY, overflow=overflow, lengths=[5])
    rows = Packed(data, 4, carry=CARRY, overflow=overflow, lengths=[20] * 10 + [5])
    with refused:
        list(Loader(rows, 4, on_error="skip"))


def test_a_long_document_is_dropped_with_its_images():
    [row] = Packed([document(2), document(1)], 4, carry=CARRY, overflow="drop")
    assert images_in(row) == [1010]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_bfloat16_is_carried_as_it_is(kind):
    for pixels in (torch.ones(1, 2).bfloat16(), np.ones((1, 2), ml_dtypes.bfloat16)):
        rows = Packed([{"input_ids": [1], "pixels": pixels}] * 3, 2, carry=CARRY)
        joined = kind(rows, 2).peek()["pixels"]
        assert str(joined.dtype) == ("torch.bfloat16" if kind is DataLoader else "bfloat16")
        assert joined.tolist() == [[1, 1]] * 3


def test_what_cannot_be_right_is_refused_by_name(tmp_path):
    write_json_lines(tmp_path / "a.jsonl", [1])
    data = [document(1)]
    for dataset, options, match in [
        (data, {"carry": "pixels"}, "must be a list of keys"),
        (data, {"carry": ["labels"]}, "cannot name 'labels'"),
        (data, {"carry": ["pixel"]}, "has 'pixels'.* name it in carry="),
        (data, {"strategy": "concat"}, 'Use strategy="best_fit"'),
        (data, {"batched": True, "tokens": dict}, "Remove batched=True"),
        (Scan(JsonLines(tmp_path)), {}, "cannot go with a Scan"),
        ([{"input_ids": [1], "pixels": Image.new("L", (2, 2))}], {}, "not an array of numbers"),
        ([{"input_ids": [1], "pixels": [[1], [1, 2]]}], {}, "do not make one array"),
        ([{"input_ids": [1], "token_type_ids": [0, 1]}], {}, "2 values in 'token_type_ids'"),
    ]:
        with pytest.raises(ConfigError, match=match):
            Packed(dataset, 8, **{"carry": CARRY} | options)


def test_images_of_two_sizes_are_not_joined():
    data = [document(1, 2), document(1, 3)]
    with pytest.raises(ConfigError, match=r"differ in 'pixels'.*\(2,\) and \(3,\)"):
        Packed(data, 8, carry=CARRY)[0]
    with pytest.raises(SampleError, match=r"sample\['pixels'\].*\(2,\) and \(3,\)"):
        Loader(Packed(data, 4, carry=CARRY), 2).peek()
