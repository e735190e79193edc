"""A ramp under the frameworks and on real ranks. Each rank runs this module's scenarios."""

import itertools

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

from evenfeed import ConfigError
from evenfeed.distributed import consistency
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests.distributed.launch import error_of, launch_forked, run_scenarios, shared_folder
from tests.frameworks import lightning_scenarios, test_buckets
from tests.frameworks.trainer_scenarios import Regression, arguments, outcome, point, sized
from tests.support import Calls, flat, lists

RAMP = [(0, 4), (3, 8), (7, 12)]


def prepared_and_resumed():
    def prepared():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(DataLoader(range(29), global_batch_size=RAMP))

    accelerator, loader = prepared()
    updates = []
    for _ in range(2):
        for batch in loader:
            updates.append(accelerator.gather_for_metrics(batch).tolist())
            if len(updates) == 4:
                accelerator.save_state(shared_folder() / "saved")
    dist.barrier()
    accelerator, loader = prepared()
    accelerator.load_state(shared_folder() / "saved")
    resumed = [accelerator.gather_for_metrics(batch).tolist() for _ in range(2) for batch in loader]
    return updates, resumed


def ramps_differ():
    ramp = [(0, 4), (1000 + dist.get_rank(), 8)]
    loader = DataLoader(range(29), global_batch_size=ramp)
    dist.barrier()
    return error_of(loader.peek)


def prepared_with_batch_size():
    loader = DataLoader(range(29), 2, global_batch_size=RAMP)
    return error_of(lambda: Accelerator(cpu=True).prepare(loader))


def mean_losses():
    """The gradient of each update is the mean of its ids."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    gradients = []
    for batch, step in DataLoader(range(29), 2, global_batch_size=RAMP).steps(2):
        losses = model(batch.float()[:, None])[:, 0]
        ((losses * step.weights).sum() * step.loss_scale).backward()
        if step.ends_update:
            gradients.append(model.module.weight.grad.item())
            model.zero_grad()
    return gradients


def trainer(folder, world_size, **options):
    options = {"num_train_epochs": 1, "lr_scheduler_type": "constant", **options}
    args = arguments(folder, **sized(4, world_size), **options)
    loader_options = {"global_batch_size": RAMP, "shuffle": False}
    return Trainer(
        Regression(), args, train_dataset=Calls(61, point), loader_options=loader_options
    )


def trained_and_saved():
    folder = shared_folder() / "trainer"
    run = trainer(folder, 2, save_strategy="steps", save_steps=4)
    return outcome(run)["weights"], str(folder / "checkpoint-4")


def scenarios(world_size):
    return [
        prepared_and_resumed,
        prepared_with_batch_size,
        mean_losses,
        trained_and_saved,
        test_buckets.buckets_prepared_and_resumed,
        ramps_differ,
    ]


def main():
    consistency.SECONDS_OF_GRACE = 0.5
    run_scenarios(scenarios(2))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch_forked("tests.frameworks.test_ramp_on_ranks", 2, tmp_path_factory.mktemp("ramp"))


def test_accelerate_follows_a_ramp_and_resumes_it(ranks):
    for updates, resumed in ranks["prepared_and_resumed"]:
        assert list(map(len, updates)) == [4, 4, 4, 8, 8, 1, 8, 12, 9]
        assert flat(updates) == [*range(29)] * 2
        assert resumed == updates[4:]


def test_accelerate_follows_buckets_whose_epochs_differ_too(ranks):
    epochs = test_buckets.expected()
    assert len(set(map(len, epochs))) > 1
    for lengths, updates, resumed in ranks["buckets_prepared_and_resumed"]:
        assert lengths == list(map(len, epochs))
        assert updates == flat(epochs)
        assert resumed == updates[lengths[0] + 2 :]


def test_accelerate_refuses_accumulation_that_changes(ranks):
    for error in ranks["prepared_with_batch_size"]:
        assert "Accelerate accumulates a fixed number of batches. Remove batch_size" in error


def test_accumulated_gradients_are_those_of_the_mean_loss(ranks):
    for gradients in ranks["mean_losses"]:
        assert gradients == pytest.approx([1.5, 5.5, 9.5, 15.5, 23.5, 28, 3.5, 13.5, 24])


def test_the_trainer_has_a_plain_loops_weights_and_resumes_on_one_rank(ranks, tmp_path):
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start, stop in itertools.pairwise([0, 4, 8, 12, 20, 28, 36, 44, 56, 61]):
        ids = torch.arange(start, stop).float()
        optimizer.zero_grad()
        model(ids, ids % 3 / 2)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    expected = pytest.approx(model.weight.tolist(), abs=1e-5)

    weights, checkpoint = ranks["trained_and_saved"][0]
    assert weights == expected
    resumed = trainer(tmp_path, 1, max_steps=9)
    assert outcome(resumed, resume_from_checkpoint=checkpoint)["weights"] == expected
    assert resumed.model.trained_on == list(range(20, 61))


@pytest.mark.parametrize("length", [{"num_train_epochs": 3}, {"max_steps": 21}])
def test_the_trainer_follows_a_ramp_through_epochs_and_resumes_it(tmp_path, length):
    run = trainer(tmp_path, 1, save_strategy="steps", save_steps=3, **length)
    if not hasattr(transformers.Trainer, "_run_epoch"):
        with pytest.raises(ConfigError, match=r"ramp.* at most one epoch"):
            run.train()
        return
    whole = outcome(run)
    assert run.model.trained_on == [*range(61)] * 3
    assert run.state.global_step == run.state.max_steps == 9 + 6 + 6
    for update, done in {6: 36, 9: 61, 12: 97}.items():
        resumed = trainer(tmp_path, 1, **length)
        saved = str(tmp_path / f"checkpoint-{update}")
        assert outcome(resumed, resume_from_checkpoint=saved) == whole
        assert resumed.model.trained_on == run.model.trained_on[done:]


@pytest.mark.parametrize("every", ["step", "epoch"])
def test_lightning_follows_a_ramp_through_epochs_and_resumes_it(tmp_path, monkeypatch, every):
    def build(module):
        return DataLoader(range(28), global_batch_size=RAMP, micro_batches=2)

    monkeypatch.setattr(lightning_scenarios.Records, "train_dataloader", build)
    options = {"every": every, "max_epochs": 3, "accumulate_grad_batches": 2}
    whole, resumes = lightning_scenarios.with_every_resume(tmp_path, **options)
    assert list(map(len, whole["trained"])) == [2] * 6 + [4] * 8 + [6] * 6 + [2] * 2
    assert flat(whole["trained"]) == list(range(28)) * 3
    assert whole["validated"] == list(range(12)) * 3
    assert len(resumes) == {"step": 10, "epoch": 2}[every]
    for update, resumed in resumes.items():
        assert resumed["trained"] == whole["trained"][2 * update :]
        assert resumed["weight"] == whole["weight"]

    alone = lightning_scenarios.fit(tmp_path, callback=False, max_epochs=1)
    assert flat(alone["trained"]) == list(range(28))
    with pytest.raises(ConfigError, match=r"ramp.*LoaderCheckpoint"):
        lightning_scenarios.fit(tmp_path, callback=False, max_epochs=2)
    with pytest.raises(ConfigError, match="Lightning's Trainer accumulates a fixed number"):
        lightning_scenarios.trained(1, DataLoader(range(28), 2, global_batch_size=RAMP))


def test_fabric_follows_a_ramp_unless_deepspeed_accumulates():
    fabric = lightning.Fabric(accelerator="cpu")
    loader = DataLoader(range(28), 4, global_batch_size=RAMP)
    wrapped = fabric.setup_dataloaders(loader)
    assert flat(lists(wrapped)) == list(range(28))
    assert len(wrapped) == 2 + 2 + 3
    fabric.strategy.config = {"gradient_accumulation_steps": 2}
    with pytest.raises(ConfigError, match="DeepSpeed accumulates a fixed number"):
        lists(fabric.setup_dataloaders(loader))


def test_ranks_with_different_ramps_are_told(ranks):
    for error in ranks["ramps_differ"]:
        assert "disagree on global_batch_size" in error
        assert "(1001, 8)" in error
