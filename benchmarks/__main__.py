"""Runs the benchmarks, and writes their tables and a chart into docs/ and the README."""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from benchmarks.chart import draw
from benchmarks.headlines import headlines

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
README = Path(__file__).parent.parent / "README.md"
BENCHMARKS = {
    "sweep": "sweep.__main__:ratios",
    "sweep-costs": "sweep.__main__:costs",
    "small": "samples:small",
    "large": "samples:large",
    "decoding": "samples:decoding",
    "streams": "streams:main",
    "files": "files:speed",
    "shuffling": "files:shuffling",
    "corpus": "corpus:main",
    "packing": "packing:main",
    "duration-reads": "durations:reads",
    "durations": "durations:beside_lhotse",
    "raw-text": "raw_text:speed",
    "raw-rows": "raw_text:quality",
    "bare-scan": "files:scanning",
    "scan-start": "scans:main",
    "scan-mixture": "nodes:main",
    "arrays": "arrays:main",
    "chunks": "chunks:main",
    "cifar": "cifar:main",
    "imagenet": "imagenet:main",
    "naflex": "naflex:main",
    "stragglers": "waiting:stragglers",
    "boundary": "waiting:boundary",
    "auto": "samples:auto",
    "ray": "remote:main",
    "gpu": "gpu:main",
    "tokens": "tokens:main",
    "balance": "balance:main",
    "startup": "startup:main",
    "planning": "planning:main",
    "scale": "scale:main",
    "listing": "listing:main",
    "memory": "memory:main",
    "partitioned": "partitioned:main",
}
PACKAGES = "numpy pyarrow torch torchdata grain spdl timm jax tensorflow-cpu transformers"


def run(name: str) -> str:
    """In an interpreter of its own, which has imported only what it needs."""
    module, function = BENCHMARKS[name].split(":")
    command = [sys.executable, "-c", f"from benchmarks.{module} import {function}; {function}()"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {distribution.name.lower() for distribution in distributions()}
    packages = [package for package in PACKAGES.split() if package in installed]
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        + ", ".join(f"{package} {version(package)}" for package in packages)
        + "."
    )


def write(name: str, text: str, page: Path = PAGE) -> None:
    start, end = f"<!-- {name} -->", "<!-- end -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n{text}\n\n{end}{rest.split(end, 1)[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--print", action="store_true", help="leave docs/ as it is")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {', '.join(unknown)}")
    print(describe_machine(), flush=True)
    for name in args.names or BENCHMARKS:
        tables = run(name)
        print(f"\n## {name}\n\n{tables or 'Nothing to measure on this machine.'}", flush=True)
        if tables and not args.print:
            if not args.names:
                write("machine", describe_machine())
            elif describe_machine() not in PAGE.read_text():  # the other tables are another's
                tables += f"\n\nMeasured on {describe_machine()}"
            write(name, tables)
            draw(PAGE.read_text(), PAGE.with_suffix(".svg"))
            write("headlines", headlines(PAGE.read_text()), README)


if __name__ == "__main__":
    main()
