"""Lowering attention and its gradients to calls of the handwritten C in `attention.h`, one call for each head.

Attention is `softmax(scale * q @ k.T + mask) @ v`. Compiled from that definition, it stores a score for every pair of a
query and a key, which for 10,000 tokens is 400 MB in each head. The C holds the scores of only one block of at most 32
queries at a time, and the backward pass computes them again.

This file decides when to use that C, and lays out its arguments. Where it declines, the definition is compiled.
Importing this file registers it with `compiler/lowering.py`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.c_text import literal
from minigrad.compiler.cpu import handwritten_kernels
from minigrad.compiler.cpu.packing import MAX_VECTOR_BYTES
from minigrad.compiler.ir import Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Attrs, DType
from minigrad.core.kernel_registry import register
from minigrad.core.sums import SHORT_SUM
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.copies import COPY

# With fewer queries, the processor's vectors would be mostly padding, and the whole table of scores is small anyway.
MIN_QUERIES = 12
# With a mask that is not causal and fewer keys, keeping the table for the backward pass is faster than recomputing it.
MIN_MASKED_KEYS = 512
# The C functions always take this many masks, any of which may be absent.
MAX_MASKS = 2


class Head(NamedTuple):
    """The C struct `mg_head`, which gives the sizes of one head.

    q has the shape (queries, depth), k has (keys, depth), and v has (keys, width). The last four fields are the strides
    between the rows of q, k, v and the output's gradient.
    """

    queries: int
    keys: int
    depth: int
    width: int
    is_causal: int
    q_row: int
    k_row: int
    v_row: int
    g_row: int


class Masking(NamedTuple):
    """The C struct `mg_masking`: the kind of a mask, and the stride between its rows."""

    kind: str
    row: int


def kind_of_mask(dtype: DType) -> str:
    """Return the C constant for a mask's kind. A float mask is added to the scores, and a boolean one hides keys."""
    return "MG_ADDS" if dtype.kind == "f" else "MG_HIDES"


def scratch_size_for_head(keys: int, depth: int, width: int, masks: int, is_forward: bool, dtype: DType) -> int:
    """Return how many elements of scratch memory one head needs. `DIVIDE_SCRATCH` in attention.h lays them out."""
    block = 2 * MAX_VECTOR_BYTES // dtype.itemsize  # the queries in a block, on the processor with the widest vectors
    # There is a table for the attention weights, one for each mask, and on the way back one for the weights' gradient.
    tables = (1 if is_forward else 2) + masks
    return (depth + width + block + keys * tables) * block


def _mask_as_rows(lowering: Lowering, mask: Value, q: Value, keys: int) -> Value:
    """Return the mask with a contiguous row of floats for each query of each head. Shared rows are not copied."""
    shape = (*mask.shape[:-1], keys)
    if mask.dtype != q.dtype or mask.layout.strides_over(shape)[-1] != 1:
        (mask,) = lowering.emit(COPY, [_broadcast(mask, shape)], {"dtype": q.dtype}, Var(shape, q.dtype, CPU))
    return _broadcast(mask, (*q.shape[:-1], keys))


def _broadcast(x: Value, shape: tuple[int, ...]) -> Value:
    return Value(x.buffer, Layout.of(shape, x.layout.strides_over(shape), x.layout.offset))


def _lower(
    lowering: Lowering,
    inputs: Sequence[Value],
    masks: Sequence[Value],
    scale: float,
    is_causal: bool,
    drops: bool = False,
) -> list[Value] | None:
    """Emit attention or its gradients, or return None to have the definition compiled.

    If `inputs` is q, k and v, the result is a list with the output. If the output's gradient follows them, the result
    is the gradients of q, k and v. `drops` says that dropout is applied to the attention weights.
    """
    q, k, v = inputs[:3]
    is_forward = len(inputs) == 3
    batch = q.shape[:-2]
    queries, depth = q.shape[-2:]
    keys, width = v.shape[-2:]
    if drops:  # the random factors of dropout fill a whole table anyway
        return None
    if len(masks) > MAX_MASKS or (masks and not is_causal and keys < MIN_MASKED_KEYS):
        return None
    have_same_batch = all(x.shape[:-2] == batch and x.layout.size for x in inputs)
    has_short_sums = max(depth, width) <= 2 * SHORT_SUM  # a longer dot product would lose accuracy in float32
    if not (lowering.is_on_cpu and have_same_batch and queries >= MIN_QUERIES and has_short_sums):
        return None

    inputs = [x if x.layout.strides[-1] == 1 else lowering.copy(x) for x in inputs]
    row_strides = [x.layout.strides[-2] for x in (*inputs[:3], inputs[-1])]  # the forward pass ignores the fourth
    head = Head(queries, keys, depth, width, int(is_causal), *row_strides)
    mask_arrays = [_mask_as_rows(lowering, mask, q, keys) for mask in masks]
    maskings = [Masking(kind_of_mask(mask.dtype), rows.layout.strides[-2]) for mask, rows in zip(masks, mask_arrays)]
    # An absent mask still needs a pointer, which is never read, so one of the inputs is passed in its place.
    absent = MAX_MASKS - len(masks)
    maskings += [Masking("MG_ABSENT", 0)] * absent
    arrays = [*inputs[:3], *mask_arrays, *inputs[:absent], *inputs[3:]]

    # The results for one head lie one after the other in a single output.
    shapes = [(queries, width)] if is_forward else [x.shape[-2:] for x in (q, k, v)]
    *starts, size = itertools.accumulate(map(math.prod, shapes), initial=0)
    out = handwritten_kernels.call(
        lowering,
        handwritten_kernels.ATTENTION,
        function="attend" if is_forward else "attend_back",
        sizes=(head, *maskings, literal(scale, q.dtype)),
        inputs=arrays,
        shape=(*batch, size),
        batched=len(arrays),  # every input has the batch's axes
        # A rough estimate of the clock cycles for one head, in proportion to the number of scores.
        cycles=queries * keys * (depth + width + 32) * (2 if is_forward else 5) // 32,
        room=scratch_size_for_head(keys, depth, width, len(masks), is_forward, q.dtype),
    )
    return [
        Value(out.buffer, Layout.of((*batch, *shape), (*out.layout.strides[:-1], shape[1], 1), start))
        for shape, start in zip(shapes, starts)
    ]


def _forward(lowering: Lowering, *inputs: Value, **attrs: Any) -> list[Value] | None:
    """Emit attention, whose inputs are q, k, v and then any masks."""
    return _lower(lowering, inputs[:3], inputs[3:], **attrs)


def _backward(lowering: Lowering, *inputs: Value, wanted: Sequence[bool], attrs: Attrs) -> list[Value] | None:
    """Emit attention's vjp (vector-Jacobian product), and return the gradients that are `wanted`.

    The inputs are those of the forward pass, followed by the gradient of its output.
    """
    if any(wanted[3:]):  # the C gives no gradient for a mask
        return None
    grads = _lower(lowering, [*inputs[:3], inputs[-1]], inputs[3:-1], **attrs)
    return None if grads is None else list(itertools.compress(grads, wanted))


for name in ("attention", "masked_attention"):
    register(name, "c", _forward)
    register(f"{name}_vjp", "c", _backward)
