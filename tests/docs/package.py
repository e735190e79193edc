"""Builds and installs evenfeed away from the checkout."""

import shutil
import sys

from tests.support import ROOT, run_command


def make_repository(folder):
    """It has the working tree's files, which a clone would lack until they are committed."""
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run_command("git", *command, cwd=source)
    return source


def build_wheel(source):
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=source.parent)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def make_environment(folder):
    """Returns its Python, and the command for pip in it."""
    run_command(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    return python, [sys.executable, "-m", "pip", "--python", python]
