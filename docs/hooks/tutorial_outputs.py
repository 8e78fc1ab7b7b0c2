"""A MkDocs hook that shows the tutorial's outputs and pictures, which `make notebook` has saved in its notebook."""

import base64
import html
import json
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.pages import Page

NOTEBOOK = Path(__file__).resolve().parents[1] / "tutorial.ipynb"


def on_page_content(content: str, page: Page, **_: object) -> str:
    if page.file.src_uri != "tutorial.md":
        return content
    cells = [cell for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"]
    # Each block of code on the page is one of the notebook's code cells.
    *blocks, rest = re.split(r"(?<=</code></pre></div>)", content)
    pieces = []
    for block, cell in zip(blocks, cells, strict=True):
        pieces.append(block)
        pieces += [f'<div class="output">{as_html(output)}</div>' for output in cell["outputs"]]
    return "".join([*pieces, rest])


def as_html(output: dict[str, Any]) -> str:
    """Return the richest form of one of a cell's outputs. A notebook stores each form as a list of lines."""
    forms = output.get("data", {"text/plain": output.get("text")})
    if "image/svg+xml" in forms:
        picture = base64.b64encode("".join(forms["image/svg+xml"]).encode()).decode()
        return f'<img alt="A drawing of the tape" src="data:image/svg+xml;base64,{picture}">'
    if "text/html" in forms:
        return "".join(forms["text/html"])
    return f"<pre>{html.escape(''.join(forms['text/plain']))}</pre>"
