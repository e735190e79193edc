"""Checks for two hosts with 4 devices each."""

import contextlib
import time

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evenfeed import (
    ConfigError,
    EvenfeedWarning,
    Loader,
    Mix,
    Packed,
    Pad,
    Parquet,
    Partitioned,
    Presplit,
    Schedule,
    Stream,
    WorkerError,
)
from evenfeed.jax import DataLoader
from tests import scanned
from tests.distributed.launch import shared_folder
from tests.files.writing import write_corpus
from tests.support import Logged, flat, take, updates, with_masks

OPTIONS = {"global_batch_size": 16, "shuffle": True, "seed": 3}


def data(length):
    return {"id": np.arange(length), "x": np.arange(length * 4, dtype=np.float32).reshape(-1, 4)}


def on(order, shape, *spec):
    devices = np.array(jax.devices())[list(order)].reshape(shape)
    return NamedSharding(Mesh(devices, ("a", "b")[: len(shape)]), PartitionSpec(*spec))


def shardings():
    return {
        "default": None,
        "flat": on(range(8), (8,), "a"),
        "interleaved": on([0, 4, 1, 5, 2, 6, 3, 7], (8,), "a"),
        "reversed": on(range(7, -1, -1), (8,), "a"),
        "2x4": on(range(8), (2, 4), "a", "b"),
        "model axis across hosts": on(range(8), (2, 4), "b", "a"),
        "two batch axes": on(range(8), (2, 4), ("b", "a")),
        "unequal shares": on([0, 1, 2, 4], (4,), "a"),
        "replicated": on(range(8), (8,)),
    }


def gathered(array):
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def assert_holds(array, expected):
    assert array.shape == expected.shape
    for shard in array.addressable_shards:
        assert np.array_equal(shard.data, expected[shard.index].astype(array.dtype))


def noisy(id, context):
    return {"id": id, "x": context.rng.random(4) + np.random.rand()}


def check_the_global_array_is_the_single_process_batch_and_only_own_rows_are_read():
    sizes = [OPTIONS, {**OPTIONS, "micro_batches": 2}, {"batching": Schedule({1: 8, 2: 16})}]
    for name, sharding in shardings().items():
        for options in sizes:
            dataset = Logged(37)
            options = {"transform": noisy, "mask_key": "mask", "last_batch": "pad", **options}
            loader = DataLoader(dataset, sharding=sharding, **options)
            loader.peek()  # finds out that the transform draws, and so reads twice
            for expected, alone in Loader(range(37), **options).steps():
                dataset.reads.clear()
                loader.seek(alone.update)
                batch, step = take(
                    loader.steps(), alone.index % (options.get("micro_batches", 1)) + 1
                )[-1]
                for key in expected:
                    assert_holds(batch[key], expected[key])
                assert_holds(step.weights, alone.weights)
                assert_holds(step.random(4, key=1), alone.random(4, key=1))
                rows = {
                    r
                    for s in batch["id"].addressable_shards
                    for r in range(len(alone.ids))[s.index[0]]
                }
                assert dataset.reads[-len(rows) :] == alone.ids[sorted(rows)].tolist(), name
                assert len(dataset.reads) == len(rows) * (
                    step.index % options.get("micro_batches", 1) + 1
                )


def check_a_packed_mixture_of_files_is_the_single_process_batch():
    # Each host has the same files in a folder of its own, as on the disks of two machines.
    folder = shared_folder() / f"files-{jax.process_index()}"
    files = Parquet(write_corpus(folder / "data", "parquet", 2, 100), cache_dir=folder, lanes=4)
    rows = Packed(files, 8, tokens=lambda sample: [sample["id"]] * (1 + sample["id"] % 5))
    mix = Mix([rows, Packed([{"input_ids": [-1, -2]}] * 9, 8)], [3, 1], 40)
    options = {**OPTIONS, "last_batch": "pad"}
    loader = DataLoader(mix, sharding=shardings()["interleaved"], **options)
    pairs = zip(loader.steps(2), Loader(mix, **options).steps(2), strict=True)
    for (batch, step), (expected, alone) in pairs:
        for key in expected:
            assert_holds(batch[key], expected[key])
        assert_holds(step.mask, alone.mask)
        assert step.global_tokens == (expected["segment_ids"][alone.mask] > 0).sum()


def check_one_hosts_state_of_a_scan_serves_all():
    folder = scanned.write(shared_folder() / f"scanned-{jax.process_index()}")
    for kind in (scanned.mixture, scanned.rows):
        expected = scanned.unbroken(kind(folder), scanned.FAR)
        loader = DataLoader(kind(folder), **scanned.OPTIONS)
        scanned.tokenised.clear()
        for (batch, step), rows in zip(take(loader.steps(), scanned.FAR), expected, strict=True):
            assert_holds(batch["input_ids"], np.array(rows))
            assert jax.jit(lambda step: step.update)(step) == step.update
    # Each host has tokenised its own lanes alone.
    assert len({id // (12 * scanned.BLOCK) for id in scanned.tokenised}) == scanned.LANES // 2
    multihost_utils.sync_global_devices("scanned")
    scanned.assert_resumes_on_two_ranks(folder, loader.state_dict(), scanned.FAR)


def check_a_jitted_mean_is_exact_on_every_mesh():
    mean = jax.jit(lambda values, weights: (values * weights).sum())
    for name, sharding in shardings().items():
        if name != "unequal shares":
            loader = DataLoader(
                range(21), global_batch_size=16, sharding=sharding, last_batch="short"
            )
            means = [mean(batch, step.weights) * step.loss_scale for batch, step in loader.steps()]
            assert [float(m.addressable_data(0)) for m in means] == pytest.approx([7.5, 18])


def check_a_host_reads_the_rows_of_every_sharding_in_a_tree():
    tree = {"id": on(range(8), (8,), "a"), "x": on(range(7, -1, -1), (2, 4), "a")}
    batch = DataLoader(data(16), global_batch_size=16, sharding=tree).peek()
    assert_holds(batch["id"], data(16)["id"])
    assert_holds(batch["x"], data(16)["x"])


def check_replicas_agree_on_what_is_drawn_for_a_whole_batch():
    overlapping = on([0, 1, 2, 4, 3, 5, 6, 7], (4, 2), "a")
    noise = {"batch_transform": lambda batch, _: np.random.rand(len(batch))}
    batch = DataLoader(range(8), global_batch_size=8, sharding=overlapping, **noise).peek()
    assert_holds(batch, Loader(range(8), 8, **noise).peek())


def check_hosts_that_make_other_shapes_are_told():
    texts = [np.ones(length, np.int32) for length in range(1, 17)]
    assert DataLoader(texts, global_batch_size=16, collate_fn=Pad(to=20)).peek().shape == (16, 20)
    loader = DataLoader(texts, global_batch_size=16, collate_fn=Pad())
    if jax.process_index() == 0:
        loader.peek()
    multihost_utils.sync_global_devices("peeked")
    if jax.process_index() == 1:
        with pytest.raises(ConfigError, match=r"here are int32\[16\], but were int32\[8\]"):
            loader.peek()
    with pytest.raises(ConfigError, match="one item a row"):
        DataLoader(range(16), global_batch_size=16, collate_fn=lambda _: np.ones(4)).peek()


def check_pmap_sums_over_all_hosts():
    gather = jax.pmap(lambda x: jax.lax.all_gather(x, "all"), "all")
    loader = DataLoader(range(37), 8, layout="pmap", shuffle=True, seed=3)
    for batch, step in loader.steps():
        assert batch.shape == step.mask.shape == (4, 2)
        ids, mask = (np.asarray(gather(x)[0]) for x in (batch, step.mask))
        assert ids[mask].tolist() == Loader(range(37), **OPTIONS).ids_at(step.update).tolist()


def check_each_host_opens_its_share_of_a_partitioned():
    def source(opened):
        return Partitioned(
            lambda groups: opened.extend(groups) or flat(range(5 * g, 5 * g + 5) for g in groups),
            [5] * 15,
        )

    expected = updates([Loader(source([]), **OPTIONS)])
    for name in ("flat", "interleaved", "2x4"):
        opened = []
        loader = DataLoader(source(opened), sharding=shardings()[name], **OPTIONS)
        steps = [gathered(batch)[gathered(step.mask)].tolist() for batch, step in loader.steps()]
        assert list(map(sorted, steps)) == list(map(sorted, expected))
        assert len(opened) <= 9


def check_shares_split_by_hand_end_together():
    share = [range(9), range(9, 30)][jax.process_index()]
    steps = with_masks(DataLoader(Presplit(share, [9, 21]), 4, shuffle=True))
    assert sorted(flat(gathered(b)[gathered(s.mask)].tolist() for b, s in steps)) == [*range(30)]
    assert {step.loss_scale for _, step in steps} == {1}
    with pytest.raises(ConfigError, match="batch_size needs hosts that hold equally many"):
        DataLoader(range(9), 3, sharding=shardings()["unequal shares"])


def check_a_stream_is_split_once_and_its_hosts_end_together():
    own = [range(9), range(9, 45)][jax.process_index()]
    for name in ("default", "interleaved", "2x4"):
        for stream in (Stream(range(45)), Stream(own, presplit=True)):
            loader = DataLoader(stream, global_batch_size=8, sharding=shardings()[name])
            runs_short = pytest.warns(EvenfeedWarning, match="have run out before the others")
            with runs_short if stream.presplit else contextlib.nullcontext():
                with_masks(loader)
            steps = [(gathered(b), gathered(s.mask), s) for b, s in loader.steps()]
            assert {batch.shape for batch, _, _ in steps} == {(8,)}
            assert all(mask.sum() == step.global_size for _, mask, step in steps)
            assert sorted(flat(batch[mask] for batch, mask, _ in steps)) == [*range(45)]


def check_hosts_that_hold_the_same_rows_read_the_same_stream():
    loader = DataLoader(Stream(range(21)), 8, sharding=on(range(8), (2, 4), "b"))
    steps = [(gathered(batch), gathered(step.mask)) for batch, step in loader.steps()]
    assert flat(batch[mask] for batch, mask in steps) == [*range(21)]


def check_a_host_can_read_alone():
    batch = DataLoader(range(8), 8, distributed=False).peek()
    assert (batch.tolist(), len(batch.devices())) == (list(range(8)), 4)
    with pytest.raises(ConfigError, match="spans several hosts"):
        DataLoader(range(8), 8, distributed=False, sharding=shardings()["flat"])


def check_a_seed_that_differs_by_host_is_an_error():
    loader = DataLoader(range(64), global_batch_size=16, seed=jax.process_index())
    multihost_utils.sync_global_devices("built")
    with pytest.raises(ConfigError, match="disagree on seed"):
        next(iter(loader))


def check_a_host_that_is_ahead_after_that_error_is_not_refused():
    loader = DataLoader(range(80), global_batch_size=16, seed=jax.process_index())
    multihost_utils.sync_global_devices("built")
    with pytest.raises(ConfigError, match="disagree on seed"):
        loader.peek()
    with contextlib.ExitStack() as afterwards:
        if jax.process_index() == 0:
            afterwards.callback(multihost_utils.sync_global_devices, "host 0 has read")
        else:
            multihost_utils.sync_global_devices("host 0 has read")
        assert_holds(DataLoader(range(48), global_batch_size=16).peek(), np.arange(16))


def check_orbax_saves_the_state_beside_a_model():
    import orbax.checkpoint as ocp

    loader = DataLoader(range(100), **OPTIONS)
    model = {"weight": take(loader, 2)[-1]}
    items = {"model": ocp.args.StandardSave(model), "data": ocp.args.JsonSave(loader.state_dict())}
    with ocp.CheckpointManager(shared_folder() / "saved") as manager:
        assert manager.save(2, args=ocp.args.Composite(**items))


def check_a_skipped_sample_is_masked_in_the_global_array():
    for name in ("interleaved", "replicated"):
        options = {"sharding": shardings()[name], "transform": lambda id, _: id + 0 // (id - 5)}
        steps = with_masks(DataLoader(range(37), on_error="skip", **OPTIONS, **options))
        seen = flat(gathered(batch)[gathered(step.mask)].tolist() for batch, step in steps)
        assert sorted(seen) == [id for id in range(37) if id != 5]


def check_an_error_names_its_host():
    options = {"num_workers": 1, "worker_type": "thread", "timeout": 0.2}
    loader = DataLoader(range(16), 8, transform=lambda id, _: time.sleep(1) or id, **options)
    with pytest.raises(WorkerError, match=f"^Host {jax.process_index()} waited"):
        loader.peek()


def check_a_step_passes_into_jit():
    mean = jax.jit(lambda ids, step: ((ids * step.weights).sum(), step.update))
    loader = DataLoader(np.arange(40), global_batch_size=32)
    found = [mean(ids, step) for ids, step in loader.steps()]
    assert [(float(value), int(update)) for value, update in found] == [(15.5, 0), (35.5, 1)]
