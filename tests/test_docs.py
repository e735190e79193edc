"""The manual's examples run, also from an installed package, and so does the demo."""

import ast
import re
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Blocks marked `python` are whole programs; those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_here(example):
    names = {"__name__": "example"}
    try:
        exec(example, names)
    finally:
        # A program's folders go when it exits. Left to the collector, they warn in a later test.
        for value in names.values():
            if isinstance(value, tempfile.TemporaryDirectory):
                value.cleanup()


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page):
        if "import jax" in example:  # once it runs here, other tests' workers would be spawned
            run(sys.executable, "-c", example, cwd=tmp_path)
        else:
            run_here(example)
    for fragment in re.findall(r"^```py\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        ast.parse(fragment)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_first_example_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", python]
    program = [python, "-c", examples(PAGES[0])[0]]

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    run(
        *pip, "install", "--no-compile", "--no-deps", "numpy", *tmp_path.glob("*.whl"), cwd=tmp_path
    )
    assert run(*program, cwd=tmp_path) == "0 10\n"
    with_workers = "import evenfeed; print(evenfeed.Loader(range(4), 2, num_workers=1).peek())"
    assert run(python, "-c", with_workers, cwd=tmp_path) == "[0 1]\n"
    assert list(tmp_path.glob("venv/lib/*/site-packages/evenfeed/py.typed"))

    run(*pip, "uninstall", "--yes", "evenfeed", cwd=tmp_path)
    run(*pip, "install", f"git+{source.as_uri()}", cwd=tmp_path)
    assert run(*program, cwd=tmp_path) == "0 10\n"


@pytest.mark.slow
def test_the_demo_survives_a_kill_and_proves_it(tmp_path):
    demo = ROOT / "examples/resume_on_other_ranks.py"
    output = run(sys.executable, demo, "--epochs=3", "--resume-ranks=1", cwd=tmp_path)
    assert "resumed at epoch 1, batch 11 of 30" in output
    assert "Trained on 3 times: 1437 of 1437 samples" in output
    assert "Tested on 360 of 360 samples" in output


@pytest.mark.slow
def test_the_packed_mixture_learns_and_resumes_with_new_weights_after_a_kill(tmp_path):
    example = ROOT / "examples/packed_mixture.py"
    output = run(sys.executable, example, "--updates=16", "--resume-ranks=1", cwd=tmp_path)
    lines = re.findall(r"update (\d+): loss (\S+) on (\d+) rows of prose", output)
    updates, losses, prose = (
        [float(value) for value in column] for column in zip(*lines, strict=True)
    )
    assert updates == [*range(10), *range(8, 16)]
    assert prose == [18] * 10 + [6] * 8
    assert losses[-1] < losses[0] - 1.5
    assert output.count("192 rows") == output.count("none repeated early or skipped") == 2
