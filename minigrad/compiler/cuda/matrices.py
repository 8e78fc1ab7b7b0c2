"""Small systems, determinants and Cholesky's factor, each in one thread. cuSOLVER would make the host wait."""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, nest, subscript
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.ir import Op

LARGEST_MATRIX = 8  # rows
# Those of matrices.cuh, with what NumPy says when each fails.
FAILURES = {"solve": "Singular matrix", "cholesky": "Matrix is not positive definite"}
FACTORISATIONS = (*FAILURES, "det", "det_sign", "log_det")


def is_small_enough(op: Op) -> bool:
    return op.primitive.name in FACTORISATIONS and 0 < op.inputs[0].shape[-1] <= LARGEST_MATRIX


def factorisation(op: Op) -> list[KernelSource]:
    """Each column of a solution gets a thread, which factorises the matrix for itself."""
    a, out, name, n = op.inputs[0], op.output, op.primitive.name, op.inputs[0].shape[-1]
    kernel = CudaKernelSource("matrix", f"{name} of {a.shape}", [out.buffer], effort=n, can_fail=name in FAILURES)
    if not out.buffer.size:
        return []
    batch = out.shape[:-2] if kernel.can_fail else out.shape
    axes, row = list(range(len(batch))), len(batch)
    entry, target = f"a[{n} * i{row} + i{row + 1}]", f"{kernel.pointer(out.buffer)}[{subscript(out.layout.strides)}]"
    term, *right = (kernel.read(x, subscript(x.layout.strides_over((*batch, 0, 0)))) for x in op.inputs)
    body = [f"double a[{n * n}], b[{n}] = {{}};", *nest((n, n), [f"{entry} = {term};"], row)]
    report = "mg_report(flag, report, 0, 0);"
    if name == "solve":
        axes.append(row + 1)
        body += [*nest((n,), [f"b[i{row}] = {right[0]};"], row), f"if (!mg_solve<{n}>(a, b)) {report}"]
        body += nest((n,), [f"{target} = b[i{row}];"], row)
    elif name == "cholesky":
        body += [f"if (!mg_cholesky<{n}>(a)) {report}", *nest((n, n), [f"{target} = {entry};"], row)]
    else:
        body.append(f"{target} = mg_{name}<{n}>(a, b);")
    kernel.body = kernel.across(axes, [out.shape[axis] for axis in axes], body)
    return [kernel]
