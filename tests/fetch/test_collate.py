from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from evenfeed import Loader, SampleError
from tests.support import Calls

Point = namedtuple("Point", "x y")
LARGE = (200, 200)  # enough to be copied into the batch as each sample is read


@dataclass(frozen=True)
class Record:
    values: np.ndarray
    name: str


@pytest.fixture(params=[{}, {"num_workers": 1}, {"num_workers": 1, "worker_type": "thread"}])
def first_batch(request):
    return lambda dataset, **options: Loader(dataset, 2, **request.param, **options).peek()


def test_containers_keep_their_form_and_leaves_are_stacked(first_batch):
    def sample(i):
        return {
            "large": (np.full(LARGE, i, np.float32), [i, i / 2]),
            "point": Point(np.int8(i), i > 0),
            "record": Record(np.arange(3) + i, f"r{i}"),
            "empty": np.zeros((0, 3)),
            "when": np.datetime64(i, "D"),
            "text": np.array(["a" * (i + 1)]),
            "other": None if i == 0 else {i},
        }

    batch = first_batch(Calls(2, sample))
    images, (whole, half) = batch["large"]
    assert (type(batch["large"]), type(batch["large"][1])) == (tuple, list)
    assert (images.shape, images.dtype) == ((2, *LARGE), np.float32)
    assert images.mean((1, 2)).tolist() == [0, 1]
    assert (whole.dtype, half.tolist()) == (np.int64, [0, 0.5])
    assert (type(batch["point"]), batch["point"].x.dtype) == (Point, np.int8)
    assert batch["point"].y.tolist() == [False, True]
    assert batch["record"].values.tolist() == [[0, 1, 2], [1, 2, 3]]
    assert batch["record"].name == ["r0", "r1"]
    assert batch["empty"].shape == (2, 0, 3)
    assert batch["when"].dtype == "datetime64[D]"
    assert batch["text"].tolist() == [["a"], ["aa"]]
    assert batch["other"] == [None, {1}]
    assert images.flags.writeable
    assert whole.flags.writeable


@pytest.mark.parametrize("shape", [(), (3,), LARGE])
def test_mixed_dtypes_are_promoted_not_cut(first_batch, shape):
    batch = first_batch([np.full(shape, 1), np.full(shape, 0.5)])
    assert batch.reshape(2, -1)[:, 0].tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("samples", "match"),
    [
        ([{"x": np.ones(3)}, {"x": np.ones(5)}], r"\['x'\] has shape \(3,\).*shape \(5,\)"),
        ([{"x": np.ones((2, 3))}, {"x": np.ones((2, 1))}], r"\(2, 3\).*\(2, 1\)"),
        ([(np.ones(LARGE),), (np.ones((1, 200)),)], r"\[0\] has shape \(200, 200\).*\(1, 200\)"),
        ([{"x": 1}, {"x": 1, "y": 2}], r"keys \['x'\].*keys \['x', 'y'\]"),
        ([{"x": 1}, {"y": 2}], r"keys \['x'\].*keys \['y'\]"),
        ([{"x": [1]}, {"x": [1, 2]}], "length 1.*length 2"),
        ([{"x": 1}, {"x": None}], "NoneType"),
        ([{"x": 1}, {"x": "1"}], "text"),
        ([Record(np.ones(1), ""), Record(np.ones(2), "")], r"sample\.values has shape"),
    ],
)
def test_samples_that_cannot_be_stacked_are_described(first_batch, samples, match):
    with pytest.raises(SampleError, match=f"Samples 0 and 1 .*{match}.*collate_fn"):
        first_batch(samples)


def test_rows_that_merely_add_up_are_not_stacked():
    with pytest.raises(SampleError, match=r"\(4,\).*\(3,\)"):
        Loader([np.ones(4), np.ones(3), np.ones(5)], 3).peek()


def test_columns_of_any_layout_are_gathered(first_batch, tmp_path):
    table = np.arange(40_000.0).reshape(4, -1)
    np.save(tmp_path / "table.npy", table)
    columns = {
        "plain": table,
        "fortran": np.asfortranarray(table),
        "mapped": np.load(tmp_path / "table.npy", mmap_mode="r"),
        "nested": {"id": np.arange(4), "name": ["0", "1", "2", "3"]},
    }
    batch = first_batch(columns, shuffle=True)
    ids = batch["nested"]["id"]
    assert batch["nested"]["name"] == [str(id) for id in ids]
    for key in ("plain", "fortran", "mapped"):
        assert type(batch[key]) is np.ndarray
        assert np.array_equal(batch[key], table[ids])


@pytest.mark.parametrize("options", [{}, {"transform": lambda sample, _: sample}])
def test_pandas_columns_are_read_by_position(first_batch, options):
    series = pd.Series([0, 1, 2])[::-1]
    batch = first_batch({"x": series.to_numpy(), "y": series}, **options)
    assert batch["x"].tolist() == batch["y"].tolist() == [2, 1]


def test_a_transform_cannot_edit_an_array_dataset(first_batch):
    data = np.zeros((2, 3))
    batch = first_batch(data, transform=lambda row, _: np.add(row, 1, out=row))
    assert (batch.sum(), data.sum()) == (6, 0)


def test_a_dict_with_integer_keys_is_a_dataset_of_samples():
    assert Loader({0: 5, 1: 6}, 2).peek().tolist() == [5, 6]


class Many:
    def __init__(self, read):
        self.__getitems__ = read

    def __len__(self):
        return 4

    def __getitem__(self, id):
        raise AssertionError("__getitems__ should be used")


def test_getitems_is_used(first_batch):
    assert first_batch(Many(lambda ids: [id * len(ids) for id in ids])).tolist() == [0, 2]


def test_getitems_may_build_the_batch_itself(first_batch):
    dataset = Many(lambda ids: {"x": np.array(ids)})
    assert first_batch(dataset, collate_fn=lambda batch: batch)["x"].tolist() == [0, 1]
    with pytest.raises(SampleError, match="did not return a list"):
        first_batch(dataset)


def test_getitems_that_fails_names_the_one_sample(first_batch):
    with pytest.raises(SampleError, match="sample 1 raised ZeroDivisionError"):
        first_batch(Many(lambda ids: [1 / (id - 1) for id in ids]))
