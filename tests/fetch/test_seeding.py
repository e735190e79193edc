import random

import numpy as np
import pytest
import torch

from evenfeed import EvenfeedWarning, Loader, SampleError
from evenfeed.fetch.seeding import checked, global_generators
from tests.fetch.test_collate import Many
from tests.support import Calls, Logged, draws, flat, lists, on_ranks, run_script, updates

DRAWS = {
    "random": random.random,
    "gauss": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.rand(),
    "numpy normal": lambda: np.random.randn(),
    "torch": lambda: torch.rand(()).item(),
    "torch normal": lambda: torch.randn((), dtype=torch.float64).item(),
}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    # Each generator now holds a cached normal.
    random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_fingerprint_changes_with_every_draw_and_only_then(draw):
    def fingerprints():
        return [generator.fingerprint() for generator in global_generators()]

    seed_all(0)
    for _ in range(700):
        before = fingerprints()
        assert fingerprints() == before
        draw()
        assert fingerprints() != before


def test_a_fingerprint_that_misses_draws_is_replaced_by_the_official_state():
    fast = global_generators()[0]
    state = random.getstate()
    assert checked(fast, random.gauss) is fast
    slow = checked(fast._replace(fingerprint=lambda: 0), random.gauss)
    assert random.getstate() == state
    before = slow.fingerprint()
    assert slow.fingerprint() == before
    random.random()
    assert slow.fingerprint() != before


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_rare_draw_is_repeatable_and_leaves_the_caller_alone(draw):
    dataset = Calls(12, lambda id: draw() if id == 7 else 0.0)
    seed_all(1)
    expected = [d() for d in DRAWS.values()]
    seed_all(1)
    first = flat(lists(Loader(dataset, 3)))
    assert [d() for d in DRAWS.values()] == expected
    seed_all(2)
    assert flat(lists(Loader(dataset, 4, num_workers=1))) == first
    assert flat(lists(Loader(dataset, 4, seed=1))) != first


def test_the_callers_draws_between_batches_are_undisturbed():
    seed_all(3)
    expected = [[d() for d in DRAWS.values()] for _ in range(4)]
    seed_all(3)
    assert [[d() for d in DRAWS.values()] for _ in Loader(Calls(8, draws), 2)] == expected


def test_the_generators_are_put_back_after_an_error():
    seed_all(4)
    expected = np.random.randn()
    seed_all(4)
    with pytest.raises(SampleError):
        Loader(Calls(2, lambda id: np.random.randn() / "x"), 2).peek()
    assert np.random.randn() == expected


def test_a_dataset_that_never_draws_is_read_once_and_one_that_does_at_most_twice():
    dataset = Logged(12)
    list(Loader(dataset, 4))
    assert dataset.reads == list(range(12))
    dataset.reads.clear()
    list(
        Loader(dataset, 4, transform=lambda id, _: draws(id), batch_transform=lambda b, _: draws(0))
    )
    assert dataset.reads == [0, 1, 2, 3, *range(12)]


def test_a_draw_that_depends_on_another_is_seeded_too():
    dataset = Calls(40, lambda id: np.random.rand() if random.random() < 0.2 else 0.0)
    assert flat(lists(Loader(dataset, 1))) == flat(lists(Loader(dataset, 8)))


def test_getitems_and_transforms_get_their_own_numbers_per_sample():
    def run(world_size):
        dataset = Many(lambda ids: [np.random.rand() for _ in ids])
        options = {
            "global_batch_size": 4,
            "transform": lambda x, _: np.array([x, np.random.rand()]),
        }
        return updates(on_ranks(dataset, world_size, **options))

    assert run(1) == run(2)
    assert len(np.unique(run(1))) == 8


def test_a_collate_fn_that_draws_is_repeatable():
    def run(num_workers):
        loader = Loader(range(8), 2, collate_fn=lambda _: draws(0), num_workers=num_workers)
        return [batch[2] for batch, _ in loader.steps(epochs=2)]

    assert run(0) == run(2)
    assert len(set(run(0))) == 8


def test_a_dataset_that_rearranges_itself_in_set_epoch_does_so_alike_everywhere():
    class Pairs(Logged):
        def set_epoch(self, epoch):
            self.partners = np.random.permutation(self.length)

        def __getitem__(self, id):
            return self.partners[id]

    seen = flat(updates(on_ranks(Pairs(40), 2, batch_size=2, num_workers=2), epochs=2))
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40))
    assert seen[:40] != seen[40:]


def test_threads_repeat_the_contexts_generator():
    def run(**options):
        return lists(Loader(range(16), 2, transform=lambda _, c: c.rng.random(), **options))

    assert run(num_workers=3, worker_type="thread") == run()


def test_threads_that_use_a_global_generator_warn_but_the_models_draws_do_not():
    with pytest.warns(EvenfeedWarning, match="numpy.random.*context.rng") as caught:
        list(Loader(Calls(64, lambda _: np.random.rand()), 2, num_workers=2, worker_type="thread"))
    assert len(caught) == 1
    for _ in Loader(range(64), 2, num_workers=2, worker_type="thread"):
        draws(0)


def test_torch_is_seeded_even_if_the_dataset_imports_it(tmp_path):
    source = """
        import evenfeed

        class Lazy:
            def __len__(self):
                return 4

            def __getitem__(self, id):
                import torch
                return torch.rand(()).item()

        for size in (4, 2):
            print([x for batch in evenfeed.Loader(Lazy(), size) for x in batch.tolist()])
    """
    first, second = run_script(tmp_path, source).splitlines()
    assert first == second
