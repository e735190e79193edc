"""MkDocs hooks that give each program in examples/ a page, because a site has only docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

EXAMPLES = Path(__file__).parent.parent / "examples"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in EXAMPLES.glob("*.py"):
        page = File.generated(
            config,
            f"examples/{path.stem}.md",
            content=f"# examples/{path.name}\n\n```python\n{path.read_text()}```\n",
            inclusion=InclusionLevel.NOT_IN_NAV,
        )
        files.append(page)
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
