"""Loaders whose states have notes, and so format version 2.

    python -m tests.released.version_2

This adds the states of new entries to the fixture, and never rewrites one that is there.
"""

import json

from torch.utils.data import DistributedSampler, SubsetRandomSampler

from evenfeed import Loader, Stream
from evenfeed.torch import DataLoader
from tests import streams
from tests.fetch.test_epochs import Reshuffled
from tests.released.golden import FOLDER
from tests.support import Calls, draws, lists, take
from tests.torch import samplers
from tests.torch.test_iterables import RewindsWithState

FIXTURE = FOLDER.parent / "noted-states-v2.json"
DATASET = Calls(9, draws)
LOADERS = {
    "augmentation seed": lambda: DataLoader(DATASET, 2, sampler=DistributedSampler(DATASET, 1, 0)),
    "subset": lambda: DataLoader(DATASET, 2, sampler=SubsetRandomSampler(range(7))),
    "listed": lambda: DataLoader(DATASET, 2, sampler=samplers.FromGlobals(9, "numpy")),
    "batches": lambda: DataLoader(DATASET, batch_sampler=samplers.Ragged(9)),
    "one rank's": lambda: DataLoader(DATASET, 1, sampler=samplers.OfRank(9, 0, 2)),
    "sampler's state": lambda: DataLoader(DATASET, 2, sampler=samplers.KeepsItsPlace(9)),
    "earlier epochs": lambda: DataLoader(Reshuffled(9), 2),
    "iterable": lambda: DataLoader(RewindsWithState(), 3),
    "stream": lambda: stream(2),
    "replayed stream": lambda: stream(2, streams.Plain),
    "dealt stream": lambda: stream(2),
}


def stream(workers, kind=streams.Stateful):
    rows = Stream(kind(48), shuffle_buffer=8)
    return Loader(rows, 4, shuffle=True, num_workers=workers, worker_type="thread")


def save(name):
    loader = LOADERS[name]()
    list(loader)
    if name == "dealt stream":
        earlier = stream(3)
        take(earlier, 2)
        loader.load_state_dict(earlier.state_dict())
    batches = iter(loader)
    take(batches, 2)
    return {"state": loader.state_dict(), "rest": lists(batches) + lists(loader)}


if __name__ == "__main__":
    saved = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    saved |= {name: save(name) for name in LOADERS if name not in saved}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in saved.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
