"""Random programs on real ranks give each sample once, or are told clearly that they do not."""

import copy
from dataclasses import dataclass, field

import pytest

from tests.distributed.launch import launch_forked
from tests.distributed.random_programs import SEEDS, SIZES, program
from tests.support import flat

HARMLESS = ("It is replaced", "was left unfinished")
OF_DRIFT = (
    "Load the state on all ranks",
    "The ranks' loaders disagree",
    "The ranks' samplers give different keys",
    "length changed from",
    "This state belongs to another loader",
    "throws away the position restored",
)


@dataclass
class Model:
    """All that a user needs to know of a loader: its sizes, and what its epoch has given."""

    length: int
    size: int = SIZES[0]
    seen: set = field(default_factory=set)
    is_in_pass: bool = False

    def read(self, steps, count):
        left = -(-(self.length - len(self.seen)) // self.size)
        assert len(steps) == min(count, left)
        for ids in steps:
            assert len(ids) == min(self.size, self.length - len(self.seen))
            assert len(set(ids) - self.seen) == len(ids)
            self.seen |= set(ids)
        self.is_in_pass = len(self.seen) < self.length
        if not self.is_in_pass:
            assert self.seen == set(range(self.length))
            self.seen = set()


def follow(seed, results_of_ranks):
    """Fails unless the ranks' batches are those that the model allows."""
    length, operations = program(seed)
    model = Model(length)
    saved = copy.deepcopy(model)
    for (name, number, rank), *results in zip(operations, *results_of_ranks, strict=False):
        if rank is not None:
            continue
        assert len({None if batches is None else len(batches) for batches in results}) == 1
        steps = [flat(parts) for parts in zip(*(each or () for each in results), strict=True)]
        if name == "leave" and model.is_in_pass:
            model.seen = set()
        if name in ("take", "look", "leave"):
            model.read(steps, 2 + number)
        if name in ("finish", "grow", "grow_and_load"):
            model.read(steps, model.length)
        if name in ("grow", "grow_and_load"):
            model.length += 1 + number
        if name == "inner" and steps:
            Model(model.length, model.size).read(steps, model.length)
        if name == "save":
            saved = copy.deepcopy(model)
        if name == "load":
            model = copy.deepcopy(saved)
        if name == "resize":
            model.size = SIZES[number]
        if name in ("copy", "load", "resize"):
            model.is_in_pass = False


@pytest.fixture(scope="module", params=[2, 3])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    ranks = launch_forked("tests.distributed.random_programs", request.param, folder)
    return dict(zip(SEEDS, zip(*ranks["random_programs"], strict=True), strict=True))


def complaints(run):
    messages = flat(rank["messages"] for rank in run)
    return [text for text in messages if not any(part in text for part in HARMLESS)]


def test_ranks_that_do_the_same_get_each_sample_once_and_no_complaint(runs):
    for seed, run in runs.items():
        if all(rank is None for *_, rank in program(seed)[1]):
            print(seed, program(seed))
            assert complaints(run) == []
            follow(seed, [rank["results"] for rank in run])


def test_an_operation_on_one_rank_is_harmless_or_is_reported(runs):
    reported = 0
    for seed, run in runs.items():
        print(seed, program(seed))
        for text in complaints(run):
            assert any(part in text for part in OF_DRIFT), text
        reported += bool(complaints(run))
        if not complaints(run):
            follow(seed, [rank["results"] for rank in run])
    assert reported >= len(SEEDS) // 5
