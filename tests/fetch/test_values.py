"""A batch holds the values that the dataset gave."""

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
