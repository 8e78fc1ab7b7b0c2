"""Attention and its gradients as direct kernels, which are in `attention.h`. Each works on one head."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.buffers import Value
from minigrad.compiler.c_text import literal
from minigrad.compiler.cpu import direct
from minigrad.core.fast_forms import register
from minigrad.core.sums import SHORT_SUM
from minigrad.graph.layouts import Layout

FEWEST_QUERIES = 12  # or the vectors would be mostly padding, and the table of scores is small anyway


class Head(NamedTuple):
    """As `mg_head`. The last four are the steps between rows."""

    queries: int
    keys: int
    depth: int
    width: int
    is_causal: int
    q: int
    k: int
    v: int
    g: int


def _run(lowering: Any, function: str, inputs: Sequence[Value], scale: float, is_causal: bool) -> list[Value] | None:
    q, k, v = inputs[:3]
    batch, (queries, depth), (keys, width) = q.shape[:-2], q.shape[-2:], v.shape[-2:]
    is_alike = all(x.shape[:-2] == batch and x.layout.size for x in inputs)
    if not (lowering.is_on_cpu and is_alike and queries >= FEWEST_QUERIES and max(depth, width) <= 2 * SHORT_SUM):
        return None
    inputs = [x if x.layout.strides[-1] == 1 else lowering.copy(x) for x in inputs]
    rows = [x.layout.strides[-2] for x in (*inputs[:3], inputs[-1])]
    head, is_forward = Head(queries, keys, depth, width, int(is_causal), *rows), len(inputs) == 3
    shapes = [(queries, width)] if is_forward else [x.shape[-2:] for x in (q, k, v)]
    *starts, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    cycles = queries * keys * (depth + width + 32) * (2 if is_forward else 5) // 32
    sizes = head, literal(scale, q.dtype)
    out = direct.call(lowering, direct.ATTENTION, function, sizes, inputs, (*batch, size), len(inputs), cycles)
    return [
        Value(out.buffer, Layout.of((*batch, *shape), (*out.layout.strides[:-1], shape[1], 1), start))
        for shape, start in zip(shapes, starts)
    ]


def _forward(lowering: Any, *inputs: Value, scale: float, is_causal: bool) -> Any:
    return _run(lowering, "attend", inputs, scale, is_causal)


def _backward(lowering: Any, *inputs: Value, wanted: Sequence[bool], attrs: Any) -> Any:
    grads = _run(lowering, "attend_back", inputs, **attrs)
    return grads and list(itertools.compress(grads, wanted))


register("attention", "c", _forward)
register("attention_vjp", "c", _backward)
