"""Builds the manual into site/, with a page for each program in examples/."""

import re
import shutil
import subprocess
import sys
from pathlib import Path


def build(root: Path) -> None:
    # zensical.toml names this folder.
    pages = root / "build/manual"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(root / "docs", pages)
    for page in pages.glob("*.md"):
        text = re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", page.read_text())
        page.write_text(text)

    (pages / "examples").mkdir()
    for program in root.glob("examples/*.py"):
        text = f"# examples/{program.name}\n\n```python\n{program.read_text()}```\n"
        (pages / f"examples/{program.stem}.md").write_text(text)

    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    subprocess.run(command, cwd=root, check=True)


if __name__ == "__main__":
    build(Path(__file__).parent.parent)
