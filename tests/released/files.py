"""File sources, mixtures and packed rows, whose indexes and states must open in later releases.

    python -m tests.released.files

This writes the fixture of the current index format, and refuses to rewrite one that is there.
"""

import json
import shutil
import sys

import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

from evenfeed import JsonLines, Loader, Mix, Packed, Parquet, Ranges, Tar, Tokens
from evenfeed.sources.files.cache import VERSION
from tests.files.writing import write_json_lines, write_parquet, write_tar
from tests.released.golden import FOLDER
from tests.support import take

FIXTURES = FOLDER.parent


class Timeless(MemoryFileSystem):
    """An index is named by its file's path and time, which a checkout does not keep."""

    cachable = False

    def info(self, path, **options):
        return {**super().info(path, **options), "created": "the only version"}


def filesystem_of(fixture):
    filesystem = Timeless()
    for path in (fixture / "data").iterdir():
        filesystem.pipe_file(f"/data/{path.name}", path.read_bytes())
    # These two are large enough to be cut into several blocks and groups.
    filesystem.pipe_file("/large/a.bin", np.arange(200_000, dtype="<u4").tobytes())
    rows = ({"id": id, "input_ids": [id] * (1 + id * id % 23)} for id in range(4500))
    filesystem.pipe_file("/large/a.jsonl", "\n".join(map(json.dumps, rows)).encode())
    return filesystem


def sources(filesystem, cache):
    options = {"filesystem": filesystem, "cache_dir": cache, "lanes": 3}
    lines = JsonLines("/large", **options)
    found = {
        "Parquet": Parquet("/data", **options),
        "gzip": JsonLines("/data", **options),
        "tar": Tar("/data", **options),
        "tokens": Tokens("/large", 4, dtype="uint32", stride=3, **options),
        "lines": lines,
        "ranges": Ranges(lines, [3000, 10], [4000, 2000]),
        "packed": Packed(lines, 20),
    }
    stages = [(0, [1, 2, 3]), (20, [3, 0.5, 1])]
    mix = Mix({name: found[name] for name in ("packed", "Parquet", "tar")}, stages, 42)
    return found | {"mix": mix}


def describe(sample, context):
    held = np.unique(sample["input_ids"]).tolist() if "input_ids" in sample else int(sample["id"])
    return [context.id, held, int(context.rng.integers(1000))]


def loader_of(source, batch_size=6):
    return Loader(source, batch_size, shuffle=True, seed=1, transform=describe, collate_fn=list)


def save(source):
    """The state is from the end of the second epoch, so the third follows at once."""
    loader = loader_of(source)
    loader.seek(2 * len(loader) - 2)
    return {"state": loader.state_dict(), "next": take(loader.forever(), 4)}


def write(fixture):
    data = fixture / "data"
    data.mkdir(parents=True)
    write_parquet(data / "a.parquet", [{"id": id} for id in range(30)], row_group_size=7)
    write_tar(data / "a.tgz", [(f"{id}.id", b"%d" % id) for id in range(20)], "w:gz")
    for part in range(2):
        write_json_lines(data / f"{part}.jsonl.gz", [{"id": id} for id in range(part, 30, 2)])
    found = sources(filesystem_of(fixture), fixture)
    lines = [f"{json.dumps(name)}: {json.dumps(save(source))}" for name, source in found.items()]
    (fixture / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    fixture = FIXTURES / f"files-v{VERSION}"
    if fixture.exists():
        sys.exit(f"{fixture} is there. Raise the cache's VERSION if the format has changed.")
    write(fixture)
    shutil.rmtree(fixture / "blocks")
