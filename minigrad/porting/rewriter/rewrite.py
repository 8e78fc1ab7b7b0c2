"""Porting a whole program: the pass that visits every node, from the inside out, and collects what has changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import libcst as cst

from minigrad.porting.rewriter import expressions, gradient_events, names
from minigrad.porting.rewriter.assembly import Assembler
from minigrad.porting.rewriter.documents import Cell
from minigrad.porting.rewriter.imports import modules_named_by
from minigrad.porting.rewriter.inference import infer
from minigrad.porting.rewriter.program import Program, Site
from minigrad.porting.rewriter.rules import gradients
from minigrad.porting.rewriter.syntax import Node, map_children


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
    results: dict[Node, Any] = {}
    for module in modules:
        _apply_rules(program, results, module)
    _add_imports(program, results)
    assembler = Assembler(program, results)
    ported = [assembler.block(module) for module in modules]

    statements = sorted(results, key=facts.order.__getitem__)
    lines = [(number, line) for number, cell in enumerate(cells) for line in cell.statement_lines]
    places = dict(zip(statements, lines, strict=True))
    changes = [Change(*places[node], old, new, why) for node, (old, new, why) in assembler.differences.items()]
    steps = [places[facts.statement_of(step)] for step in gradient_events.optimizer_steps(facts)]
    return Port(ported, sorted(changes), steps)


def _apply_rules(program: Program, results: dict[Node, Any], node: Any) -> Any:
    """Return the port of an expression. The port of a statement is put in `results` instead."""
    is_import = isinstance(node, (cst.Import, cst.ImportFrom))
    new = node if is_import else map_children(node, partial(_apply_rules, program, results))
    # A class is rewritten only once its body is complete, which is in `assembly.py`.
    if node not in program.replacements and not isinstance(node, (cst.Module, cst.ClassDef)):
        program.originals[new] = node
        new = expressions.rewrite(Site(program, node, new))
    # The rule for a part of this node, or for this node itself, may have said what is to take its place.
    if node in program.replacements:
        replacement = program.replacements[node]
        new = replacement(new) if callable(replacement) else replacement
    if isinstance(node, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
        results[node] = new
        return node
    if new is not node:
        if getattr(node, "lpar", None) and not getattr(new, "lpar", True):
            new = new.with_changes(lpar=node.lpar, rpar=node.rpar)
        if new not in program.facts.order:
            program.originals[new] = node
    return new


def _add_imports(program: Program, results: dict[Node, Any]) -> None:
    """Add the imports that the new code needs, where the program first imports PyTorch."""
    facts, statements, missing = program.facts, program.imports.statements, program.imports.missing()
    if not statements:  # PyTorch's names have come from a line such as `from utils import *`.
        program.notes_on(facts.parents[facts.nodes(cst.ImportStar)[-1]]).after += missing
        return
    # `import minigrad as mg` takes the place of `import torch`, unless other code has come before that.
    first: Node = statements[0]
    for statement in sorted(results, key=facts.order.__getitem__):
        if facts.order[statement] < facts.order[first]:
            continue
        if not isinstance(statement, (cst.Import, cst.ImportFrom)):
            break
        if isinstance(statement, cst.Import) and "torch" in modules_named_by(statement):
            first = statement
            break
    if facts.block_of(first) in facts.modules:
        results[first] = missing + results[first]
    else:
        outermost = [node for node in facts.ancestors(first) if isinstance(node, cst.BaseCompoundStatement)][-1]
        program.notes_on(outermost).before[:0] = missing
