"""Putting the rewritten statements back into lines and blocks, with the program's comments and the `# PORT:` ones.

A rule may remove a statement, replace it with several, or ask for others around it. No comment is lost by that: the
comments of a line that goes away move to the line after it.
"""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.program import Notes
from minigrad.porting.rewriter.syntax import Node, children, text, walk

MARK = "# PORT:"
_WIDTH = 100  # the length to which the text of a `# PORT:` comment is wrapped


def comment_lines(warnings: Sequence[str]) -> list[cst.EmptyLine]:
    """Return the lines of a `# PORT:` comment for each of the warnings."""
    lines = []
    for warning in dict.fromkeys(warnings):
        wrapped = textwrap.wrap(
            warning,
            _WIDTH,
            initial_indent=f"{MARK} ",
            subsequent_indent="#   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines += [cst.EmptyLine(comment=cst.Comment(line)) for line in wrapped]
    return lines


class _Comments(cst.CSTVisitor):
    """Collects the comments in a node. `syntax.walk` would skip them, as it does all layout."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def visit_Comment(self, node: cst.Comment) -> None:
        self.found.append(node.value)


def _comments_in(nodes: Sequence[Node]) -> Counter[str]:
    visitor = _Comments()
    for node in nodes:
        if "#" in text(node):
            node.visit(visitor)
    return Counter(visitor.found)


def lost_comments(old: Node, new: Sequence[Node]) -> list[cst.EmptyLine]:
    """Return, as lines of their own, the comments that are in the old code and no longer in the new."""
    before = _comments_in([old])
    lost = before - _comments_in(new) if before else before
    return [cst.EmptyLine(comment=cst.Comment(comment)) for comment in lost.elements()]


def as_lines(statements: Sequence[Any]) -> list[cst.SimpleStatementLine]:
    return [cst.SimpleStatementLine([_without_semicolon(statement)]) for statement in statements]


def _without_semicolon(statement: Any) -> Any:
    return statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)


def _with_bare_tuple(statement: Any) -> Any:
    """Write `a, b = (x, y)` as `a, b = x, y`."""
    value = getattr(statement, "value", None)
    if isinstance(value, cst.Tuple) and len(value.elements) > 1 and "\n" not in text(value):
        return statement.with_changes(value=value.with_changes(lpar=[], rpar=[]))
    return statement


def statements_for(original: Any, new: Sequence[Node], notes: Notes) -> list[Any]:
    """Return the small statements that stand for one of the source, together with those asked for around it."""
    was_a_tuple = isinstance(getattr(original, "value", None), cst.Tuple)
    own = [statement if was_a_tuple else _with_bare_tuple(statement) for statement in new]
    return [*notes.before, *own, *notes.after]


def rebuild_line(line: cst.SimpleStatementLine, statements: list[Any], warnings: list[str], main: int) -> list[Any]:
    """Return the lines that replace `line`. If there are no statements, they are only its blank lines and comments.

    `main` is the position of the statement that keeps the comment at the end of the line.
    """
    comments = [
        *line.leading_lines,
        *lost_comments(line.with_changes(leading_lines=[], trailing_whitespace=cst.TrailingWhitespace()), statements),
        *comment_lines(warnings),
    ]
    if not statements:
        at_the_end = line.trailing_whitespace.comment
        return comments + ([cst.EmptyLine(comment=at_the_end)] if at_the_end else [])
    if len(line.body) > 1 or len(statements) == 1:
        # A semicolon at the end of a notebook's cell hides the output, so the last statement keeps its own.
        last = statements[-1]
        if len(line.body) > 1 or not isinstance(last.semicolon, cst.Semicolon):
            last = last.with_changes(semicolon=line.body[-1].semicolon)
        return [line.with_changes(body=[*statements[:-1], last], leading_lines=comments)]
    lines = as_lines(statements)
    main = min(main, len(lines) - 1)
    lines[main] = lines[main].with_changes(trailing_whitespace=line.trailing_whitespace)
    return [lines[0].with_changes(leading_lines=comments), *lines[1:]]


def _tidied(lines: list[cst.EmptyLine], following: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """Join the lines above a removed statement to those above the next, without doubling the blank ones."""
    while lines and not lines[-1].comment and following and not following[0].comment:
        lines = lines[:-1]
    return [*lines, *following]


def rebuild_block(block: Any, parts: Sequence[Any]) -> Any:
    """Return a block or a module with this body. `parts` holds statements, and the lines left by removed ones."""
    body, orphans = [], []
    for part in parts:
        if isinstance(part, cst.EmptyLine):
            orphans.append(part)
        elif orphans:
            body.append(part.with_changes(leading_lines=_tidied(orphans, part.leading_lines)))
            orphans = []
        else:
            body.append(part)
    while orphans and not orphans[-1].comment:
        orphans.pop()
    return block.with_changes(body=body, footer=[*orphans, *block.footer])


def is_pointless(statement: Any) -> bool:
    """Return whether an `if` or a loop has lost its whole body, and does nothing that matters by itself."""
    if (
        not isinstance(statement, (cst.If, cst.For, cst.With))
        or statement.body.body
        or getattr(statement, "orelse", None)
    ):
        return False
    head = [part for part in children(statement) if part is not statement.body]
    called = [text(node.func) for part in head for node in walk(part) if isinstance(node, cst.Call)]
    return all(name.endswith(("any", "sum", ".devices", ".parameters", ".no_grad")) for name in called)
