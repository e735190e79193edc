"""The package works outside the checkout. tests/install/ tries its extras too."""

import re

import pytest

from tests.docs.blocks import blocks_of
from tests.docs.package import build_wheel, make_environment, make_repository
from tests.support import ROOT, run_command


@pytest.mark.slow
def test_the_first_example_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    source = make_repository(tmp_path)
    wheel = build_wheel(source)
    python, pip = make_environment(tmp_path / "venv")
    example = next(each for each in blocks_of(ROOT / "docs/index.md") if each.language == "python")

    run_command(*pip, "install", "--no-compile", "--no-deps", "numpy", wheel)
    run_command(python, "-c", example.code, cwd=tmp_path)
    with_workers = "import evenfeed; print(evenfeed.Loader(range(4), 2, num_workers=1).peek())"
    assert run_command(python, "-c", with_workers, cwd=tmp_path) == "[0 1]\n"
    assert list(tmp_path.glob("venv/lib/*/site-packages/evenfeed/py.typed"))

    run_command(*pip, "uninstall", "--yes", "evenfeed")
    run_command(*pip, "install", f"git+{source.as_uri()}")
    run_command(python, "-c", example.code, cwd=tmp_path)

    # A package index shows this text, and cannot follow a relative link.
    (metadata,) = tmp_path.glob("venv/lib/*/site-packages/evenfeed-*/METADATA")
    description = metadata.read_text()
    assert "quickstart (`docs/index.md`)" in description
    assert re.findall(r"\]\((?!https://).*?\)", description) == []
