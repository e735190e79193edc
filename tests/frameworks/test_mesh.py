import pytest
import torch.distributed.checkpoint as dcp

from evenfeed import Loader, Stream
from evenfeed.torch import DataLoader
from tests.frameworks.context_scenarios import gradients_of_one_process
from tests.frameworks.mesh_scenarios import HAS_FSDP_ON_CPU, losses_of_training
from tests.streams import Stateful
from tests.support import Calls, draws, flat, lists


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("dp, tp", [0, 0, 1, 1]),
        ("model, data", [0, 1, 0, 1]),
        ("pp, dp_shard, cp", [0, 0, 1, 1]),
        ("one axis", [0, 1, 0, 1]),
        ("dp_replicate, dp_shard", [0, 1, 2, 3]),
        ("dp, ep", [0, 1, 2, 3]),
        ("ep, tp", [0, 0, 1, 1]),
        ("experts within dp_shard", [0, 0, 1, 1]),
    ],
)
def test_model_parallel_peers_get_the_batches_of_their_data_parallel_rank(four, name, ranks):
    for result, rank in zip(four["splits_along_the_data_axes"], ranks, strict=True):
        options = {"shuffle": True, "seed": 1, "rank": rank, "world_size": max(ranks) + 1}
        assert result[name] == lists(Loader(Calls(32, draws), 4, **options))


def test_peers_agree_on_a_seed_that_nobody_gave(four):
    first, *others = (result["tp, with no seed"] for result in four["splits_along_the_data_axes"])
    assert (len(first), others) == (8, [first] * 3)


def test_doubtful_meshes_and_peers_that_disagree_are_refused(four):
    for seeds, unnamed, unknown, contradicted in four["refuses_doubtful_meshes"]:
        assert "disagree on seed" in seeds
        assert "'axis 0' splits the data or the model" in unnamed
        assert "'xp' splits the data or the model" in unknown
        assert "contradicts the mesh's" in contradicted


def test_a_mesh_whose_experts_may_hide_peers_is_refused(four):
    for errors in four["refuses_the_second_mesh_of_experts"]:
        assert all("'efsdp' beside an axis of experts" in error for error in errors)


def test_the_manuals_context_parallelism_gives_the_gradients_of_one_process(four):
    expected = gradients_of_one_process()
    for found in four["splits_the_context"]:
        assert len(found) == 3 + HAS_FSDP_ON_CPU
        for way, gradients in found.items():
            assert gradients == pytest.approx(expected, abs=1e-12), way


@pytest.mark.skipif(not HAS_FSDP_ON_CPU, reason="needs a later PyTorch")
def test_fsdp2_and_tensor_parallelism_give_the_losses_of_one_process(four):
    expected = losses_of_training()
    assert len(expected) == 6
    for sharded, also_tensor_parallel in four["trains_a_sharded_model"]:
        assert sharded == pytest.approx(expected, abs=1e-6)
        assert also_tensor_parallel == pytest.approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_of_each_rank_is_enough_to_save_a_stream(four):
    assert four["saves_a_stream_from_some_processes"] == [None] * 4
    loader = DataLoader(Stream(Stateful(40)), global_batch_size=4, seed=0)
    dcp.load({"loader": loader}, checkpoint_id=four.folder / "some")
    assert sorted(flat(lists(loader))) == list(range(12, 40))
