import dataclasses
import pickle

import numpy as np
import pytest

from evenfeed import ConfigError, EvenfeedWarning, Loader
from tests.support import Calls, lists, run_script, workers


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"dataset": []}, "empty"),
        ({"dataset": {}}, "empty"),
        ({"dataset": iter(range(3))}, "__len__ and __getitem__"),
        ({"dataset": "data/train"}, "__len__ and __getitem__"),
        ({"dataset": {"x": np.ones(3), "y": np.ones(4)}}, r"\['x'\] has 3.*\['y'\] has 4"),
        ({"dataset": {"train": Calls(3, int)}}, "dict of splits"),
        ({"dataset": np.array(1)}, "one row per sample"),
        ({"batch_size": None}, "exactly one.*got none"),
        ({"global_batch_size": 4}, "got batch_size and global_batch_size"),
        ({"batch_size": None, "batching": object()}, "batching="),
        ({"batch_size": 0}, "batch_size must be an integer of at least 1"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"batch_size": True}, "batch_size must be an integer"),
        ({"micro_batches": 0}, "micro_batches"),
        ({"batch_size": None, "global_batch_size": 10, "micro_batches": 4}, "8 or 12.*uneven"),
        ({"batch_size": 11, "last_batch": "drop"}, "leaves nothing"),
        ({"last_batch": "keep"}, "'short' or 'pad' or 'drop'"),
        ({"rank": 2, "world_size": 2}, "outside"),
        ({"rank": -1, "world_size": 2}, "outside"),
        ({"rank": 1}, "together"),
        ({"world_size": 2}, "together"),
        ({"rank": 0, "world_size": 2, "distributed": False}, "contradicts"),
        ({"seed": None}, "seed"),
        ({"shuffle": "no"}, "shuffle"),
        ({"num_workers": -1}, "num_workers"),
        ({"worker_type": "fiber"}, "worker_type"),
        ({"timeout": -1}, "timeout"),
        ({"transform": "flip"}, "transform must be a function"),
        ({"mask_key": True}, "mask_key"),
        ({"on_error": "ignore"}, "on_error"),
    ],
)
def test_bad_arguments_are_refused_before_any_worker_starts(options, match):
    before = workers()
    with pytest.raises(ConfigError, match=match) as caught:
        Loader(**{"dataset": range(10), "batch_size": 2, "num_workers": 2} | options)
    assert isinstance(caught.value, ValueError)
    assert workers() == before


class TestRanks:
    @pytest.fixture(autouse=True)
    def launched(self, monkeypatch):
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")

    @pytest.mark.parametrize(
        ("options", "first"),
        [
            ({"global_batch_size": 4}, [2, 3]),
            ({"batch_size": 2, "distributed": True}, [2, 3]),
            ({"batch_size": 2, "distributed": False}, [0, 1]),
            ({"global_batch_size": 4, "distributed": False}, [0, 1, 2, 3]),
            ({"batch_size": 2, "rank": 2, "world_size": 3}, [4, 5]),
        ],
    )
    def test_who_splits(self, options, first):
        assert Loader(range(12), **options).peek().tolist() == first

    @pytest.mark.parametrize("use", [len, list, Loader.peek, Loader.state_dict])
    def test_batch_size_alone_must_say_whether_to_split(self, use):
        loader = Loader(range(12), 2)
        with pytest.raises(ConfigError, match=r"distributed=True.*distributed=False.*Presplit"):
            use(loader)

    @pytest.mark.parametrize("rank", ["2", "-1", "one", ""])
    def test_a_bad_environment_is_named(self, monkeypatch, rank):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(ConfigError, match="RANK="):
            Loader(range(12), global_batch_size=4)


class TestFiller:
    def padded(self, **options):
        return Loader({"x": np.arange(5)}, 4, last_batch="pad", **options)

    def test_unread_masks_warn_once(self):
        loader = self.padded()
        with pytest.warns(EvenfeedWarning, match="step.mask or step.weights"):
            list(loader)
        list(loader)

    @pytest.mark.parametrize("name", ["mask", "weights"])
    def test_a_look_at_the_last_step_is_enough(self, name):
        loader = self.padded()
        looks = [getattr(loader.step, name) for _ in loader if loader.step.is_last]
        assert np.flatnonzero(looks[0]).tolist() == [0]

    def test_a_look_in_a_worker_is_enough(self):
        loader = self.padded(batch_transform=lambda b, step: b["x"][step.mask], num_workers=1)
        assert lists(loader) == [[0, 1, 2, 3], [4]]

    def test_mask_key_is_in_every_batch(self):
        masks = [batch["real"].tolist() for batch in self.padded(mask_key="real")]
        assert masks == [[True] * 4, [True, False, False, False]]

    @pytest.mark.parametrize("num_workers", [0, 1])
    def test_mask_key_needs_a_free_key_in_a_dict(self, num_workers):
        with pytest.raises(ConfigError, match="another mask_key"):
            self.padded(mask_key="x", num_workers=num_workers).peek()
        with pytest.raises(ConfigError, match="dicts"):
            Loader(range(4), 2, mask_key="real", num_workers=num_workers).peek()

    def test_a_batch_of_filler_weighs_nothing(self):
        [(batch, step)] = [
            (b, s) for b, s in Loader([7], 2, rank=2, world_size=3).steps() if s.mask.size
        ]
        assert (batch.tolist(), step.weights.tolist(), step.loss_scale) == ([7], [0.0], 3)


class TestStep:
    def step(self, **options):
        return next(Loader(range(1000), 500, **options).steps())[1]

    def test_is_immutable_and_can_be_pickled(self):
        step = self.step(shuffle=True)
        with pytest.raises(dataclasses.FrozenInstanceError):
            step.epoch = 1
        with pytest.raises(ValueError, match="read-only"):
            step.ids[0] = 1
        assert step.ids.dtype == np.int64
        assert np.array_equal(pickle.loads(pickle.dumps(step)).ids, step.ids)

    def test_random_numbers_are_uniform_and_unrelated(self):
        numbers = self.step().random(4, key="crop")
        assert numbers.shape == (500, 4)
        assert np.histogram(numbers, 4, (0, 1))[0] == pytest.approx([500] * 4, abs=70)
        others = [self.step().random(4, key="flip"), self.step(seed=1).random(4, key="crop")]
        correlations = np.corrcoef(np.hstack([numbers, *others]).T) - np.eye(12)
        assert abs(correlations).max() < 0.16


def test_repr_says_where_the_loader_is():
    loader = Loader(range(1000), 8, shuffle=True, rank=1, world_size=2)
    loader.seek(70)
    assert repr(loader) == (
        "<Loader of 1,000 samples in 63 batches, global batch 16, shuffled, seed 0, rank 1 of 2, "
        "0 workers, at epoch 1, batch 7>"
    )


def test_the_core_imports_no_framework(tmp_path):
    source = """
        import sys, evenfeed
        list(evenfeed.Loader(range(4), 2, num_workers=1))
        print(sorted({"torch", "jax"} & set(sys.modules)))
    """
    assert run_script(tmp_path, source) == "[]\n"
