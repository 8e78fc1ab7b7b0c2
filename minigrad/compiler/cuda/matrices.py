"""CUDA for solves, determinants and the Cholesky factor of small matrices, using the functions of `matrices.cuh`.

One thread factorises each matrix. NVIDIA's library cuSOLVER could do that too, but it would make the host wait.
"""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, nest, subscript
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.ir import Op
from minigrad.linalg.tolerant import gives_nan

LARGEST_MATRIX = 8  # rows; a larger matrix goes through CuPy
# The ops that solve a system, each with its function in `matrices.cuh`. For `inv`, the right-hand side is the identity.
SOLVERS = {"solve": "mg_solve", "inv": "mg_solve", "solve_lower": "mg_solve_lower", "solve_upper": "mg_solve_upper"}
# The ops that can fail, each with the message of NumPy's error.
FAILURES = {**dict.fromkeys(SOLVERS, "Singular matrix"), "cholesky": "Matrix is not positive definite"}
# All the ops that `matrices.cuh` has a function for.
FACTORISATIONS = (*FAILURES, "det", "det_sign", "log_det")


def is_small_enough(op: Op) -> bool:
    """Return whether `factorisation` can write the code for this op."""
    return op.primitive.name in FACTORISATIONS and 0 < op.inputs[0].shape[-1] <= LARGEST_MATRIX


def factorisation(op: Op) -> list[KernelSource]:
    """Return, in a list, the source of the CUDA function for an op on a batch of small matrices.

    Each thread copies its matrix into the local array `a`, and works on it there. For a solver, each column of the
    solution gets a thread, which factorises the matrix for itself and keeps its column in `b`.
    """
    matrix, out = op.inputs[0], op.output
    name = op.primitive.name
    n = matrix.shape[-1]
    can_fail = name in FAILURES and not gives_nan(op.primitive)
    # `effort` is a rough time for each block of threads, where a simple element-wise op takes 1.
    kernel = CudaKernelSource("matrix", f"{name} of {matrix.shape}", [out.buffer], effort=n, can_fail=can_fail)
    if not out.buffer.size:
        return []
    batch = out.shape[:-2] if name in (*SOLVERS, "cholesky") else out.shape  # a determinant is a single number
    thread_axes = list(range(len(batch)))
    row_axis, column_axis = len(batch), len(batch) + 1

    # These are C expressions for the current element of each array. The counter along axis k is named `ik`.
    a_element = f"a[{n} * i{row_axis} + i{column_axis}]"
    b_element = f"b[i{row_axis}]"
    output_element = f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}]"
    # `strides_over` uses only the number of axes, so the zeros just stand for the rows and the columns.
    input_elements = [kernel.read(x, subscript(x.layout.strides_over((*batch, 0, 0)))) for x in op.inputs]
    result, result_size = ("a", n * n) if name == "cholesky" else ("b", n)
    fill_with_nan = f"for (int k = 0; k < {result_size}; k++) {result}[k] = NAN;"
    on_failure = "mg_report(flag, report, 0, 0);" if can_fail else fill_with_nan

    body = [f"double a[{n * n}], b[{n}] = {{}};", *nest((n, n), [f"{a_element} = {input_elements[0]};"], row_axis)]
    if name in SOLVERS:
        thread_axes.append(column_axis)
        right_hand_side = f"i{row_axis} == i{column_axis}" if name == "inv" else input_elements[1]
        body += nest((n,), [f"{b_element} = {right_hand_side};"], row_axis)
        body.append(f"if (!{SOLVERS[name]}<{n}>(a, b)) {on_failure}")
        body += nest((n,), [f"{output_element} = {b_element};"], row_axis)
    elif name == "cholesky":
        body.append(f"if (!mg_cholesky<{n}>(a)) {on_failure}")
        body += nest((n, n), [f"{output_element} = {a_element};"], row_axis)
    else:
        body.append(f"{output_element} = mg_{name}<{n}>(a, b);")
    kernel.body = kernel.across(thread_axes, [out.shape[axis] for axis in thread_axes], body)
    return [kernel]
