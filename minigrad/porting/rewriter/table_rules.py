"""Applying the exact rows of the table of hints, which are those written with `=>`.

A row is an example, such as `x.masked_fill(mask, 0.0) => mg.where(mask, 0.0, x)`. It becomes a rule when each argument
on its left is made a hole wherever it occurs on its right. So the hint in an error and the port cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import libcst as cst

from minigrad.porting import advice
from minigrad.porting.rewriter import names, signatures
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.signatures import PyTorchSignature, keyword_of
from minigrad.porting.rewriter.syntax import Expression, argument, dotted, map_children, text, with_arguments


class TableRule(NamedTuple):
    """One exact row.

    Attributes:
        hint: The row.
        template: Its right side, with the holes `hole0`, `hole1` and so on.
        parameters: PyTorch's name for each hole. The object of a method is the first.
        is_call: Whether the left side is a call, rather than an attribute or a constant.
    """

    hint: advice.PortingHint
    template: str
    parameters: list[str]
    is_call: bool


def _signature(path: str) -> PyTorchSignature:
    operands = PyTorchSignature(["input", "other", "third"], {})
    return signatures.pytorch_signatures().get(path.replace("Tensor.", "torch."), operands)


def _parse(hint: advice.PortingHint) -> tuple[str, TableRule]:
    """Return the rule for a row, and its key: a path, or a method such as "Tensor.clone" or "model.cuda"."""
    left: Any = cst.parse_expression(hint.foreign_code)
    first, _, rest = dotted(getattr(left, "func", left)).partition(".")
    examples = list(getattr(left, "args", ()))
    if first in names.TABLE_NAMESPACES:
        key = names.canonical(f"{names.TABLE_NAMESPACES[first]}.{rest}")
    else:
        key = hint.path.replace("tensor.", "Tensor.")
        examples.insert(0, cst.Arg(cst.Name(first)))
    parameters = [keyword_of(arg) or _signature(key).parameters[i] for i, arg in enumerate(examples)]

    def with_holes(node: Any) -> Any:
        for position, example in enumerate(examples):
            if isinstance(node, cst.BaseExpression) and text(node) == text(example.value):
                return cst.Name(f"hole{position}")
        return map_children(node, with_holes)

    template = text(with_holes(cst.parse_expression(hint.line)))
    return key, TableRule(hint, template, parameters, isinstance(left, cst.Call))


@functools.cache
def rules() -> dict[str, TableRule]:
    return dict(_parse(hint) for hint in advice.HINTS if hint.is_exact)


def _function_called_by(template: str) -> str:
    """Return the path of the function that a template ends by calling, or an empty string if it is no such call."""
    call = cst.parse_expression(template)
    first, _, rest = dotted(getattr(call, "func", None)).partition(".")
    homes = {"mg": "minigrad", "F": "minigrad.nn.functional", "nn": "minigrad.nn", "hole0": "minigrad.Tensor"}
    return f"{homes[first]}.{rest}" if first in homes else ""


def apply(site: Site, key: str, args: Sequence[cst.Arg]) -> Expression:
    """Return the code that the rule for `key` gives for these arguments."""
    rule, signature = rules()[key], _signature(key)
    function = _called_functions()[key]
    given: dict[str, Any] = {}
    for position, arg in enumerate(args):
        if arg.star or (not arg.keyword and position >= len(signature.parameters)):
            raise CannotPort(f"{site.quoted()} has arguments that cannot be matched up. {rule.hint}")
        keyword = {"axis": "dim", "keepdims": "keepdim"}.get(keyword_of(arg), keyword_of(arg))
        given[keyword or signature.parameters[position]] = arg.value

    holes: dict[str, Any] = {}
    for position, parameter in enumerate(rule.parameters):
        filling = given.pop(parameter, None)
        default = signature.defaults.get(parameter)
        if filling is None and default and not _is_implied(rule, position, function, default):
            filling = default
        if filling is None and not function:
            raise CannotPort(f"{site.quoted()} has arguments that cannot be matched up. {rule.hint}")
        # Once an argument is missing, those after it cannot be passed by position.
        if filling is not None and None in holes.values() and f"=hole{position}" not in rule.template:
            given[parameter], filling = filling, None
        holes[f"hole{position}"] = filling

    given.pop("inplace", None)
    if given and not function:
        raise CannotPort(f"{site.quoted()} has the argument {next(iter(given))}=, which minigrad lacks. {rule.hint}")
    extra = [argument(value, keyword) for keyword, value in given.items()]
    extra = signatures.fit_keywords(site, extra, function) if extra else []
    result = site.code(rule.template, **holes)
    site.explain(str(rule.hint))
    return with_arguments(result, [*result.args, *extra]) if extra else result


@functools.cache
def _called_functions() -> dict[str, str]:
    return {key: _function_called_by(rule.template) for key, rule in rules().items()}


def _is_implied(rule: TableRule, position: int, function: str, default: str) -> bool:
    """Return whether a hole is passed as `axis=`, and minigrad's default for that is the same as PyTorch's."""
    return f"axis=hole{position}" in rule.template and signatures.is_default(function, "axis", default)
