"""Runs the benchmarks and prints a Markdown table for each."""

import argparse
import os
import platform

import numpy as np
import psutil
import torch

from benchmarks import cifar, memory, naflex, partitioned, startup, throughput, tokens

BENCHMARKS = {
    "throughput": throughput.main,
    "startup": startup.main,
    "memory": memory.main,
    "partitioned": partitioned.main,
    "cifar": cifar.main,
    "tokens": tokens.main,
    "naflex": naflex.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {', '.join(unknown)}")
    print(
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, NumPy {np.__version__}, PyTorch {torch.__version__}"
    )
    for name in names:
        print(f"\n## {name}\n", flush=True)
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
