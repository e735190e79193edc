"""What holds for every way of making batches."""

import gc
import sys
import threading
import time
import traceback

import numpy as np
import pytest

from evenfeed import ConfigError, Loader, SampleError, WorkerError
from tests.engine.engines import every_engine, every_pool
from tests.support import Calls, Counter, flat, lists, take, wait_until, workers


def image(id):
    return np.full((300, 300), id, np.float32)


def running():
    return workers() + [t for t in threading.enumerate() if t.name.startswith("evenfeed")]


@every_pool
@pytest.mark.parametrize("persistent", [True, False])
def test_batches_come_in_order_whatever_they_cost(engine, persistent):
    # The slow stretch comes after cheap batches have been grouped into long tasks.
    dataset = Calls(3000, lambda id: time.sleep(0.1 if 2000 <= id < 2006 else 0) or id)
    loader = Loader(dataset, 2, persistent_workers=persistent, **engine)
    assert flat(lists(batch for batch, _ in loader.steps(2))) == list(range(3000)) * 2


@every_engine
@pytest.mark.parametrize(
    "keep", [lambda b: b, lambda b: b[1, 5:9], lambda b: b.T[::2], lambda b: memoryview(b[0])]
)
def test_what_the_caller_keeps_is_never_overwritten(engine, keep):
    with Loader(Calls(120, image), 2, **engine) as loader:
        kept = [(keep(batch), np.array(keep(batch))) for batch in loader]
    gc.collect()
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert len({copy.max() for _, copy in kept}) == 60


@every_engine
def test_memory_is_reused_even_if_the_caller_keeps_the_labels(engine):
    addresses, labels = set(), []
    for images, label in Loader(Calls(2400, lambda id: (image(id), id)), 8, **engine):
        assert not images.flags.owndata
        assert images[:, 0, 0].tolist() == label.tolist()
        addresses.add(images.ctypes.data)
        labels.append(label)
    assert len(addresses) < 30
    assert flat(lists(labels)) == list(range(2400))


@every_engine
def test_batches_may_grow_and_shrink(engine):
    sizes = [10, 100_000, 10, 3_000_000, 50_000, 5_000_000, 1] * 3
    dataset = Calls(len(sizes), lambda id: (np.full(sizes[id], id, np.uint8), "x" * sizes[id]))
    for id, (array, text) in enumerate(Loader(dataset, 1, **engine)):
        assert (array.shape, array.min(), array.max()) == ((1, sizes[id]), id, id)
        assert len(text[0]) == sizes[id]


@every_engine
@pytest.mark.parametrize("exception", [OSError, StopIteration, IndexError])
def test_a_failing_sample_is_named_and_the_position_survives(engine, exception, tmp_path):
    def read_the_file(id):
        if id == 205 and not (tmp_path / "fixed").exists():
            raise exception("bad file")
        return id

    loader, seen = Loader(Calls(300, read_the_file), 2, **engine), []
    with pytest.raises(SampleError, match=f"sample 205 raised {exception.__name__}") as caught:
        seen.extend(loader)
    assert caught.value.ids == (205,)
    assert isinstance(caught.value.__cause__, exception)
    assert "in read_the_file" in "".join(traceback.format_exception(caught.value))
    assert (loader.epoch, loader.index) == (0, 102)

    (tmp_path / "fixed").touch()
    assert flat(lists([*seen, *loader])) == list(range(300))


@every_engine
@pytest.mark.parametrize(
    ("option", "match"),
    [
        ({"transform": lambda id, _: 1 / (id - 3)}, "Transforming sample 3"),
        ({"collate_fn": lambda ids: 1 / (ids[1] - 3)}, "collate_fn on samples 2, 3"),
        ({"batch_transform": lambda _, step: 1 / (step.index - 1)}, "batch_transform on samples 2"),
    ],
)
def test_every_stage_names_its_samples(engine, option, match):
    with pytest.raises(SampleError, match=match):
        list(Loader(range(8), 2, **option, **engine))


@every_pool
@pytest.mark.filterwarnings("ignore:Worker")
def test_a_timeout_names_the_sample(engine):
    hangs = Calls(8, lambda id: time.sleep(9 * (id == 1)) or id)
    loader = Loader(hangs, 2, timeout=0.3, **engine)
    with pytest.raises(WorkerError, match=r"timeout=\S+ seconds.* reading sample 1 of batch 0"):
        list(loader)
    assert (loader.epoch, loader.index) == (0, 0)


@every_pool
@pytest.mark.filterwarnings("ignore:Worker")
def test_a_sample_that_exits_is_an_error_not_a_hang(engine):
    with pytest.raises(WorkerError, match="Worker"):
        list(Loader(Calls(8, lambda id: sys.exit(3)), 2, **engine))


@every_pool
def test_persistent_workers_prefetch_across_the_epoch_boundary(engine):
    second_epoch = Counter()
    loader = Loader(
        range(8), 2, transform=lambda id, c: (c.epoch == 1 and second_epoch.add(), id)[1], **engine
    )
    list(loader)
    wait_until(lambda: second_epoch.value > 0)


@every_pool
@pytest.mark.parametrize("end", ["close", "with", "del", "epoch", "break", "error"])
def test_workers_go_when_they_should(engine, end):
    before = set(running())
    dataset = Calls(40, lambda id: 1 / (id - 30) if end == "error" else id)
    loader = Loader(dataset, 2, persistent_workers=end not in ("epoch", "break"), **engine)
    gc.disable()  # counting references must be enough
    try:
        batches = iter(loader)
        take(batches, 3)
        assert len(set(running()) - before) == 2
        if end == "close":
            loader.close()
        elif end == "with":
            with loader:
                pass
        elif end == "epoch":
            take(batches, 17)
        elif end == "break":
            del batches
        else:
            try:  # noqa: SIM105
                list(batches)
            except SampleError:
                pass
            del batches, loader
        assert not set(running()) - before
    finally:
        gc.enable()


@every_pool
def test_a_closed_loader_goes_on_where_it_was(engine):
    loader = Loader(range(10), 2, **engine)
    batches = iter(loader)
    first = take(batches, 2)
    loader.close()
    assert flat(lists([*first, *batches])) == list(range(10))


def test_with_no_workers_only_the_callers_thread_reads():
    loader = Loader(Calls(8, lambda _: threading.get_ident()), 2)
    assert set(flat(lists(loader))) == {threading.get_ident()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker_type": "ray", "num_workers": "auto"}, "pass a number"),
        ({"worker_options": {"num_cpus": 2}}, "are for Ray actors"),
        ({"worker_type": "ray", "worker_options": 2}, "must be a dict"),
        ({"worker_type": "ray", "worker_options": {"lifetime": "detached"}}, "has lifetime"),
    ],
)
def test_options_that_ray_workers_cannot_have_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(range(8), 2, **options)
