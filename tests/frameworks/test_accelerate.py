import pytest
import torch
from accelerate import (
    Accelerator,
    DeepSpeedPlugin,
    DistributedType,
    ParallelismConfig,
    skip_first_batches,
)
from accelerate.state import AcceleratorState

from evenfeed import ConfigError, EvenfeedWarning, Loader, StateError
from evenfeed.accelerate import parallelism, prepare, private
from evenfeed.torch import DataLoader
from tests.frameworks import accelerate_scenarios as scenarios
from tests.support import flat, lists, take


def test_a_loader_that_splits_stays_whole_through_accelerator_prepare(two):
    for of_ranks in zip(*two["passes_through_prepare"], strict=True):
        assert [len(batches) for batches in of_ranks] == [8, 8]
        assert sorted(flat(flat(of_ranks))) == list(range(64))


def test_either_prepare_or_both_do_the_same_for_any_loader(two):
    for results in two["takes_any_loader"]:
        for name, (first, *others) in results.items():
            ids, scales, syncs = zip(*first["log"], strict=True)
            assert sorted(flat(ids)) == list(range(21)), name
            assert set(scales) == {4}, name
            assert syncs == (False, True) * (len(syncs) // 2), name
            assert first["resumed at"] == 2, name
            assert others == [first] * 3, name


def test_processes_that_read_alone_each_resume_their_own_data(two):
    assert two["keeps_loaders_that_read_alone_apart"] == [[*range(2, 8)], [*range(4, 12)]]


@pytest.mark.parametrize("way", [Accelerator.prepare, prepare])
def test_megatron_and_sequence_parallelism_are_refused(way, monkeypatch):
    accelerator = Accelerator(cpu=True)
    # Both need a GPU, and these settings are all that shows them before a model is prepared.
    with monkeypatch.context() as patch:
        patch.setattr(Accelerator, "distributed_type", DistributedType.MEGATRON_LM)
        with pytest.raises(ConfigError, match="Megatron-LM"):
            way(accelerator, DataLoader(range(4), 2))
    config = ParallelismConfig()
    config.sp_size = 2
    monkeypatch.setattr(Accelerator, "parallelism_config", config)
    with pytest.raises(ConfigError, match="sequence parallelism"):
        way(accelerator, DataLoader(range(4), 2))


@pytest.mark.parametrize("launch", ["two", "three"])
def test_gather_for_metrics_is_exact_and_in_order(launch, two, three):
    for result in {"two": two, "three": three}[launch]["gathers_exactly"]:
        for name in ("short", "pad", "uneven", "balanced", "balanced list"):
            assert result[name] == list(range(22))
        for name in ("micro", "presplit", "stream"):
            assert sorted(result[name]) == list(range(22))
        assert result["texts"] == [f"{x} {x}" for x in range(22)] * 2
        assert result["losses"] == [1] * 44


def test_accumulate_syncs_at_the_end_of_an_epoch(two):
    assert two["syncs_at_the_end"] == [[False, False, True, False, True] * 2] * 2


def test_load_state_gives_identical_weights_from_every_checkpoint(two):
    for whole, *resumed in flat(two["resumes_from_every_checkpoint"]):
        assert resumed == [whole] * 5


def test_weights_make_accumulation_exact_and_a_state_resumes_on_fewer_ranks(two, tmp_path):
    expected = two["trains_for_another_world_size"][0]
    assert scenarios.train(tmp_path, accumulate=1) == pytest.approx(expected, abs=1e-6)
    resumed = scenarios.train(two.folder / "accelerate-exact", accumulate=4, resume=0)
    assert resumed == pytest.approx(expected, abs=1e-6)


def test_the_scheduler_recipe_reaches_zero_at_the_last_update(four):
    for result in four["schedules"]:
        assert result == {"recipe": [4, 4, 8], "trap": [4, 4, 2]}


def test_model_parallel_peers_share_batches_and_are_gathered_once(four):
    results = four["shares_batches_among_model_parallel_peers"]
    for mesh, starts in (
        ("dp_shard-tp", [0, 0, 2, 2]),
        ("dp_replicate-cp", [0, 0, 2, 2]),
        ("tp-dp_shard", [0, 2, 0, 2]),
    ):
        assert [result[mesh]["first"] for result in results] == [[s, s + 1] for s in starts]
        for result in results:
            assert result[mesh]["gathered"] == sorted(result[mesh]["stream"]) == list(range(11))
            assert result[mesh]["loss_scale"] == 2


def test_the_short_last_window_is_applied_and_scaled_by_its_real_size():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    weight, means = torch.zeros((), requires_grad=True), []
    for batch, step in prepare(accelerator, DataLoader(range(9), 2, micro_batches=2)).steps(3):
        with accelerator.accumulate():
            accelerator.backward((weight * batch * step.weights).sum() * step.loss_scale)
        if accelerator.sync_gradients:
            means.append(weight.grad.item())
            weight.grad = None
    assert means == [1.5, 5.5, 8] * 3


def test_a_resume_within_a_window_syncs_where_the_unbroken_run_would():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    source, loader = DataLoader(range(7)), prepare(accelerator, DataLoader(range(7)))
    source.seek(2)
    loader.load_state_dict(source.state_dict())
    validation, synced = prepare(accelerator, DataLoader(range(2))), []
    validation.load_state_dict(validation.state_dict())
    for batch in loader:
        with accelerator.accumulate():
            synced += batch.tolist() if accelerator.sync_gradients else []
        if batch == 3:
            list(validation)
    assert synced == [2, 5, 6]


def test_accumulation_that_contradicts_the_loader_is_reported():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(ConfigError, match="Make them equal"):
        prepare(accelerator, DataLoader(range(12), 2, micro_batches=3))
    batches = iter(prepare(accelerator, DataLoader(range(12), global_batch_size=4)))
    take(batches, 2)  # as in evaluation
    with accelerator.accumulate(), pytest.warns(EvenfeedWarning, match="micro_batches=2"):
        next(batches)


@pytest.mark.parametrize("way", [Accelerator.prepare, prepare])
def test_batches_arrive_on_the_accelerators_device(way, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    batch, step = next(way(Accelerator(), DataLoader(range(4), global_batch_size=2)).steps())
    assert (batch.device.type, step.weights.device.type) == ("meta", "meta")


def test_a_loader_that_is_kept_off_the_device_keeps_its_steps_there_too(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    loaders = [DataLoader(range(4), global_batch_size=2) for _ in range(2)]
    loaders = Accelerator().prepare(*loaders, device_placement=[False, True])
    firsts = [next(loader.steps()) for loader in loaders]
    devices = [(batch.device.type, step.mask.device.type) for batch, step in firsts]
    assert devices == [("cpu", "cpu"), ("meta", "meta")]


def test_a_checkpoint_without_a_position_gets_a_choice(tmp_path):
    accelerator = Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    prepare(accelerator, Loader(range(4), 2), checkpoint=False)
    accelerator.load_state(tmp_path)
    prepare(accelerator, Loader(range(4), 2))
    with pytest.raises(StateError, match="checkpoint=False"):
        accelerator.load_state(tmp_path)
    (tmp_path / "evenfeed_0.json").write_text('{"format": "even')
    with pytest.raises(StateError, match="is damaged"):
        accelerator.load_state(tmp_path)


def test_an_idle_evaluation_loader_takes_another_size(tmp_path):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    list(prepare(first, DataLoader(range(6), 2)))
    first.save_state(tmp_path)
    loader = prepare(second, DataLoader(range(6), 3))
    second.load_state(tmp_path)
    assert lists(loader) == [[0, 1, 2], [3, 4, 5]]


def test_wrong_use_is_explained():
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ConfigError, match=r"evenfeed\.torch\.DataLoader"):
        prepare(accelerator, torch.utils.data.DataLoader(range(4)))
    with pytest.raises(AttributeError, match="needs no skip_first_batches"):
        skip_first_batches(prepare(accelerator, DataLoader(range(4))), 1)


def test_deepspeed_is_told_the_batch_size(monkeypatch):
    accelerator, plugin = Accelerator(cpu=True), DeepSpeedPlugin(zero_stage=1)
    # DeepSpeed itself needs a GPU; its plugin is what Accelerate reads.
    monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", plugin)
    assert plugin.is_auto("train_micro_batch_size_per_gpu")
    prepare(accelerator, DataLoader(range(48), global_batch_size=12, micro_batches=2))
    prepare(accelerator, DataLoader(range(48), 24))
    assert plugin.get_value("train_micro_batch_size_per_gpu") == 6

    plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": 2}
    monkeypatch.setattr(Accelerator, "process_index", 5)
    monkeypatch.setattr(Accelerator, "num_processes", 8)
    assert parallelism.data_parallel_ranks(accelerator) == (2, 4)


def test_accelerates_private_interface_is_as_evenfeed_expects():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    progress = private.Progress(handle=None)

    def syncs():
        with accelerator.accumulate():
            return accelerator.sync_gradients

    private.set_batches_accumulated(accelerator, 2)
    assert [syncs(), syncs()] == [True, False]
    private.activate(accelerator, progress)
    progress.end_of_dataloader = True
    assert syncs()
    assert accelerator.gather_for_metrics(torch.ones(5)).shape == (5,)
    private.deactivate(accelerator, progress)
    assert not accelerator.gradient_state.in_dataloader
    private.replace_gather_for_metrics(accelerator, lambda *arguments: arguments)
    assert accelerator.gather_for_metrics(1) == (accelerator, 1)


def test_ranks_with_other_costs_are_refused(two):
    for error in two["finds_ranks_with_other_costs"]:
        assert "disagree on the costs in balance" in error
