"""A plugin for `make test-compat`: skips the tests whose library is missing or too old."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="modules that are not installed, with spaces")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_left_out((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_left_out((yield), item)


def skipped_if_left_out(report, node):
    # The text also covers an import that fails in a worker or in a launched rank.
    missing = re.search(r"No module named '(\w+)", report.longreprtext) if report.failed else None
    if missing and missing[1] in node.config.getoption("--without").split():
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 0, f"needs {missing[1]}")
    # A stream's state of version 1 is an archive, which an older PyTorch must not be given.
    elif report.failed and re.search(r"PyTorch 2\.5\.0\S* cannot load safely", report.longreprtext):
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 0, "needs PyTorch 2.6")
    # Decoding on the GPU is an extra that declares a later PyTorch than the others.
    elif report.failed and "evenfeed needs torch 2.11 or later" in report.longreprtext:
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 0, "needs PyTorch 2.11")
    return report
