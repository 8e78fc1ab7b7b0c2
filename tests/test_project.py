"""The promises that the project makes as a whole: its docs and its public names."""

import pkgutil
import re

import pytest

import minigrad as mg
from tests.helpers import ROOT, namespaces, peer, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = namespaces(mg)


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def last_percentage(done):
    return float(re.search(r"([\d.]+)%$", done.stdout.strip())[1])


def test_the_readmes_program_learns_the_digits():
    assert last_percentage(python("-W", "error", "-c", code_blocks(PAGES[0])[0])) >= 95


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_in_the_docs_runs_and_its_assertions_hold(page, tmp_path):
    if any("import onnxruntime" in block for block in code_blocks(page)):
        peer("onnxruntime")
    script = tmp_path / "page.py"
    script.write_text("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *code_blocks(page)]), encoding="utf-8")
    python("-W", "error", script)


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
            assert (page.parent / target).exists(), (page.name, target)


def is_a_progress_line(output):
    """Return whether a cell's output is only the line that shows, on a slow machine, while minigrad compiles."""
    progress = r"(minigrad|mg\.jit): (compiling|tracing) [^\r\n]*"
    return output.get("name") == "stderr" and not re.sub(progress, "", output.text).strip()


def test_the_notebook_is_the_tutorial_and_runs(tmp_path, monkeypatch):
    jupytext, nbclient = peer("jupytext"), peer("nbclient")
    page, notebook = (jupytext.read(ROOT / f"docs/tutorial.{kind}") for kind in ("md", "ipynb"))
    cells = [[(cell.cell_type, cell.source) for cell in each.cells] for each in (page, notebook)]
    assert cells[0] == cells[1], "Edit docs/tutorial.md, and then run `make notebook`."
    saved_outputs = [bool(cell.get("outputs")) for cell in notebook.cells]

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbclient.execute(notebook, cwd=tmp_path)
    for cell in notebook.cells:
        cell["outputs"] = [output for output in cell.get("outputs", []) if not is_a_progress_line(output)]
    assert [bool(cell.get("outputs")) for cell in notebook.cells] == saved_outputs, "Run `make notebook`."
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("<table" in output.get("data", {}).get("text/html", "") for output in outputs)


def test_the_api_reference_has_a_page_for_each_public_namespace():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(space.__name__ for space in PUBLIC)


def test_public_names_are_documented_and_no_module_shares_one():
    functions = {name: getattr(space, name) for space in PUBLIC for name in space.__all__}
    functions = {name: value for name, value in functions.items() if callable(value)}
    assert [name for name, value in functions.items() if not value.__doc__] == []
    modules = {module.name.rpartition(".")[2] for module in pkgutil.walk_packages(mg.__path__, "minigrad.")}
    assert modules & functions.keys() == {"fft"}  # `mg.fft.fft` is NumPy's name
