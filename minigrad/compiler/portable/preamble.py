"""Chooses the hand-written headers that an exported file starts with. A file gets only those that its ops need."""

from __future__ import annotations

from minigrad.compiler.c_text import c_type, handwritten
from minigrad.compiler.ir import Op
from minigrad.compiler.lowered_loops import all_ops
from minigrad.compiler.portable.expressions import headers_of_expression
from minigrad.ops import families


def preamble(ops: list[Op]) -> str:
    """Return the text of the headers that these ops need."""
    headers, product_types = set[str](), set[str]()
    for op in all_ops(ops):
        headers |= headers_of_expression(op)
        if op.family is families.MATRIX:
            headers.add("cpu/matrices.h")
        # `products.py` gives a method to each matrix product that calls `products.h`. The others are plain loops.
        if op.family is families.CONTRACTION and op.attrs.get("method"):
            product_types.add(c_type(op.output.dtype))

    paths = ["portable/prelude.h", "functions/indices.h", "cpu/lanes.h", *sorted(headers)]
    texts = [handwritten(path) for path in paths]
    # C has no templates, so `products.h` is included once for each type of element.
    texts += [handwritten("portable/products.h").replace("ELEMENT", each) for each in sorted(product_types)]
    return "\n".join(texts)
