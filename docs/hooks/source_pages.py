"""A MkDocs hook that gives the site a page for each file outside docs/ that the manual links to.

The manual is written to be read in a clone as well, so it has links such as [moons.py](../examples/moons.py).
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+?)/?(#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the generated pages, under source/."""
    pages = [file.content_string for file in files.documentation_pages() if "/" not in file.src_uri]
    targets = {target for page in pages for target, _ in OUTSIDE_LINK.findall(page)}
    for target in sorted(targets):
        # MkDocs itself reports a link to a file that does not exist.
        if (ROOT / target).exists():
            files.append(File.generated(config, f"source/{target}.md", content=page_for(target)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point the manual's links at the generated pages."""
    if "/" in page.file.src_uri:
        return markdown
    return OUTSIDE_LINK.sub(r"](source/\1.md)", markdown)


def page_for(target: str) -> str:
    """Return the Markdown that shows a folder, a Markdown file or a source file."""
    path = ROOT / target
    if path.is_dir():
        names = sorted(name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
        return "\n".join([f"# {target}\n", *(f"- `{name}`" for name in names)])
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        # The file's own relative links would lead nowhere on the site, so only their text stays.
        return re.sub(r"\[([^]]*)\]\((?!https:)[^)]*\)", r"\1", text)
    return f"# {target}\n\n````{path.suffix[1:]}\n{text}````"
