"""How a task's batches get from a worker's slot to the trainer."""

import tracemalloc

import numpy as np

from evenfeed.engine.base import Result
from evenfeed.engine.processes.reports import pickle_report, read_report
from evenfeed.engine.processes.serialize import Serializer
from evenfeed.engine.processes.shared_memory import private_slot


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
    assert records.tolist() == list(range(50_000))
