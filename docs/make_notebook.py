"""Turn docs/tutorial.md into a notebook, run that, and save it with its outputs. `make notebook` runs this."""

import re
import tempfile
from pathlib import Path

import jupytext
import nbclient
import nbformat

DOCS = Path(__file__).resolve().parent

notebook = jupytext.read(DOCS / "tutorial.md")
with tempfile.TemporaryDirectory() as folder:
    nbclient.execute(notebook, cwd=folder, record_timing=False)

# Whatever differs from run to run, or from machine to machine, is kept out of the saved file.
notebook.metadata.pop("language_info", None)
for number, cell in enumerate(notebook.cells):
    cell.id = f"cell-{number}"
    for output in cell.get("outputs", []):
        if "text" in output:
            output.text = re.sub(r"\S*ipykernel_\d+[/\\]\d+\.py", "<cell>", output.text)
nbformat.write(notebook, DOCS / "tutorial.ipynb")
