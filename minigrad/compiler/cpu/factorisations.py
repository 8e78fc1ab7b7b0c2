"""Writing the C for factorisations, which need a whole matrix at once.

For small inputs these kernels save a return to Python, which matters most inside a loop. Larger inputs are left to
NumPy. `kernels.py` registers the writer, and `portable/emit.py` uses it for inputs of any size.
"""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, nest, subscript
from minigrad.compiler.ir import Op

# Beyond these sizes LAPACK and NumPy are faster, even counting the return to Python.
MAX_MATRIX_ROWS = 24
MAX_ELEMENTS = 4096
# The ops for which matrices.h has a function.
FACTORISATIONS = ("solve", "cholesky", "det", "det_sign", "log_det", "cofactors")


def estimate_cycles(op: Op) -> int:
    """Return a rough estimate of the clock cycles that a factorisation takes on one core."""
    return op.inputs[0].layout.size * 50


def has_kernel(op: Op) -> bool:
    """Return whether a factorisation should run in C rather than in NumPy."""
    rows, columns = op.inputs[-1].shape[-2:]
    return op.primitive.name in FACTORISATIONS and 0 < rows <= MAX_MATRIX_ROWS and 0 < rows * columns <= MAX_ELEMENTS


def factorisation(op: Op, storage: str = "") -> list[KernelSource]:
    """Write a kernel that copies each matrix into local doubles, and calls the op's function in matrices.h.

    The local array `a` holds the n by n matrix. The array `b` holds the n by m right-hand side, if there is one, and
    then the result. The kernel returns 1 if the function gives up on a matrix, and 0 otherwise.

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
    body.append(f"if (mg_{name}({n}, a, {m}, b)) return 1;")
    target = f"{source.pointer(out.buffer)}[{subscript(out.layout.strides)}]"
    if gives_a_number:
        body.append(f"{target} = b[0];")
    else:
        body += nest((n, m), [f"{target} = b[{i} * {m} + {j}];"], len(batch))
    if out.buffer.size:
        source.body = [*nest(batch, body), "return 0;"]
    return [source]
