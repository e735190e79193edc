"""Each public class's docstring has an example, and the example gives what it shows."""

import doctest
import importlib
import inspect
import os
import sys

from tests.support import ROOT, run_command

MODULES = [
    "",
    ".accelerate",
    ".jax",
    ".lerobot",
    ".lightning",
    ".torch",
    ".transformers",
    ".vision",
]


def public_classes():
    for suffix in MODULES:
        module = importlib.import_module(f"evenfeed{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                continue
            # The errors and the warning share the example of EvenfeedError.
            if issubclass(value, Exception) and name != "EvenfeedError":
                continue
            yield f"{module.__name__}.{name}", value


def run_examples():
    faults = []
    for name, value in public_classes():
        test = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, 0)
        if not test.examples:
            faults.append(f"{name} has no example.\n")
        doctest.DocTestRunner(verbose=False).run(test, out=faults.append)
    assert not faults, "".join(faults)


def test_every_public_class_has_an_example_that_runs(tmp_path):
    (tmp_path / "robot-dataset").symlink_to(ROOT / "tests/fixtures/lerobot/v3.0")
    # An example starts JAX, after which a process can no longer fork its workers.
    run_command(sys.executable, "-m", __name__, tmp_path, cwd=ROOT)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    run_examples()
