from pathlib import Path

import datasets
import pytest
import torch
import transformers

from evenfeed import ConfigError, EvenfeedWarning, Loader
from evenfeed.transformers import Trainer, TrainerMixin
from tests.frameworks import trainer_scenarios as scenarios
from tests.frameworks.trainer_scenarios import (
    HAS_STRATEGIES,
    Regression,
    arguments,
    outcome,
    point,
    with_sampler,
)
from tests.streams import Stateful
from tests.support import Calls, flat


def assert_close(ours, expected):
    for key, value in expected.items():
        assert ours[key] == pytest.approx(value, abs=2e-5), key


def regression(folder, kind=Trainer, loader_options=None, dataset=None, **options):
    more = {} if loader_options is None else {"loader_options": loader_options}
    args = arguments(folder, **{"per_device_train_batch_size": 4} | options)
    return kind(Regression(), args, train_dataset=dataset or Calls(10, point), **more)


@pytest.mark.parametrize("stream", [False, True])
def test_every_checkpoint_resumes_to_identical_weights_and_reads_nothing_consumed(two, stream):
    runs = [of_rank[stream] for of_rank in two["resumes_from_every_trainer_checkpoint"]]
    for whole, *resumed in runs:
        assert [run["weights"] for run in resumed] == [whole["weights"]] * 6
        assert [run["losses"] for run in resumed] == [whole["losses"]] * 6
        assert len(whole["losses"]) == 7
        reads = [len(run["reads"]) for run in (whole, *resumed)]
        assert reads == sorted(set(reads), reverse=True)
        for run in resumed:
            assert run["reads"] == whole["reads"][-len(run["reads"]) :]


def test_filler_counts_in_no_training_loss(two, tmp_path):
    # The stock Trainer in one process, with whole updates as batches, has no filler at all.
    expected = scenarios.with_filler(tmp_path, 1, accumulate=1, kind=transformers.Trainer)
    for result in [*two["trains_with_filler"], scenarios.with_filler(tmp_path, 1, accumulate=4)]:
        assert_close(result["mean"], expected["mean"])
        assert_close(result["tokens"], expected["tokens"])


def test_predict_returns_each_sample_in_order_with_the_loss_of_one_process(two, tmp_path):
    expected = scenarios.predictions(tmp_path, kind=transformers.Trainer)
    assert expected["order"] == list(range(37))
    for result in [*two["predicts"], scenarios.predictions(tmp_path)]:
        assert_close(result, expected)


def test_unequal_shares_and_streams_train_and_evaluate_exactly(two):
    results = two["uses_shares_and_streams"]
    assert set(flat(result["trained on"] for result in results)) == set(range(37))
    assert sorted(results[0]["trained on"]) == list(range(30))
    assert results[0]["weights"] == results[1]["weights"]
    for result in results:
        assert (len(result["losses"]), result["size"]) == (15, 37)
        assert result["stream"][0] == list(range(37))
        for rows, loss in (result["presplit"], result["stream"]):
            assert sorted(rows) == list(range(37))
            assert loss == pytest.approx(two["predicts"][0]["loss"])


def test_variable_batches_train_as_in_one_process_and_resume_there(two, tmp_path):
    results, folder = two["trains_on_variable_batches"][0]
    expected = scenarios.variable_batches(tmp_path / "whole", 1)
    resumed = scenarios.variable_batches(tmp_path / "resumed", 4, Path(folder))
    for name in expected:
        assert_close(results[name], expected[name])
        assert_close(resumed[name], expected[name])


def test_a_partitioned_dataset_trains_and_evaluates_as_in_one_process(two, tmp_path):
    expected = scenarios.partitioned(tmp_path, 1)
    assert expected["rows"] == list(range(37))
    assert_close(two["trains_on_groups"][0], expected)


def test_the_mixin_works_on_seq2seq(two, tmp_path):
    expected = scenarios.seq2seq(tmp_path, 1)
    assert expected["order"] == list(range(2, 13))
    assert_close(two["runs_seq2seq"][0], expected)


def test_the_mixin_works_on_sft_without_padding_and_resumes_on_fewer_ranks(two, tmp_path):
    expected = two["runs_sft"][0]
    assert_close(scenarios.sft(tmp_path, 1), expected)
    assert_close(scenarios.sft(tmp_path, 1, str(two.folder / "sft/checkpoint-2")), expected)


def test_more_ranks_are_refused_until_the_update_size_is_kept(two, four):
    before = flat(result["seen"][:24] for result in two["saves_halfway"])
    refusals, results = zip(*four["resumes_on_more_ranks"], strict=True)
    for refusal in refusals:
        assert "per_device_train_batch_size=2 and gradient_accumulation_steps=1" in refusal
    assert sorted(before + flat(result["seen"] for result in results)) == list(range(96))
    assert results[0]["weights"] == pytest.approx(two["saves_halfway"][0]["weights"], abs=1e-6)


def test_the_stock_trainer_leaves_an_evenfeed_loader_whole(two):
    steps, seen = zip(*two["stock_trainer_takes_a_loader"], strict=True)
    assert (steps, sorted(flat(seen))) == ((8, 8), list(range(64)))


def test_a_stock_checkpoint_can_start_its_epoch_again(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    regression(tmp_path / "stock", transformers.Trainer, **saving).train()
    stock = str(tmp_path / "stock/checkpoint-4")
    restarted = regression(tmp_path, ignore_data_skip=True, **saving)
    expected = outcome(restarted, resume_from_checkpoint=stock)
    assert len(set(restarted.model.trained_on)) == 8
    again = outcome(regression(tmp_path), resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert again["weights"] == expected["weights"]


def test_a_save_in_the_middle_of_an_update_holds_its_start(tmp_path):
    class SavesJustInTime(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step in (0, 2):
                trainer._save_checkpoint(trainer.model, None)  # as the SIGTERM handler does

    trainer = regression(tmp_path, gradient_accumulation_steps=2)
    trainer.add_callback(SavesJustInTime)
    expected = outcome(trainer)["weights"]
    for step in (0, 2):
        resumed = regression(tmp_path, gradient_accumulation_steps=2)
        checkpoint = str(tmp_path / f"checkpoint-{step}")
        assert outcome(resumed, resume_from_checkpoint=checkpoint)["weights"] == expected


def order(seed, epochs=2):
    return flat(b.tolist() for b, _ in Loader(range(10), 4, shuffle=True, seed=seed).steps(epochs))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 5}, order(5)),
        ({"seed": 5, "data_seed": 6, "dataloader_num_workers": 2}, order(6)),
        pytest.param(
            {"train_sampling_strategy": "sequential", "dataloader_drop_last": True},
            [*range(8)] * 2,
            marks=pytest.mark.skipif(not HAS_STRATEGIES, reason="needs a later transformers"),
        ),
        (
            {"loader_options": {"shuffle": False, "transform": lambda s, _: s | {"x": -s["x"]}}},
            [-x for x in range(10)] * 2,
        ),
        ({"dataset": datasets.Dataset.from_list([point(id) for id in range(10)])}, order(42)),
    ],
)
def test_training_arguments_are_honoured(tmp_path, options, expected):
    trainer = regression(tmp_path, **options)
    trainer.train()
    assert trainer.model.trained_on == expected


def test_a_hugging_face_stream_is_wrapped_and_can_be_shuffled(tmp_path):
    rows = datasets.Dataset.from_list([point(id) for id in range(10)]).to_iterable_dataset(2)
    trainer = regression(tmp_path, dataset=rows, loader_options={"shuffle": True}, max_steps=6)
    trainer.train()
    first, second = trainer.model.trained_on[:10], trainer.model.trained_on[10:]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_persistent_evaluation_workers_are_kept(tmp_path):
    args = arguments(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    trainer = Trainer(Regression(), args, eval_dataset={"a": Calls(5, point), "b": Calls(3, point)})
    assert trainer.get_eval_dataloader("a") is trainer.get_eval_dataloader("a")
    first, second = trainer.evaluate(), trainer.evaluate()
    assert first["eval_a_loss"] == second["eval_a_loss"] != second["eval_b_loss"]


def test_an_overridden_sampler_is_honoured(tmp_path):
    trainer = regression(tmp_path, with_sampler(torch.utils.data.SequentialSampler))
    trainer.train()
    assert trainer.model.trained_on == [*range(10)] * 2
    weighted = with_sampler(lambda _: torch.utils.data.WeightedRandomSampler([0] * 9 + [1], 3))
    trainer = regression(tmp_path, weighted)
    trainer.train()
    assert trainer.model.trained_on == [9] * 6
    trainer = regression(tmp_path, with_sampler(lambda _: [3, 1, 4, 1, 5]))
    trainer.train()
    assert trainer.model.trained_on == [3, 1, 4, 1, 5] * 2


def test_what_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="per_device_train_batch_size instead"):
        regression(tmp_path, loader_options={"batch_size": 2})
    with pytest.raises(ConfigError, match="Set max_steps"):
        regression(
            tmp_path, dataset=type("Sized", (Stateful,), {"__len__": lambda _: 3})(3)
        ).train()
    with pytest.raises(ConfigError, match="List it first"):
        type("Late", (transformers.Trainer, TrainerMixin), {})

    def own_loader(self):
        return torch.utils.data.DataLoader([{"x": 0.0, "labels": 0.0}])

    own = type("Own", (transformers.Trainer,), {"get_train_dataloader": own_loader})
    with pytest.warns(EvenfeedWarning, match="builds its own training loader"):
        regression(tmp_path, type("Mixed", (TrainerMixin, own), {})).train()
    with pytest.warns(EvenfeedWarning, match="builds its own training loader"):
        regression(tmp_path, type("Over", (Trainer,), {"get_train_dataloader": own_loader})).train()
