import pytest
from monai.data import DistributedSampler
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DynamicBatchSampler

from evenfeed.torch import DataLoader
from tests.distributed.launch import launch_forked
from tests.frameworks import foreign_scenarios as scenarios
from tests.frameworks.foreign_scenarios import LENGTH, PROGRAMS, SAVED_AT
from tests.support import flat, lists, take


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """This is a launch of its own, so that the others run where these libraries are missing."""
    return launch_forked(scenarios.__name__, 2, tmp_path_factory.mktemp("foreign"))


def check(name, result):
    assert result["ours"] == result["theirs"]
    epoch, taken = SAVED_AT
    rest = [result["ours"][epoch][taken:], *result["ours"][epoch + 1 :]]
    if name.startswith("Infinite"):
        # Its epochs are counts of batches, so they begin anywhere after a resume.
        assert flat(result["resumed"])[: len(rest[0])] == rest[0]
        assert "set_epoch" in name or flat(result["resumed"])[:-taken] == flat(rest)
    else:
        assert result["resumed"] == rest


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_pytorchs_batches_and_resumes(name, num_workers):
    check(name, scenarios.compare(name, num_workers))


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_pytorchs_batches_and_resumes_on_two_ranks(pair, name):
    first, second = pair[name]
    assert first[0]["ours"] != second[0]["ours"]
    for result in first + second:
        check(name, result)


def test_an_unpadded_sampler_gives_each_sample_once(pair):
    first_epochs = [rank[0]["ours"][0] for rank in pair["MONAI's unpadded sampler"]]
    assert sorted(flat(flat(first_epochs))) == list(range(LENGTH))


def test_an_unpadded_sampler_that_shuffles_gives_each_sample_once():
    def epochs_of(rank):
        sampler = DistributedSampler(range(LENGTH), False, num_replicas=2, rank=rank)
        loader = DataLoader(range(LENGTH), 3, sampler=sampler)
        assert len(loader) == (5, 4)[rank]
        return [flat(epoch) for epoch in scenarios.train(loader, sampler)]

    for first, second in zip(epochs_of(0), epochs_of(1), strict=True):
        assert (len(first), len(second)) == (13, 12)
        assert sorted(first + second) == list(range(LENGTH))


def test_dynamic_batches_in_a_random_order_resume():
    graphs = [Data(num_nodes=1 + id % 4, id=id) for id in range(LENGTH)]

    def build():
        sampler = DynamicBatchSampler(graphs, max_num=6, shuffle=True)
        return DataLoader(graphs, batch_sampler=sampler, collate_fn=ids_of)

    def ids_of(rows):
        return Batch.from_data_list(rows).id

    loader, resumed = build(), build()
    batches = iter(loader)
    begun = lists(take(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    rest = lists(batches)
    assert lists(resumed) == rest
    assert sorted(flat(begun + rest)) == list(range(LENGTH))
