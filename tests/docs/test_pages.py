"""The manual's links lead somewhere, and its generated parts are up to date."""

import importlib
import re
import shutil
import subprocess
import tomllib

import pytest

from benchmarks.headlines import headlines
from tests.support import ROOT
from tools import manual, reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_work_in_plain_markdown(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("link", ["missing.md", "index.md#missing", "../examples/missing.py"])
def test_a_broken_link_fails_the_site(link, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    page = tmp_path / "docs/index.md"
    page.parent.mkdir()

    start = (
        "# Start\n\n[A page](index.md#start) and [a program](../examples/elastic.py) on zebras\n"
    )
    page.write_text(start)
    manual.build(tmp_path)
    assert (tmp_path / "site/examples/elastic.html").exists()
    assert "zebras" in (tmp_path / "site/search.json").read_text()

    page.write_text(f"{start}[A broken link]({link})")
    with pytest.raises(subprocess.CalledProcessError):
        manual.build(tmp_path)


def test_the_site_lists_every_page():
    parts = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed = [page for part in parts for pages in part.values() for page in pages]
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.render(), "Run `make docs`."


@pytest.mark.parametrize(
    "module",
    ["", "accelerate.", "jax.", "lerobot.", "lightning.", "torch.", "transformers.", "vision."],
)
def test_the_reference_has_every_exported_name(module):
    exported = importlib.import_module(f"evenfeed.{module}".rstrip(".")).__all__
    page = reference.PAGE.read_text()
    assert [name for name in exported if f"### `evenfeed.{module}{name}`" not in page] == []


def test_the_readme_has_the_figures_of_the_benchmarks():
    assert headlines((ROOT / "docs/benchmarks.md").read_text()) in (ROOT / "README.md").read_text()
