"""A plugin for `make test-compat`: skips the tests whose library is missing or too old."""

import re

import pytest

NEWER_NEEDED = {
    # A stream's state of version 1 is an archive, which an older PyTorch must not be given.
    r"PyTorch 2\.5\.0\S* cannot load safely": "PyTorch 2.6",
    # Decoding on the GPU is an extra that declares a later PyTorch than the others.
    r"evenfeed needs torch 2\.11 or later": "PyTorch 2.11",
    # Gradients are compared in float64, for which an older transformers cannot mask CLIP's text.
    r"(?s)_make_causal_mask.*to type float without overflow": "a newer transformers",
}


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="modules that are not installed, with spaces")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_left_out((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_left_out((yield), item)


def skipped_if_left_out(report, node):
    if not report.failed:
        return report
    absent = node.config.getoption("--without").split()
    # The text also covers an import that fails in a worker or in a launched rank.
    needs = {rf"No module named '{name}\b": name for name in absent} | NEWER_NEEDED
    for pattern, needed in needs.items():
        if re.search(pattern, report.longreprtext):
            report.outcome = "skipped"
            report.longrepr = (str(node.path), 0, f"needs {needed}")
            break
    return report
