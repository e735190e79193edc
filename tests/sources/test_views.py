import itertools
import threading
import tracemalloc
from collections import Counter

import datasets
import numpy as np
import pytest
from scipy import stats
from torch.utils.data import WeightedRandomSampler

from evenfeed import ConfigError, Loader, Ranges, SharedList, StateError, Weighted
from evenfeed.torch import DataLoader
from tests.support import Calls, flat, lists, on_ranks, updates


class TestRanges:
    @pytest.mark.parametrize(
        "dataset",
        [
            Calls(20, lambda i: {"x": i}),
            {"x": np.arange(20)},
            datasets.Dataset.from_dict({"x": range(20)}),
        ],
    )
    def test_selects_the_ranges_end_to_end(self, dataset):
        view = Ranges(dataset, [10, 3, 0, 18], np.array([13, 3, 2, 20]))
        expected = [10, 11, 12, 0, 1, 18, 19]
        assert [sample["x"] for sample in view] == expected
        assert view[-1]["x"] == view.__getitems__([-1])[0]["x"] == 19
        with pytest.raises(IndexError):
            view.__getitems__([7])
        assert flat(batch["x"].tolist() for batch in Loader(view, 3, num_workers=1)) == expected

    def test_takes_no_memory_per_sample(self):
        tracemalloc.start()
        view = Ranges(range(10**12), [0, 10**11], [10**10, 10**12])
        assert tracemalloc.get_traced_memory()[1] < 100_000
        tracemalloc.stop()
        assert (len(view), view[10**10]) == (91 * 10**10, 10**11)

    def test_passes_the_epoch_on(self):
        dataset, epochs = Calls(4, int), []
        dataset.set_epoch = epochs.append
        list(Loader(Ranges(dataset, [0], [2]), 2).steps(2))
        assert epochs == [0, 1]

    @pytest.mark.parametrize(
        ("starts", "stops", "match"),
        [
            ([0], [1, 2], "1 starts and 2 stops"),
            ([0, 5], [1, 4], "Range 1 is 5:4"),
            ([0], [11], "0:11"),
        ],
    )
    def test_wrong_ranges_are_named(self, starts, stops, match):
        with pytest.raises(ConfigError, match=match):
            Ranges(range(10), starts, stops)


class TestWeighted:
    def test_draws_follow_the_weights_and_are_the_same_on_any_ranks(self):
        dataset = Weighted(np.arange(6), [0, 1, 2, 0, 5, 0], 4001)
        alone, spread = (
            updates(on_ranks(dataset, w, global_batch_size=60), epochs=2) for w in (1, 3)
        )
        assert alone == spread
        first, second = flat(alone[:67]), flat(alone[67:])
        assert len(first) == len(second) == 4001
        assert first != second
        assert set(first) == {1, 2, 4}
        counts = np.bincount(first)[[1, 2, 4]]
        assert stats.chisquare(counts, np.array([1, 2, 5]) / 8 * 4001).pvalue > 1e-4

    def test_without_replacement_each_draw_follows_the_weights_that_are_left(self):
        weights = [1, 2, 0, 5]
        loader = Loader(Weighted(range(4), weights, 2, replacement=False), 2)
        seen = Counter(tuple(loader.ids_at(epoch)) for epoch in range(3000))
        pairs = list(itertools.permutations([0, 1, 3], 2))
        expected = [3000 * weights[a] / 8 * weights[b] / (8 - weights[a]) for a, b in pairs]
        assert stats.chisquare([seen[pair] for pair in pairs], expected).pvalue > 1e-4

    def test_repeated_draws_keep_their_id_and_get_their_own_augmentation(self):
        def run(world_size, **options):
            loaders = on_ranks(
                Weighted(Calls(2, lambda _: np.random.rand()), [0, 1], 8),
                world_size,
                global_batch_size=4,
                transform=lambda x, c: np.array([c.id, x, c.rng.random()]),
                batch_transform=lambda batch, step: np.hstack([batch, step.random(1, key=0)]),
                **options,
            )
            return np.array(flat(updates(loaders)))

        rows = run(1)
        assert rows[:, 0].tolist() == [1] * 8
        assert len(np.unique(rows[:, 1:])) == 24
        assert np.array_equal(rows, run(2, num_workers=1))

    def test_the_torch_loader_takes_the_sampler_and_resumes(self):
        def build(weights=(1, 2, 3)):
            return DataLoader(range(3), 4, sampler=WeightedRandomSampler(weights, 40))

        loader, resumed = build(), build()
        assert (len(loader), len(loader.sampler), loader.dataset) == (10, 40, range(3))
        loader.seek(3)
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(StateError, match="weighted draws"):
            build((1, 2, 4)).load_state_dict(loader.state_dict())
        assert lists(resumed) == lists(loader)

    def test_weights_that_change_are_never_ignored(self):
        sampler = WeightedRandomSampler([1e308] * 3, 40)
        loader = DataLoader(range(3), 40, sampler=sampler)
        assert set(flat(lists(loader))) == {0, 1, 2}
        sampler.weights[0] = 0
        assert set(flat(lists(loader))) == {1, 2}
        with pytest.raises(ValueError, match="read-only"):
            Weighted(range(1), [1], 1).weights[0] = 2

    def test_it_cannot_be_wrapped(self):
        with pytest.raises(ConfigError, match="put Ranges inside it"):
            Ranges(Weighted(range(1), [1], 1), [0], [1])

    @pytest.mark.parametrize(
        ("weights", "options", "match"),
        [
            ([1, 1], {}, "2 weights for 3 samples"),
            ([1, -1, 1], {}, r"weights\[1\] is -1"),
            ([1, 1, np.nan], {}, r"weights\[2\] is nan"),
            ([0, 0, 0], {}, "Only 0"),
            ([1, 0, 1], {"replacement": False}, "Only 2.*need 3"),
            (["a", "b", "c"], {}, "must be numbers"),
        ],
    )
    def test_wrong_weights_are_named(self, weights, options, match):
        with pytest.raises(ConfigError, match=match):
            Loader(Weighted(range(3), weights, 3, **options), 1)


class TestSharedList:
    def test_is_a_read_only_sequence_of_its_items(self):
        items = ["", "naïve \udcff", b"\0s", None, ("a.jpg", 3), {"k": [1.5]}]
        shared = SharedList(iter(items))
        assert (list(shared), shared[-1], shared[1::2]) == (items, items[-1], items[1::2])
        assert (shared[np.int64(2)], shared.index(None), len(SharedList())) == (b"\0s", 3, 0)
        shared[5]["k"].clear()
        assert shared[5] == {"k": [1.5]}
        with pytest.raises(TypeError):
            shared[0] = "x"
        with pytest.raises(IndexError, match="index 6"):
            shared[6]

    def test_serves_as_a_dataset_and_as_a_column(self):
        names = SharedList("abcd")
        assert list(Loader(names, 2, num_workers=1)) == [["a", "b"], ["c", "d"]]
        assert Loader({"name": names, "x": np.arange(4)}, 2).peek()["name"] == ["a", "b"]

    def test_an_item_that_cannot_be_stored_is_named(self):
        with pytest.raises(ConfigError, match="Item 1"):
            SharedList([1, threading.Lock()])
