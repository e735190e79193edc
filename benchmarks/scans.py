"""What a scan reads and holds: at its start, over a long run, and on the nodes of a mixture."""

import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import corpora
from benchmarks.corpus import Remote, finish_reading_ahead
from benchmarks.harness import in_new_interpreter, isolated, print_header, print_row
from benchmarks.usage import cpu_seconds, own_and_mapped_mib
from evenfeed import JsonLines, Loader, Mix, Packed, Parquet, Scan

EOS = 50256
LENGTH = 1024
ROWS = 64
LONG_RUN_BATCHES = 2000
SOURCES = 40
NODES = 8
MIXED_ROWS = 1024
MIXED_STEPS = 200


def gpt2() -> Tokenizer:
    """`make bench` has downloaded it."""
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=True)
    return Tokenizer.from_file(path)


class Words:
    """Four bytes make a token, as in prose. This is quick enough for long runs."""

    count = 0

    def __call__(self, sample: dict[str, str]) -> np.ndarray:
        text = sample["text"].encode()
        Words.count += len(text) // 4
        return np.frombuffer(text, np.int32, len(text) // 4)


def write_original(path: Path, group_rows: int) -> None:
    corpora.write_documents(path, corpora.real_documents(16 << 20), group_rows)


def link(original: Path, folder: Path, count: int) -> str:
    """Links take no room, and evenfeed takes those in different folders for different files."""
    folder.mkdir()
    for number in range(count):
        os.link(original, folder / f"{number:06}{original.suffix}")
    return str(folder)
