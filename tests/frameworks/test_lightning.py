import pytest

from evenfeed import ConfigError, Loader, StateError, Stream
from evenfeed.lightning import LoaderCheckpoint
from evenfeed.torch import DataLoader
from tests.frameworks.lightning_scenarios import fit, with_every_resume
from tests.support import flat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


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
    with pytest.raises(ConfigError, match="Stream cannot resume"):
        LoaderCheckpoint(DataLoader(Stream([1])))
