"""Epochs of different lengths under the frameworks. Ranks are launched with those of the ramp."""

import numpy as np
import pytest
import torch.distributed as dist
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


def test_lightning_takes_one_epoch_and_resumes_it(tmp_path, monkeypatch):
    def build(module):
        return DataLoader(DRAWS, **OPTIONS)

    monkeypatch.setattr(lightning_scenarios.Records, "train_dataloader", build)
    whole, resumes = lightning_scenarios.with_every_resume(tmp_path, every="step", max_epochs=1)
    assert [whole["trained"]] == expected(epochs=1)
    assert len(resumes) == len(whole["trained"]) - 1
    for update, resumed in resumes.items():
        assert resumed["trained"] == whole["trained"][update:]
    with pytest.raises(ConfigError, match=r"another length.* max_epochs=1"):
        lightning_scenarios.fit(tmp_path)


def test_the_trainer_takes_one_epoch_and_resumes_it(tmp_path):
    mix = Mix([Calls(30, point)], [1], 70)

    def trainer(epochs, **options):
        args = arguments(tmp_path, **sized(4, 1), num_train_epochs=epochs, **options)
        return Trainer(Regression(), args, train_dataset=mix, loader_options=OPTIONS)

    [steps] = expected(mix, 1)
    whole = trainer(1, save_strategy="steps", save_steps=4)
    weights = outcome(whole)["weights"]
    assert whole.model.trained_on == flat(steps)
    resumed = trainer(1)
    assert outcome(resumed, resume_from_checkpoint=tmp_path / "checkpoint-4")["weights"] == weights
    assert resumed.model.trained_on == flat(steps[4:])
    with pytest.raises(ConfigError, match=r"another length.* at most one epoch"):
        trainer(2).train()
