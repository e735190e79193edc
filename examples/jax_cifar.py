"""AlgoPerf's CIFAR workload with a small Flax network, under `jit` or `pmap`.

    python examples/jax_cifar.py [--data FOLDER] [--layout pmap] [--checkpoints FOLDER]

FOLDER holds CIFAR-10 as it is published, in its Python or binary form. Without it, this trains on
scikit-learn's handwritten digits. On a CPU it makes 8 devices. Needs flax, optax and scikit-learn.
"""

import argparse
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn

from evenfeed.jax import DataLoader
from evenfeed.vision import CropFlipNormalize

Split = dict[str, np.ndarray]

CIFAR_MEAN, CIFAR_STD = (0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)
CIFAR_FILES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        for features in (16, 32):
            images = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(images)), (2, 2), (2, 2))
        return nn.Dense(10)(images.reshape(len(images), -1))


def read_cifar(folder: Path) -> list[Split]:
    """45,000 images to train on, 5,000 to validate and 10,000 to test."""
    tables = []
    for name in CIFAR_FILES:
        if binary := next(folder.rglob(f"{name}.bin"), None):
            tables.append(np.fromfile(binary, np.uint8).reshape(-1, 1 + 3072))
        elif pickled := next(folder.rglob(name), None):
            batch = pickle.loads(pickled.read_bytes(), encoding="bytes")
            tables.append(np.c_[np.uint8(batch[b"labels"]), batch[b"data"]])
        else:
            raise SystemExit(f"{folder} has no {name}. Unpack CIFAR-10's archive there.")
    table, test = np.concatenate(tables), sum(map(len, tables[:5]))
    images = table[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return split(images, table[:, 0], test * 9 // 10, test)


def read_digits() -> list[Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return split((digits.images[..., None] * 255 / 16).astype(np.uint8), digits.target, 1437, 1617)


def split(images: np.ndarray, labels: np.ndarray, *ends: int) -> list[Split]:
    parts = zip(np.split(images, ends), np.split(labels.astype(np.int32), ends), strict=True)
    return [{"inputs": np.ascontiguousarray(x), "targets": y} for x, y in parts]


def build_steps(layout: str, optimizer: optax.GradientTransformation) -> list[Callable[..., Any]]:
    def total(tree: Any) -> Any:
        """Under `jit` arrays are global, so their sums are too."""
        return jax.lax.psum(tree, "devices") if layout == "pmap" else tree

    def score(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        logits = Network().apply(params, batch["inputs"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses, logits.argmax(-1) == batch["targets"]

    def train(state: Any, batch: Any, weights: jax.Array) -> Any:
        params, moments = state
        grads = total(jax.grad(lambda params: (score(params, batch)[0] * weights).sum())(params))
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    def evaluate(state: Any, batch: Any) -> Any:
        real = batch["weights"]
        return total([(values * real).sum() for values in (*score(state[0], batch), 1)])

    if layout == "jit":
        return [jax.jit(train), jax.jit(evaluate)]
    return [
        jax.pmap(train, "devices", in_axes=(None, 0, 0), out_axes=None),
        jax.pmap(evaluate, "devices", in_axes=(None, 0), out_axes=None),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--layout", choices=("jit", "pmap"), default="jit")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoints", type=Path, help="save there at the end, and resume")
    parser.add_argument("--stop-after", type=int, metavar="UPDATES")
    args = parser.parse_args(arguments)

    splits = read_cifar(args.data) if args.data else read_digits()
    statistics = (CIFAR_MEAN, CIFAR_STD) if args.data else (0.3, 0.38)
    plain = CropFlipNormalize(*statistics, padding=0, flip=False)
    # The digits are 8 pixels wide and have no mirror image.
    augment = CropFlipNormalize(*statistics, padding=2) if args.data else plain
    options = {"layout": args.layout, "mask_key": "weights"}
    loader = DataLoader(
        splits[0], global_batch_size=128, shuffle=True, batch_transform=augment, **options
    )
    validation, test = (
        DataLoader(part, global_batch_size=1024, batch_transform=plain, **options)
        for part in splits[1:]
    )

    optimizer = optax.nadamw(optax.cosine_decay_schedule(1e-2, args.epochs * len(loader)))
    params = Network().init(jax.random.key(0), np.float32(splits[0]["inputs"][:1]))
    state = jax.device_get((params, optimizer.init(params)))
    train, evaluate = build_steps(args.layout, optimizer)

    def report(name: str, loader: DataLoader) -> None:
        loss, correct, count = np.sum([jax.device_get(evaluate(state, b)) for b in loader], axis=0)
        print(f"{name}: {correct:.0f} of {count:.0f} correct, loss {loss / count:.4f}")

    manager = args.checkpoints and ocp.CheckpointManager(args.checkpoints.resolve())
    if manager and manager.latest_step() is not None:
        items = ocp.args.Composite(
            model=ocp.args.StandardRestore(state), data=ocp.args.JsonRestore()
        )
        restored = manager.restore(manager.latest_step(), args=items)
        state = restored.model
        loader.load_state_dict(restored.data)
        print(f"Resumed at epoch {loader.epoch}, batch {loader.index}")

    for batch, step in loader.steps(max(args.epochs - loader.epoch, 0)):
        # Waiting keeps CPU devices that outnumber the cores from starving each other's sums.
        state = jax.block_until_ready(train(state, batch, step.weights))
        if step.is_last:
            report(f"Epoch {step.epoch}", validation)
        if step.update + 1 == args.stop_after:
            break
    report("Test", test)

    if manager and loader.step:
        model, data = ocp.args.StandardSave(state), ocp.args.JsonSave(loader.state_dict())
        manager.save(loader.step.update + 1, args=ocp.args.Composite(model=model, data=data))
        manager.close()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
