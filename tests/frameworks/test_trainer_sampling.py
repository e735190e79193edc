"""Sampling strategies, a trainer's own methods, and checkpoints of the stock Trainer."""

import pytest
import torch
import transformers
from accelerate import Accelerator

from evenfeed import ConfigError, EvenfeedWarning, StateError
from evenfeed.transformers import Trainer
from tests.frameworks import sampling_scenarios as scenarios
from tests.frameworks.sampling_scenarios import CAN_REBALANCE, SAMPLES, STRATEGIES, on_points
from tests.frameworks.test_trainer import assert_close, regression
from tests.frameworks.trainer_scenarios import (
    Regression,
    arguments,
    outcome,
    point,
    text,
    with_sampler,
)
from tests.support import Calls, flat


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_trains_as_in_one_process_and_resumes_there(two, tmp_path, name):
    result = two["trains_by_every_strategy"][0][name]
    whole = scenarios.by_strategy(name, tmp_path, 1)
    resumed = scenarios.by_strategy(name, tmp_path, 1, two.folder / "strategies")
    assert sorted(flat(whole["batches"])) == sorted([*range(SAMPLES)] * 2)
    assert whole["tokens"] == 2 * sum(len(text(id)["input_ids"]) for id in range(SAMPLES))
    for other in (result, resumed):
        assert_close(other, {key: whole[key] for key in ("weights", "losses", "tokens")})


def padding_of(two, name):
    batches = flat(rank[name]["batches"] for rank in two["trains_by_every_strategy"])
    lengths = [[len(text(id)["input_ids"]) for id in batch] for batch in batches]
    return sum(max(batch) * len(batch) - sum(batch) for batch in lengths)


def test_grouping_by_length_saves_padding(two):
    assert padding_of(two, "group_by_length") < padding_of(two, "balance") / 2


@pytest.mark.skipif(not CAN_REBALANCE, reason="needs a later transformers")
def test_batch_rebalance_gives_the_batches_of_its_own_sampler(two):
    lengths = [len(text(id)["input_ids"]) for id in range(SAMPLES)]
    for rank, result in enumerate(two["trains_by_every_strategy"]):
        own = transformers.trainer_pt_utils.BatchRebalanceSampler(lengths, 8, 2, 2, rank=rank)
        assert result["batch_rebalance"]["batches"][:10] == list(own)


def test_a_trainers_own_loader_batches_and_step_are_honoured(two, tmp_path):
    doubled = [point(id) | {"labels": 2 * point(id)["labels"]} for id in range(18, -1, -1)]
    in_order = with_sampler(torch.utils.data.SequentialSampler, transformers.Trainer)
    args = arguments(tmp_path, per_device_train_batch_size=8)
    expected = outcome(in_order(Regression(), args, train_dataset=doubled))
    assert_close(scenarios.own_methods(tmp_path, 1), expected)
    assert_close(two["trains_with_its_own_methods"][0], expected)


def test_loaders_that_a_trainer_combines_stay_its_own(tmp_path):
    class Combines(Trainer):
        def get_train_dataloader(self):
            parts = ([{"x": float(x), "labels": 0.0}] for x in range(2))
            loaders = [self.accelerator.prepare(torch.utils.data.DataLoader(p)) for p in parts]
            return flat(loaders)

    trainer = regression(tmp_path, Combines, gradient_accumulation_steps=2)
    with pytest.warns(EvenfeedWarning, match="builds its own training loader"):
        trainer.train()
    assert trainer.model.trained_on == [0, 1, 0, 1]


def test_batches_arrive_on_the_trainers_device(tmp_path, monkeypatch):
    trainer = regression(tmp_path)
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    for loader in trainer.get_train_dataloader(), trainer.get_eval_dataloader(Calls(3, point)):
        assert next(iter(loader))["x"].is_meta


def seen_by_update(ranks):
    updates = ([rank["seen"][i : i + 2] for i in range(0, 18, 2)] for rank in ranks)
    return [sorted(flat(parts)) for parts in zip(*updates, strict=True)]


def test_a_stream_resumes_on_another_world_size(two, tmp_path):
    before = seen_by_update([rank["stream"] for rank in two["saves_with_and_without_evenfeed"]])
    saved = two.folder / "points/ours/checkpoint-2"
    seen = on_points("stream", tmp_path, 1, resume=saved, dataloader_num_workers=1)["seen"]
    assert sorted(flat(before[:2]) + seen[:16]) == list(range(24))
    assert len(seen) == 28


@pytest.mark.parametrize(
    ("kind", "step", "left"), [("indexed", 2, 14), ("indexed", 7, 8), ("stream", 2, 16)]
)
def test_a_stock_checkpoint_of_two_ranks_goes_on_with_its_samples(two, tmp_path, kind, step, left):
    ranks = [rank[f"stock {kind}"] for rank in two["saves_with_and_without_evenfeed"]]
    updates = seen_by_update(ranks)
    resumed = on_points(kind, tmp_path, 1, resume=two.folder / f"points/{kind}/checkpoint-{step}")
    seen = resumed["seen"]
    assert sorted(seen[:4]) == updates[step]
    if step == 2:
        assert sorted(flat(updates[:2]) + seen[:left]) == list(range(8 + left))

    # A checkpoint from the rest of that epoch keeps its order.
    again = on_points(kind, tmp_path / "again", 1, resume=tmp_path / f"checkpoint-{step + 1}")
    assert (again["seen"], again["weights"]) == (seen[4:], resumed["weights"])


def test_a_stock_stream_with_workers_goes_on_with_its_samples(tmp_path):
    options = {"dataloader_num_workers": 2, "max_steps": 6}
    stock = on_points("stream", tmp_path, 1, transformers.Trainer, **options)["seen"]
    resumed = on_points("stream", tmp_path / "on", 1, resume=tmp_path / "checkpoint-3", **options)
    assert resumed["seen"] == stock[12:]


def test_a_sampler_that_draws_is_repeated_in_the_first_epoch_and_warns_in_a_later_one(tmp_path):
    def train(kind, step=None, **options):
        weighted = with_sampler(
            lambda _: torch.utils.data.WeightedRandomSampler([1] * 10, 10), kind
        )
        folder = tmp_path / f"from {step}"
        trainer = regression(folder, weighted, save_strategy="steps", save_steps=1, **options)
        trainer.train(step and str(tmp_path / f"from None/checkpoint-{step}"))
        return trainer.model.trained_on

    stock = train(transformers.Trainer)
    assert train(Trainer, 1)[:6] == stock[4:10]
    assert len(train(Trainer, 3)) == 10
    with pytest.raises(StateError, match=r"not save the order of epoch 1.*ignore_data_skip=True"):
        train(Trainer, 4)
    assert len(train(Trainer, 4, ignore_data_skip=True)) >= 6
    with pytest.raises(StateError, match=r"another number of samples.*ignore_data_skip=True"):
        train(Trainer, 1, per_device_train_batch_size=2)


@pytest.mark.parametrize("step", [3, 4])
def test_a_stock_run_that_drops_keeps_its_partial_updates_and_its_length(tmp_path, step):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    options |= {"dataloader_drop_last": True, "num_train_epochs": 4}
    stock = regression(
        tmp_path, transformers.Trainer, save_strategy="steps", save_steps=1, **options
    )
    expected = outcome(stock)
    resumed = regression(tmp_path, loader_options={"shuffle": True}, **options)
    saved = str(tmp_path / f"checkpoint-{step}")
    assert_close(outcome(resumed, resume_from_checkpoint=saved), expected)


def test_loader_options_may_drop_the_last_batch(tmp_path):
    trainer = regression(tmp_path, loader_options={"drop_last": True})
    assert len(trainer.get_train_dataloader()) == 2


@pytest.mark.parametrize("name", scenarios.OVERRIDES)
def test_filler_stays_out_of_the_loss_whatever_the_trainer_overrides(two, tmp_path, name):
    expected = scenarios.with_override(name, tmp_path, 1, transformers.Trainer)
    assert_close(scenarios.with_override(name, tmp_path, 1), expected)
    assert_close(two["trains_with_overrides"][0][name], expected)


def test_evaluation_needs_a_dataset(tmp_path):
    with pytest.raises(ConfigError, match="needs an eval_dataset"):
        Trainer(Regression(), arguments(tmp_path)).get_eval_dataloader()
