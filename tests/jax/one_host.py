"""Checks for one host with 8 devices."""

import contextlib
import dataclasses
import gc
import io
import os
import pickle
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evenfeed import Buckets, ConfigError, Loader, Packed, Pad, Stream, TokenBudget
from evenfeed.jax import DataLoader
from tests import scanned
from tests.distributed.launch import shared_folder
from tests.jax.two_hosts import OPTIONS, data
from tests.support import Calls, flat, lists, take


def sharded(*spec):
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model"))
    return NamedSharding(mesh, PartitionSpec(*spec))


def traces_of(loader, epochs):
    traces = []

    @jax.jit
    def count(batch, weights):
        traces.append(batch)
        return batch["mask"].sum(), weights.sum()

    counts = [count(batch, step.weights) for batch, step in loader.steps(epochs)]
    assert [float(weights) for _, weights in counts] == pytest.approx([1] * len(counts))
    return len(traces), [int(real) for real, _ in counts]


def check_a_stream_is_sharded_compiles_once_and_resumes():
    def build():
        samples = Stream([{"id": id} for id in range(37)], shuffle_buffer=16)
        return DataLoader(samples, 8, shuffle=True, mask_key="mask", num_workers=2)

    loader = build()
    assert len(loader.peek()["id"].devices()) == 8
    traces, real = traces_of(loader, 2)
    assert (traces, sum(real)) == (1, 2 * 37)
    seen = take(loader, 2)
    resumed = build()
    resumed.load_state_dict(loader.state_dict())
    seen += resumed
    assert sorted(flat(batch["id"][batch["mask"]].tolist() for batch in seen)) == [*range(37)]


def check_a_step_is_a_pytree_that_compiles_once():
    names = ["epoch", "index", "update", "global_size", "is_last", "ends_update", "loss_scale"]
    names += ["mask", "weights", "ids"]
    traces = []

    def members(step):
        return {name: getattr(step, name) for name in names}

    def traced(step):
        traces.append(step.spec)
        return members(step)

    options = {"global_batch_size": 32, "micro_batches": 2, "shuffle": True}
    for layout, function in {"jit": jax.jit(traced), "pmap": jax.pmap(traced)}.items():
        for _, step in DataLoader(range(70), layout=layout, **options).steps(2):
            for name, found in function(step).items():
                assert np.allclose(found, members(step)[name]), name
    assert len(traces) == 2

    _, step = next(DataLoader(range(70), **options).steps())
    returned = jax.jit(lambda step: step)(step)
    assert jax.tree.structure(returned) == jax.tree.structure(step)
    assert returned.weights.sharding.is_equivalent_to(step.weights.sharding, 1)
    specs = jax.tree.map(
        lambda leaf: PartitionSpec("batch") if leaf.ndim else PartitionSpec(), step
    )
    total = jax.shard_map(
        lambda step: jax.lax.psum(step.weights.sum(), "batch"),
        mesh=step.mask.sharding.mesh,
        in_specs=(specs,),
        out_specs=PartitionSpec(),
    )
    assert total(step) == 0.5
    with pytest.raises(ConfigError, match="outside the jitted"):
        jax.jit(lambda step: step.random(1, key=0))(step)


def check_a_jitted_step_has_tokens_and_never_wrong_ids():
    lengths = [3, 9] * 32
    for _, step in DataLoader(range(64), batching=TokenBudget(lengths, 144)).steps():
        assert jax.jit(lambda step: step.global_tokens)(step) == step.global_tokens

    _, step = next(DataLoader(Calls(2**40, float), 8, shuffle=True).steps())
    assert jax.jit(lambda step: step.weights.sum())(step) == 1
    with pytest.raises(ConfigError, match="jax_enable_x64"):
        jax.jit(lambda step: step.ids)(step)


def check_a_jitted_step_has_the_count_of_labels():
    rows = Packed([{"input_ids": [1] * n} for n in range(1, 20)], 8, strategy="concat")
    for batch, step in DataLoader(rows, 16, last_batch="pad").steps():
        labels = ((batch["labels"] != -100) & step.mask[:, None]).sum()
        assert jax.jit(lambda step: step.global_labels)(step) == step.global_labels == labels
    _, step = next(DataLoader(range(8), 8).steps())
    assert jax.jit(lambda step: step.global_labels)(step) is None


def check_costs_are_balanced_among_the_devices():
    costs = np.arange(32, dtype=np.float32)
    [batch] = DataLoader(costs, 32, balance=costs)
    assert [float(shard.data.sum()) for shard in batch.addressable_shards] == [62] * 8


def check_spectrograms_have_their_buckets_shape_and_joined_values_need_no_rows():
    rows = [
        {"x": np.ones((5, n), jax.numpy.bfloat16), "boxes": np.ones((n, 4))} for n in (1, 2)
    ] * 4
    budget = TokenBudget([1, 2] * 4, 32, length_multiple_of=4)
    options = {"batching": budget, "collate_fn": Pad(concat=["boxes"])}
    layout = {"x": sharded("data"), "attention_mask": sharded("data"), "boxes": sharded()}
    batch = DataLoader(rows, sharding=layout, **options).peek()
    assert (batch["x"].dtype, batch["x"].shape) == (jax.numpy.bfloat16, (8, 5, 4))
    assert batch["boxes"].shape == (12, 4)


def check_pmap_refuses_joined_values_which_it_would_deal_to_the_wrong_devices():
    rows = [{"input_ids": [1], "boxes": np.ones((n, 4))} for n in (1, 3)] * 4
    for dataset, collate_fn in (
        (rows, Pad(concat=["boxes"])),
        (Packed(rows, 1, carry=["boxes"]), None),
    ):
        with pytest.raises(ConfigError, match=r"batch\['boxes'\] is joined"):
            DataLoader(dataset, 8, layout="pmap", collate_fn=collate_fn).peek()
        assert DataLoader(dataset, 8, collate_fn=collate_fn).peek()["boxes"].shape == (16, 4)


def check_jit_and_pmap_layouts_hold_the_same_rows():
    options = {"global_batch_size": 128, "shuffle": True}
    for_jit, for_pmap = (DataLoader(data(256), layout=x, **options) for x in ("jit", "pmap"))
    total = jax.pmap(lambda x, w: jax.lax.psum((x * w).sum(), "all"), "all")
    for (whole, step), (parts, parts_step) in zip(for_jit.steps(), for_pmap.steps(), strict=True):
        assert (whole["x"].shape, parts["x"].shape) == ((128, 4), (8, 16, 4))
        assert [shard.data.shape for shard in whole["x"].addressable_shards] == [(16, 4)] * 8
        assert whole["id"].tolist() == step.ids.tolist() == flat(parts["id"].tolist())
        assert total(parts["id"], parts_step.weights)[0] == pytest.approx(np.mean(step.ids))
        assert step.loss_scale == 1


def check_a_batch_that_the_devices_do_not_divide_is_refused_or_padded():
    for size in ("global_batch_size", "batch_size"):
        with pytest.raises(ConfigError, match=rf"^{size}=100 .*8 devices.*Use 96 or 104"):
            DataLoader(data(256), **{size: 100})
        loader = DataLoader(data(256), uneven=True, mask_key="mask", **{size: 100})
        assert loader.peek()["x"].shape == (104, 4)
        assert traces_of(loader, 1) == (1, [100, 100, 56])


def check_one_trace_over_two_epochs_with_a_partial_last_batch():
    loader = DataLoader(data(100), global_batch_size=32, mask_key="mask", shuffle=True)
    assert traces_of(loader, 2) == (1, [32, 32, 32, 4] * 2)


def check_variable_batches_compile_once_a_shape():
    lengths = np.random.default_rng(0).choice([8, 16, 32], 100)
    texts = [{"input_ids": np.ones(length, np.int32)} for length in lengths]
    for batching in (TokenBudget(lengths, 512), Buckets(lengths, 16)):
        loader = DataLoader(
            texts, batching=batching, collate_fn=Pad(), mask_key="mask", shuffle=True
        )
        traces, counts = traces_of(loader, 2)
        assert (traces, sum(counts)) == (3, 200)


def check_kept_batches_never_change():
    def image(id):
        return np.full(20_000, id, np.float32)

    reused = np.zeros(16 * 20_000 + 16, np.float32)
    aligned = reused[-reused.ctypes.data % 64 // 4 :][: 16 * 20_000].reshape(16, -1)
    for options in (
        {},
        {"num_workers": 2},
        {"num_workers": 2, "worker_type": "thread"},
        {"collate_fn": lambda rows: np.stack(rows, out=aligned)},
    ):
        with DataLoader(Calls(640, image), 16, **options) as loader:
            kept = {index: batch for index, batch in enumerate(loader) if index % 3 == 0}
        gc.collect()
        for index, batch in kept.items():
            assert (np.asarray(batch) == np.arange(16)[:, None] + 16 * index).all()


def check_a_tree_of_shardings_and_what_stays_on_the_host():
    dataset = {**data(16), "name": list("abcdefghijklmnop"), "hash": np.arange(16) << 40}
    tree = {"x": sharded("data", "model"), "id": sharded(), "hash": None}
    batch = DataLoader(dataset, 8, sharding=tree, mask_key="mask").peek()
    assert (batch["x"].sharding, batch["id"].sharding) == (tree["x"], tree["id"])
    assert (batch["name"], batch["hash"][1]) == (list("abcdefgh"), 1 << 40)
    assert batch["mask"].sharding == sharded("data")
    assert np.array_equal(batch["x"], dataset["x"][:8])
    assert DataLoader(data(16), 8, sharding=sharded("data", None)).peek()["id"].shape == (8,)
    with pytest.raises(ConfigError, match=r"none for batch\['id'\]"):
        DataLoader(dataset, 8, sharding={"x": sharded()}).peek()
    with pytest.raises(ConfigError, match=r"batch, of shape \(8, 3\), cannot be placed"):
        DataLoader(np.ones((8, 3)), 8, sharding=sharded("data", "model")).peek()


def check_classes_tables_and_the_mesh_that_is_set():
    @dataclasses.dataclass
    class Record:
        x: object
        table: object

    class Node:
        def __init__(self, x, table):
            self.x, self.table = x, table

    jax.tree_util.register_pytree_node(
        Node, lambda n: ((n.x, n.table), None), lambda _, c: Node(*c)
    )
    for kind in (Record, Node):
        tree = kind(sharded("data"), sharded())
        options = {"batch_transform": lambda ids, _, kind=kind: kind(ids, np.ones(3))}
        batch = DataLoader(range(8), 8, sharding=tree, **options).peek()
        assert (type(batch), batch.x.sharding, batch.table.shape) == (kind, tree.x, (3,))
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        batch = DataLoader(range(8), 8).peek()
        assert (jax.jit(lambda x: x.sum())(batch), batch.addressable_data(0).shape) == (28, (1,))


def check_an_integer_that_would_be_narrowed_wrongly_is_an_error_at_its_turn():
    numbers = np.where(np.arange(64) == 41, 2**40 + 5, np.arange(64))
    loader, seen = DataLoader({"n": numbers}, 8, num_workers=1, worker_type="thread"), []
    with pytest.raises(ConfigError, match=r"batch\['n'\] holds 1099511627781.*into 5.*enable_x64"):
        seen.extend(batch["n"].dtype for batch in loader)
    assert (seen, loader.index) == ([np.int32] * 5, 5)
    with jax.enable_x64():
        assert loader.peek()["n"][1] == 2**40 + 5


def check_keys_are_seeds_and_jax_arrays_are_datasets():
    def order(seed, dataset=range(32)):
        return lists(DataLoader(dataset, 8, shuffle=True, seed=seed))

    assert (
        order(jax.random.key(3)) == order(jax.random.PRNGKey(3), jax.numpy.arange(32)) == order(3)
    )
    first, second = jax.random.split(jax.random.key(3))
    assert order(first) == order(first) != order(second)


def check_ranks_that_jax_does_not_join():
    loader = DataLoader(range(32), global_batch_size=16, rank=1, world_size=2)
    batch, step = next(loader.steps())
    assert (batch.tolist(), step.loss_scale) == (list(range(8, 16)), 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {**os.environ, "RANK": "1", "WORLD_SIZE": "2"})
        with pytest.raises(ConfigError, match=r"jax\.distributed\.initialize"):
            DataLoader(range(32), 8)


def check_bad_arguments():
    for options, match in (
        ({"sharding": PartitionSpec("data")}, "must be a NamedSharding"),
        ({"sharding": {}}, "must be a NamedSharding"),
        ({"layout": "pmap", "sharding": sharded()}, "Remove sharding"),
        ({"layout": "shard_map"}, "'jit' or 'pmap'"),
        ({"seed": jax.random.split(jax.random.key(0))}, "one key"),
    ):
        with pytest.raises(ConfigError, match=match):
            DataLoader(range(32), 8, **options)


def check_the_checkpoint_of_two_hosts_resumes_here_on_four_devices():
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(shared_folder() / "saved") as manager:
        restored = manager.restore(2, args=ocp.args.Composite(data=ocp.args.JsonRestore()))
    four = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("data",)), PartitionSpec("data"))
    loader = DataLoader(range(100), sharding=four, **OPTIONS)
    loader.load_state_dict(restored.data)
    expected = Loader(range(100), last_batch="pad", **OPTIONS)
    assert lists(take(loader.forever(), 3)) == lists(take(expected.forever(), 5))[2:]


def run_example(*arguments):
    from examples import jax_cifar

    with contextlib.redirect_stdout(io.StringIO()) as output:
        jax_cifar.main(arguments)
    return output.getvalue()


def check_the_example_learns_alike_under_jit_and_pmap_and_resumes():
    folder = f"--checkpoints={shared_folder() / 'example'}"
    whole = run_example("--layout=jit", "--epochs=8")
    run_example("--layout=jit", "--epochs=8", "--stop-after=30", folder)
    resumed = run_example("--layout=pmap", "--epochs=8", folder)
    assert "Resumed at epoch 2, batch 6" in resumed
    scores = [
        re.search(r"Test: (\d+) of 180 correct, loss (\S+)", x).groups() for x in (whole, resumed)
    ]
    assert int(scores[0][0]) > 150
    assert float(scores[1][1]) == pytest.approx(float(scores[0][1]), abs=0.02)


def check_the_example_reads_both_published_forms_of_cifar():
    from examples.jax_cifar import read_cifar

    rng = np.random.default_rng(0)
    images, labels = (
        rng.integers(256, size=(6, 10, 3072), dtype=np.uint8),
        rng.integers(10, size=(6, 10)),
    )
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for form in ("py", "bin"):
        folder = shared_folder() / form / f"cifar-10-batches-{form}"
        folder.mkdir(parents=True)
        for name, pixels, classes in zip(names, images, labels, strict=True):
            if form == "py":
                (folder / name).write_bytes(
                    pickle.dumps({b"data": pixels, b"labels": classes.tolist()})
                )
            else:
                np.c_[classes, pixels].astype(np.uint8).tofile(folder / f"{name}.bin")
        train, validation, test = read_cifar(folder.parent)
        assert [len(part["targets"]) for part in (train, validation, test)] == [45, 5, 10]
        assert test["targets"].tolist() == labels[5].tolist()
        assert test["inputs"][7, 2, 5, 1] == images[5, 7, 1024 + 2 * 32 + 5]


def check_a_scan_goes_on_from_pass_to_pass():
    folder = scanned.write(shared_folder() / "scanned")
    loader = DataLoader(
        scanned.rows(folder, "best_fit"), **scanned.OPTIONS, sharding=sharded("data")
    )
    batches = scanned.ids_of(take(loader, 3) + take(loader, 3))
    assert batches == scanned.unbroken(scanned.rows(folder, "best_fit"), 6)
