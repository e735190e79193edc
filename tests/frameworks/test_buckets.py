"""Epochs of different lengths under the frameworks. Ranks are launched with those of the ramp."""

import numpy as np
import pytest
import torch.distributed as dist
import transformers
from accelerate import Accelerator

from evenfeed import Buckets, ConfigError, Loader, Mix, Weighted
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests.distributed.launch import shared_folder
from tests.frameworks import lightning_scenarios
from tests.frameworks.trainer_scenarios import Regression, arguments, outcome, point, sized
from tests.support import Calls, flat

OPTIONS = {"batching": Buckets(np.arange(30) % 3, {0: 2, 1: 4, 2: 8}), "shuffle": True, "seed": 3}
DRAWS = Weighted(range(30), np.ones(30), 20)


def expected(data=DRAWS, epochs=3):
    loader = Loader(data, collate_fn=len, **OPTIONS)
    return [[step.ids.tolist() for _, step in loader.steps()] for _ in range(epochs)]


def buckets_prepared_and_resumed():
    def prepared():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(DataLoader(DRAWS, num_workers=1, **OPTIONS))

    accelerator, loader = prepared()
    lengths = []
    updates = []
    for epoch in range(3):
        lengths.append(len(loader))
        for index, batch in enumerate(loader):
            updates.append(accelerator.gather_for_metrics(batch).tolist())
            if (epoch, index) == (1, 1):
                accelerator.save_state(shared_folder() / "buckets")
    dist.barrier()
    accelerator, loader = prepared()
    accelerator.load_state(shared_folder() / "buckets")
    resumed = [accelerator.gather_for_metrics(batch).tolist() for _ in range(2) for batch in loader]
    return lengths, updates, resumed


@pytest.mark.parametrize(("every", "limit"), [("step", 1.0), ("epoch", 1.0), ("step", 0.9)])
def test_lightning_takes_epochs_that_differ_and_resumes_them(tmp_path, monkeypatch, every, limit):
    def build(module):
        return DataLoader(DRAWS, **OPTIONS)

    monkeypatch.setattr(lightning_scenarios.Records, "train_dataloader", build)
    epochs = expected(epochs=4)
    assert set(np.sign(np.diff([len(steps) for steps in epochs]))) >= {-1, 1}
    epochs = [steps[: int(len(steps) * limit)] for steps in epochs]
    options = {"every": every, "max_epochs": 4, "limit_train_batches": limit}
    whole, resumes = lightning_scenarios.with_every_resume(tmp_path, **options)
    assert whole["trained"] == flat(epochs)
    assert whole["validated"] == list(range(12)) * 4
    assert len(resumes) >= 3
    for update, resumed in resumes.items():
        assert resumed["trained"] == whole["trained"][update:], update
        # Lightning leaves out the validation of an epoch that a step's checkpoint ends.
        later = sum(end > update for end in np.cumsum([len(each) for each in epochs]))
        assert len(resumed["validated"]) == 12 * later
    with pytest.raises(ConfigError, match=r"another length.*LoaderCheckpoint"):
        lightning_scenarios.fit(tmp_path, callback=False)


def trainer_over(data, folder, **options):
    args = arguments(folder, **sized(4, 1), **options)
    return Trainer(Regression(), args, train_dataset=data, loader_options=OPTIONS)


@pytest.mark.parametrize("length", [{"num_train_epochs": 3.5}, {"max_steps": 21}])
def test_the_trainer_takes_epochs_that_differ_and_resumes_them(tmp_path, length):
    mix = Mix([Calls(30, point)], [1], 20)
    epochs = expected(mix, 4)
    assert len({len(steps) for steps in epochs}) > 1
    count = length.get("max_steps", len(flat(epochs)) - len(epochs[3]) // 2)
    steps = flat(epochs)[:count]
    whole = trainer_over(mix, tmp_path, save_strategy="steps", save_steps=1, **length)
    if not hasattr(transformers.Trainer, "_run_epoch"):
        with pytest.raises(ConfigError, match=r"another length.*upgrade transformers"):
            whole.train()
        return
    weights = outcome(whole)["weights"]
    assert (whole.model.trained_on, whole.state.global_step) == (flat(steps), count)
    for done in (4, len(flat(epochs[:2])), count - 2):
        resumed = trainer_over(mix, tmp_path, **length)
        checkpoint = tmp_path / f"checkpoint-{done}"
        assert outcome(resumed, resume_from_checkpoint=checkpoint)["weights"] == weights
        assert resumed.model.trained_on == flat(steps[done:])


@pytest.mark.parametrize("weights", [([1, 9], [9, 1]), ([9, 1], [1, 9])])
def test_the_trainer_ends_an_epoch_whose_length_new_weights_have_changed(tmp_path, weights):
    def trainer(shares, **options):
        mix = Mix({"a": Calls(10, point), "b": Calls(10, point)}, shares, 80)
        args = arguments(tmp_path, **sized(4, 1), num_train_epochs=1, **options)
        batching = Buckets([0] * 10 + [1] * 10, {0: 2, 1: 8})
        return Trainer(Regression(), args, train_dataset=mix, loader_options={"batching": batching})

    first = trainer(weights[0], save_strategy="steps", save_steps=3)
    first.train()
    resumed = trainer(weights[1])
    resumed.train(tmp_path / "checkpoint-3")
    before = sum(len(first.get_train_dataloader().ids_at(update)) for update in range(3))
    assert before + len(resumed.model.trained_on) == 80
