"""Rules for arithmetic and reductions that minigrad spells as PyTorch does, but with NumPy's meaning."""

from __future__ import annotations

import libcst as cst

from minigrad.porting.rewriter import calls
from minigrad.porting.rewriter.calls import rule
from minigrad.porting.rewriter.program import CannotPort, Site
from minigrad.porting.rewriter.rules.shapes import Code
from minigrad.porting.rewriter.syntax import Expression, argument, dotted, elements, literal, only_index
from minigrad.porting.rewriter.values import Kind


def _is_unused(site: Site, target: Expression) -> bool:
    return dotted(target) == "_" and all(map(site.facts.is_binding, site.facts.uses["_"]))


def _values_and_indices(site: Site, values: str, indices: str, **holes: Code) -> Expression:
    """Return the code for a call that gives a pair in PyTorch. If only one half is used, only that is computed."""
    halves = [values, indices]
    parent = site.parent
    half = literal(only_index(parent)) if getattr(parent, "value", None) is site.original else None
    if isinstance(parent, cst.Attribute):
        half = {"values": 0, "indices": 1}.get(parent.attr.value)
    if half in (0, 1, -1):
        site.program.replacements[parent] = site.code(halves[half], **holes)
        return site.node
    targets = elements(site.facts.assigned_to(site.original)) or []
    if len(targets) == 2:
        for half in (0, 1):
            if _is_unused(site, targets[1 - half]) and dotted(targets[half]):
                return site.replace_statement(site.statement(f"name = {halves[half]}", name=targets[half], **holes))
    return site.code(f"({values}, {indices})", **holes)


@rule("torch.max torch.min", "Along an axis, max and min give only the values. argmax and argmin give the indices.")
def extreme(site: Site, input: Code, dim: Code = None, keepdim: Code = None, *, other: Code = None) -> Code:
    if dim is None and other is None:
        return calls.without_a_rule(site, [argument(input)])
    is_by_position = not any(arg.keyword for arg in site.node.args)
    if other or site.kind(dim) is Kind.TENSOR:
        return site.code(f"mg.{site.name}imum(x, y)", x=input, y=other or dim)
    is_taken_apart = isinstance(site.parent, cst.Subscript) or elements(site.facts.assigned_to(site.original))
    if site.value(dim).is_unknown and is_by_position and keepdim is None and not is_taken_apart:
        site.warn(f"{site.quoted(dim)} was taken for a tensor. If it is an axis, use {site.name} and arg{site.name}.")
        return site.code(f"mg.{site.name}imum(x, y)", x=input, y=dim)
    arguments = "(dim, keepdims=keep)" if is_by_position else "(axis=dim, keepdims=keep)"
    values, indices = f"x.{site.name}{arguments}", f"x.arg{site.name}{arguments}"
    return _values_and_indices(site, values, indices, x=input, dim=dim, keep=keepdim)


@rule("torch.sort", "sort gives only the values, and argsort gives the indices.")
def sort(site: Site, input: Code, dim: Code = None, descending: Code = None, stable: Code = None) -> Expression:
    arguments = "(x, axis=dim, descending=descending)"
    holes = {"x": input, "dim": dim, "descending": descending}
    return _values_and_indices(site, f"mg.sort{arguments}", f"mg.argsort{arguments}", **holes)


@rule("torch.median", "For an even count, mg.median would give the mean of the middle two, and not the lower.")
def median(site: Site, input: Code, dim: Code = None, keepdim: Code = None) -> Expression:
    values = 'mg.quantile(x, 0.5, axis=dim, method="lower", keepdims=keep)'
    if dim is None:
        return site.code(values, x=input, dim=None, keep=None)
    indices = 'mg.argmax(x == mg.quantile(x, 0.5, axis=dim, method="lower", keepdims=True), dim, keepdims=keep)'
    return _values_and_indices(site, values, indices, x=input, dim=dim, keep=keepdim)


@rule("torch.topk", "top_k gives the same values and indices.")
def top_k(site: Site, input: Code, k: Code, dim: Code = None, largest: Code = None, sorted: Code = None) -> Expression:
    if largest is None or literal(largest) is True:
        return site.code("mg.top_k(x, k, axis=dim)", x=input, k=k, dim=dim)
    if literal(largest) is not False:
        raise CannotPort("mg.top_k(x, k, axis) gives the largest elements. For the smallest, negate x and the values.")
    values, indices = "-mg.top_k(-x, k, axis=dim).values", "mg.top_k(-x, k, axis=dim).indices"
    return _values_and_indices(site, values, indices, x=input, k=k, dim=dim)


@rule("torch.std torch.var torch.std_mean torch.var_mean", "Without ddof=1, std and var divide by n, as in NumPy.")
def spread(
    site: Site, input: Code, dim: Code = None, unbiased: Code = None, keepdim: Code = None, *, correction: Code = None
) -> Expression:
    if isinstance(literal(dim), bool):  # PyTorch also has the form `x.std(unbiased)`.
        dim, unbiased = None, dim
    if unbiased is not None:
        known = literal(unbiased)
        correction = site.code("int(flag)", flag=unbiased) if known is ... else int(known)
    ddof = {None: 1, 0: None}.get(correction, correction)
    name, _, mean = site.name.partition("_")
    template = f"x.{name}(axis=dim, ddof=ddof, keepdims=keep)"
    if mean:
        template = f"({template}, x.mean(axis=dim, keepdims=keep))"
    return site.code(template, x=input, dim=dim, ddof=ddof, keep=keepdim)


@rule("torch.norm", "The norms are in mg.linalg, as in NumPy.")
def norm(site: Site, input: Code, p: Code = None, dim: Code = None, keepdim: Code = None) -> Expression:
    if literal(p) == "nuc":
        return site.code('mg.linalg.norm(x, "nuc", axis=dim, keepdims=keep)', x=input, dim=dim, keep=keepdim)
    # Unlike NumPy's `norm`, PyTorch's takes a matrix for one long vector.
    order = None if literal(p) in ("fro", 2) else p
    template = "mg.linalg.vector_norm(x, ord=order, axis=dim, keepdims=keep)"
    return site.code(template, x=input, order=order, dim=dim, keep=keepdim)


@rule("torch.dist", "The norms are in mg.linalg, as in NumPy.")
def distance(site: Site, input: Code, other: Code, p: Code = None) -> Expression:
    return site.code("mg.linalg.vector_norm(x - y, ord=p)", x=input, y=other, p=p)


@rule("torch.cdist", "The norms are in mg.linalg, as in NumPy.")
def distances(site: Site, x1: Code, x2: Code, p: Code = None) -> Expression:
    return site.code("mg.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], ord=p, axis=-1)", x=x1, y=x2, p=p)


@rule("torch.equal", "mg.equal would compare element by element, as in NumPy.")
def equal(site: Site, input: Code, other: Code) -> Expression:
    return site.code("x.shape == y.shape and bool((x == y).all())", x=input, y=other)


@rule("torch.unique", "unique has NumPy's arguments.")
def unique(
    site: Site,
    input: Code,
    sorted: Code = None,
    return_inverse: Code = None,
    return_counts: Code = None,
    dim: Code = None,
) -> Expression:
    template = "mg.unique(x, return_inverse=inverse, return_counts=counts, axis=dim)"
    return site.code(template, x=input, inverse=return_inverse, counts=return_counts, dim=dim)


@rule("torch.cross", "cross works along the last axis by default.")
def cross(site: Site, input: Code, other: Code, dim: Code = None) -> Expression:
    if dim is None:
        site.warn("PyTorch's cross takes the first axis of size 3. If that is not the last axis, pass it as axis=.")
    return site.code("mg.cross(x, y, axis=dim)", x=input, y=other, dim=dim)


@rule("torch.add torch.sub", "An operator does this.")
def add(site: Site, input: Code, other: Code, scaled: Code = None, *, alpha: Code = None) -> Expression:
    if scaled is not None:  # Old programs write `x.add(alpha, y)`.
        alpha, other = other, scaled
    operator = "+" if site.name == "add" else "-"
    return site.code(f"x {operator} alpha * y" if alpha else f"x {operator} y", x=input, y=other, alpha=alpha)


@rule("torch.addcmul torch.addcdiv", "Operators do this.")
def add_product(site: Site, input: Code, tensor1: Code, tensor2: Code, *, value: Code = None) -> Expression:
    product = "y * z" if site.name == "addcmul" else "y / z"
    return site.code(
        f"x + value * {product}" if value else f"x + {product}", x=input, y=tensor1, z=tensor2, value=value
    )


@rule("torch.div torch.divide", "An operator does this.")
def divide(site: Site, input: Code, other: Code, *, rounding_mode: Code = None) -> Expression:
    templates = {None: "x / y", "floor": "x // y", "trunc": "mg.sign(x) * mg.sign(y) * (abs(x) // abs(y))"}
    mode = literal(rounding_mode) if rounding_mode else None
    if mode not in templates:
        raise CannotPort("Write x / y, or x // y to round down.")
    return site.code(templates[mode], x=input, y=other)


@rule("torch.fmod", "% gives the sign of the divisor, and fmod that of the dividend.")
def fmod(site: Site, input: Code, other: Code) -> Expression:
    return site.code("mg.sign(x) * (abs(x) % abs(y))", x=input, y=other)


_SOFTMAXES = "torch.nn.functional.softmax torch.nn.functional.log_softmax torch.nn.Softmax torch.nn.LogSoftmax"


@rule(_SOFTMAXES, "")
def softmax(site: Site, *args: Code, **kwargs: Code) -> None:
    if len(site.node.args) < (2 if site.name.islower() else 1):
        site.warn(
            "With no axis, minigrad's softmax takes the last. PyTorch takes axis 0 of a tensor with three axes, and "
            "axis 1 of one with more. For such a tensor, pass that as axis=."
        )


@rule("torch.bucketize torch.searchsorted", "searchsorted has NumPy's arguments.")
def search(site: Site, first: Code, second: Code, *, right: Code = None, side: Code = None) -> Expression:
    edges, values = (second, first) if site.name == "bucketize" else (first, second)
    if right is not None:
        known = {True: '"right"', False: '"left"'}
        side = site.code(known.get(literal(right), '"right" if right else "left"'), right=right)
    return site.code("mg.searchsorted(edges, values, side=side)", edges=edges, values=values, side=side)


@rule("torch.svd", "mg.linalg.svd gives the last factor transposed, as in NumPy.")
def svd(site: Site, input: Code) -> Expression:
    first, later = site.variable_for(site.code("mg.linalg.svd(x, full_matrices=False)", x=input), "factors")
    return site.code("(first[0], later[1], later[2].mT)", first=first, later=later)
