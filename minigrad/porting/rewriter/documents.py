"""Reading a script or a notebook as pieces of Python, and writing it back with those pieces ported.

A line for IPython, such as `%matplotlib inline` or `!pip list`, is not Python. It is swapped for a placeholder before
the code is parsed, and put back afterwards.
"""

from __future__ import annotations

import ast
import io
import json
import re
import tokenize
import warnings
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.layout import MARK

_MAGIC = re.compile(r"\s*(?:[\w, ]+=\s*)?[%!]|\s*\?|\s*[\w.]+\?+\s*$|\s*(?:pip|ls|cd|cat|mkdir) ")
# The rest of a cell that starts with one of these is Python. After any other `%%` line it is not.
_PYTHON_CELL = re.compile(r"%%(?:time|timeit|capture|prun)\b")
_PLACEHOLDER = "__magic_line_{}__"


class BadSource(Exception):
    """The file cannot be ported. The message says why, and what to do."""


class Cell:
    """A piece of code: a whole script, or one cell of a notebook.

    Attributes:
        module: The code's tree, with placeholders for IPython's lines. It is empty if the code is not Python.
        statement_lines: The line at which each statement starts. libcst would take much longer to find these.
        error: Why the code could not be parsed, or None.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.module = cst.Module([])
        self.statement_lines: list[int] = []
        self.error: SyntaxError | None = None
        self._magics: list[str] = []
        start = source.lstrip()
        self._is_python = not start.startswith("%%") or bool(_PYTHON_CELL.match(start))
        if self._is_python:
            self._parse()

    def _parse(self) -> None:
        lines = io.StringIO(self.source, newline="").readlines()
        # Only a line at which Python stops is taken for IPython's, so a `%` in a string or a long expression is safe.
        while True:
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse("".join(lines))
                break
            except SyntaxError as error:
                number = self._first_magic(lines, error.lineno or 0)
                if number is None:
                    self.error = error
                    return
                self._hide(lines, number)
        try:
            self.module = cst.parse_module("".join(lines))
            self.statement_lines = sorted(node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt))
        except cst.ParserSyntaxError as error:
            self.error = SyntaxError(error.message, ("", error.raw_line, 0, ""))

    @staticmethod
    def _first_magic(lines: list[str], stopped_at: int) -> int | None:
        is_magic = 0 < stopped_at <= len(lines) and _MAGIC.match(lines[stopped_at - 1])
        return stopped_at - 1 if is_magic else None

    def _hide(self, lines: list[str], number: int) -> None:
        """Swap one of IPython's lines for a placeholder, and any lines that continue it for comments."""
        prefix = ""
        while number < len(lines):
            code = lines[number].strip()
            lines[number] = lines[number].replace(code, prefix + _PLACEHOLDER.format(len(self._magics)), 1)
            self._magics.append(code)
            if not code.endswith("\\"):
                return
            number, prefix = number + 1, "#"

    def restored(self, module: cst.Module) -> str:
        """Return the source for the port of this cell's module."""
        if self.error:
            problem = f"{self.error.msg}, in line {self.error.lineno}"
            return f"{MARK} This cell is not valid Python ({problem}), so it has not been ported.\n{self.source}"
        if self.source.lstrip().startswith("%%writefile") and "import torch" in self.source:
            first_line, _, rest = self.source.lstrip().partition("\n")
            return (
                f"{first_line}\n{MARK} The file that this cell writes has not been ported. Port it by itself.\n{rest}"
            )
        if not self._is_python:
            return self.source
        code = module.code
        for number, magic in enumerate(self._magics):
            runs_pytorch = re.match(r"%(time|timeit|prun)\b", magic) and re.search(r"\.\w+\(", magic)
            warning = f"{MARK} The code in this IPython line has not been ported.{module.default_newline}"

            def put_back(
                match: re.Match[str], magic: str = magic, warning: str = warning if runs_pytorch else ""
            ) -> str:
                return (match[1] + warning if warning else "") + match[1] + magic

            code = re.sub(rf"([ \t]*)#?{_PLACEHOLDER.format(number)}", put_back, code)
        return code


class Script:
    """A file of Python. Its encoding, byte-order mark and line ends are kept."""

    def __init__(self, data: bytes) -> None:
        try:
            self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            source = data.decode(self._encoding)
        except (SyntaxError, UnicodeDecodeError):
            raise BadSource("It is not text in UTF-8, so Python could not run it either. Save it as UTF-8.") from None
        if "\0" in source:
            raise BadSource("It is not text in UTF-8, so Python could not run it either. Save it as UTF-8.")
        self.cells = [Cell(source)]
        error = self.cells[0].error
        if error:
            raise BadSource(f"Line {error.lineno} is not valid Python: {error.msg}. Correct that, and port it again.")

    def place(self, cell: int, line: int) -> str:
        return f"line {line}"

    def with_sources(self, sources: list[str]) -> bytes:
        return sources[0].encode(self._encoding)


class Notebook:
    """A Jupyter notebook. Its text cells and its metadata are kept."""

    def __init__(self, data: bytes) -> None:
        try:
            self._notebook = json.loads(data)
            all_cells = list(enumerate(self._notebook["cells"], 1))
            self._code: list[tuple[int, Any]] = [(n, cell) for n, cell in all_cells if cell["cell_type"] == "code"]
            sources = ["".join(cell["source"]) for _, cell in self._code]
        except (ValueError, KeyError, TypeError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadSource(
                f"It is not a notebook in Jupyter's format 4 ({problem}). Save it again from Jupyter."
            ) from None
        self.cells = list(map(Cell, sources))

    def place(self, cell: int, line: int) -> str:
        return f"cell {self._code[cell][0]}, line {line}"

    def with_sources(self, sources: list[str]) -> bytes:
        for (_, cell), source in zip(self._code, sources):
            # The saved outputs are PyTorch's, and would pass for the port's.
            cell.update(source=source.splitlines(keepends=True), outputs=[], execution_count=None)
        return (json.dumps(self._notebook, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
