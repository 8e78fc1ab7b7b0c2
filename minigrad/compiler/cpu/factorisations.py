"""Writing the C for factorisations, which need a whole matrix at once.

There are two kinds of kernel. The smallest matrices get plain loops with constant sizes, from `matrices.h`, which the C
compiler unrolls. All others get the vectorised kernels of `blocked_kernels.py`. `kernels.py` registers the writer.
`portable/emit.py` uses the plain loops for matrices of any size, since those are standard C.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from minigrad.compiler.c_text import KernelSource, nest, subscript
from minigrad.compiler.cpu import blocked_kernels
from minigrad.compiler.cpu.blocked_kernels import MAX_TINY_ROWS
from minigrad.compiler.ir import Op, Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import PRIMITIVES, Array, Attrs, Primitive
from minigrad.core.kernel_registry import register
from minigrad.linalg.tolerant import gives_nan, tolerant_twin

# For a right-hand side with more elements than this, the blocked kernels are faster even if the matrix is tiny.
MAX_PLAIN_ELEMENTS = 256
# The ops for which matrices.h has a function.
PLAIN_OPS = ("solve", "solve_lower", "solve_upper", "inv", "cholesky", "det", "det_sign", "log_det", "cofactors")


def estimate_cycles(op: Op) -> int:
    """Return a rough estimate of the clock cycles that a factorisation takes on one core."""
    rows, columns = op.inputs[0].shape[-2:]
    return (op.inputs[0].layout.size + op.output.layout.size) * (10 + min(rows, columns) // 32)


def has_kernel(op: Op) -> bool:
    """Return whether a factorisation should run in C rather than in NumPy."""
    return op.primitive.name in blocked_kernels.HEADERS and not _has_an_empty_input(op.inputs)


def _has_an_empty_input(inputs: Sequence[Value]) -> bool:
    return any(0 in x.shape for x in inputs)


def suits_plain_loops(name: str, inputs: Sequence[Value | Array]) -> bool:
    """Return whether the op of this name is quickest in the plain loops of `matrices.h`."""
    rows = inputs[0].shape[-2]
    return name in PLAIN_OPS and rows <= MAX_TINY_ROWS and rows * inputs[-1].shape[-1] <= MAX_PLAIN_ELEMENTS


def _lower(
    primitive: Primitive, lowering: Lowering, inputs: Sequence[Value], attrs: Attrs, shape: tuple[int, ...]
) -> list[Value] | None:
    """Split the op into two stages, so that other ops can share the factors. For tiny matrices, decline."""
    if _has_an_empty_input(inputs) or inputs[0].shape[-2] <= MAX_TINY_ROWS:
        return None
    return blocked_kernels.lower_in_two_stages(primitive, lowering, inputs, shape)


def factorisation(op: Op) -> list[KernelSource]:
    """Write the kernel for a factorisation. It returns 1 if it gives up on a matrix, and 0 otherwise."""
    if suits_plain_loops(op.primitive.name, op.inputs):
        return plain_kernel(op)
    return blocked_kernels.blocked_kernel(op)


def plain_kernel(op: Op, storage: str = "", has_numpy: bool = True) -> list[KernelSource]:
    """Write a kernel that copies each matrix into local doubles, and calls the op's function in matrices.h.

    The local array `a` holds the n by n matrix. The array `b` holds the n by m right-hand side, if there is one, and
    then the result. The kernel returns 1 if the function gives up on a matrix, and 0 otherwise. But the tolerant
    twin of an op makes that matrix's result NaN and goes on, unless the failure is in doubt and the code `has_numpy`.

    `storage` is put before the declaration of those arrays: "static " keeps them off the stack.
    """
    name = op.primitive.name
    matrix = op.inputs[0]
    out = op.output
    source = KernelSource(name, f"{name} of {matrix.shape}", [out.buffer], declaration="MG_KERNEL int")
    source.headers = ("cpu/matrices.h",)
    gives_a_number = len(out.shape) < len(matrix.shape)
    batch = out.shape if gives_a_number else out.shape[:-2]
    n, m = op.inputs[-1].shape[-2:]
    i, j = f"i{len(batch)}", f"i{len(batch) + 1}"  # the counters for a matrix's rows and columns

    body = [f"{storage}double a[{n * n}], b[{1 if gives_a_number else n * m}];"]
    for value, local in zip(op.inputs, (f"a[{i} * {n} + {j}]", f"b[{i} * {m} + {j}]")):
        # `strides_over` uses only the number of axes, so the two zeros merely stand for the matrix's axes.
        element = source.read(value, subscript(value.layout.strides_over((*batch, 0, 0))))
        body += nest(value.shape[-2:], [f"{local} = {element};"], len(batch))
    call = f"mg_{name}({n}, a, {m}, b)"
    if gives_nan(op.primitive):
        body.append(f"const int status = {call};")
        if has_numpy:
            body.append("if (status && status != MG_SURE_TO_FAIL) return 1;")
        body.append(f"if (status) for (int k = 0; k < {n * m}; k++) b[k] = NAN;")
    else:
        body.append(f"if ({call}) return 1;")
    target = f"{source.pointer(out.buffer)}[{subscript(out.layout.strides)}]"
    if gives_a_number:
        body.append(f"{target} = b[0];")
    else:
        body += nest((n, m), [f"{target} = b[{i} * {m} + {j}];"], len(batch))
    if out.buffer.size:
        source.body = [*nest(batch, body), "return 0;"]
    return [source]


for _name in blocked_kernels.FIRST_STAGES:
    for _op in (PRIMITIVES[_name], tolerant_twin(PRIMITIVES[_name])):
        register(_op, "c", partial(_lower, _op))
