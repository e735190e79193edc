"""Fails each program that still has gloo's threads at its exit.

Such a thread aborts Python only now and then, so a test would seldom notice it otherwise.
"""

import atexit
import os
import sys
from pathlib import Path


@atexit.register
def fail_if_gloo_runs():
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        print("Gloo's threads are still running at the exit.", file=sys.stderr, flush=True)
        os._exit(1)
