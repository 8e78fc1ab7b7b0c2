"""Porting a whole program: the pass that visits every node, from the inside out, and collects what has changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import libcst as cst

from minigrad.porting.rewriter import expressions, gradient_events, layout, names
from minigrad.porting.rewriter.documents import Cell
from minigrad.porting.rewriter.inference import infer
from minigrad.porting.rewriter.program import Notes, Program, Site
from minigrad.porting.rewriter.rules import gradients
from minigrad.porting.rewriter.syntax import Node, dotted, map_children, text


class Change(NamedTuple):
    """One statement that the port has changed. In the source, cells count from 0 and lines from 1."""

    cell: int
    line: int
    old: str
    new: str
    reasons: list[str]


class Port(NamedTuple):
    """The result of porting a program.

    Attributes:
        modules: The new code for each module that was given.
        changes: What has changed.
        steps: The cell and the line, in the source, of each optimizer's step, which `mg.jit` could compile.
    """

    modules: list[cst.Module]
    changes: list[Change]
    steps: list[tuple[int, int]]


def port(cells: Sequence[Cell]) -> Port | None:
    """Return the port of a script, or of the cells of a notebook. Return None if the program uses no PyTorch."""
    modules = [cell.module for cell in cells]
    program = Program(infer(modules))
    facts = program.facts
    if not program.imports.statements and not any(names.is_pytorch(facts.path(name)) for name in facts.nodes(cst.Name)):
        return None
    gradients.add_statements(program)
    # A rule may ask for a statement at a place that has been visited already, as clipping does where the optimizer is
    # made. So all the rules run first, and the lines are put together afterwards.
    rewriter = _Rewriter(program)
    for module in modules:
        rewriter.apply_rules(module)
    rewriter.add_imports()
    ported = [rewriter.block(module) for module in modules]

    statements = sorted(rewriter.results, key=facts.order.__getitem__)
    lines = [(number, line) for number, cell in enumerate(cells) for line in cell.statement_lines]
    places = dict(zip(statements, lines, strict=True))
    changes = [Change(*places[node], old, new, why) for node, (old, new, why) in rewriter.differences.items()]
    steps = [places[facts.statement_of(step)] for step in gradient_events.optimizer_steps(facts)]
    return Port(ported, sorted(changes), steps)


def _head(statement: Any) -> str:
    """Return the code of a statement, without the blocks inside it and the lines above it."""
    if isinstance(statement, cst.BaseCompoundStatement):
        blocks = dict.fromkeys({"orelse"} & set(dir(statement)))
        statement = statement.with_changes(body=cst.SimpleStatementSuite([]), leading_lines=[], **blocks)
        return text(statement).strip().removesuffix(" pass")
    return text(statement).strip().removesuffix(";")


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.facts = program.facts
        self.results: dict[Node, Any] = {}  # what the rules have made of each statement
        self.differences: dict[Node, tuple[str, str, list[str]]] = {}

    # The first stage applies the rules.

    def apply_rules(self, node: Any) -> Any:
        """Return the port of an expression. The port of a statement is kept in `results` instead."""
        is_import = isinstance(node, (cst.Import, cst.ImportFrom))
        new = node if is_import else map_children(node, self.apply_rules)
        if node not in self.program.replacements and not isinstance(node, (cst.Module, cst.ClassDef)):
            self.program.originals[new] = node
            new = expressions.rewrite(Site(self.program, node, new))
        # The rule for a part of this node, or for this node itself, may have said what is to take its place.
        if node in self.program.replacements:
            replacement = self.program.replacements[node]
            new = replacement(new) if callable(replacement) else replacement
        if isinstance(node, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
            self.results[node] = new
            return node
        if new is not node and new not in self.facts.order:
            if getattr(node, "lpar", None) and not getattr(new, "lpar", True):
                new = new.with_changes(lpar=node.lpar, rpar=node.rpar)
            self.program.originals[new] = node
        return new

    def add_imports(self) -> None:
        """Add the imports that the new code needs, where the program first imports PyTorch."""
        statements = self.program.imports.statements
        if not statements:  # PyTorch's names have come from a line such as `from utils import *`.
            star = self.facts.parents[self.facts.nodes(cst.ImportStar)[-1]]
            self.program.notes_on(star).after += self.program.imports.missing()
            return
        first: Any = statements[0]
        # `import minigrad as mg` takes the place of `import torch`, if that stands among the first imports.
        for statement in statements:
            if any(
                isinstance(alias, cst.ImportAlias) and dotted(alias.name) == "torch" for alias in _aliases(statement)
            ):
                first = statement if self._only_imports_between(first, statement) else first
                break
        if self.facts.block_of(first) in self.facts.modules:
            self.results[first] = self.program.imports.missing() + self.results[first]
            return
        outermost = [node for node in self.facts.ancestors(first) if isinstance(node, cst.BaseCompoundStatement)][-1]
        self.program.notes_on(outermost).before[:0] = self.program.imports.missing()

    def _only_imports_between(self, first: Node, last: Node) -> bool:
        order = self.facts.order
        between = [node for node in self.results if order[first] <= order[node] <= order[last]]
        return all(isinstance(node, (cst.Import, cst.ImportFrom)) for node in between)

    # The second stage puts the statements together.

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
            is_clause = isinstance(
                child, (cst.Else, cst.ExceptHandler, cst.ExceptStarHandler, cst.Finally, cst.MatchCase)
            )
            return self._with_blocks(child) if is_clause else child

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
        if new is None or layout.is_pointless(new):
            own = layout.lost_comments(original.with_changes(leading_lines=[]), [])
        elif is_unwrapped:
            is_block = isinstance(new.body, cst.IndentedBlock)
            own = [*new.body.body, *new.body.footer] if is_block else layout.as_lines(new.body.body)
            own = layout.lost_comments(original.with_changes(leading_lines=[]), own) + own
        else:
            first, *others = new if isinstance(new, list) else [new]
            own = [first.with_changes(leading_lines=first.leading_lines[len(original.leading_lines) :]), *others]
        is_gone = new is None or is_unwrapped or layout.is_pointless(new)
        heads = (
            []
            if is_gone
            else [
                getattr(part, "body", [part])[0] if isinstance(part, cst.SimpleStatementLine) else part for part in own
            ]
        )
        self._note_difference(original, [*notes.before, *heads, *notes.first_inside, *notes.after])
        return [*above, *layout.as_lines(notes.before), *own, *layout.as_lines(notes.after)]

    def _note_difference(self, original: Node, new: Sequence[Node]) -> None:
        if list(new) == [original] or isinstance(original, (cst.Try, cst.TryStar, cst.Match)):
            return
        old_code, new_code = _head(original), "\n".join(map(_head, new))
        if old_code != new_code:
            self.differences[original] = (old_code, new_code, list(dict.fromkeys(self._notes(original).reasons)))


def _aliases(statement: Any) -> Sequence[Node]:
    return statement.names if isinstance(statement, cst.Import) else []


def _starting_with(function: Any, statements: list[Node]) -> Any:
    """Return a function whose body starts with these statements, after its docstring."""
    body = list(function.body.body)
    position = int(function.get_docstring() is not None)
    body[position:position] = (
        layout.as_lines(statements) if isinstance(function.body, cst.IndentedBlock) else statements
    )
    return function.with_changes(body=function.body.with_changes(body=body))
