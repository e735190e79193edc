"""Train a small language model on a packed mixture, get killed, and resume with new weights.

    python examples/packed_mixture.py

The text comes with Python: its reference manual, saved as Parquet, and the functions of its
library, saved as compressed JSON Lines. The script needs the `files` and `transformers` extras, and
launches itself twice under torchrun. `mixture` and `train` are the parts to copy.
"""

import argparse
import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import evenfeed

ROW_LENGTH = 128
GLOBAL_BATCH_SIZE = 24
END_OF_TEXT = 256  # The other tokens are bytes.
UPDATES_BETWEEN_SAVES = 4
WEIGHTS_BEFORE = {"prose": 0.75, "code": 0.25}
WEIGHTS_AFTER = {"prose": 0.25, "code": 0.75}


def tokenize(sample: dict) -> list[int]:
    return [*sample["text"].encode(), END_OF_TEXT]


def mixture(folder: Path, weights: dict[str, float], updates: int) -> evenfeed.Mix:
    files = {
        "prose": evenfeed.Parquet(folder / "prose", columns=["text"], cache_dir=folder / "cache"),
        "code": evenfeed.JsonLines(folder / "code/*.jsonl.gz", cache_dir=folder / "cache"),
    }
    rows = {
        name: evenfeed.Packed(data, ROW_LENGTH, tokens=tokenize) for name, data in files.items()
    }
    return evenfeed.Mix(rows, weights, num_samples=updates * GLOBAL_BATCH_SIZE)


def train(args: argparse.Namespace) -> None:
    # Only the ranks need these, and they take seconds to import.
    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # Imported later, it would keep the process group from ending.
    from transformers import LlamaConfig, LlamaForCausalLM

    from evenfeed.torch import DataLoader

    dist.init_process_group("gloo")
    is_first_rank = dist.get_rank() == 0
    checkpoint = args.folder / "checkpoint.pt"
    is_resumed = checkpoint.exists()
    mix = mixture(args.folder, WEIGHTS_AFTER if is_resumed else WEIGHTS_BEFORE, args.updates)
    loader = DataLoader(
        mix, global_batch_size=GLOBAL_BATCH_SIZE, shuffle=True, seed=0, num_workers=1
    )

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=END_OF_TEXT + 1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    seen: list[int] = []  # This is only for the proof.
    if is_resumed:
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        seen = saved["seen"]

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for batch, step in loader.steps():
        # With position_ids, no attention_mask and no cache, each document attends only to itself.
        inputs = {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
        loss = parallel(**inputs, use_cache=False, num_items_in_batch=step.global_tokens).loss
        (loss * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(loss := loss.detach())
        ids = [None] * dist.get_world_size()
        dist.all_gather_object(ids, step.ids.tolist())
        seen += [id for of_rank in ids for id in of_rank]

        done = step.update + 1
        if is_first_rank and done % UPDATES_BETWEEN_SAVES == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            # A kill never leaves half of a file that is renamed into place.
            torch.save({**states, "seen": seen}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
        is_killed = not is_resumed and done == args.updates // 2 + 2
        if is_first_rank and (is_killed or step.update % max(args.updates // 10, 1) == 0):
            names = mix.source_of(seen[-GLOBAL_BATCH_SIZE:])
            rows = ", ".join(f"{names.count(name)} rows of {name}" for name in mix.sources)
            print(f"   update {step.update}: loss {loss:.2f} on {rows}", flush=True)
        if is_killed:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    if is_first_rank:
        (args.folder / "seen.json").write_text(json.dumps(seen))
    del parallel  # It holds on to the process group.
    dist.barrier()  # PyTorch 2.5 and 2.6 can hang if the group ends right after a reduction.
    dist.destroy_process_group()


def write_corpus(folder: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    (folder / "prose").mkdir()
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    table = pyarrow.table({"text": list(paragraphs)[:600]})
    pyarrow.parquet.write_table(table, folder / "prose/manual.parquet", row_group_size=50)

    (folder / "code").mkdir()
    for name in ("argparse", "base64", "calendar", "difflib", "heapq", "shutil", "statistics"):
        source = Path(os.__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
        with gzip.open(folder / f"code/{name}.jsonl.gz", "wt") as file:
            for function in re.split(r"\n(?= *def )", source):
                print(json.dumps({"text": function}), file=file)


def launch(ranks: int, folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [__file__, *sys.argv[1:], f"--folder={folder}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if run.returncode and "SIGKILL" not in run.stderr:
        sys.exit(run.stderr)


def demonstrate(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder)
        print(f"1. Train on {args.ranks} rank(s) with {WEIGHTS_BEFORE}, until SIGKILL", flush=True)
        launch(args.ranks, folder)
        print(f"2. Resume on {args.resume_ranks} rank(s) with {WEIGHTS_AFTER}", flush=True)
        launch(args.resume_ranks, folder)

        mix = mixture(folder, WEIGHTS_AFTER, args.updates)
        seen = [mix.locate(id) for id in json.loads((folder / "seen.json").read_text())]
        print()
        for source, rows in mix.sources.items():
            # Whatever the weights and ranks, a source gives its rows in one order of its own.
            own = [row for name, row in seen if name == source]
            alone = evenfeed.Mix({source: rows}, [1], num_samples=len(own))
            expected = evenfeed.Loader(alone, len(own), shuffle=True).ids_at(0).tolist()
            if Counter(own) != Counter(expected):
                sys.exit(f"Rows of {source} were repeated or skipped.")
            epochs = len(own) / len(rows)
            print(f"{source}: {len(own)} rows, {epochs:.2f} epochs, none repeated early or skipped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 3, 4, 6, 8))
    parser.add_argument("--resume-ranks", type=int, default=3, choices=(1, 2, 3, 4, 6, 8))
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.updates < 2 * UPDATES_BETWEEN_SAVES:
        parser.error(f"--updates must be at least {2 * UPDATES_BETWEEN_SAVES}")
    (train if args.folder else demonstrate)(args)


if __name__ == "__main__":
    main()
