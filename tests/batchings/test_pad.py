import ml_dtypes
import numpy as np
import pytest
import torch

from evenfeed import (
    ConfigError,
    EvenfeedWarning,
    Loader,
    Pad,
    SampleError,
    Schedule,
    Stream,
    TokenBudget,
)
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


FEATURES = np.ones((80, 3000), np.float32)


@pytest.mark.parametrize(
    ("inputs", "pad"),
    [
        ({"input_features": FEATURES}, Pad()),
        ({"input_features": FEATURES}, Pad(to=128)),
        ({"input_features": FEATURES}, Pad(values={"input_features": None}, to=8)),
        ({"x": FEATURES, "decoder_input_ids": [1]}, Pad(values={"x": None})),
        ({"image": np.ones((3, 4, 4))}, Pad()),
        ({"pixel_values": np.ones((3, 4, 4))}, Pad(to=8)),
    ],
)
def test_labels_spectrograms_and_images_give_no_mask(inputs, pad):
    batch = pad([inputs | {"labels": [5] * n} for n in (2, 3)])
    assert list(batch) == [*inputs, "labels"]
    assert batch["labels"][0, :3].tolist() == [5, 5, -100]
    assert all(batch[key].shape[1:] == np.shape(value) for key, value in inputs.items())


def test_whispers_features_need_no_tokens_beside_them():
    batch = Pad()([{"input_features": FEATURES, "label": 1}])
    assert [value.shape for value in batch.values()] == [(1, 80, 3000), (1,)]


def test_text_in_a_tuple_is_listed():
    assert DataLoader([([1], "a"), ([1, 2], "b")], 2, collate_fn=Pad()).peek()[1] == ["a", "b"]


@pytest.mark.parametrize("item", [(), (2,), (3, 2, 2)])
def test_audio_frames_and_videos_get_a_mask_whatever_their_lengths(item):
    def mask(lengths, **options):
        return Pad(**options)([{"x": np.ones((n, *item))} for n in lengths])["attention_mask"]

    told = {"axis": 0} if item else {}
    assert mask([1, 2]).tolist() == [[1, 0], [1, 1]]
    assert mask([1, 2], to=3).tolist() == [[1, 0, 0], [1, 1, 0]]
    assert mask([2, 2], **told).tolist() == [[1, 1], [1, 1]]
    assert mask([1], to=2, **told).tolist() == [[1, 0]]


def test_a_mask_is_for_the_one_axis_in_which_rows_differ():
    batch = Pad()([{"x": np.ones((5, n))} for n in (1, 2)])
    assert (batch["x"].shape, batch["attention_mask"].tolist()) == ((2, 5, 2), [[1, 0], [1, 1]])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("rows", [1, 2])
def test_rows_of_one_shape_get_no_mask_over_what_may_be_their_channels(rows, on_error):
    samples = [{"x": np.ones((80, 100)), "labels": [1]}] * 2
    with pytest.warns(EvenfeedWarning, match=r"no attention_mask.*'x'.*axis=0.*axis=-1"):
        batch = Loader(samples, rows, collate_fn=Pad(), on_error=on_error).peek()
    assert list(batch) == ["x", "labels"]
    assert list(Pad(values={"attention_mask": None})(samples)) == ["x", "labels"]
    with pytest.raises(SampleError, match=r"which axis of 'x' to pad to 128.*axis=0.*axis=-1"):
        Loader(samples, rows, collate_fn=Pad(to=128), on_error=on_error).peek()


@pytest.mark.parametrize("source", [list, Stream])
def test_good_frames_are_not_skipped_for_want_of_an_axis(source):
    rows = [{"x": np.ones((n, 5))} for n in (1, 2, 3, 3, 1, 2)]
    with pytest.raises(SampleError, match="which axis"):
        list(Loader(source(rows), 2, collate_fn=Pad(to=4), on_error="skip"))


def test_frames_that_need_no_new_mask_are_padded_along_their_first_axis():
    frames = np.ones((2, 5))
    assert Pad(to=4)([frames]).shape == Pad(to=4)([(frames, 1)])[0].shape == (1, 4, 5)
    assert Pad(to=4)([{"x": frames, "attention_mask": [1, 1]}])["x"].shape == (1, 4, 5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_spectrogram_without_its_planned_length_is_skipped(axis):
    rows = [{"x": np.ones((n, 7)).swapaxes(0, axis)} for n in (3, 4, 9, 4)]
    loader = Loader(rows, batching=budget(3, 4, 4, 4), collate_fn=Pad(), on_error="skip")
    batch = next(iter(loader))
    assert batch["x"].swapaxes(1, axis + 1).shape[1:] == (4, 7)
    assert list(loader.stats().skipped) == [2]


@pytest.mark.filterwarnings("ignore:A batch has no attention_mask")
@pytest.mark.parametrize("shapes", [[(2, 3), (3, 2)], [(1, 2, 2), (3, 2, 2)]])
def test_arrays_whose_axis_of_length_is_unclear_are_padded_and_get_no_mask(shapes):
    batch = Pad()([{"x": np.ones(shape)} for shape in shapes])
    assert list(batch) == ["x"]
    assert batch["x"].shape == (2, *map(max, *shapes))
    for padded, shape in zip(batch["x"], shapes, strict=True):
        assert padded.sum() == padded[tuple(map(slice, shape))].sum() == np.prod(shape)


@pytest.mark.parametrize("lengths", [(5, 6), (6, 6), (6,)])
def test_a_patch_for_each_token_is_padded_to_one_shape_in_every_batch(lengths):
    rows = [{"input_ids": [1] * n, "patches": np.ones((n, 2, 2))} for n in lengths]
    assert Pad(to=8)(rows)["patches"].shape[1:] == (8, 2, 2)


def test_on_the_left_an_image_and_its_pixel_mask_stay_together():
    rows = [
        {"input_ids": [1], "pixel_values": np.ones((3, *size)), "pixel_mask": np.ones(size)}
        for size in ((2, 3), (3, 2))
    ]
    batch = Pad(side="left")(rows)
    assert np.array_equal(batch["pixel_values"][:, 0], batch["pixel_mask"])


@pytest.mark.parametrize("side", ["right", "left"])
def test_every_axis_that_differs_is_padded_and_no_pixel_moves(side):
    images = [np.arange(1, 73).reshape(shape) for shape in ((3, 4, 6), (3, 6, 4))]
    rows = [{"input_ids": [1] * n, "image": image} for n, image in zip((2, 5), images, strict=True)]
    wide, tall = Pad(side=side)(rows)["image"]
    assert np.array_equal(wide, np.pad(images[0], [(0, 0), (0, 2), (0, 0)]))
    assert np.array_equal(tall, np.pad(images[1], [(0, 0), (0, 0), (0, 2)]))


def test_an_image_with_as_many_channels_as_tokens_is_not_padded_like_them():
    batch = Pad(to=8)([{"input_ids": [1, 2, 3], "image": np.ones((3, 4, 4))}])
    assert (batch["input_ids"].shape, batch["image"].shape) == ((1, 8), (1, 3, 4, 4))


def test_a_later_axis_with_an_item_for_each_token_follows_the_tokens():
    rows = [{"input_ids": [7] * n, "position_ids": np.ones((2, n), int)} for n in (1, 3)]
    batch = Pad(side="left", to=4)(rows)
    assert batch["position_ids"].tolist() == [[[0, 0, 0, 1]] * 2, [[0, 1, 1, 1]] * 2]


@pytest.mark.parametrize("lengths", [(1, 3), (3, 3), (3,), (2, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_spectrogram_is_padded_along_its_time_in_every_batch(lengths, axis):
    rows = [{"x": np.ones((n, 5)).swapaxes(0, axis), "labels": [1] * 7} for n in lengths]
    mask = [[1] * n + [0] * (4 - n) for n in lengths]
    for batch in (
        Loader(rows, batching=budget(*lengths), collate_fn=Pad()).peek(),
        Pad(to=4, axis=axis)(rows),
        Pad(to=4, axis=axis - 2)(rows),
    ):
        assert (
            batch["x"].swapaxes(1, axis + 1).tolist()
            == np.repeat(np.array(mask)[..., None], 5, 2).tolist()
        )
        assert batch["attention_mask"].tolist() == mask
        assert batch["labels"].shape == (len(lengths), 7)


def test_a_spectrogram_is_not_padded_to_a_length_along_its_channels():
    rows = [{"x": np.ones((2, n))} for n in (3, 4)]
    with pytest.raises(SampleError, match=r'which axis.*axis=-1.*to="longest"'):
        Pad(to=8)(rows)


ONES = {
    "bfloat16": [torch.ones(3, 2).bfloat16(), np.ones((3, 2), ml_dtypes.bfloat16)],
    "float8_e5m2": [torch.ones(3, 2).to(torch.float8_e5m2), np.ones((3, 2), ml_dtypes.float8_e5m2)],
    "float16": [torch.ones(3, 2).half()],
    "bool": [torch.ones(3, 2).bool(), np.ones((3, 2), bool)],
    "complex64": [torch.ones(3, 2).cfloat(), np.ones((3, 2), np.complex64)],
}


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("name", ONES)
def test_any_dtype_is_padded_stacked_and_joined_as_it_is(kind, name):
    value = 0 if name == "bool" else -2
    pad = Pad(value, values={"fixed": None}, concat=["joined"])
    for ones in ONES[name]:
        rows = [{"x": ones[:n], "fixed": ones, "joined": ones[:n]} for n in (1, 2)]
        batch = kind(rows, 2, collate_fn=pad).peek()
        assert batch.pop("attention_mask").tolist() == [[1, 0], [1, 1]]
        expected = f"torch.{name}" if kind is DataLoader else name
        assert {str(each.dtype) for each in batch.values()} == {expected}
        assert batch["x"].tolist() == [[[1, 1], [value] * 2], [[1, 1], [1, 1]]]
        assert batch["joined"].tolist() == batch["fixed"][1].tolist() == [[1, 1]] * 3


def test_bfloat16_beside_float32_rounds_nothing():
    rows = [torch.ones(1).bfloat16(), torch.full((2,), 1.001)]
    for kind in (Loader, DataLoader):
        assert kind(rows, 2, collate_fn=Pad()).peek()[1].tolist() == rows[1].tolist()


def test_named_keys_are_joined_and_a_row_may_lack_them():
    rows = [
        {"input_ids": [1]},
        {"input_ids": [1, 2], "pixels": np.full((2, 1), 5), "grid": [[1, 2]]},
        {"input_ids": [1], "pixels": None, "grid": []},
        {"input_ids": [1], "pixels": torch.full((1, 2), 6), "grid": [[3, 4]]},
    ]
    pad = Pad(to=3, values={"pixels": -1}, concat=["pixels", "grid", "sound"])
    batch = DataLoader(rows, 4, collate_fn=pad).peek()
    assert list(batch) == ["input_ids", "pixels", "grid", "attention_mask"]
    assert batch["pixels"].tolist() == [[5, -1], [5, -1], [6, 6]]
    assert batch["grid"].tolist() == [[1, 2], [3, 4]]
    assert list(pad(rows[::2])) == ["input_ids", "attention_mask"]
    assert Pad(concat=[0])([([1, 2], "a"), (None, "b"), ([3], "c")])[0].tolist() == [1, 2, 3]


def test_filler_brings_its_own_joined_values():
    rows = [{"input_ids": [n] * n, "pixels": np.full(n, n)} for n in (1, 2)]
    batch = Loader(rows, 3, last_batch="pad", collate_fn=Pad(concat=["pixels"])).peek()
    assert batch["pixels"].tolist() == batch["input_ids"][batch["attention_mask"] == 1].tolist()
    assert len(batch["input_ids"]) == 3


def test_what_cannot_be_joined_is_named():
    with pytest.raises(ConfigError, match="concat must be a list of keys"):
        Pad(concat="pixels")
    for second, match in ((np.ones(2), "cannot be joined"), ("a.png", "not an array of numbers")):
        with pytest.raises(SampleError, match=rf"sample\['pixels'\].*{match}"):
            Pad(concat=["pixels"])([{"pixels": np.ones((1, 2))}, {"pixels": second}])


def test_berts_segments_are_not_taken_for_a_packed_row():
    rows = [{"input_ids": [1] * n, "position_ids": [0] * n, "segment_ids": [0] * n} for n in (1, 2)]
    assert Pad()(rows)["attention_mask"].tolist() == [[1, 0], [1, 1]]


def test_rows_without_boxes_keep_the_shape_and_dtype_of_boxes():
    boxes = np.ones((1, 4), np.float32)
    assert Pad()([[], boxes]).tolist() == [[[0] * 4], [[1] * 4]]
    empty = Pad()([boxes[:0], boxes[:0]])
    assert (empty.shape, empty.dtype) == ((2, 0, 4), np.float32)


@pytest.mark.parametrize(
    ("key", "first", "second", "match"),
    [
        ("labels", [1, 2], None, "NoneType"),
        ("labels", None, [1, 2], "NoneType"),
        ("input_ids", [1, 2], [1, None], ""),
        ("labels", [1, 2], [1, "a"], ""),
        ("labels", [2**60 + 1], [0.5], "too large"),
        ("image", np.ones((2, 2)), np.ones((2, 2, 3)), "2 dimension.*3 dimension"),
    ],
)
def test_a_field_that_cannot_be_padded_is_named(key, first, second, match):
    rows = [{"input_ids": [1] * n, key: value} for n, value in enumerate((first, second), 1)]
    with pytest.raises(SampleError, match=rf"sample\['{key}'\].*{match}") as caught:
        Loader(rows, 2, collate_fn=Pad()).peek()
    assert "evenfeed.Pad" not in str(caught.value)


def test_lists_that_are_not_all_numbers_are_kept():
    rows = [{"input_ids": [1], "words": words} for words in ([None, 0], [0, 1], None)]
    assert Pad()(rows)["words"] == [[None, 0], [0, 1], None]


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
