"""Records what the release does, in tests/fixtures/released.

A test that fails against these fixtures has found a change that users would see, so they are never
written from later code. To add a scenario, check the release out elsewhere and run:

    PYTHONPATH=THAT_CHECKOUT/src python -m tests.released.write_fixtures
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import evenfeed
from tests.distributed.launch import launch
from tests.released import frameworks, map_style, naflex, pickles, signatures, streams
from tests.released.golden import FOLDER, record

RELEASE = "e13831a"


def require_the_release():
    source = Path(evenfeed.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=source).returncode:
        sys.exit(f"{source} is not that of commit {RELEASE}. Put that commit's src on PYTHONPATH.")


def write_map_style():
    record("draws.json", {name: run() for name, run in map_style.DRAWS.items()})
    orders, on_ranks = map_style.ORDERS, map_style.on_ranks
    record("batches.json", {name: map_style.batches(on_ranks(name)) for name in orders})
    record("states.json", {name: map_style.states(on_ranks(name)[0]) for name in orders})


def write_streams(folder):
    runs = {"alone": {str(case): streams.run(case) for case in streams.CASES}}
    for rank, returned in enumerate(launch("tests.released.two_ranks", 2, folder)["runs"]):
        runs[f"rank {rank}"] = returned
    batches, states = {}, {}
    for place, cases in runs.items():
        batches[place] = {name: given for name, (given, _) in cases.items()}
        states[place] = {str(case): cases[str(case)][1] for case in streams.RESUMED}
        for name, saved in states[place].items():
            assert saved["state"]["step"] == streams.SAVED_AFTER, f"{name} is too short."
    record("streams.json", batches)
    record("stream-states.json.gz", states)  # They are mostly base64, which nobody reads.


def write_checkpoints(folder):
    runs = frameworks.RUNS.items()
    record("checkpoints.json", {name: run.train(folder / name) for name, run in runs})


def write_naflex():
    runs = {
        name: {"state": naflex.state(name), "steps": naflex.steps(naflex.build(name))}
        for name in naflex.AUGMENTATIONS
    }
    record("naflex.json", runs)


def write_pickles():
    batches = {}
    for name, (make, _) in pickles.OBJECTS.items():
        pickles.path_of(name).write_bytes(pickle.dumps(make(), protocol=4))
        batches[name] = pickles.batches(name, make())
    record("pickles.json", batches)


def write_signatures(folder):
    record("signatures.json", signatures.describe(signatures.examples(folder)))
    record("commands.json", signatures.commands())


def main():
    require_the_release()
    os.environ.update(JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    (FOLDER / "pickles").mkdir(parents=True, exist_ok=True)
    write_map_style()
    write_naflex()
    write_pickles()
    for write in (write_streams, write_checkpoints, write_signatures):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))


if __name__ == "__main__":
    main()
