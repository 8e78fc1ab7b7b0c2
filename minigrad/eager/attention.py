"""Attention in eager mode, on the handwritten C kernel that `mg.jit` uses too.

That kernel computes `softmax(scale * q @ k.T + masks) @ v` for one head, and `attention.c` runs it for a whole batch.
This file assembles the C source and packs the arguments. `routes.py` sends large calls to `attend`, and their backward
pass to `attend_vjp` (the vector-Jacobian product). Both return `None` if the kernel cannot be built.

In one head, `q` has the shape `(queries, depth)`, `k` has `(keys, depth)` and `v` has `(keys, width)`.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.compiler.c_text import c_type, handwritten
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.attention import kind_of_mask, scratch_size_for_head
from minigrad.compiler.cpu.emit import ALWAYS_INCLUDED, for_element_type, typed_header
from minigrad.compiler.cpu.program import address_of
from minigrad.compiler.memory import ALIGNMENT
from minigrad.core import Attrs, DType, Primitive
from minigrad.eager import cache
from minigrad.eager.layers import with_derivative
from minigrad.eager.libraries import Library, c_source
from minigrad.eager.tiles import MOST_PARTS, aligned

Array = np.ndarray

# The layout of the struct `job` in attention.c: 37 integers of 64 bits, and then a double.
_JOB = struct.Struct("37qd")


class HeadKernel(Library):
    """The forward or the backward kernel for one dtype, one size of head, and certain kinds of masks."""

    def __init__(self, dtype: DType, depth: int, width: int, masks: Sequence[str], is_backward: bool) -> None:
        first_mask, second_mask = [*masks, "MG_ABSENT", "MG_ABSENT"][:2]
        settings = {"DEPTH": depth, "WIDTH": width, "IS_BACKWARD": int(is_backward)}
        lines = [*map(handwritten, ALWAYS_INCLUDED)]
        lines += [*typed_header("matmul", c_type(dtype)), *typed_header("attention", c_type(dtype))]
        lines += [f"#define {name} {value}" for name, value in settings.items()]
        lines += [f"#define FIRST_MASK {first_mask}", f"#define SECOND_MASK {second_mask}"]
        lines += [*for_element_type(c_type(dtype)), c_source("attention.c")]
        super().__init__("\n".join(lines))

    def bind(self, library: ctypes.CDLL) -> None:
        self.run = library.mg_run_heads
        self.run.argtypes, self.run.restype = [ctypes.c_char_p], None


def _kernel(q: Array, v: Array, masks: Sequence[Array], is_backward: bool) -> HeadKernel | None:
    """Return the loaded kernel that fits these inputs, or `None` if it is not available."""
    settings = q.dtype, q.shape[-1], v.shape[-1], tuple(kind_of_mask(mask.dtype) for mask in masks), is_backward
    name = "the derivative of attention" if is_backward else "attention"
    return cache.cached(("attention", *settings), name, partial(HeadKernel, *settings))


def _with_dense_rows(x: Array) -> Array:
    """Return `x` as `(batch, heads, rows, columns)`, with each row contiguous in memory.

    The other axes may have any strides. So the heads, which are usually views of one projection, need no copy.
    """
    x = x if x.strides[-1] == x.itemsize and x.flags.aligned else x.copy()
    return x if x.ndim == 4 else x[None]


def _as_table(mask: Array, q: Array, keys: int) -> Array:
    """Return the mask in the dtype of `q`, with a contiguous row of `keys` numbers for each query of each head.

    Along the other axes the result is a broadcast view, so a row that several queries or heads share is stored once.
    """
    rows = np.empty((*mask.shape[:-1], keys), q.dtype)
    rows[...] = mask
    return np.broadcast_to(rows, (*q.shape[:-1], keys))


def _run(
    kernel: HeadKernel, inputs: Sequence[Array], masks: Sequence[Array], results: list[Array], attrs: Attrs
) -> None:
    """Fill `results`. `inputs` are q, k and v, followed in the backward pass by the gradient of the output."""
    q, k, v, *out_grad = map(_with_dense_rows, inputs)
    batch, heads, queries, depth = q.shape
    keys, width = v.shape[2:]
    tables = [_as_table(mask, q, keys) for mask in masks]
    # The job always has two masks and a gradient. `q` fills the place of any that is absent, and is not read there.
    first_mask, second_mask = [*tables, q, q][:2]
    operands = [q, k, v, first_mask, second_mask, out_grad[0] if out_grad else q]

    # Each thread gets `size` elements of scratch memory. In the backward pass, they also hold one head's gradients.
    size = scratch_size_for_head(keys, depth, width, len(masks), is_forward=not out_grad, dtype=q.dtype)
    if out_grad:
        size += aligned(queries * depth + keys * (depth + width))
    # The heads of the whole batch are divided into parts, which the worker threads take.
    parts = min(batch * heads, MOST_PARTS)
    workers = min(kernel.most_threads, parts)
    scratch = np.empty(workers * aligned(size) + ALIGNMENT, q.dtype)
    pool = threads.pool() if workers > 1 else None

    # These are the fields of the struct `job` in attention.c, in order.
    job = [batch, heads, queries, keys, attrs["is_causal"], pool or 0, workers, parts]
    job += [aligned(address_of(scratch)), aligned(size)]
    for x in operands:
        job += [address_of(x), *[stride // x.itemsize for stride in x.strides[:3]]]
    job += [*map(address_of, results), 0, 0][:3]  # there is room for three results, but the forward pass has only one
    kernel.run(_JOB.pack(*job, attrs["scale"]))


def attend_vjp(
    op: Primitive, needs: Sequence[bool], g: Array, out: Array, saved: None, *inputs: Array, **attrs: object
) -> list[Array | None] | None:
    """Return the gradients of q, k and v, and `None` for each mask.

    The forward pass saves nothing: it is quicker to recompute the attention weights than to fetch them from memory.
    """
    q, k, v, *masks = inputs
    kernel = _kernel(q, v, masks, is_backward=True)
    if kernel is None:
        return None
    grads = [np.empty(x.shape, x.dtype) for x in (q, k, v)]
    _run(kernel, [q, k, v, g], masks, grads, attrs)
    return [*grads, *[None] * len(masks)]


@with_derivative(attend_vjp)
def attend(op: Primitive, q: Array, k: Array, v: Array, *masks: Array, **attrs: object) -> Array | None:
    """Return the result of attention, with at most two masks. `attrs` hold `scale` and `is_causal`."""
    kernel = _kernel(q, v, masks, is_backward=False)
    if kernel is None:
        return None
    out = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    _run(kernel, [q, k, v], masks, [out], attrs)
    return out
