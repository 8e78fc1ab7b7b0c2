"""Writing the C for ops that need a whole matrix or a whole row at once: factorisations and sorting.

For small inputs these kernels save a return to Python, which matters most inside a loop. Larger inputs are left to
NumPy. `kernels.py` registers the two writers, and `portable/emit.py` uses them for inputs of any size.
"""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, block, c_type, nest, subscript
from minigrad.compiler.ir import Op
from minigrad.ops import families

# Beyond these sizes LAPACK and NumPy are faster, even counting the return to Python.
MAX_MATRIX_ROWS = 24
MAX_ELEMENTS = 4096
# The ops for which matrices.h has a function.
FACTORISATIONS = ("solve", "cholesky", "det", "det_sign", "log_det", "cofactors")


def is_small_enough(op: Op) -> bool:
    """Return whether a sort or a factorisation should run in C rather than in NumPy."""
    if op.family is families.SORT:
        return op.output.shape[op.axes[0]] <= MAX_ELEMENTS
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


def merge_sort(op: Op, storage: str = "") -> list[KernelSource]:
    """Write a kernel for a stable `argsort` that puts NaN last.

    It is a bottom-up merge sort of indices. Each sweep merges the sorted runs in pairs, from the array `from` into the
    array `to`, and then swaps the two arrays. `storage` is as for `factorisation`.
    """
    (x,) = op.inputs
    (axis,) = op.axes
    out = op.output
    if not out.buffer.size:
        return []
    source = KernelSource("sort", f"argsort along axis {axis} of {x.shape}", [out.buffer])
    n = x.shape[axis]

    def index(strides: tuple[int, ...]) -> str:
        """Return the offset of element `k` of the row that is being sorted."""
        return f"{subscript(strides[:axis] + strides[axis + 1 :])} + k * (int64_t){strides[axis]}"

    def for_each_element(statement: str) -> str:
        return f"for (int k = 0; k < {n}; k++) {statement};"

    # A tie goes to the left run, which keeps the sort stable. `a != a` is the test for NaN.
    take_smaller = [
        f"const {c_type(x.dtype)} a = keys[from[left < middle ? left : k]], b = keys[from[right < end ? right : k]];",
        "const int is_right = left == middle || (right < end && (b < a || (a != a && b == b)));",
        "to[k] = from[is_right ? right : left], right += is_right, left += !is_right;",
    ]
    merge_two_runs = [
        f"const int middle = mg_min(start + run, {n}), end = mg_min(start + 2 * run, {n});",
        *block("for (int k = start, left = start, right = middle; k < end; k++)", take_smaller),
    ]
    sweep = [
        *block(f"for (int start = 0; start < {n}; start += 2 * run)", merge_two_runs),
        "spare = from, from = to, to = spare;",
    ]
    sort_one_row = [
        f"{storage}{c_type(x.dtype)} keys[{n}];",
        f"{storage}int places[2][{n}];",
        "int *from = places[0], *to = places[1], *spare;",
        for_each_element(f"keys[k] = {source.read(x, index(x.layout.strides))}, from[k] = k"),
        *block(f"for (int run = 1; run < {n}; run *= 2)", sweep),
        for_each_element(f"{source.pointer(out.buffer)}[{index(out.layout.strides)}] = from[k]"),
    ]
    source.body = nest(x.shape[:axis] + x.shape[axis + 1 :], sort_one_row)
    return [source]
