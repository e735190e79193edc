"""`Scan` under the PyTorch loader, in one process."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.data import SequentialSampler
from tqdm import tqdm

from evenfeed import ConfigError, StateError
from evenfeed.torch import DataLoader
from tests import scanned
from tests.scanned import KINDS, OPTIONS, ids_of, unbroken
from tests.support import flat, take


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scanned.write(tmp_path_factory.mktemp("scanned"))


@pytest.mark.parametrize("kind", KINDS.values())
@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "worker_type": "thread"},
        {"num_workers": "auto"},
    ],
    ids=str,
)
def test_passes_that_are_left_early_repeat_and_lose_nothing(folder, kind, workers):
    loader = DataLoader(kind(folder), **OPTIONS, **workers)
    found = flat(ids_of(take(loader, 4) + take(loader, 4) + take(loader, 4)))
    assert sorted(found) == sorted(flat(unbroken(kind(folder), 12)))


@pytest.mark.parametrize("context", ["spawn"])
def test_workers_need_not_be_forked(folder, context):
    options = {"num_workers": 1, "multiprocessing_context": context}
    loader = DataLoader(scanned.mixture(folder), **OPTIONS, **options)
    assert ids_of(take(loader, 9)) == unbroken(scanned.mixture(folder), 9)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("holder", ["sampler", "batch_sampler", None])
@pytest.mark.parametrize("calls", [None, False])
def test_a_scripts_epochs_are_stretches_of_a_scan(folder, batches, holder, calls):
    loader = DataLoader(scanned.rows(folder), **OPTIONS, calls_set_epoch=calls)
    loader.sampler.set_epoch(0)
    next(iter(loader))
    found = []
    for epoch in range(5):
        (getattr(loader, holder) if holder else loader).set_epoch(epoch)
        found += ids_of(take(loader, batches))
    assert found == unbroken(scanned.rows(folder), 5 * batches)


def test_an_iterator_that_is_kept_does_not_bring_a_scan_back(folder):
    loader = DataLoader(scanned.rows(folder), **OPTIONS)
    kept = iter(loader)
    found = take(kept, 2) + take(loader, 2) + take(loader, 2)
    assert ids_of(found) == unbroken(scanned.rows(folder), 6)


def test_a_scan_has_pytorchs_attributes_and_no_length(folder):
    scan = scanned.scan(folder)
    loader = DataLoader(scan, 4, shuffle=True, seed=0, drop_last=True)
    assert (loader.dataset, loader.batch_size, loader.sampler.epoch) == (scan, 4, 0)
    assert loader
    for each in (loader, iter(loader), loader.sampler, loader.batch_sampler):
        with pytest.raises(TypeError, match="no length"):
            len(each)
    keys = [loader.ids_at(update).tolist() for update in range(2)]
    assert take(loader.batch_sampler, 2) == keys
    assert take(loader.sampler, 8) == flat(keys)
    assert isinstance(take(tqdm(loader, file=io.StringIO()), 2)[0]["id"], torch.Tensor)
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert other.peek()["id"].equal(loader.peek()["id"])
    with pytest.raises(ConfigError, match="takes no sampler"):
        DataLoader(scan, sampler=SequentialSampler(range(3)))


def test_a_batch_size_is_one_ranks_part_of_the_step(folder):
    options = {"shuffle": True, "seed": 0, "distributed": True, "world_size": 2}
    ranks = [DataLoader(scanned.rows(folder), 8, rank=rank, **options) for rank in range(2)]
    steps = [flat(ids_of(batches)) for batches in take(zip(*ranks, strict=True), 5)]
    assert steps == unbroken(scanned.rows(folder), 5)


def test_a_changed_anchor_is_damage(folder):
    loader = DataLoader(scanned.rows(folder), **OPTIONS)
    take(loader, scanned.FAR)
    state = loader.state_dict()
    assert "[[0, [" in state["source"]
    state["source"] = state["source"].replace("[[0, [", "[[0, [1")
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(state)
