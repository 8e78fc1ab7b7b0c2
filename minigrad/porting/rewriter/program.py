"""`Program`, the state of one rewrite, and `Site`, through which a rule reads and changes one place in the program.

A rule builds new code from a *template*, which is Python whose variables are holes to fill:

    site.code("mg.where(mask, value, x)", mask=..., value=..., x=...)

`mg`, `nn`, `F` and `optim` in a template are spelled as the program imports them. An argument whose hole is None is
left out. If a hole occurs twice and is filled with a call, the call's result is put in a variable, so it runs once.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import libcst as cst

from minigrad.porting.rewriter import syntax
from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.imports import Imports
from minigrad.porting.rewriter.syntax import Expression, Node
from minigrad.porting.rewriter.values import Kind, Value

# What can fill a hole: a node, source code, nothing, or several arguments.
Filling: TypeAlias = Node | str | int | Sequence[Node] | None
_TEMPLATE_MODULES = {"mg": "minigrad", "nn": "minigrad.nn", "F": "minigrad.nn.functional", "optim": "minigrad.optim"}
_TEMPLATE_MODULES |= {"D": "minigrad.distributions", "itertools": "itertools"}


class CannotPort(Exception):
    """Raised by a rule that has no safe way to rewrite some code. Its message becomes a `# PORT:` comment."""


@dataclass
class Notes:
    """What the rules have asked for around one statement."""

    before: list[Node] = field(default_factory=list)  # statements to insert before it
    after: list[Node] = field(default_factory=list)
    first_inside: list[Node] = field(default_factory=list)  # statements to start a function's body with
    warnings: list[str] = field(default_factory=list)  # the texts of its `# PORT:` comments
    reasons: list[str] = field(default_factory=list)  # why it was changed, for the report
    temporaries: int = 0  # how many variables have been made for it


class Program:
    """A program that is being rewritten.

    Attributes:
        facts: What is known about the original.
        imports: How the names of minigrad are to be spelled.
        replacements: New code for nodes that the rewrite has not yet left. For a statement it is a list. It may
            also be a function that makes the new code from the node, once the node's children are rewritten.
        notes: The notes for each statement of the original.
        studies: What rules have worked out about the whole program, each under its own key.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.imports = Imports(facts)
        self.replacements: dict[Node, Any] = {}
        self.unwrapped: set[Node] = set()  # the loops and `with` statements that are to be replaced by their bodies
        self.notes: dict[Node, Notes] = {}
        self.studies: dict[object, Any] = {}
        self.originals: dict[Node, Node] = {}  # the node of the source that each new node stands for

    def notes_on(self, statement: Node) -> Notes:
        return self.notes.setdefault(statement, Notes())

    def study(self, analysis: Any) -> Any:
        """Return `analysis(program)`, which is computed only once."""
        if analysis not in self.studies:
            self.studies[analysis] = analysis(self)
        return self.studies[analysis]

    def free_name(self, name: str, skip: int = 0) -> str:
        """Return `name`, or `name_2` and so on, whichever is the first that the program does not use."""
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        free = (candidate for candidate in candidates if not self.facts.uses.get(candidate))
        return next(itertools.islice(free, skip, None))


@functools.cache
def _parsed(template: str, is_statement: bool) -> tuple[Node, Counter[str]]:
    """Return the tree of a template, and how often each variable occurs in it."""
    tree: Any = cst.parse_statement(template).body if is_statement else [cst.parse_expression(template)]
    return tree[0], Counter(node.value for node in syntax.walk(tree[0]) if isinstance(node, cst.Name))


class Site:
    """One node of the program, while the rules look at it.

    Attributes:
        original: The node as it is in the source. Questions about its surroundings are asked of this.
        node: The same node with its children already rewritten. New code is built from the parts of this.
        path: For a call, the full name of what it calls. A tensor's method has the path of the function.
        is_method: Whether it is a call of a method, whose object then counts as the first argument.
    """

    def __init__(self, program: Program, original: Any, node: Any, path: str = "", is_method: bool = False) -> None:
        self.program = program
        self.facts = program.facts
        self.original = original
        self.node = node
        self.path = path
        self.is_method = is_method

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parent(self) -> Any:
        return self.facts.parents[self.original]

    @property
    def is_statement(self) -> bool:
        return self.facts.is_statement(self.original)

    @property
    def notes(self) -> Notes:
        is_statement = isinstance(self.original, (cst.BaseSmallStatement, cst.BaseCompoundStatement))
        return self.program.notes_on(self.original if is_statement else self.facts.statement_of(self.original))

    def source_of(self, node: Any) -> Any:
        """Return the node of the source that a rewritten node stands for."""
        return self.program.originals.get(node, node)

    def value(self, node: Node | None) -> Value:
        return self.facts.value(self.source_of(node))

    def kind(self, node: Node | None) -> Kind:
        return self.value(node).kind

    def quoted(self, node: Node | None = None) -> str:
        """Return some of the source on one line and in backticks, for a comment. By default it is this site's."""
        code = " ".join(syntax.text(self.source_of(node or self.original)).split())
        return f"`{code}`" if len(code) <= 50 else f"`{code[:22]} ... {code[-22:]}`"

    def warn(self, message: str) -> None:
        """Put a `# PORT:` comment above the statement."""
        self.notes.warnings.append(" ".join(message.split()))

    def explain(self, reason: str) -> None:
        """Give a reason for the change, which the report shows."""
        self.notes.reasons.append(reason)

    def code(self, template: str, /, **holes: Filling) -> Any:
        """Return the expression that the template gives with these holes filled."""
        return self._filled(template, False, holes)

    def statement(self, template: str, /, **holes: Filling) -> Any:
        """Return the one-line statement that the template gives with these holes filled."""
        return self._filled(template, True, holes)

    def requoted(self, string: cst.FormattedString) -> Expression:
        """Give new strings inside an f-string the other kind of quote, which Python needs before version 3.12."""

        def change(node: Any) -> Any:
            if isinstance(node, cst.SimpleString) and node not in self.facts.order:
                return node.with_changes(value=node.value.replace('"', "'"))
            return syntax.map_children(node, change)

        return change(string) if string.end.startswith('"') else string

    def replace_statement(self, *statements: Node) -> Any:
        """Put these statements, or none, in place of the one that holds this site."""
        self.program.replacements[self.facts.statement_of(self.original)] = list(statements)
        return self.node

    def remove(self) -> Any:
        """Remove the call, which must be a statement of its own."""
        if not self.is_statement:
            raise CannotPort(f"minigrad has no use for {self.quoted()}. Leave it out.")
        return self.replace_statement()

    def variable_for(self, value: Expression, name: str = "result") -> tuple[Expression, Expression]:
        """Put a value in a new variable. Return the code for its first use, and the code for any later use."""
        variable = cst.Name(self.program.free_name(name, self.notes.temporaries))
        self.notes.temporaries += 1
        self.program.originals[variable] = self.source_of(value)
        if isinstance(self.original, cst.BaseSmallStatement) or self.facts.can_hoist(self.original):
            self.notes.before.append(self.statement("variable = value", variable=variable, value=value))
            return variable, variable
        clause = self.facts.enclosing(self.original, cst.CompFor)
        if clause and clause.iter in [self.original, *self.facts.ancestors(self.original)]:  # Python allows no := here.
            raise CannotPort(f"Put {self.quoted(value)} in a variable first, and port the program again.")
        return syntax.parenthesized(cst.NamedExpr(variable, value)), variable

    def _filled(self, template: str, is_statement: bool, holes: dict[str, Any]) -> Any:
        tree, counts = _parsed(template, is_statement)
        first_uses = {}
        for name, filling in holes.items():
            if isinstance(filling, (str, int)):
                holes[name] = _parsed(str(filling), False)[0]
            elif counts[name] > 1 and isinstance(filling, cst.BaseExpression) and not syntax.can_repeat(filling):
                first_uses[name], holes[name] = self.variable_for(filling)

        def fill(node: Any, in_brackets: bool = False) -> Any:
            if isinstance(node, (cst.Arg, cst.Element)) and syntax.dotted(node.value) in holes:
                filling = holes[syntax.dotted(node.value)]
                if filling is None or isinstance(filling, (list, tuple)):
                    return [_as_part(type(node), part) for part in filling or ()]
            if not isinstance(node, cst.Name):
                in_brackets = in_brackets or isinstance(node, (cst.Arg, cst.Element, cst.SubscriptElement))
                return _without_last_comma(syntax.map_children(node, lambda child: fill(child, in_brackets)), node)
            if node.value in holes:
                filling = first_uses.pop(node.value, holes[node.value])
                return filling if in_brackets or not _breaks_the_line(filling) else syntax.parenthesized(filling)
            if node.value in _TEMPLATE_MODULES:
                return self.program.imports.spell(_TEMPLATE_MODULES[node.value])
            return node

        return fill(tree)


def _as_part(kind: type, part: Any) -> Node:
    """Return one of several fillings as an argument of a call or an element of a tuple, which `kind` says."""
    if isinstance(part, cst.Arg):
        return part.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace(""))
    if isinstance(part, cst.StarredElement):
        return cst.Arg(part.value, star="*") if kind is cst.Arg else cst.StarredElement(part.value)
    return kind(part)


def _without_last_comma(node: Any, template: Node) -> Any:
    """Remove the comma that a call is left with when its last argument has been left out."""
    if isinstance(node, cst.Call) and node is not template and node.args:
        last = node.args[-1].with_changes(comma=cst.MaybeSentinel.DEFAULT)
        return node.with_changes(args=[*node.args[:-1], last])
    return node


def _breaks_the_line(node: Expression) -> bool:
    """Return whether an expression has a line break that is valid only inside brackets."""
    code = syntax.text(node)
    if "\n" not in code:
        return False
    try:
        compile(code, "", "eval")
    except SyntaxError:
        return True
    return False
