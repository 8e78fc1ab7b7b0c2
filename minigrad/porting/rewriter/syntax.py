"""Reading and building libcst's trees. Nothing here knows of PyTorch or minigrad.

libcst parses Python into a *concrete* syntax tree, which holds every comment and space, so an unchanged node prints as
it was typed. Nodes cannot be changed, and they compare by identity, so a node can be the key of a dict.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import libcst as cst

Node: TypeAlias = cst.CSTNode
Expression: TypeAlias = cst.BaseExpression
COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)

# These fields hold layout, punctuation, or a name that is not a variable, such as the `b` in `a.b`.
_NOT_CODE = {"lpar", "rpar", "lbracket", "rbracket", "lbrace", "rbrace", "comma", "semicolon", "colon", "dot", "equal"}
_NOT_CODE |= {"leading_lines", "lines_after_decorators", "header", "footer", "operator", "attr", "keyword"}
_EMPTY_MODULE = cst.Module([])


@functools.cache
def _code_fields(kind: Any) -> list[str]:
    names = [field.name for field in dataclasses.fields(kind)]
    return [name for name in names if name not in _NOT_CODE and "whitespace" not in name]


def children(node: Node) -> Iterator[Node]:
    """Yield the nodes directly inside `node`. Leaving out the layout makes this much quicker than `node.children`."""
    for field in _code_fields(type(node)):
        child = getattr(node, field)
        if type(child) in (tuple, list):
            yield from child
        elif hasattr(child, "with_changes"):
            yield child


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and all the code inside it, each node before its children."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(list(children(node)))


def map_children(node: Any, change: Callable[[Any], Any]) -> Any:
    """Return `node` with `change` applied to each child, or the same object if no child changed.

    For a child that is one of a sequence, `change` may return a list of any number of nodes.
    """
    changes: dict[str, object] = {}
    for field in _code_fields(node.__class__):
        old = getattr(node, field)
        if type(old) in (tuple, list):
            new = []
            for child in old:
                changed = change(child)
                new += changed if isinstance(changed, list) else [changed]
            if new != list(old):
                changes[field] = new
        elif hasattr(old, "with_changes"):
            changed = change(old)
            if changed is not old:
                changes[field] = changed
    if not changes:
        return node
    return dataclasses.replace(node, **_with_needed_parentheses(node, changes))


def text(node: Node) -> str:
    """Return the source code of a node."""
    return _EMPTY_MODULE.code_for_node(node)


def dotted(node: Node | None) -> str:
    """Return the text of a name such as `self.layer.weight`, or an empty string for any other expression."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute):
        owner = dotted(node.value)
        return f"{owner}.{node.attr.value}" if owner else ""
    return ""


def literal(node: Node | None) -> Any:
    """Return the value of a literal such as `-1`, `"sum"` or `(2, 3)`, or `...` for any other expression."""
    kinds = (cst.Integer, cst.Float, cst.SimpleString, cst.UnaryOperation, cst.Tuple, cst.List, cst.Name)
    if not isinstance(node, kinds):
        return ...
    try:
        return ast.literal_eval(text(node))
    except (ValueError, TypeError, SyntaxError):
        return ...


def method_name(node: Node | None) -> str:
    """Return "f" for a call such as `x.f()`, and an empty string for any other node."""
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        return node.func.attr.value
    return ""


def receiver(call: Any) -> Expression:
    """Return the `x` of a call such as `x.f()`."""
    return call.func.value


def only_index(node: Node | None) -> Expression | None:
    """Return the `i` of `x[i]`, or None if the node is anything else, such as a slice."""
    if isinstance(node, cst.Subscript) and len(node.slice) == 1 and isinstance(node.slice[0].slice, cst.Index):
        return node.slice[0].slice.value
    return None


def elements(node: Node | None) -> list[Expression] | None:
    """Return the elements of a list or tuple that is written out, or None for any other node or if one has a star."""
    if isinstance(node, (cst.List, cst.Tuple)) and all(isinstance(part, cst.Element) for part in node.elements):
        return [part.value for part in node.elements]
    return None


def entries(node: Node | None) -> dict[str, Expression] | None:
    """Return the entries of a dict that is written out with strings as its keys, or None for any other node."""
    if not isinstance(node, cst.Dict):
        return None
    found = {literal(getattr(entry, "key", None)): entry.value for entry in node.elements}
    return found if all(isinstance(key, str) for key in found) else None


def mentions(node: Node, name: str) -> bool:
    """Return whether a name such as `x` or `self.x` occurs in the node."""
    return any(dotted(part) == name for part in walk(node))


def can_repeat(node: Node) -> bool:
    """Return whether an expression is short and has no side effects, so that it may be written twice."""
    parts = list(walk(node))
    calls = [part for part in parts if isinstance(part, cst.Call) and dotted(part.func) != "len"]
    return not calls and not any(isinstance(part, (cst.NamedExpr, *COMPREHENSIONS)) for part in parts)


def argument(value: Expression, keyword: str = "") -> cst.Arg:
    """Return an argument for a call, with no spaces around the `=` of a keyword."""
    if not keyword:
        return cst.Arg(value)
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return cst.Arg(value, cst.Name(keyword), tight)


def with_arguments(call: cst.Call, arguments: Sequence[cst.Arg]) -> cst.Call:
    """Return the call with other arguments, which take over the line breaks of the present ones."""
    if list(call.args) == list(arguments):
        return call
    commas: list[Any] = [old.comma for old in call.args[:-1]]
    commas = commas or [cst.MaybeSentinel.DEFAULT]
    laid_out = []
    for position, new in enumerate(arguments):
        comma, space = commas[min(position, len(commas) - 1)], cst.SimpleWhitespace("")
        if position >= len(commas) and isinstance(comma, cst.Comma) and "#" in text(comma):
            comma = cst.MaybeSentinel.DEFAULT  # Using this comma again would repeat its comment.
        changes: dict[str, object] = {"comma": comma, "whitespace_after_arg": space}
        if position == len(arguments) - 1:
            last = call.args[-1] if call.args else cst.Arg(new.value)
            changes = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
        if isinstance(new.value, cst.GeneratorExp) and len(arguments) > 1:
            changes["value"] = parenthesized(new.value)
        laid_out.append(new.with_changes(**changes))
    return call.with_changes(args=laid_out)


def parenthesized(node: Expression) -> Expression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


# How tightly each operator holds its operands. An operand that holds its own less tightly needs parentheses.
_STRENGTHS: dict[type, int] = {cst.Lambda: 1, cst.IfExp: 2, cst.Or: 3, cst.And: 4, cst.Not: 5, cst.Comparison: 6}
_STRENGTHS |= {cst.BitOr: 7, cst.BitXor: 8, cst.BitAnd: 9, cst.LeftShift: 10, cst.RightShift: 10}
_STRENGTHS |= {cst.Add: 11, cst.Subtract: 11, cst.Minus: 13, cst.Plus: 13, cst.BitInvert: 13, cst.Power: 14}
_STRENGTHS |= dict.fromkeys([cst.Multiply, cst.MatrixMultiply, cst.Divide, cst.FloorDivide, cst.Modulo], 12)
_STRENGTHS |= {cst.NamedExpr: 0, cst.Tuple: 0, cst.GeneratorExp: 0, cst.Integer: 15}
_TIGHTEST = 16


def _strength(node: Node) -> int:
    return _STRENGTHS.get(type(getattr(node, "operator", node)), _TIGHTEST)


def _strength_needed(parent: Node, field: str) -> int:
    """Return the least strength that an expression needs to stand in this field of `parent` without parentheses."""
    if isinstance(parent, (cst.Attribute, cst.Subscript, cst.Call)):
        return _TIGHTEST
    if isinstance(parent, (cst.BinaryOperation, cst.BooleanOperation)):
        if isinstance(parent.operator, cst.Power):
            return _STRENGTHS[cst.Power] + 1 if field == "left" else _STRENGTHS[cst.Minus]
        return _strength(parent) + (field == "right")
    if isinstance(parent, cst.UnaryOperation):
        return _strength(parent)
    if isinstance(parent, (cst.Comparison, cst.ComparisonTarget, cst.StarredElement)):
        return _STRENGTHS[cst.BitOr]
    if isinstance(parent, (cst.IfExp, cst.CompFor, cst.CompIf, cst.FormattedStringExpression)):
        return _STRENGTHS[cst.Or]
    return 0


def _with_needed_parentheses(parent: Node, changes: dict[str, object]) -> dict[str, object]:
    """Return the new children of `parent`, in parentheses where they would otherwise be read differently."""
    for field, child in changes.items():
        needed = _strength_needed(parent, field)
        if needed and isinstance(child, cst.BaseExpression) and _strength(child) < needed:
            changes[field] = parenthesized(child)
    return changes
