"""The audit on real ranks."""

import json
import os
import subprocess
import sys
import time

import pytest

import evenfeed
from evenfeed.tools import main
from tests.support import ROOT, is_gone

EXAMPLE = ROOT / "examples/audit_me.py"
SCANS = """
from evenfeed import JsonLines, Loader, Scan
def f(dataset):
    return Loader(Scan(JsonLines(__file__)), global_batch_size=2)
"""


@pytest.mark.slow
def test_the_command_finds_a_double_split():
    command = [sys.executable, "-m", "evenfeed", "audit", f"{EXAMPLE}:split_twice", "--json"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout, run.stderr
    report = json.loads(run.stdout)
    assert (run.returncode, report["ok"], report["missed"]) == (1, False, 500)
    assert "500 of 1,000 samples are missed" in report["faults"][0]["problem"]
    assert "split twice" in report["faults"][0]["cause"]


@pytest.mark.slow
def test_the_command_passes_evenfeed(capsys):
    assert main(["audit", f"{EXAMPLE}:with_evenfeed", "--samples", "101"]) == 0
    output = capsys.readouterr().out
    assert "Clean" in output
    assert "resumed exactly" in output


@pytest.fixture
def without_torch(monkeypatch, tmp_path):
    """Hides torch from the ranks, as on a machine without it, where they also start sooner."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.usefixtures("without_torch")
class TestTrouble:
    @pytest.mark.slow
    def test_a_hang_is_reported_and_ended(self, tmp_path):
        class Hangs:
            def __init__(self, dataset):
                pass

            def __iter__(self):
                yield [0]
                if os.environ["RANK"] == "1":
                    (tmp_path / "pid").write_text(str(os.getpid()))
                    time.sleep(600)

        [fault] = evenfeed.audit(lambda dataset: Hangs(dataset), timeout=6).faults
        assert fault.kind == "hang"
        assert "rank 1 (epoch 0, after 1 batches)" in fault.problem
        assert is_gone(int((tmp_path / "pid").read_text()))

    @pytest.mark.parametrize(
        ("build", "cause"),
        [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: os._exit(9), "exited with code 9")],
    )
    def test_a_crash_is_reported(self, build, cause):
        [fault] = evenfeed.audit(build).faults
        assert (fault.kind, cause in fault.cause) == ("crash", True)

    @pytest.mark.parametrize(
        ("source", "arguments", "message"),
        [
            ("", ["absent.py:f"], "no file absent.py"),
            ("", ["mine.py"], "FILE.py:FUNCTION"),
            ("", ["mine.py:f", "--ranks=0"], "ranks must be"),
            ("", ["mine.py:f"], "no function f"),
            ("def f(", ["mine.py:f"], "SyntaxError"),
            ("def f(): pass", ["mine.py:f"], "one argument"),
            ("def f(dataset): yield [0]", ["mine.py:f"], "not an iterator"),
            ("def f(dataset): pass", ["mine.py:f"], "must return one loader"),
            ("def f(dataset): return ['text']", ["mine.py:f"], "Cannot tell the samples"),
            (SCANS, ["mine.py:f"], "A Scan has no epochs"),
        ],
    )
    def test_wrong_use_exits_with_2(
        self, source, arguments, message, tmp_path, capsys, monkeypatch
    ):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "mine.py").write_text(source)
        with pytest.raises(SystemExit, match="2"):
            main(["audit", *arguments])
        assert message in capsys.readouterr().err
