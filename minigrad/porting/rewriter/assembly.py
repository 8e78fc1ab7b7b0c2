"""Building the ported program from what the rules have made of each statement, and noting each difference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import libcst as cst

from minigrad.porting.rewriter import expressions, layout
from minigrad.porting.rewriter.program import Notes, Program, Site
from minigrad.porting.rewriter.syntax import Node, map_children, text

_CLAUSES = (cst.Else, cst.ExceptHandler, cst.ExceptStarHandler, cst.Finally, cst.MatchCase)


class Assembler:
    """Puts the blocks of a program together.

    Attributes:
        results: What the rules have made of each statement. The blocks inside a statement are still the original's.
        differences: The old code, the new code and the reasons, for each statement that has changed.
    """

    def __init__(self, program: Program, results: dict[Node, Any]) -> None:
        self.program = program
        self.facts = program.facts
        self.results = results
        self.differences: dict[Node, tuple[str, str, list[str]]] = {}

    def block(self, block: Any) -> Any:
        """Return the port of a module, or of the body of a statement."""
        if isinstance(block, cst.SimpleStatementSuite):
            return self._suite(block)
        parts = [part for line in block.body for part in self._lines(line)]
        return block if parts == list(block.body) else layout.rebuild_block(block, parts)

    def _notes(self, statement: Node) -> Notes:
        return self.program.notes.get(statement) or Notes()

    def _small_statements(self, line: Any) -> tuple[list[Any], list[str]]:
        """Return the ports of the statements on one line, and the warnings about them."""
        statements, warnings = [], []
        for original in line.body:
            result, notes = self.results[original], self._notes(original)
            new = layout.statements_for(original, result if isinstance(result, list) else [result], notes)
            self._note_difference(original, new)
            statements += new
            warnings += notes.warnings
        return statements, warnings

    def _suite(self, suite: cst.SimpleStatementSuite) -> Any:
        """Return the port of a body that stands on the same line as its `if` or `for`."""
        statements, warnings = self._small_statements(suite)
        self.program.notes_on(self.facts.statement_of(suite)).warnings += warnings
        if statements == list(suite.body):
            return suite
        return suite.with_changes(
            body=[statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for statement in statements]
        )

    def _lines(self, line: Any) -> list[Any]:
        if not isinstance(line, cst.SimpleStatementLine):
            return self._compound(line)
        statements, warnings = self._small_statements(line)
        if statements == list(line.body) and not warnings:
            return [line]
        return layout.rebuild_line(line, statements, warnings, len(self._notes(line.body[0]).before))

    def _with_blocks(self, node: Any) -> Any:
        """Return a compound statement, or a clause such as its `else`, with the blocks inside it ported."""

        def port_child(child: Any) -> Any:
            if isinstance(child, cst.BaseSuite):
                return self.block(child)
            if isinstance(child, cst.If):  # This is an `elif`, whose comments go above the whole statement.
                result = self.results[child]
                result = child.with_changes(test=cst.Name("False")) if result == [] else result
                ported = self._with_blocks(result)
                self._note_difference(child, [result])
                self.program.notes_on(self.facts.parents[child]).warnings += self._notes(child).warnings
                return ported
            return self._with_blocks(child) if isinstance(child, _CLAUSES) else child

        return map_children(node, port_child)

    def _compound(self, original: Any) -> list[Any]:
        result = self.results[original]
        new = self._with_blocks(result) if result != [] else None
        if isinstance(original, cst.ClassDef):
            new = expressions.rewrite(Site(self.program, original, new))
        notes = self._notes(original)
        if notes.first_inside:
            new = _starting_with(new, notes.first_inside)
        is_unwrapped = original in self.program.unwrapped
        if new is original and not (notes.before or notes.after or notes.warnings or is_unwrapped):
            return [original]

        above = [*original.leading_lines, *layout.comment_lines(notes.warnings)]
        own: list[Any]
        heads = []
        if new is None or layout.is_pointless(new):
            own = layout.lost_comments((new or original).with_changes(leading_lines=[]), [])
        elif is_unwrapped:
            is_block = isinstance(new.body, cst.IndentedBlock)
            own = [*new.body.body, *new.body.footer] if is_block else layout.as_lines(new.body.body)
            own = layout.lost_comments(original.with_changes(leading_lines=[]), own) + own
        else:
            first, *others = new if isinstance(new, list) else [new]
            own = [first.with_changes(leading_lines=first.leading_lines[len(original.leading_lines) :]), *others]
            heads = [part.body[0] if isinstance(part, cst.SimpleStatementLine) else part for part in own]
        self._note_difference(original, [*notes.before, *heads, *notes.first_inside, *notes.after])
        return [*above, *layout.as_lines(notes.before), *own, *layout.as_lines(notes.after)]

    def _note_difference(self, original: Node, new: Sequence[Node]) -> None:
        if list(new) == [original] or isinstance(original, (cst.Try, cst.TryStar, cst.Match)):
            return
        old_code, new_code = _head(original), "\n".join(map(_head, new))
        if old_code != new_code:
            self.differences[original] = (old_code, new_code, list(dict.fromkeys(self._notes(original).reasons)))


def _head(statement: Any) -> str:
    """Return the code of a statement, without the blocks inside it and the lines above it."""
    if isinstance(statement, cst.BaseCompoundStatement):
        blocks = dict.fromkeys({"orelse"} & set(dir(statement)))
        statement = statement.with_changes(body=cst.SimpleStatementSuite([]), leading_lines=[], **blocks)
        return text(statement).strip().removesuffix(" pass")
    return text(statement).strip().removesuffix(";")


def _starting_with(function: Any, statements: list[Node]) -> Any:
    """Return a function whose body starts with these statements, after its docstring."""
    body = list(function.body.body)
    position = int(function.get_docstring() is not None)
    body[position:position] = (
        layout.as_lines(statements) if isinstance(function.body, cst.IndentedBlock) else statements
    )
    return function.with_changes(body=function.body.with_changes(body=body))
