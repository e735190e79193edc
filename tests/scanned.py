"""A small corpus for `Scan` under each interface, and a count of what is tokenised of it."""

import tempfile

from evenfeed import Loader, Mix, Packed, Parquet, Scan
from tests.files.writing import write_parquet
from tests.support import take

BLOCK = 16
LANES = 8
ROW = 16
OPTIONS = {"global_batch_size": 16, "shuffle": True, "seed": 0}
# By this update, each lane has gone through more than five blocks.
FAR = 24

tokenised = []


def write(folder):
    """The texts are long enough to make each block a chunk, and give few tokens."""
    (folder / "data").mkdir(parents=True)
    for file in range(LANES):
        ids = range(file * 12 * BLOCK, (file + 1) * 12 * BLOCK)
        rows = [{"id": id, "text": f"{id:8}" * 1100} for id in ids]
        options = {"row_group_size": BLOCK, "use_dictionary": False, "write_statistics": False}
        write_parquet(folder / f"data/{file}.parquet", rows, **options)
    return folder


def tokens(sample):
    id = sample["id"]
    tokenised.append(id)
    return [2 + id // 100, 2 + id % 100, *range(2, 4 + id % 5)]


def scan(folder, **options):
    """Each has an empty cache, so only a state can tell it where it is."""
    files = Parquet(folder / "data/*.parquet", cache_dir=tempfile.mkdtemp(dir=folder))
    return Scan(files, lanes=LANES, **options)


def rows(folder, strategy="concat", **options):
    documents = scan(folder, **options)
    return Packed(documents, ROW, tokens=tokens, strategy=strategy, eos_id=1, tokens_version="1")


def mixture(folder, samples=10**9):
    indexed = Packed([{"input_ids": [id] * ROW} for id in range(2, 99)], ROW)
    return Mix({"scan": rows(folder), "indexed": indexed}, [7, 1], samples)


KINDS = {"packed": rows, "mixed": mixture}


def ids_of(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def unbroken(dataset, count, **options):
    return ids_of(take(Loader(dataset, **OPTIONS | options).forever(), count))


def assert_resumes_on_two_ranks(folder, state, update):
    """The steps are the unbroken run's, and the first costs two blocks a lane at most."""
    halves = []
    for rank in range(2):
        loader = Loader(rows(folder), **OPTIONS, rank=rank, world_size=2)
        loader.load_state_dict(state)
        tokenised.clear()
        loader.peek()
        assert 0 < len(tokenised) <= 2 * BLOCK * LANES // 2
        halves.append(ids_of(take(loader, 4)))
    steps = [first + second for first, second in zip(*halves, strict=True)]
    assert steps == unbroken(rows(folder), update + 4)[update:]
