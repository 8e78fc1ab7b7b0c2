"""The command `python -m minigrad port SOURCE -o OUT`: reading the file, writing its port, and the report."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from minigrad.porting.rewriter.documents import BadSource, Notebook, Script
from minigrad.porting.rewriter.layout import MARK
from minigrad.porting.rewriter.rewrite import Port, port

_COMMENT = re.compile(rf"(?m)^[ \t]*{MARK} (.*(?:\n[ \t]*#   .*)*)")


def port_file(data: bytes, is_notebook: bool) -> tuple[bytes, str]:
    """Return the port of a file's contents, and the report on it. A file with no PyTorch in it is returned as it is."""
    document = Notebook(data) if is_notebook else Script(data)
    try:
        result = port(document.cells)
    except RecursionError:
        raise BadSource("One of its expressions is nested too deeply. Split that up, and port it again.") from None
    if result is None:
        for number, cell in enumerate(document.cells):
            if cell.error and "import torch" in cell.source and MARK not in cell.source:
                place = document.place(number, cell.error.lineno or 1)
                raise BadSource(f"The code in {place} is not valid Python: {cell.error.msg}. Correct that first.")
        return data, (
            "It does not import PyTorch, so the copy is unchanged. If its functions are given tensors, add "
            "`import torch` to it and port it again."
        )
    sources = [cell.restored(module) for cell, module in zip(document.cells, result.modules)]
    return document.with_sources(sources), "\n".join(_report(document, result, sources))


def _report(document: Script | Notebook, result: Port, sources: list[str]) -> Iterator[str]:
    for change in result.changes:
        yield f"{document.place(change.cell, change.line)}:"
        for sign, code in (("-", change.old), ("+", change.new)):
            yield from (f"  {sign} {line}" for line in code.splitlines())
        yield from (f"    {reason}" for reason in change.reasons)
    yield f"\nStatements changed: {len(result.changes)}."
    yield "Random numbers differ from PyTorch's, so the starting weights and the order of batches do too."
    if isinstance(document, Notebook):
        yield "The saved outputs were PyTorch's, and have been cleared."
    if result.steps:
        places = "; ".join(document.place(*step) for step in result.steps)
        yield textwrap.fill(
            f"A training step ends at {places} of the source. To compile it, put the forward pass, backward() and "
            "step() in one function that returns the loss, and decorate that function with @mg.jit.",
            110,
        )

    comments = [(cell, match) for cell, source in enumerate(sources) for match in _COMMENT.finditer(source)]
    yield f"\nPlaces in the port to check by hand, each marked `{MARK}`: {len(comments) or 'none'}."
    for cell, match in comments:
        line = sources[cell].count("\n", 0, match.start()) + 1
        words = re.sub(r"\n\s*#", "", match[1]).split()
        yield f"  {document.place(cell, line)}: {' '.join(words)}"


def run(source: Path, out: Path) -> int:
    """Port `source` into `out`, print the report, and return the exit status."""
    try:
        out = out.resolve()
        if out.exists() and out.samefile(source):
            raise BadSource("The port would overwrite it. Give -o another file.")
        data = source.read_bytes()
        is_notebook = source.suffix.lower() == ".ipynb"
        if out.suffix.lower() == (".py" if is_notebook else ".ipynb"):
            raise BadSource(f"The port is the same kind of file as its source, so -o cannot end in {out.suffix}.")
        ported, report = port_file(data, is_notebook)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(ported)
    except (BadSource, OSError) as problem:
        print(f"Cannot port {source}. {problem}", file=sys.stderr)
        return 1
    # The code may hold characters that the terminal cannot show. They are replaced, so that printing cannot fail.
    encoding = sys.stdout.encoding or "utf-8"
    print(f"Ported {source} to {out}.\n\n{report}".encode(encoding, "replace").decode(encoding))
    return 0
