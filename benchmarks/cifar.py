"""CIFAR's augmentation: pad by 4, crop, flip and normalise 45,000 images of 32x32, at batch 128."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.race import OURS, Setting, Work, print_races
from benchmarks.samples import COUNTS

ROWS, SAMPLES = 128, 44_928  # whole batches
MEAN, STD = np.float32([0.4914, 0.4822, 0.4465]), np.float32([0.2470, 0.2435, 0.2616])


@cache
def data() -> dict[str, np.ndarray]:
    images = np.random.default_rng(0).integers(256, size=(SAMPLES, 32, 32, 3), dtype=np.uint8)
    return {"inputs": images, "targets": np.arange(SAMPLES, dtype=np.int32) % 10}


class WithTorchvision:
    """As `torchvision.datasets.CIFAR10` reads."""

    def __init__(self) -> None:
        from PIL import Image
        from torchvision import transforms as t

        steps = t.RandomCrop(32, 4), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)
        self.data, self.transform = data(), t.Compose([Image.fromarray, *steps])

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {
            "inputs": self.transform(self.data["inputs"][id]),
            "targets": self.data["targets"][id],
        }


def ours(framework: str, workers: int) -> Iterable[Any]:
    from evenfeed.vision import CropFlipNormalize

    if framework == "torch":
        from evenfeed.torch import DataLoader
    else:
        from evenfeed.jax import DataLoader

        eight_devices()
    augment = CropFlipNormalize(MEAN, STD, layout="NCHW" if framework == "torch" else "NHWC")
    options = {"num_workers": workers, "persistent_workers": True}
    return DataLoader(data(), ROWS, shuffle=True, batch_transform=augment, **options)


def eight_devices() -> Any:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    return jax.NamedSharding(jax.make_mesh((8,), ("batch",)), jax.P("batch"))


def placed(batches: Iterable[Any]) -> Iterator[Any]:
    import jax

    sharding = eight_devices()
    return (jax.device_put(batch, sharding) for batch in batches)


def augment_one(id: int, rng: np.random.Generator) -> dict[str, Any]:
    padded = np.zeros((40, 40, 3), np.uint8)
    padded[4:36, 4:36] = data()["inputs"][id]
    top, left, flip = rng.integers([9, 9, 2])
    crop = padded[top : top + 32, left : left + 32][:, :: 1 - 2 * flip]
    return {"inputs": crop * (1 / (255 * STD)) - MEAN / STD, "targets": data()["targets"][id]}


def augment_many(ids: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
    padded = np.zeros((len(ids), 40, 40, 3), np.uint8)
    padded[:, 4:36, 4:36] = data()["inputs"][ids]
    windows = np.lib.stride_tricks.sliding_window_view(
        padded.reshape(-1, 40, 120), (32, 96), (1, 2)
    )
    tops, lefts, flips = rng.integers([9, 9, 2], size=(len(ids), 3)).T
    crops = windows[np.arange(len(ids)), tops, 3 * lefts].reshape(-1, 32, 32, 3)
    crops[flips == 1] = crops[flips == 1, :, ::-1]
    images = crops.reshape(len(ids), -1) * np.tile(1 / (255 * STD), 1024)
    images -= np.tile(MEAN / STD, 1024)
    return {"inputs": images.reshape(crops.shape), "targets": data()["targets"][ids]}


def with_grain(vectorised: bool, workers: int) -> Iterable[Any]:
    import grain

    ids = grain.MapDataset.range(SAMPLES).seed(0).shuffle().repeat()
    if vectorised:
        return placed(peers.grain_batches(ids.batch(ROWS).random_map(augment_many), workers))
    return placed(peers.grain_batches(ids.random_map(augment_one).batch(ROWS), workers))


def with_tf_data() -> Iterable[Any]:
    """AlgoPerf's stages: repeat, shuffle 16 batches, augment statelessly, batch and prefetch."""
    import tensorflow as tf

    def augment(index: Any, sample: dict[str, Any]) -> dict[str, Any]:
        crop, flip = tf.unstack(tf.random.split(tf.stack([index, 0]), 2))
        image = tf.image.resize_with_crop_or_pad(sample["inputs"], 40, 40)
        image = tf.image.stateless_random_crop(image, (32, 32, 3), crop)
        image = tf.cast(tf.image.stateless_random_flip_left_right(image, flip), tf.float32)
        return {**sample, "inputs": (image - 255 * MEAN) / (255 * STD)}

    dataset = tf.data.Dataset.from_tensor_slices(data()).repeat().shuffle(16 * ROWS)
    dataset = dataset.enumerate().map(augment, tf.data.AUTOTUNE).batch(ROWS, drop_remainder=True)
    return placed(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def is_normalised(shape: tuple[int, ...], batch: Any) -> bool:
    images = np.asarray(batch["inputs"])
    return (images.shape, images.dtype) == ((ROWS, *shape), np.float32) and 1 < images.std() < 1.6


def main() -> None:
    to_tensors = {
        OURS: peers.by_workers(ours, "torch", counts=COUNTS),
        "PyTorch, torchvision": peers.by_workers(
            peers.pytorch, WithTorchvision, ROWS, counts=COUNTS
        ),
    }
    to_devices = {
        OURS: peers.by_workers(ours, "jax", counts=COUNTS),
        "Grain, NumPy by sample": peers.by_workers(with_grain, False, counts=COUNTS),
        "Grain, NumPy by batch": peers.by_workers(with_grain, True, counts=COUNTS),
        "tf.data": {"autotuned": Setting(with_tf_data)},
    }
    print_races(
        [
            Work("CIFAR, to tensors", ROWS, partial(is_normalised, (3, 32, 32)), to_tensors),
            Work("CIFAR, to 8 JAX devices", ROWS, partial(is_normalised, (32, 32, 3)), to_devices),
        ]
    )
