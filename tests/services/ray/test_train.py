"""Loaders in the workers of Ray Train."""

import json
import re

import pytest

from evenfeed import Loader, StateError, Stream
from evenfeed.torch import DataLoader
from tests.support import flat, lists

pytestmark = pytest.mark.usefixtures("cluster")


def on_two_workers(trainer_type, function, folder):
    """What `function` returns on each."""
    import ray.train

    def train():
        rank = ray.train.get_context().get_world_rank()
        (folder / f"{rank}.json").write_text(json.dumps(function()))

    scaling = ray.train.ScalingConfig(num_workers=2)
    run = ray.train.RunConfig(storage_path=str(folder))
    trainer_type(train, scaling_config=scaling, run_config=run).fit()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_example_resumes_on_another_number_of_workers(tmp_path, monkeypatch, capsys):
    import ray.cloudpickle

    monkeypatch.syspath_prepend("examples")
    import with_ray_train as example

    # Ray sends a script's own functions by value too.
    ray.cloudpickle.register_pickle_by_value(example)
    checkpoint = example.fit(2, 52, str(tmp_path))
    example.fit(1, 126, str(tmp_path), resume_from=checkpoint)
    output = capsys.readouterr().out
    assert re.findall(r"on (\d) times: (\d+)", output) == [("1", "757"), ("2", "240"), ("3", "997")]


def test_a_program_that_was_written_for_pytorchs_loader(tmp_path):
    from ray.train.torch import TorchTrainer, prepare_data_loader

    class SplitsItself:
        def __iter__(self):
            import torch.distributed as dist

            return iter(range(8)[dist.get_rank() :: dist.get_world_size()])

    def read():
        loader = DataLoader(range(12), 2, shuffle=True, transform=lambda id, _: -id, num_workers=1)
        prepared = prepare_data_loader(loader)
        epochs = []
        for epoch in range(2):
            prepared.sampler.set_epoch(epoch)
            batches = iter(prepared)
            first = next(batches)
            with pytest.raises(StateError, match="move_to_device=False"):
                loader.state_dict()
            epochs.append(flat([first.tolist(), *(next(batches).tolist() for _ in range(2))]))
        stream = Loader(Stream(SplitsItself(), presplit=True), 2, num_workers=1, worker_type="ray")
        return [*epochs, flat(lists(stream)), loader.state_dict()["epoch"]]

    first, second, streams, epochs = zip(*on_two_workers(TorchTrainer, read, tmp_path), strict=True)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(-11, 1))
    assert first != second
    assert streams == ([0, 2, 4, 6], [1, 3, 5, 7])
    assert epochs == (2, 2)


def test_ranks_are_found_without_a_process_group(tmp_path):
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def read():
        return [batch.tolist() for batch in Loader(range(8), global_batch_size=4)]

    assert on_two_workers(DataParallelTrainer, read, tmp_path) == [
        [[0, 1], [4, 5]],
        [[2, 3], [6, 7]],
    ]
    assert len(Loader(range(8), global_batch_size=4).peek()) == 4
