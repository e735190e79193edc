"""Batches equal PyTorch's in structure, dtype and value."""

from collections import OrderedDict, UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass

import datasets
import numpy as np
import pytest
import torch
import torchvision
from torch.utils import data
from torchvision import tv_tensors

from evenfeed import SampleError
from evenfeed.torch import DataLoader
from tests.support import Calls

Point = namedtuple("Point", "x y")
DTYPES = [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.float8_e4m3fn]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert ours.to_dense().tolist() == theirs.to_dense().tolist()
    else:
        assert ours == theirs


def everything(i):
    return OrderedDict(
        python=(i, i / 3, i > 2, f"s{i}", b"b", [i, i + 1], i if i != 1 else 0.1),
        numpy=[np.float32(i), np.uint8(i), np.array(i), np.full((2, 3), i, np.int32)],
        large=Point(np.full((130, 130), i, np.float32), {"t": torch.full((130, 130), i / 2)}),
        staged=(
            np.full((130, 130), i, np.float32),
            torch.full((200, 200), i, dtype=torch.bfloat16),
        ),
        dtypes=[torch.full((size,), i).to(dtype) for dtype in DTYPES for size in (2, 9000)],
        mixed=(np.ones(3, [np.int64, np.float32][i % 2]), torch.full((9000,), [1, 0.5][i % 2])),
        containers=(UserDict(a=i), range(i, i + 2), None if i % 3 else "text"),
        odd=(
            torch.arange(6).view(2, 3).T + i,
            torch.empty(0, 2),
            tv_tensors.Image(torch.ones(1, 2, 2)),
        ),
    )


def hugging_face():
    return datasets.Dataset.from_dict({"ids": [[i, 1] for i in range(7)], "text": list("abcdefg")})


def tensors():
    return data.TensorDataset(torch.arange(63_000).view(7, -1).bfloat16(), torch.arange(7))


DATASETS = {
    "everything": lambda: Calls(7, everything),
    "staged": lambda: Calls(7, lambda i: everything(i)["staged"]),
    "TensorDataset": tensors,
    "Subset": lambda: data.Subset(tensors(), [5, 1, 1, 2]),
    "ConcatDataset": lambda: data.ConcatDataset([tensors(), tensors()]),
    "StackDataset": lambda: data.StackDataset(a=tensors(), b=range(7)),
    "tensor": lambda: torch.arange(14.0).view(2, 7).T,
    "array": lambda: np.arange(14, dtype=np.int16).reshape(7, 2),
    "Hugging Face": hugging_face,
    "Hugging Face tensors": lambda: hugging_face().with_format("torch"),
    "Subset of Hugging Face": lambda: data.Subset(hugging_face(), [6, 0, 3, 2]),
    "torchvision": lambda: torchvision.datasets.FakeData(
        7, (3, 80, 80), transform=torchvision.transforms.ToTensor()
    ),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_default_collation_equals_pytorchs(name, num_workers):
    dataset = DATASETS[name]()
    assert_same(
        list(DataLoader(dataset, 3, num_workers=num_workers)), list(data.DataLoader(dataset, 3))
    )


@pytest.mark.parametrize(
    "collate_fn",
    [
        list,
        lambda samples: data.default_collate(samples)[::-1],
        lambda samples: torch.stack([x for x, _ in samples])[:, ::2].T,
        lambda samples: torch.eye(len(samples)).to_sparse(),
        lambda samples: tv_tensors.Mask(torch.ones(len(samples), 2)),
        lambda samples: torch.tensor([1j] * len(samples)).conj(),
    ],
)
def test_what_a_collate_fn_returns_arrives_unchanged(collate_fn):
    ours = DataLoader(tensors(), 3, collate_fn=collate_fn, num_workers=1)
    assert_same(list(ours), list(data.DataLoader(tensors(), 3, collate_fn=collate_fn)))


def test_the_memory_format_survives_a_worker():
    def channels_last(_):
        return torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)

    batch = DataLoader(range(2), 2, collate_fn=channels_last, num_workers=1).peek()
    assert batch.stride() == channels_last(None).stride()
    assert torch.equal(batch, channels_last(None))


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "plain": lambda image, i: image,
    "uint16": lambda image, i: image.astype(np.uint16),
    "mixed dtypes": lambda image, i: image.astype([np.float32, np.int64][i % 2]),
    "transposed": lambda image, i: image.transpose(2, 0, 1),
    "broadcast": lambda image, i: np.broadcast_arrays(image[0], image)[0],
    "some flipped": lambda image, i: image[:, ::-1] if i % 2 else image,
    "some read-only": lambda image, i: read_only(image) if i % 2 else image,
}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_arrays_of_any_layout_stack_when_pytorch_has_threads(layout, two_threads):
    images = np.random.default_rng(0).integers(1000, size=(9, 224, 224, 3), dtype=np.int32)
    dataset = [LAYOUTS[layout](image, i) for i, image in enumerate(images)]
    expected = data.DataLoader([np.ascontiguousarray(image).copy() for image in dataset], 3)
    for ours, theirs in zip(DataLoader(dataset, 3), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def test_large_arrays_of_two_shapes_are_named_when_pytorch_has_threads(two_threads):
    dataset = [np.ones((300, 300))] * 5 + [np.ones((300, 301))]
    with pytest.raises(SampleError, match="Samples 4 and 5 cannot be stacked"):
        list(DataLoader(dataset, 2))


@pytest.mark.filterwarnings("error")
def test_a_forked_worker_that_asks_for_threads_still_stacks_large_arrays(two_threads):
    dataset = [np.full((300, 300), i, np.float32) for i in range(12)]
    expected = list(DataLoader(dataset, 3))
    options = {"worker_init_fn": lambda _: torch.set_num_threads(2), "timeout": 20}
    torch.testing.assert_close(list(DataLoader(dataset, 3, num_workers=1, **options)), expected)


def test_no_batching_converts_single_samples():
    dataset = Calls(3, lambda i: {"x": np.full(2, i), "n": i})
    assert_same(list(DataLoader(dataset, None)), list(data.DataLoader(dataset, None)))


def test_rules_registered_with_pytorch_are_followed(monkeypatch):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, np.ndarray, lambda batch, **_: [len(array) for array in batch])
    assert DataLoader([np.ones(90_000), np.ones(2)], 2).peek() == [90_000, 2]


@dataclass
class Pair:
    x: torch.Tensor
    name: str


def test_dataclasses_and_dicts_of_columns_become_tensors_too():
    batch = DataLoader([Pair(torch.ones(2), "a")] * 2, 2, device="meta").peek()
    assert (batch.x.shape, batch.x.device.type, list(batch.name)) == ((2, 2), "meta", ["a", "a"])
    columns = {
        "a": np.arange(4, dtype=np.int8),
        "t": torch.arange(4.0),
        "s": np.array(list("wxyz")),
    }
    expected = {"a": torch.tensor([0, 1]).char(), "t": torch.tensor([0.0, 1]), "s": ["w", "x"]}
    assert_same(DataLoader(columns, 2).peek(), expected)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_unequal_shapes_name_the_key_and_both_shapes(num_workers, rows, make):
    samples = [{"x": make((rows, 200))}, {"x": make((1, 200))}]
    with pytest.raises(SampleError, match=rf"\['x'\] has shape \({rows}, 200\).*\(1, 200\)"):
        DataLoader(samples, 2, num_workers=num_workers).peek()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_kept_tensors_are_never_overwritten(num_workers):
    dataset = Calls(100, lambda i: torch.full((300, 300), i, dtype=torch.bfloat16))
    kept = [batch[1, 0].detach() for batch in DataLoader(dataset, 2, num_workers=num_workers)]
    assert [row.unique().item() for row in kept] == list(range(1, 100, 2))
