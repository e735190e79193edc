import random

import numpy as np
import pytest
import torch

from evenfeed import EvenfeedWarning, Loader, Ranges, SampleError, StateError
from evenfeed.fetch.generators import checked, global_generators
from evenfeed.torch import DataLoader
from tests import support
from tests.fetch.test_collate import Many
from tests.support import (
    Calls,
    Logged,
    draws,
    flat,
    lists,
    on_ranks,
    run_script,
    take,
    through_json,
    updates,
)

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


def test_a_dataset_is_read_once_whether_or_not_it_draws():
    dataset = Logged(200)
    list(Loader(dataset, 4))
    assert dataset.reads == list(range(200))
    dataset.reads.clear()
    options = {"transform": lambda id, _: draws(id), "batch_transform": lambda b, _: draws(0)}
    list(Loader(dataset, 4, **options))
    assert dataset.reads == list(range(200))


@pytest.mark.parametrize("kind", [Calls, support.Many])
def test_a_first_draw_that_comes_late_is_repeatable_too(kind):
    dataset = kind(400, lambda id: random.random() if id > 300 else 0.0)
    late = Loader(dataset, 8)
    late.seek(40)
    assert lists(Loader(dataset, 8))[40:] == lists(late)


class EditsInPlace:
    def __init__(self):
        self.pixels = np.full((64, 2), 200.0)

    def __len__(self):
        return 64

    def __getitem__(self, id):
        self.pixels[id] /= 100
        return self.pixels[id] * np.random.choice([-1, 1])


def test_a_dataset_that_edits_its_samples_in_place_does_so_once():
    loader = DataLoader(EditsInPlace(), 8, shuffle=True, num_workers=2)
    assert {abs(x) for _ in range(3) for x in flat(flat(lists(loader)))} == {2}


MODULE_RNG = np.random.default_rng()


class OwnsGenerators:
    of_class = np.random.RandomState()

    def __init__(self):
        closed_over = random.Random()
        self.steps = [{"jitter": lambda: closed_over.random()}]
        self.generator = torch.Generator()

    def __len__(self):
        return 48

    def __getitem__(self, id):
        own = torch.rand((), generator=self.generator).item()
        return np.array([self.of_class.rand(), self.steps[0]["jitter"](), own, MODULE_RNG.random()])


def monai_transform():
    from monai import transforms

    flips = [transforms.RandFlip(0.5, 0), transforms.RandGaussianNoise(1.0)]
    return lambda id, compose=transforms.Compose(flips): compose(torch.ones(1, 4)).numpy().ravel()  # noqa: B008


def albumentations_transform():
    import albumentations

    compose = albumentations.Compose([albumentations.RandomCrop(2, 2), albumentations.D4()])
    image = np.arange(10**6, dtype=np.float32).reshape(1000, 1000)
    return lambda id: compose(image=image)["image"].ravel()


@pytest.mark.parametrize(
    "build",
    [
        OwnsGenerators,
        lambda: torch.utils.data.Subset(OwnsGenerators(), range(48)),
        lambda: Calls(48, albumentations_transform()),
        pytest.param(lambda: Calls(48, monai_transform()), marks=pytest.mark.slow),
    ],
    ids=["plain", "subset", "albumentations", "monai"],
)
def test_generators_that_a_dataset_owns_are_seeded_for_each_sample(build):
    def run(size, **options):
        loader = Loader(build(), size, persistent_workers=False, **options)
        return [tuple(row) for _ in range(3) for row in flat(lists(loader))]

    rows = run(4, num_workers=2)
    assert len(set(rows)) == 3 * 48
    assert run(6) == rows
    assert not set(run(6, augmentation_seed=1)) & set(rows)


def test_generators_that_begin_alike_keep_an_image_and_its_mask_aligned():
    import albumentations

    for_image, for_mask = (
        albumentations.Compose([albumentations.RandomCrop(2, 2)], seed=7) for _ in range(2)
    )
    pixels = np.arange(100, dtype=np.uint8).reshape(10, 10)

    def read(_):
        return for_image(image=pixels)["image"][0, 0], for_mask(image=pixels)["image"][0, 0]

    for workers in (0, 2):
        with Loader(Calls(16, read), 16, num_workers=workers) as loader:
            for images, masks in take(loader.forever(), 2):
                assert images.tolist() == masks.tolist()
                assert len(set(images.tolist())) > 8


def test_a_generator_that_the_dataset_owns_is_left_as_it_was():
    dataset = OwnsGenerators()
    before = dataset.generator.get_state()
    list(Loader(dataset, 4))
    assert dataset.generator.get_state().equal(before)


def test_the_augmentation_seed_changes_the_draws_and_not_the_order():
    def build(**seeds):
        return Loader(Calls(8, draws), 4, shuffle=True, seed=3, **seeds)

    default, other = (np.concatenate(list(build(augmentation_seed=s))) for s in (None, 4))
    assert lists(build(augmentation_seed=3)) == lists(build())
    assert (default[:, 0] == other[:, 0]).all()
    assert (default[:, 1:] != other[:, 1:]).all()

    resumed, state = build(), through_json(build(augmentation_seed=4).state_dict())
    resumed.load_state_dict(state)
    assert np.array_equal(np.concatenate(list(resumed)), other)
    assert state.keys() == build().state_dict().keys()
    with pytest.raises(StateError, match="augmentation_seed was 4 and is now 5"):
        build(augmentation_seed=5).load_state_dict(state)


def test_a_draw_that_depends_on_another_is_seeded_too():
    dataset = Calls(40, lambda id: np.random.rand() if random.random() < 0.2 else 0.0)
    assert flat(lists(Loader(dataset, 1))) == flat(lists(Loader(dataset, 8)))


def test_a_getitems_that_draws_gets_its_whole_batch_and_resumes():
    def build(**options):
        dataset = Many(lambda ids: [np.array([len(ids), np.random.rand()]) for _ in ids])
        return Loader(dataset, 2, **options)

    loader, resumed = build(), build(num_workers=1)
    batches = iter(loader)
    first = next(batches)
    resumed.load_state_dict(loader.state_dict())
    [second] = list(batches)
    assert lists(resumed) == [second.tolist()]
    assert {*first[:, 0], *second[:, 0]} == {2}
    assert len({*first[:, 1], *second[:, 1]}) == 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: torch.utils.data.Subset(data, range(8)),
        lambda data: Ranges(data, [0], [8]),
        lambda data: torch.utils.data.Subset(Ranges(data, [0], [8]), range(8)),
    ],
)
def test_a_wrappers_getitems_leaves_the_draws_with_their_samples(wrap):
    dataset = wrap(Calls(8, draws))
    assert flat(lists(Loader(dataset, 4))) == flat(lists(Loader(dataset, 1)))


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
