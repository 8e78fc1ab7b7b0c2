"""A MkDocs hook that adds the course's texts to the site. They live in course/, so that each workbook gets a copy."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

WORKBOOK = Path(__file__).resolve().parents[2] / "course/solution"


def on_files(files: Files, config: MkDocsConfig) -> None:
    start = (WORKBOOK / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "workbook/start.md", content=start))
    for path in sorted((WORKBOOK / "labs").iterdir()):
        files.append(File.generated(config, f"workbook/labs/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the manual's link to the workbook's README at its page on the site."""
    return markdown.replace("](../course/solution/README.md)", "](workbook/start.md)")
