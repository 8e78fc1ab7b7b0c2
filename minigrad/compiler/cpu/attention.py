"""Attention and its gradients as direct kernels, which are in `attention.h`. Each works on one head."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.c_text import literal
from minigrad.compiler.cpu import handwritten_kernels
from minigrad.compiler.cpu.packing import WIDEST
from minigrad.compiler.ir import Value
from minigrad.core import CPU, DType
from minigrad.core.kernel_registry import register
from minigrad.core.sums import SHORT_SUM
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.copies import COPY

FEWEST_QUERIES = 12  # or the vectors would be mostly padding, and the table of scores is small anyway
FEWEST_MASKED_KEYS = 512  # or it is quicker to keep the table for the way back than to work it out again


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


class Masking(NamedTuple):
    """As `mg_masking`."""

    kind: str
    row: int


def kind_of_mask(dtype: DType) -> str:
    return "MG_ADDS" if dtype.kind == "f" else "MG_HIDES"


def room_for_a_head(keys: int, depth: int, width: int, masks: int, is_forward: bool, dtype: DType) -> int:
    """The elements of working memory that `ROOM` in attention.h divides up."""
    block = 2 * WIDEST // dtype.itemsize  # of queries, on the widest target
    return (depth + width + block + keys * ((1 if is_forward else 2) + masks)) * block


def _as_rows(lowering: Any, mask: Value, q: Value, keys: int) -> Value:
    """With a dense row of floats for each query of each head. What it shares among them stays shared."""
    shape = (*mask.shape[:-1], keys)
    if mask.dtype != q.dtype or mask.layout.strides_over(shape)[-1] != 1:
        wide = Value(mask.buffer, Layout.of(shape, mask.layout.strides_over(shape), mask.layout.offset))
        (mask,) = lowering.emit(COPY, [wide], {"dtype": q.dtype}, Var(shape, q.dtype, CPU))
    shape = (*q.shape[:-1], keys)
    return Value(mask.buffer, Layout.of(shape, mask.layout.strides_over(shape), mask.layout.offset))


def _run(
    lowering: Any, inputs: Sequence[Value], masks: Sequence[Value], scale: float, is_causal: bool, drops: bool = False
) -> list[Value] | None:
    """`inputs` are q, k and v; and on the way back, the gradient."""
    q, k, v = inputs[:3]
    batch, (queries, depth), (keys, width) = q.shape[:-2], q.shape[-2:], v.shape[-2:]
    is_alike = all(x.shape[:-2] == batch and x.layout.size for x in inputs)
    if drops or len(masks) > 2 or (masks and not is_causal and keys < FEWEST_MASKED_KEYS):
        return None  # dropout's factors fill a whole table anyway
    if not (lowering.is_on_cpu and is_alike and queries >= FEWEST_QUERIES and max(depth, width) <= 2 * SHORT_SUM):
        return None
    inputs = [x if x.layout.strides[-1] == 1 else lowering.copy(x) for x in inputs]
    rows = [x.layout.strides[-2] for x in (*inputs[:3], inputs[-1])]
    head, is_forward = Head(queries, keys, depth, width, int(is_causal), *rows), len(inputs) == 3
    tables = [_as_rows(lowering, mask, q, keys) for mask in masks]
    kinds = [kind_of_mask(mask.dtype) for mask in masks]
    maskings = [*map(Masking, kinds, (x.layout.strides[-2] for x in tables)), *[Masking("MG_ABSENT", 0)] * 2][:2]
    function, inputs = "attend" if is_forward else "attend_back", [*inputs[:3], *[*tables, *inputs][:2], *inputs[3:]]
    shapes = [(queries, width)] if is_forward else [x.shape[-2:] for x in (q, k, v)]
    *starts, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    cycles = queries * keys * (depth + width + 32) * (2 if is_forward else 5) // 32
    sizes = head, *maskings, literal(scale, q.dtype)
    room = room_for_a_head(keys, depth, width, len(masks), is_forward, q.dtype)
    out = handwritten_kernels.call(
        lowering, handwritten_kernels.ATTENTION, function, sizes, inputs, (*batch, size), len(inputs), cycles, room
    )
    return [
        Value(out.buffer, Layout.of((*batch, *shape), (*out.layout.strides[:-1], shape[1], 1), start))
        for shape, start in zip(shapes, starts)
    ]


def _forward(lowering: Any, *inputs: Value, **attrs: Any) -> Any:
    return _run(lowering, inputs[:3], inputs[3:], **attrs)


def _backward(lowering: Any, *inputs: Value, wanted: Sequence[bool], attrs: Any) -> Any:
    grads = None if any(wanted[3:]) else _run(lowering, [*inputs[:3], inputs[-1]], inputs[3:-1], **attrs)
    return grads and list(itertools.compress(grads, wanted))


for name in ("attention", "masked_attention"):
    register(name, "c", _forward)
    register(f"{name}_vjp", "c", _backward)
