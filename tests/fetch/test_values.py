"""A batch holds the values that the dataset gave."""

from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from evenfeed import Loader, Pad, SampleError
from evenfeed.torch import DataLoader
from tests.support import Calls

HASHES = [2**63 + 12345, 2**62 + 12345, 7]


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (HASHES, np.uint64),
        ([*HASHES, -1], object),
        ([2**64, 1], object),
        ([np.uint64(HASHES[0]), np.int64(HASHES[1])], np.uint64),
        ([np.array([HASHES[0]], np.uint64), np.array([HASHES[1]])], np.uint64),
    ],
)
def test_integers_on_both_sides_of_2_to_the_63_stay_exact(values, dtype, num_workers):
    samples = [{"user": value} for value in values]
    batch = Loader(samples, len(values), num_workers=num_workers).peek()["user"]
    assert batch.dtype == dtype
    assert batch.tolist() == [np.asarray(value).tolist() for value in values]


LARGE = (200, 200)  # enough to be copied into the batch as each sample is read
UNLIKE = {
    "a list and text": (["x", "y"], "no"),
    "a list and a dict": (["x", "y"], {"p": 1, "q": 2}),
    "a dict and None": ({"p": 1}, None),
    "a number and None": (1, None),
    "a key more": ({"p": 1}, {"p": 1, "q": 2}),
    "a key more in an OrderedDict": (OrderedDict(p=1), OrderedDict(p=1, q=2)),
    "a key that a defaultdict would make up": ({"p": 1}, defaultdict(int, q=2)),
    "tuples of two lengths": ((1, 2), (1, 2, 3)),
    "items in another order": (namedtuple("P", "x y")(1, 2), namedtuple("Q", "y x")(2, 1)),
    "a number and a tensor of one": (1, torch.ones(1, dtype=torch.int64)),
    "arrays of numbers and of text": (np.array([1]), np.array(["a"])),
    "a number and a duration": (1, np.timedelta64(1, "s")),
    "a large id and a float": (2**60 + 1, 2.0),
    "large ids and floats": (np.full(2, 2**60 + 1), np.ones(2)),
    "staged ids and floats": (np.full(LARGE, 2**60 + 1), np.ones(LARGE)),
    "a staged array and None": (np.ones(LARGE), None),
}


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("pair", UNLIKE.values(), ids=UNLIKE)
def test_values_that_do_not_go_together_are_an_error_that_names_their_field(kind, pair):
    for values in (pair, pair[::-1]):
        if kind is DataLoader and isinstance(values[0], str):
            continue  # PyTorch lists whatever follows text, which changes no value.
        samples = [{"note": None, "a": (value,)} for value in values]
        samples[1]["note"] = "None beside text is not the fault"
        with pytest.raises(SampleError, match=r"sample\['a'\]\[0\]") as caught:
            kind(samples, 2).peek()
        assert "Pad" not in str(caught.value)


ALIKE = {
    "text and None": ("a", None),
    "None alone": (None, None),
    "a bool and an integer": (True, 2),
    "an integer and a precise float": (1, 1700000000.5),
    "an integer that float32 would round": (2**24 + 1, 0.5),
    "a small scalar and a large number": (np.uint8(1), 300),
    "a list and an array": ([1, 2], np.array([3, 4])),
    "arrays": (np.full(2, 2**24 + 1), np.ones(2, np.float32)),
    "tensors": (torch.full((2,), 2049), torch.ones(2).half()),
    "staged tensors": (torch.full(LARGE, 2**24 + 1), torch.ones(LARGE)),
}


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("pair", ALIKE.values(), ids=ALIKE)
def test_values_of_several_types_are_kept_in_either_order(kind, pair):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    for values in (pair, pair[::-1]):
        column = kind([{"a": value} for value in values], 2).peek()["a"]
        assert plain(column) == list(map(plain, values))


def test_the_mask_of_a_later_row_is_not_dropped():
    rows = [np.array([1, 2]), np.ma.array([3, 4], mask=[False, True])]
    assert Loader(rows, 2).peek().tolist() == [[1, 2], [3, None]]
    with pytest.raises(SampleError, match="filled"):
        DataLoader(rows, 2).peek()


def test_an_error_names_the_sample_that_differs_from_most():
    samples = [{"x": np.ones(n)} for n in (3, 3, 2, 3)]
    with pytest.raises(SampleError, match=r"^Samples 0 and 2 "):
        Loader(samples, 4).peek()


def test_padding_keeps_such_integers_too():
    batch = Loader([{"ids": HASHES}, {"ids": [1]}], 2, collate_fn=Pad()).peek()
    assert batch["ids"].tolist() == [HASHES, [1, 0, 0]]


@pytest.mark.parametrize("width", [1, 1024])
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_column_that_shrinks_in_mid_epoch_is_an_error(kind, width):
    rows = np.arange(100, dtype=np.float32)[:, None].repeat(width, 1)
    data = {"first": np.arange(100), "x": rows}
    batches = iter(kind(data, 10))
    next(batches)
    data["x"] = rows[:15]
    with pytest.raises(SampleError, match="15"):
        next(batches)


@pytest.mark.parametrize("worker_type", ["thread", "process"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_come_from_any_worker(worker_type):
    graphs = [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()]
    (batch,) = DataLoader(graphs, 2, collate_fn=list, num_workers=1, worker_type=worker_type)
    assert [graph.layout for graph in batch] == [torch.sparse_coo, torch.sparse_csr]
    assert all(graph.to_dense().equal(torch.eye(3)) for graph in batch)


def test_batches_that_another_loaders_workers_inherit_are_not_overwritten():
    source = {"x": np.arange(400, dtype=np.float32)[:, None].repeat(4096, 1), "y": np.arange(400)}
    with Loader(source, 20, num_workers=1) as producer:
        fresh = producer.forever()
        memory = dict(next(fresh))
        with Loader(memory, 5, num_workers=1) as replay:
            for _ in range(100):
                for batch in replay:
                    assert batch["x"][:, 0].tolist() == batch["y"].tolist()
                memory.update(next(fresh))


BOXES = torch.rand(100_000, 4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: tv_tensors.BoundingBoxes(rows, format="XYXY", canvas_size=(9, 9)),
        lambda rows: rows.detach().requires_grad_(),
    ],
    ids=["subclass", "gradient"],
)
def test_a_view_of_a_large_tensor_sends_its_own_bytes(wrap):
    dataset = Calls(4, lambda id: wrap(BOXES[7 * id : 7 * id + 7]))
    (batch,) = DataLoader(dataset, 4, num_workers=1, collate_fn=list)
    for id, boxes in enumerate(batch):
        expected = dataset[id]
        assert (type(boxes), vars(boxes)) == (type(expected), vars(expected))
        assert (boxes.requires_grad, boxes.tolist()) == (expected.requires_grad, expected.tolist())
        assert boxes.untyped_storage().nbytes() == 7 * 4 * 4
