"""CUDA for each kind of step."""

from __future__ import annotations

from functools import partial
from typing import cast

from minigrad.compiler import moves
from minigrad.compiler.buffers import Op
from minigrad.compiler.c_text import Kernel, block, c_type, literal, subscript
from minigrad.compiler.cuda.loops import loop_kernel
from minigrad.compiler.cuda.threads import CudaKernel
from minigrad.compiler.fuse import Step, is_loop
from minigrad.compiler.loop_body import in_c
from minigrad.compiler.patches import PATCH, patch_kernels
from minigrad.ops import families

# A product with more multiplications than this, or longer sums, is worth a call of cuBLAS.
SMALL_PRODUCT, SMALL_DEPTH = 1 << 22, 256


def has_kernel(op: Op) -> bool:
    """If not, the op runs through CuPy."""
    if op.family is families.CONTRACTION and op.output.dtype.kind == "f" and op.output.buffer.size:
        depth = op.inputs[0].shape[-1]
        return depth <= SMALL_DEPTH and depth * op.output.buffer.size <= SMALL_PRODUCT
    return "cuda" in op.family.kernels


def kernels_for(step: Step) -> list[CudaKernel]:
    op, rule = step.ops[0], step.ops[0].family.kernels["cuda"]
    kernels = [rule(step)] if is_loop(op) else rule(op)
    return [cast(CudaKernel, kernel) for kernel in kernels if kernel.body]


def _product(op: Op) -> list[Kernel]:
    (a, b), out = op.inputs, op.output
    if not a.shape[-1] or not out.buffer.size:
        return [moves.zero(CudaKernel, out.buffer)]
    kernel, last = CudaKernel("matmul", f"{a.shape} @ {b.shape}", [out.buffer]), len(out.shape) - 1
    left, right = a.layout.strides_over(out.shape), b.layout.strides_over(out.shape)
    x = kernel.read(a, f"{subscript(left[:last])} + {left[last]} * k")
    y = kernel.read(b, f"{subscript((*right[: last - 1], 0, right[last]))} + {right[last - 1]} * k")
    term = {"f": f"fma({x}, {y}, total)", "b": f"total | ({x} & {y})"}.get(out.dtype.kind, f"total + {x} * {y}")
    body = [
        f"{c_type(out.dtype)} total = 0;",
        f"for (int64_t k = 0; k < {a.shape[-1]}; k++) total = {term};",
        f"{kernel.pointer(out.buffer)}[MG_THREAD] = total;",
    ]
    kernel.body = kernel.each(out.shape, body)
    return [kernel]


def _running_total(op: Op) -> list[Kernel]:
    (x,), out, (axis,) = op.inputs, op.output, op.axes
    kernel = CudaKernel("running", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if out.buffer.size:
        turn = [
            f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};",
            f"total = i{axis} ? {in_c(op, 'total', 'x')} : x;",
            f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}] = total;",
        ]
        line = block(f"for (int64_t i{axis} = 0; i{axis} < {x.shape[axis]}; i{axis}++)", turn)
        others = [i for i in range(len(x.shape)) if i != axis]
        kernel.body = kernel.across(others, [x.shape[i] for i in others], [f"{c_type(x.dtype)} total = 0;", *line])
    return [kernel]


def _check(op: Op) -> list[Kernel]:
    """Copies its input. For a bad value it raises the flag, and passes on one that is safe to index with."""
    (x,), out = op.inputs, op.output
    kernel = CudaKernel("check", f"range check over {x.shape}", [out.buffer], extra={"int *failed": "flag"})
    if out.buffer.size:
        low, high = (literal(op.attrs[end], x.dtype) for end in ("low", "high"))
        body = [
            f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};",
            f"const bool is_inside = x >= {low} && x <= {high};",
            "if (!is_inside) *failed = 1;",
            f"{kernel.pointer(out.buffer)}[MG_THREAD] = is_inside ? x : {low};",
        ]
        kernel.body = kernel.each(x.shape, body)
    return [kernel]


families.ELEMENTWISE.kernels["cuda"] = families.REDUCTION.kernels["cuda"] = loop_kernel  # these take a whole step
families.CONTRACTION.kernels["cuda"] = _product
families.JOIN.kernels["cuda"] = partial(moves.join, CudaKernel)
families.GATHER.kernels["cuda"] = partial(moves.gather, CudaKernel)
families.SCATTER.kernels["cuda"] = partial(moves.scatter, CudaKernel)
PATCH.family.kernels["cuda"] = partial(patch_kernels, CudaKernel)
families.CUMULATIVE.kernels["cuda"] = _running_total
families.CHECK.kernels["cuda"] = _check
