"""Finding the way to rewrite one call.

There are three ways, which are tried in this order:

1. A *rule*: a function in `rules/`, for a call whose port depends on its arguments or its surroundings.
2. The function of the same name in minigrad, with the arguments fitted to its signature.
3. An exact row of the table of hints.

If none of them fits, the call gets a `# PORT:` comment.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import libcst as cst

from minigrad.porting import advice
from minigrad.porting.rewriter import names, signatures, table_rules
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.signatures import keyword_of
from minigrad.porting.rewriter.syntax import Expression, argument, receiver, with_arguments

R = TypeVar("R", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Expression | None]
    signature: inspect.Signature
    reason: str


RULES: dict[str, Rule] = {}


def rule(paths: str, reason: str) -> Callable[[R], R]:
    """Register a function as the rule for some calls, such as "torch.std torch.var" or "opt.step".

    The function takes a `Site`, and then has PyTorch's own parameters, so Python itself matches up the arguments. Each
    arrives as a piece of code, or as None if the call left it out. The function returns the new code, or None to let
    the other ways be tried. `reason` is what the report says if the code has changed.
    """

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(paths.split(), Rule(function, inspect.signature(function), reason)))
        return function

    return register


def _apply_rule(site: Site, args: Sequence[cst.Arg]) -> Expression | None:
    function, signature, reason = RULES[site.path]
    positional = [cst.StarredElement(arg.value) if arg.star else arg.value for arg in args if not arg.keyword]
    # PyTorch also takes NumPy's keywords.
    aliases = {"axis": "dim", "keepdims": "keepdim"}
    keywords = {aliases.get(keyword_of(arg), keyword_of(arg)): arg.value for arg in args if arg.keyword}
    takes_anything = {"args", "kwargs"} <= signature.parameters.keys()
    try:
        bound = signature.bind(site, *positional, **keywords)
    except TypeError as error:
        raise CannotPort(f"{site.quoted()} was left as it is ({error}). Check it against minigrad's manual.") from None
    is_unpacked = any(isinstance(value, cst.StarredElement) for value in bound.arguments.values())
    if is_unpacked or (any(arg.star == "**" for arg in args) and not takes_anything):
        raise CannotPort(f"The arguments of {site.quoted()} are hidden by a star. Write them out, and port it again.")
    result = function(*bound.args, **bound.kwargs)
    if result is not None and reason:
        site.explain(reason)
    return result


def renamed(site: Site, path: str) -> Expression:
    """Return the code for a path in minigrad, in place of the function that the site calls."""
    if site.is_method:
        return site.program.imports.spell(path)
    return site.program.imports.respell(site.original.func, path)


def with_counterpart(site: Site, args: Sequence[cst.Arg], target: str) -> Expression:
    """Return the site's call as a call of `target` in minigrad, with the arguments fitted to that function."""
    fitted = signatures.fit(site, args, target)
    if site.is_method and target.startswith(("minigrad.Tensor.", "minigrad.nn.Module.")):
        method = site.node.func
        if method.attr.value != site.name:
            method = method.with_changes(attr=cst.Name(site.name))
        call = site.node if method is site.node.func else site.node.with_changes(func=method)
        return with_arguments(call, fitted[1:])
    if site.is_method:
        return site.code("function(args)", function=renamed(site, target), args=fitted)
    # A call through a variable, as after `act = F.relu`, keeps its variable.
    is_spelled_out = site.program.imports.is_spelled_out(site.original.func)
    call = site.node.with_changes(func=renamed(site, target)) if is_spelled_out else site.node
    return with_arguments(call, fitted)


def _candidates(site: Site) -> list[str]:
    """Return the paths in minigrad, and the keys of table rows, that may serve for the call, the best first."""
    home = site.path.rpartition(".")[0]
    if home == "model":
        return [f"minigrad.nn.Module.{site.name}", site.path]
    as_function = [names.counterpart(site.path), site.path] if names.is_pytorch(site.path) else [site.path]
    if home != "torch":
        return as_function
    if site.is_method:
        return [f"minigrad.Tensor.{site.name}", f"Tensor.{site.name}", *as_function]
    return [*as_function, f"Tensor.{site.name}", f"minigrad.nn.functional.{site.name}"]


def _is_available(candidate: str) -> bool:
    if candidate.startswith("minigrad"):
        return callable(names.look_up(candidate))
    return candidate in table_rules.rules() and table_rules.rules()[candidate].is_call


def can_rewrite(site: Site) -> bool:
    return site.path in RULES or any(map(_is_available, _candidates(site)))


def arguments_of(site: Site) -> list[cst.Arg]:
    """Return the arguments of the site's call. For a method, the first is its object."""
    args = signatures.without_idle_arguments(site, site.node.args)
    return [argument(receiver(site.node)), *args] if site.is_method else args


def rewrite_call(site: Site) -> Expression:
    """Return the port of a call of a function or a method of PyTorch's, or raise `CannotPort`."""
    args = arguments_of(site)
    result = _apply_rule(site, args) if site.path in RULES else None
    return result or without_a_rule(site, args)


def without_a_rule(site: Site, args: Sequence[cst.Arg]) -> Expression:
    """Return the port of a call by the second or the third way, or raise `CannotPort`."""
    failure = None
    for candidate in filter(_is_available, _candidates(site)):
        try:
            if candidate.startswith("minigrad"):
                return with_counterpart(site, args, candidate)
            return table_rules.apply(site, candidate, args)
        except CannotPort as error:
            failure = failure or error
    raise failure or no_counterpart(site.path, site.is_method)


def no_counterpart(path: str, is_member: bool = False) -> CannotPort:
    """Return the complaint about a name that minigrad lacks, with the table's hint for it if there is one."""
    home, _, name = path.rpartition(".")
    if is_member:
        hint = advice.for_attribute("tensor" if home == "torch" else home, name)
        path = f".{name}"
    else:
        hint = names.hint_for(path)
    return CannotPort(f"minigrad has no `{path}`. {hint or 'Write what it does from other ops, or leave it out.'}")
