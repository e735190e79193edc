import json

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from evenfeed import ConfigError, Loader, StateError
from evenfeed.handle import Handle
from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader
from tests.frameworks import lightning_scenarios as scenarios
from tests.frameworks.lightning_scenarios import fit, with_every_resume
from tests.support import flat, lists, run_script, take
from tests.torch import samplers
from tests.torch.test_iterables import CountsEpochs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error::evenfeed.EvenfeedWarning")


def planned(epochs, batches):
    loader = Loader(range(16), 4, shuffle=True)
    return [loader.ids_at(4 * e + i).tolist() for e in range(epochs) for i in range(batches)]


def assert_resumes_continue(whole, resumes, batches_per_step=1):
    assert resumes
    for step, resumed in resumes.items():
        assert resumed["trained"] == whole["trained"][int(step) * batches_per_step :], step
        assert resumed["weight"] == whole["weight"]


@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({}, 4),
        ({"max_epochs": -1, "max_steps": 12}, 4),
        ({"limit_train_batches": 3}, 3),
        ({"limit_train_batches": 1, "limit_val_batches": 0}, 1),
        ({"accumulate_grad_batches": 2, "val_check_interval": 2}, 4),
        ({"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}, 4),
    ],
)
def test_every_checkpoint_continues_in_the_same_order(tmp_path, every, options, batches):
    whole, resumes = with_every_resume(tmp_path, every=every, **options)
    assert whole["trained"] == planned(3, batches)
    assert_resumes_continue(whole, resumes, options.get("accumulate_grad_batches", 1))


def test_a_checkpoint_within_an_update_goes_on_with_the_next_batch(tmp_path):
    options = {"micro_batches": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    whole = fit(tmp_path, every="epoch", max_epochs=1, **options)
    resumed = fit(tmp_path, resume=tmp_path / "step=01.ckpt", max_epochs=1, **options)
    assert resumed["trained"] == whole["trained"][3:]


def test_two_ranks_resume_on_two_and_on_one(two, tmp_path):
    for whole, resumes in flat(two["lightning_resumes"]):
        assert_resumes_continue(whole, resumes)
    first, second = (runs[1][0]["trained"] for runs in two["lightning_resumes"])
    assert [a + b for a, b in zip(first, second, strict=True)] == planned(3, 3)
    alone = fit(tmp_path, resume=two.folder / "lightning/step/step=02.ckpt", max_epochs=2)
    assert alone["trained"] == planned(2, 4)[2:]


def test_without_the_callback_epochs_differ_and_validation_is_whole(tmp_path):
    result = fit(tmp_path, callback=False, limit_train_batches=3)
    assert result["trained"] == planned(3, 3)
    assert result["validated"] == [*range(12)] * 3


def test_what_cannot_resume_is_refused(tmp_path):
    fit(tmp_path, every="epoch", callback=False, max_epochs=1)
    with pytest.raises(StateError, match="made without it"):
        fit(tmp_path, resume=next(tmp_path.glob("*.ckpt")))
    with pytest.raises(ConfigError, match="takes an evenfeed loader"):
        LoaderCheckpoint(torch.utils.data.DataLoader([1]))


def test_lightning_and_fabric_split_any_loader_once(two):
    first, second = two["lightning_splits_once"]
    for name in first:
        epochs = [flat(first[name][part] + second[name][part]) for part in (slice(3), slice(3, 9))]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)), name
        assert epochs[0] != epochs[1], name


def test_predictions_are_those_with_pytorchs_loader(two):
    for theirs, ours in [*two["lightning_predicts"], scenarios.lightning_predicts(1)]:
        assert ours == theirs


def test_tensor_parallel_peers_get_the_same_batches(two):
    first, second = two["lightning_tensor_parallel"]
    assert first == second
    assert [sorted(flat(batches)) for batches in first] == [list(range(8))] * 2


def test_the_loss_and_the_validation_recipe_are_exact(two):
    for result in [*two["lightning_is_exact"], scenarios.lightning_is_exact(1)]:
        assert result["moved"] == pytest.approx([3, 3])
        assert result["mean"] == pytest.approx(204 / 9)


def test_a_stream_resumes_from_any_step(two, tmp_path):
    alone = scenarios.lightning_resumes_a_stream(1, tmp_path)
    assert sorted(flat(alone[0])) == sorted([*range(20)] * 2)
    for whole, resumes in [*two["lightning_resumes_a_stream"], alone]:
        for step, resumed in resumes:
            assert resumed == whole[step:], step


def test_a_stream_resumes_on_another_world_size(two):
    before = flat(flat(whole[:2] for whole, _ in two["lightning_resumes_a_stream"]))
    after = scenarios.fit_a_stream(1, None, two.folder / "lightning/stream/step=02.ckpt")
    assert sorted(before + flat(after[:3])) == sorted(flat(after[3:])) == list(range(20))


@pytest.mark.parametrize(
    "make", [lambda: DataLoader(range(16), 2, shuffle=True), lambda: DataLoader(CountsEpochs(), 2)]
)
def test_fabric_saves_and_resumes_a_loader(make, tmp_path):
    fabric, loader, resumed = lightning.Fabric(accelerator="cpu"), make(), make()
    wrapped = fabric.setup_dataloaders(loader)
    list(wrapped)
    batches = iter(wrapped)
    take(batches, 2)
    fabric.save(tmp_path / "last.ckpt", {"loader": loader})
    fabric.load(tmp_path / "last.ckpt", {"loader": resumed})
    resumed = fabric.setup_dataloaders(resumed)
    assert lists(resumed) + lists(resumed) == lists(batches) + lists(wrapped)


class OnMeta(SingleDeviceStrategy):
    """The meta device stands in for a GPU. Its tensors have no values to reduce or to copy back."""

    root_device = property(lambda _: torch.device("meta"), lambda *_: None)

    def reduce(self, *arguments, **options):
        return torch.tensor(1)

    def teardown(self):
        pass


def test_steps_follow_their_batches_to_the_trainers_device_and_back():
    seen = []

    class Module(lightning.LightningModule):
        def on_before_batch_transfer(self, batch, _):
            seen.append(batch.device.type)
            return batch

        def validation_step(self, batch):
            seen.extend([batch.device.type, loader.step.weights.device.type])

    loader = DataLoader(range(4), global_batch_size=4)
    trainer = lightning.Trainer(accelerator="cpu", strategy=OnMeta("cpu"), barebones=True)
    trainer.accelerator.setup_device = lambda device: None
    trainer.validate(Module(), loader)
    assert seen == ["cpu", "meta", "meta"]
    batch, step = next(loader.steps())
    assert (batch.device.type, step.weights.device.type) == ("cpu", "cpu")


@pytest.mark.parametrize(("moves", "device"), [(True, "meta"), (False, "cpu")])
def test_steps_are_where_fabric_puts_their_batches(moves, device, monkeypatch):
    monkeypatch.setattr(lightning.Fabric, "device", torch.device("meta"))
    loader = DataLoader(range(4), global_batch_size=4)
    [batch] = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader, move_to_device=moves)
    assert (batch.device.type, loader.step.weights.device.type) == (device, device)


@pytest.mark.parametrize("adds_sampler", [True, False])
def test_fabric_tells_a_loader_its_ranks_and_deepspeeds_accumulation(adds_sampler):
    fabric = lightning.Fabric(accelerator="cpu")
    fabric.strategy.config = {"gradient_accumulation_steps": 2}
    fabric.strategy.distributed_sampler_kwargs = {"rank": 1, "num_replicas": 2}
    loader = DataLoader(range(4), global_batch_size=4, micro_batches=2)
    wrapped = fabric.setup_dataloaders(loader, use_distributed_sampler=adds_sampler)
    assert sorted(flat(lists(wrapped))) == sorted(
        flat(lists(Loader(range(4), global_batch_size=4, micro_batches=2, rank=1, world_size=2)))
    )
    assert loader.step.loss_scale == 4


@pytest.mark.parametrize("adds_sampler", [True, False])
def test_fabric_does_not_even_a_sampler_that_names_its_rank(adds_sampler):
    fabric = lightning.Fabric(accelerator="cpu")
    fabric.strategy.distributed_sampler_kwargs = {"rank": 0, "num_replicas": 1}
    loader = DataLoader(range(5), 2, sampler=samplers.OfRank(5, 0, 1))
    fabric.setup_dataloaders(loader, use_distributed_sampler=adds_sampler)
    assert not Handle(loader).config.evens_ranks


def test_overfitting_repeats_the_same_batches():
    loader = DataLoader(range(16), 2, shuffle=True)
    batches = scenarios.trained(1, loader, overfit_batches=2, max_epochs=3)
    assert batches == [[0, 1], [2, 3]] * 3


def test_the_callback_serves_the_pytorch_lightning_package_too(tmp_path):
    class Module(pytorch_lightning.LightningModule):
        training_step = scenarios.Records.training_step
        configure_optimizers = scenarios.Records.configure_optimizers

    def run(steps, resume=None):
        module = Module()
        module.weight, module.trained = torch.nn.Parameter(torch.ones(())), []
        options = {"callbacks": [LoaderCheckpoint()], "max_steps": steps, "max_epochs": -1}
        trainer = scenarios.trainer_on(1, pytorch_lightning, **options)
        trainer.fit(module, DataLoader(range(16), 4, shuffle=True, seed=0), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.trained

    assert run(2) + run(4, tmp_path / "last.ckpt") == planned(1, 4)


@pytest.mark.slow
def test_a_loader_that_is_built_before_lightning_launches_its_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    script = """
        import json
        import lightning
        import torch
        from evenfeed.torch import DataLoader

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

            def training_step(self, batch):
                self.seen += self.all_gather(batch).flatten().tolist()
                return self.weight * 0

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        loader, module = DataLoader(range(16), global_batch_size=4, shuffle=True, seed=0), Module()
        options = {"enable_checkpointing": False, "logger": False, "max_epochs": 1}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        trainer.fit(module, loader)
        if module.global_rank == 0:
            json.dump(module.seen, open("seen.json", "w"))
    """
    run_script(tmp_path, script)
    assert json.loads((tmp_path / "seen.json").read_text()) == flat(planned(1, 4))
