"""`Scan` under the frameworks. Every resume has an empty cache."""

import warnings
from functools import partial
from itertools import islice

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import trl
from accelerate import Accelerator, skip_first_batches

from evenfeed import ConfigError, Flatten, Loader, Mix, StateError
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from evenfeed.transformers import Trainer
from tests import scanned
from tests.frameworks.library_scenarios import with_mixin
from tests.frameworks.lightning_scenarios import Rows, fit_rows, trainer_on
from tests.frameworks.scan_scenarios import train
from tests.frameworks.test_trainer import assert_close
from tests.frameworks.trainer_scenarios import HAS_STRATEGIES, arguments, language_model, tokenizer
from tests.scanned import FAR, KINDS, OPTIONS, ids_of, unbroken
from tests.support import flat, take

TWO_BLOCKS_A_LANE = 2 * scanned.BLOCK * scanned.LANES
each_kind = pytest.mark.parametrize("kind", KINDS.values())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scanned.write(tmp_path_factory.mktemp("scanned"))


def joined(batches_of_ranks):
    return [flat(parts) for parts in zip(*batches_of_ranks, strict=True)]


# PyTorch's ranks


@pytest.mark.parametrize(("name", "peers"), [("data parallel", 1), ("with peers", 2)])
def test_the_first_ranks_state_resumes_at_once_on_other_ranks(four, folder, name, peers):
    ranks = [result[name] for result in four["saves_a_scan_on_one_rank"]]
    # These are the scenario's own barriers.
    assert [rank["collectives"] for rank in ranks] == [2] * 4
    for first in range(peers):
        steps = joined(rank["batches"] for rank in ranks[first::peers])
        assert steps == unbroken(scanned.rows(folder), FAR)
    assert len(ranks[0]["states"]) == 2
    for update, state in ranks[0]["states"].items():
        scanned.assert_resumes_on_two_ranks(folder, state, int(update))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_joins_states_that_know_other_anchors(four, folder):
    assert len(set(four["saves_a_scan_in_a_distributed_checkpoint"])) == 4
    for name in ("from states", "from loaders"):
        loader = DataLoader(scanned.rows(folder), **OPTIONS)
        dcp.load({"loader": loader}, checkpoint_id=four.folder / "scanned" / name)
        assert ids_of([loader.peek()]) == unbroken(scanned.rows(folder), FAR + 1)[FAR:]
    scanned.assert_resumes_on_two_ranks(folder, loader.state_dict(), FAR)


# The Trainer


@pytest.mark.parametrize("name", KINDS)
def test_the_trainer_resumes_on_other_ranks(two, folder, tmp_path, name):
    results, updates, _ = zip(*(rank[name] for rank in two["trains_on_scans"]), strict=True)
    expected = unbroken(KINDS[name](folder), FAR + 2)
    assert joined(updates) == expected
    checkpoint = two.folder / "scanned" / name / f"checkpoint-{FAR}"
    result, updates, cost = train(KINDS[name](folder), tmp_path, resume=checkpoint)
    assert updates == expected[FAR:]
    assert cost <= TWO_BLOCKS_A_LANE
    assert_close(result, results[0])


def test_the_trainers_strategy_decides_whether_a_scan_is_shuffled(folder, tmp_path):
    if not HAS_STRATEGIES:
        pytest.skip("This version of transformers has no strategies.")
    run = partial(train, scanned.rows(folder), tmp_path, max_steps=2)
    _, updates, _ = run(train_sampling_strategy="sequential")
    assert updates == unbroken(scanned.rows(folder), 2, shuffle=False)
    with pytest.raises(ConfigError, match="group_by_length needs lengths"):
        run(train_sampling_strategy="group_by_length")


def test_the_trainer_takes_a_ramp_and_goes_on_past_a_finished_run(folder, tmp_path):
    ramp = {"global_batch_size": [(0, 8), (2, 16)]}
    options = {"given": {"loader_options": ramp}}
    _, first, _ = train(scanned.rows(folder), tmp_path, max_steps=3, **options)
    checkpoint = tmp_path / "checkpoint-3"
    _, rest, _ = train(scanned.rows(folder), tmp_path, 1, checkpoint, max_steps=5, **options)
    assert first + rest == unbroken(scanned.rows(folder), 5, **ramp)


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_flat_batches_and_sft_train_as_the_rows_do(folder, tmp_path, strategy):
    def run(resume=None, **options):
        rows = scanned.rows(folder, strategy)
        return train(rows, tmp_path, resume=resume, max_steps=3, **options)[0]

    expected = run()
    assert_close(run(given={"data_collator": Flatten()}), expected)
    for is_flat in (True, False):
        sft = partial(run, **as_sft(), padding_free=is_flat)
        assert_close(sft(save_steps=2), expected)
        assert_close(sft(tmp_path / "checkpoint-2"), expected)


def as_sft():
    return {
        "kind": with_mixin(trl.SFTTrainer),
        "given": {"processing_class": tokenizer()},
        "config": trl.SFTConfig,
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "bf16": False,
        "max_length": None,
    }


def test_sft_skips_a_bad_document_among_the_first(folder, tmp_path):
    rows = scanned.rows(folder, where=lambda sample: 1 / sample["id"])
    options = as_sft()
    options["given"]["loader_options"] = {"on_error": "skip"}
    with warnings.catch_warnings(action="ignore"):
        _, updates, _ = train(rows, tmp_path, max_steps=1, **options)
        assert updates == unbroken(rows, 1, on_error="skip")


def test_trainers_refuse_what_would_never_end(folder, tmp_path):
    rows = scanned.rows(folder)
    with pytest.raises(ValueError, match="max_steps has to be specified"):
        train(rows, tmp_path, max_steps=-1)
    with pytest.raises(ConfigError, match="Set max_steps"):
        train(rows, tmp_path, max_steps=-1, **as_sft())
    build = partial(Trainer, language_model(), arguments(tmp_path))
    for attempt in (build().evaluate, build().predict, lambda it: build(eval_dataset={"a": it})):
        with pytest.raises(ConfigError, match="A Scan never ends"):
            attempt(rows)
    trainer = build(eval_dataset=Mix([rows], [1], 10))
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


# Accelerate


def test_accelerate_resumes_on_other_ranks(two, folder):
    expected = unbroken(scanned.rows(folder), FAR + 2)
    assert joined(two["accelerates_scans"]) == expected[:FAR]
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(scanned.rows(folder), 16, shuffle=True, seed=0))
    accelerator.load_state(two.folder / "scanned/accelerated")
    scanned.tokenised.clear()
    assert ids_of(take(loader, 2)) == expected[FAR:]
    assert len(scanned.tokenised) <= TWO_BLOCKS_A_LANE


@each_kind
@pytest.mark.parametrize("size", ["batch_size", "global_batch_size"])
@pytest.mark.parametrize("way", ["load_state", "skip_first_batches", "own prepare"])
def test_accelerate_goes_on_from_a_state(folder, tmp_path, kind, size, way):
    def start():
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(kind(folder), shuffle=True, seed=0, **{size: 16})
        is_own = way == "own prepare"
        return accelerator, prepare(accelerator, loader) if is_own else accelerator.prepare(loader)

    accelerator, loader = start()
    take(loader, 5)
    accelerator.save_state(tmp_path)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    if way == "skip_first_batches":
        loader = accelerator.skip_first_batches(loader, 5)
    assert ids_of(take(loader, 2)) == unbroken(kind(folder), 7)[5:]


def test_skipping_within_a_scripts_epoch_does_not_take_a_scan_back(folder):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(scanned.rows(folder), **OPTIONS))
    expected = unbroken(scanned.rows(folder), 7)
    assert ids_of(take(accelerator.skip_first_batches(loader, 3), 2)) == expected[3:5]
    assert ids_of(take(accelerator.skip_first_batches(loader, 1), 2)) == expected[5:]
    with pytest.raises(ConfigError, match="Call the method instead"):
        skip_first_batches(loader, 1)


def test_accelerate_accumulates_and_schedules_over_a_scan(folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    loader = DataLoader(scanned.rows(folder), **OPTIONS, micro_batches=2)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    for batch, step in islice(loader.steps(), 6):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            schedule.step()
        assert accelerator.sync_gradients == step.ends_update
        assert len(accelerator.gather_for_metrics(batch["input_ids"])) == 8
    assert schedule.scheduler.last_epoch == 3


# Lightning


def test_lightning_resumes_on_other_ranks(two, folder):
    expected = unbroken(scanned.rows(folder), FAR + 2)
    assert joined([rows for _, rows in rank] for rank in two["fits_scans"]) == expected
    checkpoint = two.folder / f"scanned/fitted/step={FAR}.ckpt"
    scanned.tokenised.clear()
    rest = fit_rows(scanned.rows(folder), resume=checkpoint, max_steps=FAR + 2)
    assert rest == [[update, expected[update]] for update in (FAR, FAR + 1)]
    assert len(scanned.tokenised) <= TWO_BLOCKS_A_LANE


@each_kind
@pytest.mark.parametrize(
    ("callback", "options"),
    [
        (True, {"max_steps": 4, "accumulate_grad_batches": 2}),
        (False, {"max_steps": 4}),
        (True, {"max_epochs": 2, "limit_train_batches": 2}),
        (True, {"max_epochs": 2, "limit_train_batches": 2, "every": {}}),
        (True, {"max_epochs": 4, "limit_train_batches": 1, "every": {}}),
        (True, {"max_steps": 4, "limit_train_batches": 2, "every": {}}),
    ],
    ids=str,
)
def test_lightning_goes_on_from_every_checkpoint(folder, tmp_path, kind, callback, options):
    options = {"callback": callback, "every": {"every_n_train_steps": 1}, **options}
    whole = fit_rows(kind(folder), save_to=tmp_path, **options)
    assert sorted(flat(rows for _, rows in whole)) == sorted(flat(unbroken(kind(folder), 4)))
    del options["every"]
    parts = len(whole) // 4
    for path in sorted(tmp_path.glob("*.ckpt"))[:-1]:
        rest = fit_rows(kind(folder), resume=path, **options)
        done = int(path.stem[5:]) * parts
        assert [rows for _, rows in rest] == [rows for _, rows in whole[done:]]


@each_kind
def test_lightning_may_not_begin_a_scan_again(folder, tmp_path, kind):
    options = {"max_epochs": 2, "limit_train_batches": 2, "callback": False}
    whole = fit_rows(kind(folder), save_to=tmp_path, every={}, **options)
    assert sorted(flat(rows for _, rows in whole)) == sorted(flat(unbroken(kind(folder), 4)))
    path = tmp_path / "step=02.ckpt"
    for more in ({"resume": path}, {"reload_dataloaders_every_n_epochs": 1, "callback": True}):
        with warnings.catch_warnings(action="ignore"), pytest.raises(StateError, match="is new"):
            fit_rows(kind(folder), **options | more)

    loader = DataLoader(kind(folder), **OPTIONS)
    saved = torch.load(path)["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    loader.load_state_dict(saved)
    module = Rows(1)
    module.train_dataloader = lambda: loader
    trainer = trainer_on(1, max_epochs=2, limit_train_batches=2, limit_val_batches=0)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, ckpt_path=path)
    assert module.trained == whole[2:]


def test_lightning_refuses_what_would_never_end(folder):
    rows = scanned.rows(folder)
    for options in ({"max_epochs": 1}, {"max_steps": 4, "limit_train_batches": 0.5}):
        with pytest.raises(ConfigError, match="integer for limit_train_batches"):
            fit_rows(rows, **options)
    with pytest.raises(ConfigError, match="would never come"):
        fit_rows(rows, max_steps=4, val_check_interval=0.5)
    for kind in (DataLoader, Loader):
        with pytest.raises(ConfigError, match="integer for limit_val_batches"):
            trainer_on(1).validate(Rows(1), kind(rows, **OPTIONS))
    with pytest.raises(ConfigError, match="integer for limit_predict_batches"):
        trainer_on(1).predict(Rows(1), DataLoader(rows, **OPTIONS))
    module = Rows(1)
    trainer_on(1, limit_val_batches=2).validate(module, DataLoader(rows, **OPTIONS), verbose=False)
    assert module.validated == unbroken(rows, 2)
    predicted = trainer_on(1, limit_predict_batches=2).predict(module, DataLoader(rows, **OPTIONS))
    assert ids_of(predicted) == module.validated


def test_lightning_validates_within_a_scan_and_takes_a_ramp(folder):
    ramp = {"global_batch_size": [(0, 8), (2, 16)]}
    module = Rows(1)
    module.train_dataloader = lambda: DataLoader(scanned.rows(folder), **OPTIONS | ramp)
    module.val_dataloader = lambda: DataLoader(Mix([scanned.rows(folder)], [1], 4), 4)
    options = {"max_epochs": None, "val_check_interval": 2, "enable_progress_bar": True}
    trainer = trainer_on(1, max_steps=4, num_sanity_val_steps=0, **options)
    trainer.fit(module)
    assert trainer.estimated_stepping_batches == 4
    assert [rows for _, rows in module.trained] == unbroken(scanned.rows(folder), 4, **ramp)
    assert len(module.validated) == 2


@each_kind
def test_fabric_goes_on_from_pass_to_pass_and_from_a_checkpoint(folder, tmp_path, kind):
    fabric = lightning.Fabric(accelerator="cpu")
    loaders = [DataLoader(kind(folder), **OPTIONS) for _ in range(2)]
    first, second = fabric.setup_dataloaders(*loaders)
    found = take(first, 2) + take(first, 2)
    fabric.save(tmp_path / "saved", {"loader": loaders[0]})
    fabric.load(tmp_path / "saved", {"loader": loaders[1]})
    found += take(second, 2) + take(second, 2) + take(second, 2)
    assert sorted(flat(ids_of(found))) == sorted(flat(unbroken(kind(folder), 10)))
