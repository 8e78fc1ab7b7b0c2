"""Exponentials and logarithms, and the S-shaped `sigmoid`."""

from __future__ import annotations

import math

from minigrad.core import Tensor
from minigrad.ops.elementwise import Binary, Unary, binary, chain, on_a_kernel_if_large, unary
from minigrad.ops.logic import isfinite, where

__all__ = ["exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "sigmoid"]


def _share(a: Tensor, b: Tensor) -> Tensor:
    return where((a == b) & ~isfinite(a), 0, a - b).sigmoid()


exp: Unary = unary(
    "exp",
    "e to the power `x`.",
    "exp({0})",
    lambda g, out, x: chain(g, out),
    reads_inputs=False,
    run=on_a_kernel_if_large,
)
exp2: Unary = unary(
    "exp2", "2 to the power `x`.", "exp2({0})", lambda g, out, x: chain(g, out * math.log(2)), reads_inputs=False
)
expm1: Unary = unary(
    "expm1",
    "`exp(x) - 1`, accurate near 0.",
    "expm1({0})",
    lambda g, out, x: chain(g, exp(x)),
    run=on_a_kernel_if_large,
)
log: Unary = unary(
    "log", "The natural logarithm.", "log({0})", lambda g, out, x: chain(g, 1 / x), run=on_a_kernel_if_large
)
log1p: Unary = unary(
    "log1p",
    "`log(1 + x)`, accurate near 0.",
    "log1p({0})",
    lambda g, out, x: chain(g, 1 / (1 + x)),
    run=on_a_kernel_if_large,
)
log2: Unary = unary("log2", "The logarithm to base 2.", "log2({0})", lambda g, out, x: chain(g, math.log2(math.e) / x))
log10: Unary = unary(
    "log10", "The logarithm to base 10.", "log10({0})", lambda g, out, x: chain(g, math.log10(math.e) / x)
)
logaddexp: Binary = binary(
    "logaddexp",
    "`log(exp(x1) + exp(x2))`, with no overflow.",
    "({0} > {1} ? {0} : {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))",
    lambda g, out, a, b: chain(g, _share(a, b)),
    lambda g, out, a, b: chain(g, _share(b, a)),
    run=on_a_kernel_if_large,
)
sigmoid: Unary = unary(
    "sigmoid",
    "`1 / (1 + exp(-x))`.",
    "1 / (1 + exp(-{0}))",
    lambda g, out, x: chain(g, out * (1 - out)),
    forward=lambda xp, x: 1 / (1 + xp.exp(xp.negative(x))),
    reads_inputs=False,
    run=on_a_kernel_if_large,
)
