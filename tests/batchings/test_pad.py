import numpy as np
import pytest
import torch

from evenfeed import ConfigError, Loader, Pad, SampleError, Schedule, Stream, TokenBudget
from evenfeed.torch import DataLoader

TEXTS = [
    {"id": 0, "input_ids": [5, 6, 7], "labels": [5, 6, 7], "name": "a"},
    {"id": 1, "input_ids": [8], "labels": [8], "name": "b"},
]


def budget(*lengths):
    return TokenBudget(lengths, 64, length_multiple_of=4)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_dict_is_padded_to_the_spec_even_through_a_wrapper(num_workers):
    pad = Pad(9)
    batch = DataLoader(
        TEXTS, batching=budget(3, 1), collate_fn=lambda rows: pad(rows), num_workers=num_workers
    ).peek()
    assert batch.pop("name") == ["a", "b"]
    assert {value.dtype for value in batch.values()} == {torch.int64}
    assert {key: value.tolist() for key, value in batch.items()} == {
        "id": [0, 1],
        "input_ids": [[5, 6, 7, 9], [8, 9, 9, 9]],
        "labels": [[5, 6, 7, -100], [8, -100, -100, -100]],
        "attention_mask": [[1, 1, 1, 0], [1, 0, 0, 0]],
    }


def test_without_a_length_to_pad_to_it_takes_the_longest_row():
    for batch in (
        Pad(side="left")(TEXTS),
        Loader(TEXTS, 2, collate_fn=Pad(side="left")).peek(),
        Loader(TEXTS, batching=Schedule({"any": 2}), collate_fn=Pad(side="left")).peek(),
        Loader(TEXTS, batching=Schedule({0: 2}), collate_fn=Pad(side="left", to="longest")).peek(),
        DataLoader(Stream(TEXTS), 2, collate_fn=Pad(side="left")).peek(),
    ):
        assert batch["input_ids"].tolist() == [[5, 6, 7], [0, 0, 8]]
        assert batch["attention_mask"].tolist() == [[1, 1, 1], [0, 0, 1]]


def test_tuples_bare_sequences_frames_and_empty_rows():
    frames, labels = Pad(-1)([(np.ones((2, 2), np.float32), 4), (torch.ones(1, 2), 5)])
    assert (frames.dtype, labels.tolist()) == (np.float32, [4, 5])
    assert frames.tolist() == [[[1, 1], [1, 1]], [[1, 1], [-1, -1]]]
    assert Pad(7)([[], [1, 2]]).tolist() == Pad(7)([(), (1, 2)]).tolist() == [[7, 7], [1, 2]]
    assert Pad(-100)([np.array([1], np.uint16), np.array([2, 3], np.uint16)])[0, 1] == -100


def test_values_choose_the_padding_and_a_samples_own_mask_is_kept():
    rows = [
        {"attention_mask": [0] * n, "labels": [4] * n, "x": [1] * n, "y": [2] * n, "z": [3, n]}
        for n in (1, 2)
    ]
    batch = Pad(9, values={"y": 8, "z": None})(rows)
    assert [batch[key][0].tolist() for key in batch] == [[0, 0], [4, -100], [1, 9], [2, 8], [3, 1]]
    assert Pad(values={"x": 7})(rows)["x"][0].tolist() == [1, 7]


def test_only_what_follows_the_tokens_is_padded_to_the_spec():
    rows = [
        {
            "input_ids": [1] * n,
            "labels": [2] * (n + 4),
            "image": np.ones((3, 2)),
            "words": ["a"] * n,
        }
        for n in (1, 3)
    ]
    batch = Loader(rows, batching=budget(1, 3), collate_fn=Pad()).peek()
    assert batch.pop("words") == [["a"], ["a"] * 3]
    assert [value.shape for value in batch.values()] == [(2, 4), (2, 7), (2, 3, 2), (2, 4)]


def test_a_sample_longer_than_declared_is_named():
    loader = Loader([[1], [1] * 5], batching=budget(1, 4), collate_fn=Pad())
    with pytest.raises(SampleError, match=r"^Sample 1 has 5 tokens.*pad to 4") as caught:
        loader.peek()
    assert caught.value.ids == (1,)


def test_bad_use():
    with pytest.raises(ConfigError, match="eos_token_id"):
        Pad(None)
    with pytest.raises(ConfigError, match=r"collate_fn=Pad\("):
        Pad(TEXTS)
    with pytest.raises(SampleError, match="Tokenise"):
        Loader(["some", "text"], 2, collate_fn=Pad()).peek()
    with pytest.raises(ValueError, match="return_tensors"):
        Pad()([{"input_ids": torch.ones(1, 5, dtype=torch.int64)}])
    with pytest.raises(KeyError, match="labels"):
        Pad()([{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}])
