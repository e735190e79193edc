"""The short form of the chaos run. The driver makes the checks, and fails if one does."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the driver adopts orphans with prctl")
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [("dataset", 6), ("scans", 2)])
def test_training_is_unchanged_by_a_lost_node_and_killed_workers(kind, workers):
    command = [sys.executable, "-m", "benchmarks.chaos", f"--kind={kind}"]
    command += [f"--kills={workers + 1}", "--agent-kills=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as driver:
        try:
            output, _ = driver.communicate(timeout=500)
        finally:
            driver.terminate()  # after SIGKILL it could not end its agents
    assert driver.returncode == 0, output
    assert re.findall(r"World size (\d)", output) == ["2", "1", "2"]
    assert f"Killed 1 agents and {workers} workers; {workers} warnings" in output
    assert "No process was left" in output
