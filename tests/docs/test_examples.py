"""The manual's code blocks run, and so do the programs that it shows first."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.docs.blocks import blocks_of, run_page
from tests.support import ROOT, run_command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def programs_must_stop_gloo(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/docs/at_exit"), prepend=os.pathsep)


def write_images():
    from PIL import Image

    for n in range(48):
        folder = Path("imagenet", "train" if n < 40 else "val", f"class{n % 2}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((60 + n, 50), 40).convert("RGB").save(folder / f"{n}.jpg")


def copy_robots():
    shutil.copytree(ROOT / "tests/fixtures/lerobot/v3.0", "data/kitchen")
    shutil.copytree(ROOT / "tests/fixtures/lerobot/v2.1", "data/table")


# These pages expect readers to have files of their own.
DATA = {"images.md": write_images, "robots.md": copy_robots}
# The reference's examples are those of the docstrings, which have a test of their own.
RUNNABLE = [page for page in PAGES if blocks_of(page) and page.name != "reference.md"]


def case(page):
    is_slow = page.name == "jax.md" or "```console" in page.read_text()
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", [case(page) for page in RUNNABLE])
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if page.name in DATA:
        DATA[page.name]()
    if page.name == "jax.md":
        # Once JAX has run in this process, other tests' workers would be spawned.
        run_command(sys.executable, ROOT / "tests/docs/blocks.py", page, cwd=tmp_path)
    else:
        run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_left_out_without_a_reason(page):
    blocks = blocks_of(page)
    assert 2 * len(blocks) == page.read_text().count("```")
    commands = "".join(block.code for block in blocks if block.language == "console")
    for block in blocks:
        assert block.title in commands
        if test := re.fullmatch(r"Run by (\S+)\.", block.excuse):
            assert f"docs/{page.name}" in (ROOT / test[1]).read_text()
        elif (
            block.excuse in ("Needs a cluster.", "Needs that program.")
            and block.language == "python"
        ):
            compile(block.code, page.name, "exec")
        elif block.excuse == "Needs a cluster.":
            run_command("bash", "-n", "-c", block.code)
        elif block.excuse:
            assert re.findall(r"^\S+ \S+", block.code, re.MULTILINE) == ["make demo", "make test"]


@pytest.mark.parametrize(
    "block", ["python\nassert 1 == 2", "console\n$ echo 1\n2", "console\n$ false", "py\npass"]
)
def test_a_wrong_block_fails(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError):
        run_page(page)


@pytest.mark.slow
def test_the_demo_survives_a_kill_and_proves_it(tmp_path):
    demo = ROOT / "examples/resume_on_other_ranks.py"
    output = run_command(sys.executable, demo, "--epochs=3", "--resume-ranks=1", cwd=tmp_path)
    assert "resumed at epoch 1, batch 11 of 30" in output
    assert "Trained on 3 times: 1437 of 1437 samples" in output
    assert "Tested on 360 of 360 samples" in output


@pytest.mark.slow
def test_the_packed_mixture_learns_and_resumes_with_new_weights_after_a_kill(tmp_path):
    example = ROOT / "examples/packed_mixture.py"
    output = run_command(sys.executable, example, "--updates=16", "--resume-ranks=1", cwd=tmp_path)
    lines = re.findall(r"update (\d+): loss (\S+) on (\d+) rows of prose", output)
    updates, losses, prose = (
        [float(value) for value in column] for column in zip(*lines, strict=True)
    )
    assert updates == [*range(10), *range(8, 16)]
    assert prose == [18] * 10 + [6] * 8
    assert losses[-1] < losses[0] - 1.5
    assert output.count("192 rows") == output.count("none repeated early or skipped") == 2
