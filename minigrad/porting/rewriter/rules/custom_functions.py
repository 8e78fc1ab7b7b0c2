"""Turning a subclass of `torch.autograd.Function` into two functions and an `mg.custom_vjp`.

    class Square(torch.autograd.Function):        def square_forward(x):
        @staticmethod                                 ctx = {}
        def forward(ctx, x):                          ctx["saved_tensors"] = (x,)
            ctx.save_for_backward(x)                  return x * x, ctx
            return x * x
                                                  def square_backward(ctx, g):
        @staticmethod                                 (x,) = ctx["saved_tensors"]
        def backward(ctx, g):                         return (2 * x * g,)
            (x,) = ctx.saved_tensors
            return 2 * x * g                      Square = mg.custom_vjp(lambda *args: square_forward(*args)[0])
                                                  Square.defvjp(square_forward, square_backward)

`ctx` becomes a dict, because the residuals of a `custom_vjp` must be a tree. `Square.apply` becomes `Square`.
"""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.program import Site
from minigrad.porting.rewriter.syntax import Node, dotted, map_children, method_name, receiver


def _methods(definition: Any) -> dict[str, Any]:
    return {node.name.value: node for node in definition.body.body if isinstance(node, cst.FunctionDef)}


def is_convertible(facts: Facts, definition: Any) -> bool:
    """Return whether a class is an `autograd.Function` with just `forward` and `backward`, both of which take `ctx`."""
    if not isinstance(definition, cst.ClassDef) or facts.pytorch_base(definition) != "torch.autograd.Function":
        return False
    methods = _methods(definition)
    others = len(definition.body.body) - len(methods) - bool(definition.get_docstring())
    return (
        methods.keys() == {"forward", "backward"}
        and not others
        and all(facts.is_decorated(method, "staticmethod") for method in methods.values())
        and all(isinstance(method.body, cst.IndentedBlock) and method.params.params for method in methods.values())
        and methods["forward"].params.params[0].name.value == methods["backward"].params.params[0].name.value
    )


def _with_a_dict(site: Site, node: Any, ctx: str, returned: str) -> Any:
    """Return the body of a method with `ctx` used as a dict, and with each returned `value` put in a template."""
    if isinstance(node, cst.FunctionDef):
        returned = "value"
    if isinstance(node, cst.Expr) and method_name(node.value) and dotted(receiver(node.value)) == ctx:
        if method_name(node.value) == "save_for_backward":
            saved = [cst.StarredElement(arg.value) if arg.star else arg.value for arg in node.value.args]  # type: ignore[attr-defined]
            return site.statement(f'{ctx}["saved_tensors"] = (saved,)', saved=saved)
        site.warn(f"There is no {ctx}.{method_name(node.value)}. Leave it out.")
    if isinstance(node, cst.Subscript) and dotted(node.value) == f"{ctx}.needs_input_grad":
        return site.code("True")
    if isinstance(node, cst.Attribute) and dotted(node.value) == ctx:
        return site.code(f'{ctx}["{node.attr.value.replace("saved_variables", "saved_tensors")}"]')
    node = map_children(node, lambda child: _with_a_dict(site, child, ctx, returned))
    if isinstance(node, cst.FormattedString):
        return site.requoted(node)
    if isinstance(node, cst.Return) and node.value and returned != "value":
        value = node.value
        if isinstance(value, cst.Tuple) and "ctx" not in returned:
            return node
        if isinstance(value, cst.Tuple):
            value = value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return node.with_changes(value=site.code(returned, value=value, ctx=ctx))
    return node


def convert(site: Site) -> list[Node]:
    """Return the statements that replace the class."""
    site.explain("mg.custom_vjp gives a function a derivative of your own.")
    name = site.node.name.value
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()
    forward, backward = _methods(site.node)["forward"], _methods(site.node)["backward"]
    forward_name, backward_name = (site.program.free_name(f"{stem}_{end}") for end in ("forward", "backward"))
    ctx, *inputs = forward.params.params
    ctx = ctx.name.value

    body = _with_a_dict(site, forward.body, ctx, "value, ctx")
    lines = list(body.body)
    start = [site.node.body.body[0]] if site.node.get_docstring() else []
    position = bool(forward.get_docstring())
    lines.insert(position, cst.SimpleStatementLine([site.statement(f"{ctx} = {{}}")]))
    comments = [line for line in forward.leading_lines if line.comment]
    forward = forward.with_changes(
        name=cst.Name(forward_name),
        params=forward.params.with_changes(params=inputs),
        body=body.with_changes(body=[*start, *lines]),
        decorators=[],
        leading_lines=[*site.node.leading_lines, *comments],
    )

    # With several outputs, PyTorch passes a gradient for each, and minigrad passes one tuple of them.
    first, *gradients = backward.params.params
    body = _with_a_dict(site, backward.body, ctx, "(value,)" if len(inputs) == 1 else "value")
    lines = list(body.body)
    if len(gradients) > 1:
        together = site.program.free_name("output_grads")
        unpacking = f"{', '.join(gradient.name.value for gradient in gradients)} = {together}"
        lines.insert(bool(backward.get_docstring()), cst.SimpleStatementLine([site.statement(unpacking)]))
        gradients = [cst.Param(cst.Name(together))]
    gap = [cst.EmptyLine(indent=False)] * 2
    backward = backward.with_changes(
        name=cst.Name(backward_name),
        params=backward.params.with_changes(params=[first, *gradients]),
        body=body.with_changes(body=lines),
        decorators=[],
        leading_lines=[*gap, *(line for line in backward.leading_lines if line.comment)],
    )
    definition = site.statement(f"{name} = mg.custom_vjp(lambda *args: {forward_name}(*args)[0])")
    derivative = site.statement(f"{name}.defvjp({forward_name}, {backward_name})")
    return [forward, backward, cst.SimpleStatementLine([definition], gap), cst.SimpleStatementLine([derivative])]
