import math
from collections import Counter
from functools import partial

import numpy as np
import pytest

from evenfeed import ConfigError, Mix, Parquet
from tests.files.writing import write_parquet
from tests.frameworks import library_scenarios as scenarios
from tests.frameworks.library_scenarios import GENERATIONS, KINDS, SAMPLES, SAVED_AT
from tests.frameworks.test_trainer import assert_close
from tests.frameworks.trainer_scenarios import arguments, language_model, tokenizer
from tests.support import flat

GENERATING = [kind for kind in KINDS if kind.startswith(("GRPO", "RLOO"))]


def updates_of(ranks):
    return [flat(parts) for parts in zip(*(rank["updates"] for rank in ranks), strict=True)]


def distinct(updates):
    return [sorted(set(update)) for update in updates]


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_evaluates_on_two_ranks_and_resumes_on_one(two, tmp_path, kind):
    ranks = [rank[kind] for rank in two["runs_every_trainer"]]
    assert ranks[0]["weights"] == ranks[1]["weights"]
    assert all(map(math.isfinite, [*ranks[0]["weights"], ranks[0]["metrics"]["eval_loss"]]))
    resumed = scenarios.run(kind, tmp_path, accumulate=2, resume=two.folder / "libraries")
    assert distinct(resumed["updates"]) == distinct(updates_of(ranks)[SAVED_AT:])
    assert len(resumed["updates"]) == 3


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward"])
def test_an_epoch_has_every_sample_once(two, kind):
    updates = distinct(updates_of([rank[kind] for rank in two["runs_every_trainer"]]))
    assert sorted(flat(updates[:4])) == sorted(flat(updates[4:])) == list(range(SAMPLES))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_weights_token_counts_and_the_evaluation_loss_are_those_of_one_process(two, tmp_path, kind):
    alone = scenarios.run(kind, tmp_path, rows=4)
    runs = [two["runs_every_trainer"][0][kind], two["accumulates_a_partial_update"][0].get(kind)]
    for result in filter(None, runs):
        assert_close(result, {name: alone[name] for name in ("weights", "losses", "tokens")})
        assert_close(result["metrics"], {"eval_loss": alone["metrics"]["eval_loss"]})
        assert all(map(math.isfinite, result["metrics"].values()))


def test_a_precomputed_reference_gives_each_sample_its_own_values(two):
    expected = two["runs_every_trainer"][0]["DPO"]
    for result in two["precomputes_the_reference"]:
        assert_close(result, {name: expected[name] for name in ("weights", "losses", "tokens")})
        assert_close(result["metrics"], {"eval_loss": expected["metrics"]["eval_loss"]})


def test_tokens_count_once_under_tensor_parallelism(two):
    tokens = two["counts_tokens_among_peers"][0]
    if tokens is None:
        pytest.skip("needs a later TRL")
    assert tokens == two["runs_every_trainer"][0]["SFT"]["tokens"]


@pytest.mark.parametrize("kind", GENERATING)
def test_the_completions_of_a_prompt_stay_together(two, kind):
    updates = updates_of([rank[kind] for rank in two["runs_every_trainer"]])
    for update in updates:
        assert update == [id for id in update[::GENERATIONS] for _ in range(GENERATIONS)]
    assert set(Counter(flat(updates[:6])).values()) == {GENERATIONS}


@pytest.mark.parametrize("kind", ["GRPO", "Sentence", "Sentence, no duplicates"])
def test_a_checkpoint_made_without_the_mixin_resumes_with_its_samples(tmp_path, kind):
    stock = scenarios.run(kind, tmp_path, rows=6, mix_in=lambda trainer: trainer)
    resumed = scenarios.run(kind, tmp_path / "resumed", rows=6, resume=tmp_path)
    assert resumed["updates"] == stock["updates"][SAVED_AT:]
    if kind != "GRPO":
        assert_close(resumed["metrics"], {"eval_loss": stock["metrics"]["eval_loss"]})


@pytest.mark.parametrize("kind", ["GRPO", "KTO"])
def test_options_that_would_regroup_samples_are_refused(tmp_path, kind):
    def balanced(trainer):
        return partial(scenarios.with_mixin(trainer), loader_options={"balance": np.ones(SAMPLES)})

    with pytest.raises(ConfigError, match="relies on which samples share a batch"):
        scenarios.run(kind, tmp_path, mix_in=balanced)


def test_a_trainer_that_prepares_its_data_says_how_to_give_it_a_source(tmp_path):
    import trl

    args = arguments(tmp_path, trl.DPOConfig, max_steps=1, bf16=False)
    kind = scenarios.with_mixin(trl.DPOTrainer)
    build = partial(kind, language_model(), language_model(), args, processing_class=tokenizer())
    pairs = scenarios.table("DPO", 8)
    with pytest.raises(ConfigError, match=r"make your source from trainer\.train_dataset"):
        build(train_dataset=Mix([pairs, pairs], [3, 1], 16))
    trainer = build(train_dataset=pairs)
    parts = [trainer.train_dataset.shard(2, number) for number in range(2)]
    trainer.train_dataset = Mix(parts, [3, 1], 16)
    assert math.isfinite(trainer.train().training_loss)


def test_a_trainer_that_generates_takes_files(tmp_path):
    import trl

    write_parquet(tmp_path / "prompts.parquet", scenarios.table("GRPO", 8).to_list())
    options = {"num_generations": 2, "max_completion_length": 3, "max_steps": 1, "bf16": False}
    trainer = scenarios.with_mixin(trl.GRPOTrainer)(
        language_model(),
        scenarios.length_reward,
        arguments(tmp_path, trl.GRPOConfig, **options),
        train_dataset=Parquet(tmp_path / "prompts.parquet", cache_dir=tmp_path),
        processing_class=tokenizer(),
    )
    assert trainer.train().global_step == 1
