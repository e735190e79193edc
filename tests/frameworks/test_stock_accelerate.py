"""`accelerator.prepare` means the same for evenfeed's loader as for PyTorch's."""

import pickle
import warnings

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

import evenfeed.accelerate
from evenfeed import ConfigError, EvenfeedWarning, Mix, StateError, Stream
from evenfeed.torch import DataLoader
from tests.frameworks import stock_scenarios as scenarios
from tests.support import flat, lists, take


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def runs(request, two, tmp_path):
    if request.param == 2:
        return two["trains_without_a_trainer"]
    return [scenarios.trains_without_a_trainer(tmp_path)]


def test_a_script_without_a_trainer_has_stocks_rates_and_resumes_exactly(runs):
    for run in runs:
        assert [entry[:3] for entry in run["ours"]] == [entry[:3] for entry in run["theirs"]]
        ends_of_updates = [place for place, entry in enumerate(run["ours"], 1) if entry[2]]
        for update, log in run["resumed"]:
            assert log == run["ours"][ends_of_updates[update - 1] :], update
    for epoch in range(scenarios.EPOCHS):
        batches = [entry[3] for run in runs for entry in run["ours"] if entry[0] == epoch]
        assert sorted(flat(batches)) == list(range(28))


@pytest.mark.parametrize("name", scenarios.PROGRAMS)
def test_lengths_rows_and_gathered_results_are_stocks(two, name):
    for results in two["prepares_as_stock"]:
        theirs, ours = results[name]
        assert ours == theirs


def test_any_loader_is_split_once(two):
    for results in two["splits_anything_once"]:
        for name, ids in results.items():
            assert sorted(ids) == list(range(23)), name


def test_the_function_that_skips_is_exact_or_names_the_method(two):
    for result in two["skips_with_the_function"]:
        # Before 1.16, the function's loader keeps the repeated row, whatever it is built from.
        rows = 7 if scenarios.ACCELERATE >= (1, 16) else 8
        assert len(result["gathered"]) == len(result["by PyTorch's"]) == rows
        assert result["gathered"][:7] == list(range(4, 11))
        assert "accelerator.skip_first_batches" in result["error"]
        assert result["by method"] == list(range(16, 23))


def test_a_state_saved_late_in_such_a_pass_is_of_its_epoch(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(8), 2, shuffle=True, num_workers=1))
    rest = []
    for batch in skip_first_batches(loader, 1):
        rest.append(batch.tolist())
        if len(rest) == 2:
            accelerator.save_state(tmp_path)
    assert lists(loader)[1:] != rest
    accelerator.load_state(tmp_path)
    assert lists(skip_first_batches(loader, 3)) == rest[2:]


def test_evenfeeds_own_prepare_honours_split_batches(two):
    first, second = two["own_prepare_splits_batches"]
    assert (first, second) == ([[0, 1, 2, 3], [8, 9, 10, 11]], [[4, 5, 6, 7], [12, 13, 14, 15]])


def test_ranks_that_are_seeded_differently_augment_with_one_seed(two):
    first, second = two["shares_the_first_ranks_seeds"]
    assert first == second


def test_use_stateful_dataloader_resumes_without_skipping(two):
    for rest, resumed in two["resumes_as_a_stateful_loader"]:
        assert len(rest) == 4
        assert resumed == rest


def test_ranks_that_save_to_folders_of_their_own_go_on_at_one_batch(two):
    assert two["saves_to_a_folder_for_each_rank"] == [5, 5]


def test_a_rank_without_its_saved_position_is_an_error(two):
    first, second = two["loses_one_ranks_position"]
    assert first is None
    assert "this rank has no saved position" in second


def test_a_batch_sampler_given_as_the_sampler_fills_its_last_batch_and_gathers_exactly(two):
    for results in two["samples_lists_of_keys"]:
        for length, result in results.items():
            assert set(result["sizes"]) == {4}
            assert result["all"] == list(range(int(length)))


def test_a_checkpoint_without_a_position_loads_unless_the_program_relies_on_one(tmp_path):
    Accelerator(cpu=True).save_state(tmp_path)
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(4), 2))
    accelerator.load_state(tmp_path)
    assert lists(accelerator.skip_first_batches(loader, 1)) == [[2, 3]]

    options = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, dataloader_config=options)
    loader = accelerator.prepare(DataLoader(range(4), 2))
    with pytest.raises(StateError, match="checkpoint=False"):
        accelerator.load_state(tmp_path)
    evenfeed.accelerate.prepare(accelerator, loader, checkpoint=False)
    accelerator.load_state(tmp_path)
    assert lists(accelerator.skip_first_batches(loader, 1)) == [[2, 3]]


def test_a_position_that_does_not_fit_is_refused_unless_the_program_does_without(tmp_path):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    batches = iter(first.prepare(DataLoader(range(8), 2)))
    take(batches, 2)
    first.save_state(tmp_path / "within")
    list(batches)
    first.save_state(tmp_path / "between")

    loader = second.prepare(DataLoader(range(4), batch_sampler=[[0, 1], [2, 3]]))
    for folder in ("within", "between"):
        with pytest.raises(StateError, match="after load_state"):
            second.load_state(tmp_path / folder)
    evenfeed.accelerate.prepare(second, loader, checkpoint=False)
    second.load_state(tmp_path / "between")
    assert lists(loader) == [[0, 1], [2, 3]]


def test_between_epochs_a_plain_loader_goes_on_with_another_length_and_batch_size(tmp_path):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    list(first.prepare(DataLoader(range(8), 2, shuffle=True)))
    first.save_state(tmp_path)
    loader = second.prepare(DataLoader(range(12), 3, shuffle=True))
    second.load_state(tmp_path)
    assert loader.epoch == 1
    assert sorted(flat(lists(loader))) == list(range(12))


def test_a_position_that_could_not_be_saved_is_an_error_at_the_resume(tmp_path):
    class Unsavable(list):
        def state_dict(self):
            return {"function": lambda: None}

        def load_state_dict(self, state):
            pass

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Unsavable(range(4)), 2))
    with pytest.warns(EvenfeedWarning, match="leaves out a loader's position"):
        accelerator.save_state(tmp_path)
    with pytest.raises(StateError, match="holds no position"):
        accelerator.load_state(tmp_path)


def test_the_function_that_skips_refuses_to_lose_a_transform():
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(4), 2, transform=lambda x, _: -x))
    with pytest.raises(ConfigError, match=r"accelerator\.skip_first_batches"):
        skip_first_batches(loader, 1)
    assert lists(accelerator.skip_first_batches(loader, 1)) == [[-2, -3]]


class Counts(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize(
    "dataset", [Stream(range(8)), Counts(), Mix([range(4), range(4, 8)], [1, 1], num_samples=8)]
)
def test_the_function_that_skips_refuses_data_that_only_evenfeed_reads_so(dataset):
    accelerator = Accelerator(cpu=True)
    options = {"global_batch_size": 2, "shuffle": True, "seed": 0}
    whole = lists(DataLoader(dataset, **options))
    loader = accelerator.prepare(DataLoader(dataset, **options))
    with pytest.raises(ConfigError, match=r"accelerator\.skip_first_batches"):
        skip_first_batches(loader, 1)
    assert lists(accelerator.skip_first_batches(loader, 1)) == whole[1:]


def test_the_function_that_skips_takes_an_iterable_that_is_read_as_pytorch_reads_it():
    loader = Accelerator(cpu=True).prepare(DataLoader(Counts(), 2))
    assert lists(skip_first_batches(loader, 2)) == [[4, 5], [6, 7]]


def test_without_skipping_a_loaded_epoch_starts_again(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(8), 2, shuffle=True))
    whole = []
    for batch in loader:
        whole.append(batch.tolist())
        if len(whole) == 2:
            accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert lists(loader) == whole


@pytest.mark.parametrize("skip", [skip_first_batches, None], ids=["function", "method"])
@pytest.mark.parametrize(("taken", "skipped"), [(1, 1), (1, 2), (2, 2), (3, 1)])
def test_batches_are_skipped_after_a_look_or_a_break(skip, taken, skipped):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(8), 2, shuffle=True, seed=0))
    unbroken = DataLoader(range(8), 2, shuffle=True, seed=0)
    take(iter(loader), taken)
    skip = skip or accelerator.skip_first_batches
    assert lists(skip(loader, skipped)) == lists(unbroken)[skipped:]
    assert lists(loader) == lists(unbroken)


@pytest.mark.parametrize("skip", [skip_first_batches, None], ids=["function", "method"])
@pytest.mark.parametrize("done", [2, 3, 4])
def test_looks_and_set_epoch_do_not_disturb_a_resume(tmp_path, skip, done):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    unbroken = first.prepare(DataLoader(range(8), 2, shuffle=True, seed=0))
    batches = iter(unbroken)
    take(batches, done)
    first.save_state(tmp_path)

    loader = second.prepare(DataLoader(range(8), 2, shuffle=True, seed=0))
    second.load_state(tmp_path)
    rest = (skip or second.skip_first_batches)(loader, done)
    next(iter(loader if skip or done == 4 else rest))
    assert lists(rest) == lists(batches)
    with warnings.catch_warnings(action="error"):
        loader.set_epoch(1)
    assert lists(loader) == lists(unbroken)


def test_the_function_that_skips_uses_the_restored_position_up(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(8), 2))
    take(iter(loader), 2)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert lists(skip_first_batches(loader, 2)) == [[4, 5], [6, 7]]
    with warnings.catch_warnings(action="error"):
        loader.set_epoch(1)


def test_a_seek_after_load_state_is_kept(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(8), 2))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    loader.seek(2)
    assert lists(loader) == [[4, 5], [6, 7]]


def test_skipped_batches_are_not_read():
    accelerator, reads = Accelerator(cpu=True), []
    loader = accelerator.prepare(DataLoader(range(8), 2, collate_fn=lambda ids: reads.extend(ids)))
    assert len(list(accelerator.skip_first_batches(loader, 3))) == 1
    assert reads == [6, 7]


def test_the_last_batch_of_an_epoch_syncs():
    accelerator, syncs = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(3)))
    for _ in loader:
        with accelerator.accumulate(model):
            syncs.append(accelerator.sync_gradients)
    assert syncs == [False, True, True]


@pytest.mark.parametrize("prepare", [Accelerator.prepare, evenfeed.accelerate.prepare])
def test_the_accelerator_can_still_be_pickled(prepare):
    accelerator = Accelerator(cpu=True)
    prepare(accelerator, DataLoader(range(4), 2))
    assert isinstance(pickle.loads(pickle.dumps(accelerator)), Accelerator)
