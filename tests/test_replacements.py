"""`on_error="replace"`."""

import os

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import evenfeed
from evenfeed import Buckets, ConfigError, FileError, Loader, Mix, SampleError, TokenBudget
from evenfeed.plan.replacements import Replacements
from tests.files.writing import write_parquet, write_tar
from tests.sources.kinds import KINDS, LEFT_OUT
from tests.sources.outside import Rotated
from tests.sources.stored import SCANS
from tests.support import Calls, Many, flat, on_ranks, run_script, take, updates, with_masks
from tests.test_promises import PAIRS, Case, cases

REPLACE = {"on_error": "replace"}
COMMON = ("plain", "Parquet", "Partitioned", "Weighted", "Weighted(Partitioned)", "Mix")


def failing(bad):
    def sample(id, context=None):
        if id in bad:
            raise OSError(f"file {id} is damaged")
        return id

    return sample


def swaps(loaders):
    """The (planned, given) ids that differ. No step may have filler or a twin."""
    found = []
    for update, given_ids in enumerate(updates(loaders)):
        planned = loaders[0].ids_at(update).tolist()
        assert len(set(given_ids)) == len(given_ids)
        pairs = [pair for pair in zip(planned, given_ids, strict=True) if pair[0] != pair[1]]
        assert not {new for _, new in pairs} & set(planned)
        found += pairs
    return found


@pytest.mark.parametrize(
    ("source", "batching"),
    [pair for pair in PAIRS if pair[1] == "fixed" or pair[0] in COMMON],
)
@settings(max_examples=2)
@given(data=st.data())
def test_a_replacement_is_new_to_its_step_and_the_same_on_any_ranks(source, batching, data):
    case = data.draw(cases(source, batching, longest=70))
    bad = set(range(3, 1000, 7))
    options = {"sample": failing(bad), "max_skipped": 1.0, **REPLACE}
    planned = updates(case.build())
    try:
        # A rank that can read only bad samples has nothing to hand out, under "skip" too.
        updates(case.build(**options | {"on_error": "skip"}))
    except SampleError:
        reject()
    steps = updates(case.build(**options))
    for before, after in zip(planned, steps, strict=True):
        new = [id for id in after if id not in before]
        assert [id for id in after if id in before] == [id for id in before if id not in bad]
        assert len(set(new)) == len(new) <= sum(id in bad for id in before)
        assert not set(new) & {LEFT_OUT, *bad}
    assert steps == updates(case.build((1, 1), **options))


# The shares of that kind are no larger than a step.
@pytest.mark.parametrize("source", [name for name in KINDS if name != "Presplit(Weighted)"])
def test_every_source_fills_all_rows(source):
    options = {"global_batch_size": 6, "shuffle": True, "last_batch": "short"}
    case = Case(KINDS[source], 143, (2, 1), options)
    planned = updates(case.build(), 6)
    bad = set(flat(planned)[::9])
    loaders = case.build(sample=failing(bad), **REPLACE)
    steps = updates(loaders, 6)
    assert list(map(len, steps)) == list(map(len, planned))
    assert not bad & set(flat(steps))
    assert set(flat(loader.stats().skipped for loader in loaders)) == bad


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Eight blocks of 50 samples."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(8):
        ids = range(50 * shard, 50 * shard + 50)
        write_tar(folder / f"{shard}.tar", [(f"{id}.id", b"%d" % id) for id in ids])
    return lambda **options: evenfeed.Tar(folder, cache_dir=folder / ".cache", **options)


def reading(bad):
    return lambda sample, context: failing(bad)(int(sample["id"]))


@pytest.mark.parametrize(("shuffle", "lanes"), [(True, "auto"), (True, None), (False, "auto")])
def test_it_is_from_the_same_block_although_replacements_fail_too(shards, shuffle, lanes):
    bad = set(range(0, 400, 5))
    options = {"global_batch_size": 8, "shuffle": shuffle, "micro_batches": 2, **REPLACE}
    found = swaps(on_ranks(shards(lanes=lanes), 2, transform=reading(bad), **options))
    assert {old for old, _ in found} == bad
    assert sum(old // 50 != new // 50 for old, new in found) <= (0 if shuffle else 1)


def test_a_subset_keeps_to_its_own_samples_of_the_block(shards):
    from torch.utils.data import Subset

    chosen = np.random.default_rng(0).permutation(400)[:300].tolist()
    bad = set(chosen[::10])
    loader = Loader(Subset(shards(), chosen), 4, shuffle=True, transform=reading(bad), **REPLACE)
    for batch, step in loader.steps():
        assert batch.tolist() == [chosen[id] for id in step.ids]
        assert (batch // 50).tolist() == [chosen[id] // 50 for id in loader.ids_at(step.update)]
    assert len(loader.stats().skipped) == len(bad)


def test_a_share_of_files_or_of_draws_keeps_to_itself(shards):
    def share(rank, wrap):
        own = evenfeed.Ranges(shards(), [200 * rank], [200 * rank + 200])
        return evenfeed.Presplit(wrap(own), [200, 200])

    options = {"world_size": 2, "shuffle": True, "transform": reading(range(0, 400, 9)), **REPLACE}
    for rank in range(2):
        loader = Loader(share(rank, lambda own: own), 4, rank=rank, **options)
        sound = Loader(
            share(rank, lambda own: own), 4, rank=rank, **options | {"transform": reading(())}
        )
        assert [id // 50 for id in flat(updates([loader]))] == [
            id // 50 for id in flat(updates([sound]))
        ]
        draws = share(rank, lambda own: evenfeed.Weighted(own, np.arange(200) % 2, 200))
        ids = flat(updates([Loader(draws, 4, rank=rank, **options)]))
        assert [(id // 200, id % 2) for id in ids] == [(rank, 1)] * 200


def test_a_damaged_group_is_replaced_from_what_its_rank_has_open():
    def loaders(world_size):
        def open_groups(groups):
            ids = [id for group in groups for id in range(10 * group, 10 * group + 10)]
            return Calls(len(ids), lambda index: failing(range(30, 40))(ids[index]))

        options = {"global_batch_size": 4, "shuffle": True, "world_size": world_size, **REPLACE}
        return [
            Loader(evenfeed.Partitioned(open_groups, [10] * 40), rank=rank, **options)
            for rank in range(world_size)
        ]

    found = swaps(loaders(4))
    assert sorted(old for old, _ in found) == list(range(30, 40))
    assert found == swaps(loaders(1))


def test_a_damaged_block_is_replaced_from_others(tmp_path):
    for number in range(6):
        rows = [{"id": id} for id in range(60 * number, 60 * number + 60)]
        write_parquet(tmp_path / f"{number}.parquet", rows)
    damaged = tmp_path / "2.parquet"
    damaged.write_bytes(b"PAR1" + b"\xff" * 60 + damaged.read_bytes()[64:])
    files = evenfeed.Parquet(tmp_path, cache_dir=tmp_path / ".cache")
    options = {"global_batch_size": 6, "shuffle": True, "transform": lambda row, _: row["id"]}
    found = swaps(on_ranks(files, 2, **options, **REPLACE))
    assert sorted(old for old, _ in found) == list(range(120, 180))


def test_a_block_that_the_step_uses_up_is_replaced_from_others(shards):
    loader = Loader(shards(), 50, transform=reading({7, 8}), **REPLACE)
    assert [(old, new >= 50) for old, new in swaps([loader])] == [(7, True), (8, True)]


def test_a_row_is_filler_and_says_so_if_no_sample_is_left():
    loader = Loader(Calls(4, failing({1})), 4, **REPLACE)
    [(batch, step)] = with_masks(loader)
    assert (batch.tolist(), step.mask.tolist()) == ([0, 2, 3, 0], [True, True, True, False])
    assert "its row is filler" in loader.stats().skipped[1]


def test_a_mixture_keeps_its_shares_and_a_short_epoch_of_draws_is_enough():
    drawn = evenfeed.Weighted(range(100, 200), np.arange(100) % 2, 1000)
    mix = Mix({"plain": range(100), "drawn": drawn}, [3, 1], 16)
    bad = set(range(0, 200, 3))
    loader = Loader(mix, 16, shuffle=True, transform=failing(bad), **REPLACE)
    for batch, step in loader.steps(epochs=5):
        assert step.mask.all()
        assert batch.tolist() == step.ids.tolist()
        assert mix.source_of(batch) == mix.source_of(loader.ids_at(step.update))
        assert (batch[batch >= 100] % 2).all()


@pytest.mark.parametrize("kind", ["TokenBudget", "Buckets"])
def test_it_is_of_the_steps_bucket_and_still_of_its_block(shards, kind):
    lengths = np.array([8, 16, 32])[np.arange(400) % 3]
    batching = (
        TokenBudget(lengths, 64, rows_multiple_of=2)
        if kind == "TokenBudget"
        else Buckets(lengths, 4)
    )
    bad = set(range(0, 400, 20))
    options = {"batching": batching, "shuffle": True, "transform": reading(bad), **REPLACE}
    found = swaps([Loader(shards(), **options)])
    assert len(found) == len(bad)
    assert all(lengths[old] == lengths[new] and old // 50 == new // 50 for old, new in found)


def test_the_seed_chooses_and_a_resume_goes_on_alike():
    def loader(seed):
        return Loader(Calls(200, failing(range(0, 200, 6))), 8, seed=seed, **REPLACE)

    first = loader(0)
    whole = updates([loader(0)])
    take(first, 9)
    resumed = loader(0)
    resumed.load_state_dict(first.state_dict())
    assert updates([resumed]) == whole[9:]
    assert updates([loader(1)]) != whole


def test_a_replacement_is_augmented_otherwise_than_in_its_own_turn():
    data = Calls(60, lambda id: failing({5})(id) + np.random.rand() / 2)
    values = flat(updates([Loader(data, 4, **REPLACE)]))
    assert (len(set(values)), len(set(map(int, values)))) == (60, 59)


@pytest.mark.parametrize("kind", [Calls, Many])
def test_a_sample_that_spoils_its_batch_is_replaced_in_its_row(kind):
    data = kind(80, lambda id: np.full(3 if id == 2 else 2, id))
    batch, step = next(iter(Loader(data, 8, **REPLACE).steps()))
    assert step.mask.all()
    assert batch[:, 0].tolist() == step.ids.tolist()
    assert np.flatnonzero(step.ids != np.arange(8)).tolist() == [2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Worker")
def test_workers_choose_alike_and_replace_a_sample_that_kills_them():
    options = {"batch_size": 8, "shuffle": True, **REPLACE}
    expected = updates([Loader(Calls(64, failing({5, 9, 30})), **options)])
    raising = Calls(64, failing({5, 9, 30}))
    with Loader(raising, num_workers=2, worker_type="thread", **options) as loader:
        assert updates([loader]) == expected
    fatal = Calls(64, lambda id: os._exit(7) if id == 5 else failing({9, 30})(id))
    with Loader(fatal, num_workers=2, **options) as loader:
        assert updates([loader]) == expected


def test_max_skipped_counts_the_samples_whose_turn_it_was():
    def run(bad, **limit):
        return updates([Loader(Calls(400, failing(bad)), 8, shuffle=True, **REPLACE, **limit)])

    assert len(run(range(0, 400, 3), max_skipped=134)) == 50
    with pytest.raises(SampleError, match="134 sample"):
        run(range(0, 400, 3), max_skipped=133)
    with pytest.raises(SampleError, match="samples have failed, more than max_skipped"):
        run(range(280))


def test_a_fault_of_the_store_is_never_replaced():
    def read(id):
        if id == 3:
            raise FileError("The store is out of reach.")
        return id

    with pytest.raises(FileError, match="out of reach"):
        list(Loader(Calls(40, read), 4, **REPLACE))


def test_nothing_is_dealt_while_no_sample_fails(monkeypatch):
    monkeypatch.delattr(Replacements, "in_step")
    assert len(list(Loader(Calls(40, int), 4, shuffle=True, **REPLACE))) == 10


def test_what_cannot_know_a_spare_sample_is_refused():
    from evenfeed.torch import DataLoader

    class Split(Rotated):
        splits_ranks = True

    refused = {
        "a Stream": lambda: Loader(evenfeed.Stream(range(9)), 2, **REPLACE),
        "a Scan": lambda: Loader(SCANS["Scan"](20, 2), 2, **REPLACE),
        "this sampler": lambda: DataLoader(range(9), 2, sampler=[3, 1, 2], **REPLACE),
        "this Split": lambda: Loader(Split(range(9)), 2, **REPLACE),
    }
    for name, build in refused.items():
        with pytest.raises(ConfigError, match=f'"replace".*{name}.*on_error="skip"'):
            next(iter(build()))


def test_pytorchs_own_samplers_keep_to_their_samples():
    from torch.utils.data import DistributedSampler, SubsetRandomSampler

    from evenfeed.torch import DataLoader

    data = Calls(200, failing(range(0, 200, 7)))
    odd = DataLoader(data, 4, sampler=SubsetRandomSampler(range(1, 200, 2)), **REPLACE)
    assert [id % 2 for id in flat(updates([odd]))] == [1] * 100
    shares = [DistributedSampler(data, 2, rank) for rank in range(2)]
    steps = updates([DataLoader(data, 4, sampler=share, **REPLACE) for share in shares])
    assert [len(set(step)) for step in steps] == [8] * 25


@pytest.mark.slow
def test_jax_gives_the_same_rows(tmp_path):
    pytest.importorskip("jax")
    program = """
        import evenfeed, evenfeed.jax

        def rows(kind):
            transform = lambda id, context: id + 0 // (id % 9)
            loader = kind(range(64), global_batch_size=8, transform=transform, on_error="replace")
            return [(batch.tolist(), step.ids.tolist()) for batch, step in loader.steps()]

        assert rows(evenfeed.jax.DataLoader) == rows(evenfeed.Loader)
        print(all(id % 9 for _, ids in rows(evenfeed.Loader) for id in ids))
    """
    assert run_script(tmp_path, program).strip() == "True"
