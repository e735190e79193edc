"""Shards from Mosaic's own writer, and the values that its own reader gave for them.

    pip install mosaicml-streaming==0.13.0
    python -m tests.files.mds_fixture

Its pins clash with the tests', so install it apart. This writes only to tests/fixtures/mds.
"""

import json
import shutil
import tempfile
from decimal import Decimal
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent.parent / "fixtures/mds"
COMPRESSIONS = ("zstd:7", "gz", "bz2", "br", "snappy")
NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
NUMBERS.remove("float8")


def described(value):
    """A value with its types, as JSON."""
    if isinstance(value, dict):
        return [[key, described(each)] for key, each in value.items()]
    if isinstance(value, list):
        return [described(each) for each in value]
    if isinstance(value, Image.Image):
        return f"{type(value).__name__} {value.mode} {value.size} {value.tobytes().hex()}"
    if isinstance(value, np.ndarray | np.generic):
        return f"{type(value).__name__} {value.dtype} {value.shape} {value.tobytes().hex()}"
    return f"{type(value).__name__} {value!s}"


def _of_every_encoding(n):
    """Each column is named by its encoding."""
    rng = np.random.default_rng(n)
    image = Image.fromarray(rng.integers(0, 256, (2, 1 + n, 3), np.uint8))
    # A flat grey is the same in every version of libjpeg.
    grey = Image.new("L", (1 + n, 2), 128)
    jpeg = BytesIO()
    grey.save(jpeg, "JPEG")
    return {
        **{name: np.dtype(name).type(n + 1) * (1 if "u" in name else -3) for name in NUMBERS},
        **{f"ndarray:{name}": np.arange(n + 1).astype(name) for name in NUMBERS},
        "bytes": rng.bytes(n),
        "str": "é\n" * n,
        "int": -(2**40) * n,
        "json": {"a": [n, None, 0.5], "b": "ü"},
        "str_int": 10**30 + n,
        "str_float": 0.1 * n,
        "str_decimal": Decimal("1.10") * n,
        "ndarray": np.arange([6, 256, 2][n])
        .astype(["float16", "uint8", "int64"][n])
        .reshape(-1, 1),
        "ndarray:float32:2,3": rng.random((2, 3), np.float32),
        "pil": image.convert(["RGB", "1", "F"][n]),
        "png": image,
        "jpeg": grey,
        "jpeg_array": [jpeg.getvalue()] * (1 + n % 2),
        "list[pil]": [image] * n,
        "list[png]": [image] * n,
        "list[jpeg]": [grey] * (n % 2),
    }


def main():
    from streaming import MDSWriter, StreamingDataset
    from streaming.base.util import merge_index

    def write(name, columns, samples, **options):
        with MDSWriter(out=str(FOLDER / name), columns=columns, **options) as writer:
            for sample in samples:
                writer.write(sample)

    def read(name):
        # It decompresses shards beside themselves.
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(FOLDER / name, f"{scratch}/copy")
            dataset = StreamingDataset(local=copy, batch_size=1)
            return [described(dataset[id]) for id in range(dataset.num_samples)]

    for name in ("encodings", "merged", "pickled"):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    samples = [_of_every_encoding(n) for n in range(3)]
    write("encodings", {name: name for name in samples[0]}, samples)
    columns = {"id": "int", "text": "str", "seconds": "float32"}
    for part, compression in enumerate([None, *COMPRESSIONS]):
        ids = range(10 * part, 10 * part + 10)
        samples = [{"id": id, "text": "word " * (id % 4), "seconds": id / 4} for id in ids]
        write(f"merged/{part}", columns, samples, compression=compression, size_limit=400)
    merge_index(str(FOLDER / "merged"))
    write("pickled", {"id": "int", "thing": "pkl"}, [{"id": 1, "thing": {2}}])
    values = {name: read(name) for name in ("encodings", "merged")}
    (FOLDER / "values.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    main()
