"""How a task's batches get from a worker's slot to the trainer."""

import sys
import tracemalloc
import types

import numpy as np
import pytest

from evenfeed.engine.base import Result
from evenfeed.engine.processes.reports import pickle_report, read_report
from evenfeed.engine.processes.serialize import Serializer
from evenfeed.engine.processes.shared_memory import private_slot
from tests.support import run_script


def send(batch, slot):
    return pickle_report(Result([Serializer(slot).serialize([(batch,)])], None))


def test_a_worker_makes_one_passing_copy_of_a_batch_of_text():
    texts = [f"{id:010000}" for id in range(100)]
    with private_slot() as slot:
        tracemalloc.start()
        report = send(texts, slot)
        kept, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert read_report(report, slot.memory, copy=False).made[0].batch == texts
    assert kept < 100_000
    assert most < 1_500_000


def test_what_was_pickled_outlives_the_reuse_of_its_slot():
    batch = [b"b" * 100_000, bytearray(b"a" * 100_000), np.arange(50_000).view(np.recarray)]
    with private_slot() as slot:
        report = send(batch, slot)
        data, buffer, records = read_report(report, slot.memory, copy=True).made[0].batch
        slot.memory[:] = 0
    assert [data, buffer] == batch[:2]
    assert type(records) is np.recarray
    assert records.tolist() == list(range(50_000))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_class_whose_module_is_imported_lazily_arrives_as_itself(tmp_path, start_method):
    # The process is new, because other tests have imported numpy.rec in this one.
    source = """
        import multiprocessing, sys, numpy as np, evenfeed

        if __name__ == "__main__":
            multiprocessing.set_start_method(sys.argv[1])
            dataset = [np.zeros(3, [("x", int)]).view(np.recarray)]
            [[rows]] = evenfeed.Loader(dataset, 1, collate_fn=list, num_workers=1)
            print(type(rows) is np.recarray, rows[:2].x.tolist())
    """
    assert run_script(tmp_path, source, start_method) == "True [0, 0]\n"


def test_a_function_whose_module_cannot_be_imported_travels_by_value(monkeypatch):
    package = types.ModuleType("plugins")
    package.generated = types.ModuleType("plugins.generated")
    exec("def double(x): return 2 * x", vars(package.generated))
    monkeypatch.setitem(sys.modules, "plugins", package)
    with private_slot() as slot:
        report = send(package.generated.double, slot)
        assert read_report(report, slot.memory, copy=True).made[0].batch(4) == 8
