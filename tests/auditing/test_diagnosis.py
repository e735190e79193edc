"""The audit's judgement of real loaders, with the ranks taking turns in this process."""

import random

import pytest
from torch.utils import data

from evenfeed import Loader, Presplit
from evenfeed.tools.auditing.diagnosis import diagnose
from evenfeed.tools.auditing.launch import RankLog
from evenfeed.tools.auditing.rank import Auditor
from tests import streams


def judge(build, samples=100):
    logs = [RankLog(end="finished") for _ in range(2)]
    for rank, log in enumerate(logs):
        Auditor(lambda d, r=rank: build(d, r), samples, lambda log=log, **e: log.add(e)).run()
    return diagnose(logs, samples, 1)


def sampled(dataset, rank, seed=0, **options):
    sampler = data.DistributedSampler(dataset, 2, rank, seed=seed)
    return data.DataLoader(dataset, 8, sampler=sampler, **options)


class Whole(streams.Plain, data.IterableDataset):
    pass


class Overstates(list):
    def __len__(self):
        return 100


class Restarts(list):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def singles(dataset, rank):
    return [[sample] for sample in dataset[rank::2]]


@pytest.mark.parametrize(
    ("build", "kind", "count", "cause"),
    [
        (lambda d, r: sampled(d, r, drop_last=True), "missed", 4, "partial batch"),
        (lambda d, r: sampled(d, 0), "missed", 50, "same share"),
        (lambda d, r: sampled(d, r, seed=7 * r), "missed", None, "different seeds"),
        (lambda d, r: data.DataLoader(d, 8, True), "repeated", 100, "not split"),
        (
            lambda d, r: data.DataLoader(Whole(50, start=50 * r), 8, num_workers=2),
            "repeated",
            100,
            "Every worker",
        ),
        (
            lambda d, r: data.DataLoader([range(70), range(70, 100)][r], 10),
            "unequal_steps",
            4,
            "shares",
        ),
        (lambda d, r: Overstates(singles(d, r)), "wrong_len", 50, "length"),
        (lambda d, r: random.Random(0).sample(singles(d, r), 50), "same_order", 100, "epoch"),
        (lambda d, r: Restarts(singles(d, r)), "inexact_resume", 50, "state"),
    ],
)
def test_a_fault_is_found_and_explained(build, kind, count, cause):
    report = judge(build)
    [fault] = [fault for fault in report.faults if fault.kind == kind]
    assert count in (None, fault.count)
    assert cause in fault.cause
    assert not report


def test_a_distributed_samplers_padding_is_found():
    [fault] = judge(sampled, samples=101).faults
    assert (fault.kind, fault.count) == ("repeated", 1)


@pytest.mark.parametrize(
    "build",
    [
        sampled,
        singles,
        lambda d, r: [{"mask": [True, False], "x": [x, 0]} for [x] in singles(d, r)],
        lambda d, r: [[x, -1] for [x] in singles(d, r)],
        lambda d, r: Loader(d, 3, micro_batches=3, shuffle=True, rank=r, world_size=2),
        lambda d, r: Loader(
            Presplit([range(70), range(70, 100)][r], [70, 30]), 8, rank=r, world_size=2
        ),
    ],
)
def test_a_sound_loader_is_clean(build):
    report = judge(build)
    assert (report.faults, report.missed, report.repeated) == ([], 0, 0)
