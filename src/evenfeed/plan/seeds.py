"""Keyed hashing, from which all of evenfeed's randomness comes, and the labels that it hashes.

Saved states rely on these exact values, so they use neither NumPy's generators nor `hash`.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from evenfeed.util.arrays import Array, Ids

Words = NDArray[np.uint64]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Label:
    """Names each use of a seed, so that no two uses draw the same numbers.

    Never change a text here: resumed runs would get another order or other augmentation.
    """

    # These decide the order of samples.
    ORDER = "order"
    BUCKET = "bucket"
    STEPS = "steps"
    DRAW = "draw"
    LANE = "lane"
    LINE = "line"
    SHARE = "share"
    BLOCK_LINE = "line of blocks"
    IN_BLOCK = "within a block"
    MIX_SOURCE = "source of a mixture"
    PACKING = "documents of equal length"
    SCAN = "scan"
    STREAM_BLOCK = "block"
    STREAM_FILES = "shards"

    # These name a generator.
    CONTEXT_RNG = "context.rng"
    STEP_RANDOM = "step.random"
    CROP_FLIP = "CropFlipNormalize"
    MIXING = "image_loader mixing"
    ERASING = "image_loader erasing"
    PYTHON = "random"
    NUMPY = "numpy.random"
    TORCH = "torch"

    # These name the code for which the global generators are seeded.
    READ = "read"
    TRANSFORM = "transform"
    BATCH = "batch"
    SET_EPOCH = "set_epoch"
    SAMPLER = "sampler"
    WORKER = "worker"
    WORKER_OF_RANK = "rank {}"
    WORKER_OF_HOST = "host {}"
    DEVICE_TRANSFORM = "device_transform"
    STREAM_OPEN = "open"
    STREAM_FILLER = "filler"
    STREAM_READ = "block {block} of {rank} {shard}"
    STREAM_READ_ALIKE = "any"
    STREAM_BATCH = "batch of {first_id}"
    STREAM_BATCH_TRANSFORM = "batch_transform {rank} {index}"


def derive_key(*parts: int | str) -> int:
    """A 64-bit key. Parts are hashed, not added, so (seed 1, epoch 2) is unrelated to (2, 1)."""
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix(words: Words) -> Words:
    """Scramble `words` in place with SplitMix64's finaliser, a bijection on 64 bits."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hash_counters(key: int | Words, counters: Ids) -> Words:
    """One random word for each counter. Under one key, distinct counters never collide."""
    return mix(counters.astype(np.uint64) * _GOLDEN_RATIO + np.asarray(key, np.uint64))


def to_uniform(words: Words) -> NDArray[np.float64]:
    """Numbers in [0, 1)."""
    return np.asarray((words >> np.uint64(11)) * 2.0**-53)


def digest(array: Array) -> str:
    """A short text that identifies a large array in a state."""
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashlib.blake2b(little.data, digest_size=8).hexdigest()
